"""Rules for recurrence and attention."""

import functools
import math

import numpy as np

from singa_py.export.builder import Builder, Initializer
from singa_py.export.rules.call import OpCall, Rule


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


RULES: dict[str, Rule] = {
    "lstm": functools.partial(_recurrent, "LSTM", [0, 3, 1, 2]),
    "gru": functools.partial(_recurrent, "GRU", [1, 0, 2], linear_before_reset=1),
    "attention": _attention,
}
