"""A rule for each op of the graph, which writes it as ONNX nodes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from singa_py.export.builder import Builder, Initializer, NotExportable, Operand, Value
from singa_py.graph.op import Shape


class OpCall(NamedTuple):
    """A graph node that depends on the examples. Its ids, if it has any, are the last operand."""

    op: Any
    operands: list[Operand]
    shape: Shape

    @property
    def x(self) -> Value:
        """The first operand, for an op whose other operands are weights."""
        x = self.operands[0]
        if not isinstance(x, Value):
            raise NotExportable(f"the weights of its {self.op.name} depend on the examples.")
        return x

    @property
    def weights(self) -> list[Initializer]:
        weights = [x for x in self.operands[1:] if isinstance(x, Initializer)]
        if len(weights) < len(self.operands) - 1:
            raise NotExportable(f"the weights of its {self.op.name} depend on the examples.")
        return weights


Rule = Callable[[Builder, OpCall], str]
"""Adds ONNX nodes, and returns the name of the result, of shape (batch, *call.shape)."""


def _with_rank(b: Builder, x: Operand, rank: int) -> Operand:
    """Add leading axes, so that broadcasting cannot align an example's axis with a batch axis."""
    return b.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) if isinstance(x, Value) else x


def _broadcast(b: Builder, call: OpCall) -> list[Operand]:
    operands = [_with_rank(b, x, len(call.shape)) for x in call.operands]
    for place, bits in enumerate(call.op.numbers):
        if bits is not None:
            operands.insert(place, Initializer(np.frombuffer(bits, np.float32)))
    return operands


def _with_batch(b: Builder, x: Operand, batched: Value) -> Value:
    if isinstance(x, Value):
        return x
    shape = b.add("Concat", b.add("Shape", batched, end=1), x.shape, axis=0)
    return Value(b.add("Expand", x, shape), x.shape)


def _unary(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x)


def _binary(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, *_broadcast(b, call))


def _comparison(kind: str, b: Builder, call: OpCall) -> str:
    return b.add("Cast", _binary(kind, b, call), to=TensorProto.FLOAT)


def _not_equal(b: Builder, call: OpCall) -> str:
    return b.add("Sub", 1.0, _comparison("Equal", b, call))


def _where(b: Builder, call: OpCall) -> str:
    condition, chosen, other = _broadcast(b, call)
    return b.add("Where", b.add("Equal", condition, 0.0), other, chosen)


def _gated(b: Builder, x: Value, gate: str) -> str:
    return b.add("Mul", b.add("Mul", x, b.add("Add", gate, 1.0)), 0.5)


def _gelu(b: Builder, call: OpCall) -> str:
    return _gated(b, call.x, b.add("Erf", b.add("Div", call.x, math.sqrt(2))))


def _tanh_gelu(b: Builder, call: OpCall) -> str:
    cubic = b.add("Add", call.x, b.add("Mul", b.add("Pow", call.x, 3.0), 0.044715))
    return _gated(b, call.x, b.add("Tanh", b.add("Mul", cubic, math.sqrt(2 / math.pi))))


def _softmax(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x, axis=call.op.axis + 1)


def _sum(b: Builder, call: OpCall) -> str:
    return b.reshape(b.add("ReduceSum", call.x, call.op.axes), call.shape).name


def _max(b: Builder, call: OpCall) -> str:
    return b.reshape(b.add("ReduceMax", call.x, axes=call.op.axes), call.shape).name


def _reshape(b: Builder, call: OpCall) -> str:
    return b.reshape(call.x, call.shape).name


def _transpose(b: Builder, call: OpCall) -> str:
    return b.add("Transpose", call.x, perm=[0, *(axis + 1 for axis in call.op.axes)])


def _parts(b: Builder, call: OpCall) -> list[Value]:
    batched = next(x for x in call.operands if isinstance(x, Value))
    return [_with_batch(b, x, batched) for x in call.operands]


def _concat(b: Builder, call: OpCall) -> str:
    return b.add("Concat", *_parts(b, call), axis=call.op.axis + 1)


def _stack(b: Builder, call: OpCall) -> str:
    axis = call.op.axis + 1
    return b.add("Concat", *(b.add("Unsqueeze", x, [axis]) for x in _parts(b, call)), axis=axis)


def _index(b: Builder, call: OpCall) -> str:
    picks = [range(p, p + 1) if isinstance(p, int) else p for p in call.op.picks if p is not None]
    # A range that runs backwards through 0 stops below it, which ONNX would count from the end.
    stops = [p.stop if p.stop >= 0 else np.iinfo(np.int64).min for p in picks]
    starts, axes, steps = [p.start for p in picks], range(-len(picks), 0), [p.step for p in picks]
    return b.reshape(b.add("Slice", call.x, starts, stops, axes, steps), call.shape).name


