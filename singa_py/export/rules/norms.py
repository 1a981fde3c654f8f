"""Rules for softmax and normalisation."""

import math

import numpy as np

from singa_py.export.builder import Builder, Initializer, Value
from singa_py.export.rules.call import OpCall, Rule, each


def _softmax(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x, axis=call.op.axis + 1)


def _layer_norm(b: Builder, call: OpCall) -> str:
    ones = [] if call.op.has_weight else [Initializer(np.ones(call.shape[-1], np.float32))]
    return b.add("LayerNormalization", call.x, *ones, *call.weights, epsilon=call.op.eps)


def _rms_norm(b: Builder, call: OpCall) -> str:
    mean_square = b.add("ReduceMean", b.add("Mul", call.x, call.x), axes=[-1])
    result = b.add("Div", call.x, b.add("Sqrt", b.add("Add", mean_square, call.op.eps)))
    return b.add("Mul", result, *call.weights) if call.op.has_weight else result


def _group_norm(b: Builder, call: OpCall) -> str:
    """GroupNormalization needs a later opset, so each group is normalised as one channel."""
    op = call.op
    grouped = b.reshape(call.x, (op.groups, math.prod(call.shape) // op.groups))
    neutral = [Initializer(np.full(op.groups, x, np.float32)) for x in (1, 0)]
    standard = b.add("InstanceNormalization", grouped, *neutral, epsilon=op.eps)
    result = b.reshape(Value(standard, grouped.shape), call.shape).name
    kinds = ["Mul"] * op.has_weight + ["Add"] * op.has_bias
    for kind, (array, label) in zip(kinds, call.weights, strict=True):
        along_channels = array.reshape(-1, *[1] * (len(call.shape) - 1))
        result = b.add(kind, result, Initializer(along_channels, label))
    return result


def _batch_norm(b: Builder, call: OpCall) -> str:
    weight, bias, moments = call.weights
    mean, variance = map(Initializer, moments.array, ("running_mean", "running_var"))
    return b.add("BatchNormalization", call.x, weight, bias, mean, variance, epsilon=call.op.eps)


RULES: dict[str, Rule] = {
    **each(_softmax, softmax="Softmax", log_softmax="LogSoftmax"),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
