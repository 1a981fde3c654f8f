"""Rules for recurrence and attention."""

import functools
import itertools
import math

import numpy as np

from singa_py.export.builder import Builder, Initializer, Value
from singa_py.export.rules.call import OpCall, Rule, with_batch, with_rank
from singa_py.kernels.nn.rotary import angles_for


def _recurrent(kind: str, order: list[int], b: Builder, call: OpCall, **attributes: int) -> str:
    """`order` gives the position of each ONNX gate in our layout, which is PyTorch's."""

    def reordered(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(order), -1)[order].reshape(1, *array.shape)

    units, (weight_ih, weight_hh, *given) = call.shape[1], call.weights
    biases = np.zeros((2, len(order) * units), np.float32)
    for half, bias in zip(call.op.biases, given, strict=True):
        biases[half] = reordered(bias.array)[0]
    states = b.add(
        kind,
        b.add("Transpose", call.x, perm=[1, 0, 2]),
        *(Initializer(reordered(weight.array), weight.label) for weight in (weight_ih, weight_hh)),
        Initializer(biases.reshape(1, -1), "biases"),
        hidden_size=units,
        **attributes,
    )
    return b.add("Transpose", b.add("Squeeze", states, [1]), perm=[1, 0, 2])


def _by_head(b: Builder, call: OpCall) -> list[Value]:
    """The queries, keys and values, each as (heads, time, size)."""
    op, batched = call.op, next(x for x in call.operands if isinstance(x, Value))
    parts = [with_batch(b, x, batched) for x in call.operands[: op.parts]]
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


def _rotated(b: Builder, x: Value, frequencies: tuple[float, ...]) -> Value:
    (_, time, size), pairs = x.shape, len(frequencies)
    cosines, sines = angles_for(frequencies, time).swapaxes(0, 1)
    rest = np.zeros((time, size - 2 * pairs), np.float32)
    partners = [*range(pairs, 2 * pairs), *range(pairs), *range(2 * pairs, size)]
    straight = b.add("Mul", x, Initializer(np.hstack([cosines, cosines, rest + 1]), "cosines"))
    signed_sines = Initializer(np.hstack([-sines, sines, rest]), "sines")
    crossed = b.add("Mul", b.add("Gather", x, partners, axis=3), signed_sines)
    return Value(b.add("Add", straight, crossed), x.shape)


def _attention(b: Builder, call: OpCall) -> str:
    op, (queries, keys, values) = call.op, _by_head(b, call)
    _, key_time, size = keys.shape
    if frequencies := op.frequencies(size):
        queries, keys = _rotated(b, queries, frequencies), _rotated(b, keys, frequencies)
    products = b.add("MatMul", queries, b.add("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = b.add("Mul", products, op.scale_for(size))
    others = call.operands[op.parts :]
    if op.has_bias:
        scores = b.add("Add", scores, with_rank(b, others[op.has_mask], 3))
    if op.has_mask:
        scores = b.add("Where", b.add("Equal", with_rank(b, others[0], 3), 0.0), -math.inf, scores)
    if op.indices is not None:
        lengths = b.add("Reshape", others[-1], [-1, 1, 1, 1])
        scores = b.add("Where", b.add("Less", range(key_time), lengths), scores, -math.inf)
    if op.causal:
        is_seen = Initializer(np.tri(key_time, dtype=bool), "causal")
        scores = b.add("Where", is_seen, scores, -math.inf)
    weights = b.add("Softmax", scores, axis=-1)
    if others:
        sees_no_key = b.add("Equal", b.add("ReduceMax", scores, axes=[3]), -math.inf)
        weights = b.add("Where", sees_no_key, 0.0, weights)
    mixed = b.add("Transpose", b.add("MatMul", weights, values), perm=[0, 2, 1, 3])
    return b.reshape(mixed, call.shape).name


RULES: dict[str, Rule] = {
    "lstm": functools.partial(_recurrent, "LSTM", [0, 3, 1, 2]),
    "gru": functools.partial(_recurrent, "GRU", [1, 0, 2], linear_before_reset=1),
    "attention": _attention,
}
