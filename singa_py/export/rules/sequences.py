"""Rules for recurrence and attention. Both pad a ragged operand, and tell ONNX its lengths."""

import functools
import itertools
import math

import numpy as np
from onnx import TensorProto

from singa_py.export.builder import Builder, Initializer, NotExportable, Operand, Value
from singa_py.export.rules.call import OpCall, Rule, with_batch, with_rank
from singa_py.export.time_axis import Time

_ABSENT = ""  # stands for an optional input that is left out


def _whole_examples(b: Builder, call: OpCall, position: int) -> Value:
    """An operand with a batch axis of examples."""
    x, time = call.operands[position], call.times[1 + position]
    if isinstance(x, Value):
        return time.padded(x) if time else x
    if any(call.times):
        return with_batch(b, x, Value(call.time.counts, ()))
    return with_batch(b, x, next(other for other in call.operands if isinstance(other, Value)))


def _result(call: OpCall, padded: str) -> str:
    time = call.times[0]
    return time.tokens(Value(padded, call.shape)).name if time else padded


def _recurrent(kind: str, order: list[int], b: Builder, call: OpCall, **attributes: int) -> str:
    """`order` gives the position of each ONNX gate in our layout, which is PyTorch's."""
    op, time, given = call.op, call.times[0], dict(zip(call.op.roles, call.operands, strict=True))
    sums, units = given["weight_hh"].shape

    def weight(role: str) -> np.ndarray:
        x = given.get(role, Initializer(np.zeros(sums, np.float32)))
        if not isinstance(x, Initializer):
            raise NotExportable(f"the weights of its {op.name} depend on the examples.")
        return x.array

    def reordered(role: str) -> np.ndarray:
        return weight(role).reshape(len(order), -1)[order].reshape(1, *weight(role).shape)

    x = _whole_examples(b, call, 0)
    initial = [
        b.add("Unsqueeze", with_batch(b, given[role], x), [0]) if role in given else _ABSENT
        for role in ("state", "cell")[: 1 + (kind == "LSTM")]
    ]
    states = b.add(
        kind,
        b.add("Transpose", x, perm=[1, 0, 2]),
        *(Initializer(reordered(role), role) for role in ("weight_ih", "weight_hh")),
        Initializer(np.hstack([reordered("bias_ih"), reordered("bias_hh")]), "biases"),
        b.add("Cast", time.counts, to=TensorProto.INT32) if time else _ABSENT,
        *initial,
        hidden_size=units,
        direction="reverse" if op.reverse else "forward",
        **attributes,
    )
    states = b.add("Transpose", b.add("Squeeze", states, [1]), perm=[1, 0, 2])
    if not op.with_cells:
        return _result(call, states)
    if time:
        raise NotExportable("its lstm gives the cells of a ragged value, which ONNX's does not.")
    weights = np.hstack([weight("weight_ih"), weight("weight_hh")])
    zeros = with_batch(b, Initializer(np.zeros(units, np.float32)), x)
    first = [with_batch(b, given.get(role, zeros), x) for role in ("state", "cell")]
    times = range(x.shape[0])[:: -1 if op.reverse else 1]
    cells = _cells(b, x, states, weights, weight("bias_ih") + weight("bias_hh"), first, times)
    return b.add("Concat", states, cells, axis=2)


def _cells(
    b: Builder,
    x: Value,
    states: str,
    weights: np.ndarray,
    bias: np.ndarray,
    initial: list[Value],
    times: range,
) -> str:
    """ONNX's LSTM gives only its final cell, so the cells are made again from its states."""
    (state, cell), units, cells = (value.name for value in initial), len(bias) // 4, {}
    for t in times:
        factors = b.add("Concat", b.add("Gather", x, Initializer.whole(t), axis=1), state, axis=1)
        sums = b.add("Gemm", factors, Initializer(weights), Initializer(bias), transB=1)
        i, f, g = (b.add("Slice", sums, [n * units], [(n + 1) * units], [1]) for n in range(3))
        added = b.add("Mul", b.add("Sigmoid", i), b.add("Tanh", g))
        cell = b.add("Add", b.add("Mul", b.add("Sigmoid", f), cell), added)
        state = b.add("Gather", states, Initializer.whole(t), axis=1)
        cells[t] = b.add("Unsqueeze", cell, [1])
    return b.add("Concat", *(cells[t] for t in sorted(cells)), axis=1)