def _take(b: Builder, call: OpCall) -> str:
    axis, (x, *ids) = call.op.axis, call.operands
    if not ids or isinstance(ids[0], Initializer):
        taken = b.add("Gather", x, ids[0] if ids else call.op.indices, axis=axis + 1)
        return b.reshape(taken, call.shape).name
    around = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows = b.add("Transpose", b.reshape(_with_batch(b, x, ids[0]), around), perm=[0, 2, 1, 3])
    taken = b.add("GatherND", rows, b.reshape(ids[0], (math.prod(ids[0].shape), 1)), batch_dims=1)
    return b.reshape(b.add("Transpose", taken, perm=[0, 2, 1, 3]), call.shape).name


def _embedding(b: Builder, call: OpCall) -> str:
    table, ids = call.operands
    rows = Value(b.add("Gather", table, ids), ids.shape + table.shape[1:])
    return b.reshape(rows, call.shape).name


def _linear(b: Builder, call: OpCall) -> str:
    # Gemm takes the weight as it is stored, so an embedding can share it.
    rows = b.add("Gemm", b.reshape(call.x, call.x.shape[-1:]), *call.weights, transB=1)
    return b.reshape(Value(rows, call.shape[-1:]), call.shape).name


def _matmul(b: Builder, call: OpCall) -> str:
    left, right = call.operands
    if isinstance(right, Value) and len(right.shape) == 1:
        right = b.reshape(right, (*right.shape, 1))
    rank = max(2, len(left.shape), len(right.shape))
    product = b.add("MatMul", _with_rank(b, left, rank), _with_rank(b, right, rank))
    return b.reshape(product, call.shape).name


def _sliding(kind: str, b: Builder, call: OpCall, **attributes: int) -> str:
    size, stride, padding = call.op.window
    window = {"kernel_shape": size, "strides": stride, "pads": 2 * padding}
    return b.add(kind, call.x, *call.weights, **window, **attributes)


def _layer_norm(b: Builder, call: OpCall) -> str:
    ones = [] if call.op.has_weight else [Initializer(np.ones(call.shape[-1], np.float32))]
    return b.add("LayerNormalization", call.x, *ones, *call.weights, epsilon=call.op.eps)


def _local_response_norm(b: Builder, call: OpCall) -> str:
    op = call.op
    return b.add("LRN", call.x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k)


def _batch_norm(b: Builder, call: OpCall) -> str:
    weight, bias, moments = call.weights
    mean, variance = map(Initializer, moments.array, ("running_mean", "running_var"))
    return b.add("BatchNormalization", call.x, weight, bias, mean, variance, epsilon=call.op.eps)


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


def _attention(b: Builder, call: OpCall) -> str:
    (time, width), heads = call.shape, call.op.heads
    parts = b.reshape(call.x, (time, 3, heads, width // heads))

    def part(position: int, *axes: int) -> str:
        picked = b.add("Gather", parts, Initializer(np.array(position, np.int64)), axis=2)
        return b.add("Transpose", picked, perm=axes)

    products = b.add("MatMul", part(0, 0, 2, 1, 3), part(1, 0, 2, 3, 1))
    scores = b.add("Mul", products, 1 / math.sqrt(width // heads))
    if call.op.causal:
        scores = b.add("Where", Initializer(np.tri(time, dtype=bool), "causal"), scores, -math.inf)
    mixed = b.add("MatMul", b.add("Softmax", scores, axis=-1), part(2, 0, 2, 1, 3))
    return b.reshape(b.add("Transpose", mixed, perm=[0, 2, 1, 3]), call.shape).name


def _each(rule: Callable[[str, Builder, OpCall], str], **kinds: str) -> dict[str, Rule]:
    return {name: functools.partial(rule, kind) for name, kind in kinds.items()}


RULES: dict[str, Rule] = {
    **_each(_unary, relu="Relu", tanh="Tanh", sigmoid="Sigmoid"),
    **_each(_unary, exp="Exp", log="Log", sqrt="Sqrt", abs="Abs"),
    **_each(_binary, add="Add", sub="Sub", mul="Mul", div="Div", power="Pow"),
    **_each(_binary, maximum="Max", minimum="Min"),
    **_each(_comparison, less="Less", less_equal="LessOrEqual", equal="Equal"),
    **_each(_softmax, softmax="Softmax", log_softmax="LogSoftmax"),
    **_each(_sliding, conv2d="Conv", max_pool2d="MaxPool"),
    "avg_pool2d": functools.partial(_sliding, "AveragePool", count_include_pad=1),
    "lstm": functools.partial(_recurrent, "LSTM", [0, 3, 1, 2]),
    "gru": functools.partial(_recurrent, "GRU", [1, 0, 2], linear_before_reset=1),
    "not_equal": _not_equal,
    "where": _where,
    "gelu": _gelu,
    "tanh_gelu": _tanh_gelu,
    "sum": _sum,
    "max": _max,
    "reshape": _reshape,
    "transpose": _transpose,
    "concat": _concat,
    "stack": _stack,
    "index": _index,
    "take": _take,
    "embedding": _embedding,
    "const_embedding": _embedding,
    "linear": _linear,
    "matmul": _matmul,
    "layer_norm": _layer_norm,
    "local_response_norm": _local_response_norm,
    "batch_norm": _batch_norm,
    "attention": _attention,
}