def _by_head(b: Builder, call: OpCall) -> list[Value]:
    """The queries, keys and values, each as (heads, time, size)."""
    op, parts = call.op, [_whole_examples(b, call, i) for i in range(call.op.parts)]
    size, value_size = op.head_sizes([x.shape[1] for x in parts])
    counts, sizes = (op.heads, op.kv_heads, op.kv_heads), (size, size, value_size)
    if op.parts == 1:
        (qkv,), edges = parts, [0, *itertools.accumulate(count * size for count in counts)]
        parts = [
            Value(b.add("Slice", qkv, [start], [stop], [2]), (qkv.shape[0], stop - start))
            for start, stop in itertools.pairwise(edges)
        ]
    results = []
    for x, count, size in zip(parts, counts, sizes, strict=True):
        time = x.shape[0]
        heads = b.add("Transpose", b.reshape(x, (time, count, size)), perm=[0, 2, 1, 3])
        if count < op.heads:
            heads = b.add("Gather", heads, [i * count // op.heads for i in range(op.heads)], axis=1)
        results.append(Value(heads, (op.heads, time, size)))
    return results


def _positions(x: Value, time: Time | None) -> str | Operand:
    return time.steps if time else Initializer(np.arange(x.shape[1], dtype=np.int64))


def _rotated(b: Builder, x: Value, time: Time | None, frequencies: tuple[float, ...]) -> Value:
    size, pairs = x.shape[2], len(frequencies)
    signed = [*(-frequency for frequency in frequencies), *frequencies, *[0] * (size - 2 * pairs)]
    partners = [*range(pairs, 2 * pairs), *range(pairs), *range(2 * pairs, size)]
    positions = b.add("Unsqueeze", b.add("Cast", _positions(x, time), to=TensorProto.FLOAT), [1])
    angles = b.add("Mul", positions, Initializer(np.array(signed, np.float32), "frequencies"))
    crossed = b.add("Mul", b.add("Gather", x, partners, axis=3), b.add("Sin", angles))
    return Value(b.add("Add", b.add("Mul", x, b.add("Cos", angles)), crossed), x.shape)


def _attention(b: Builder, call: OpCall) -> str:
    op, (queries, keys, values) = call.op, _by_head(b, call)
    size, key_time = keys.shape[2], call.times[op.parts]
    if frequencies := op.frequencies(size):
        queries = _rotated(b, queries, call.times[0], frequencies)
        keys = _rotated(b, keys, key_time, frequencies)
    products = b.add("MatMul", queries, b.add("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = b.add("Mul", products, op.scale_for(size))
    others, positions = call.operands[op.parts :], _positions(keys, key_time)
    if op.has_bias:
        scores = b.add("Add", scores, with_rank(b, others[op.has_mask], 3))
    if op.has_mask:
        scores = b.add("Where", b.add("Equal", with_rank(b, others[0], 3), 0.0), -math.inf, scores)
    if key_time or op.indices is not None:
        lengths = b.add("Reshape", key_time.counts if key_time else others[-1], [-1, 1, 1, 1])
        scores = b.add("Where", b.add("Less", positions, lengths), scores, -math.inf)
    if op.causal:
        is_seen = b.add("LessOrEqual", positions, b.add("Unsqueeze", positions, [1]))
        scores = b.add("Where", is_seen, scores, -math.inf)
    weights = b.add("Softmax", scores, axis=-1)
    if others:
        sees_no_key = b.add("Equal", b.add("ReduceMax", scores, axes=[3]), -math.inf)
        weights = b.add("Where", sees_no_key, 0.0, weights)
    mixed = b.add("Transpose", b.add("MatMul", weights, values), perm=[0, 2, 1, 3])
    return _result(call, b.reshape(mixed, (queries.shape[1], call.shape[1])).name)


RULES: dict[str, Rule] = {
    "lstm": functools.partial(_recurrent, "LSTM", [0, 3, 1, 2]),
    "gru": functools.partial(_recurrent, "GRU", [1, 0, 2], linear_before_reset=1),
    "attention": _attention,
}
