"""Rules for softmax, its loss and normalisation."""

import math

import numpy as np

from singa_py.export.builder import Builder, Initializer, Value
from singa_py.export.rules.call import OpCall, Rule, each


def _softmax(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x, axis=call.op.axis + 1)


def _cross_entropy(b: Builder, call: OpCall) -> str:
    scores, labels = call.operands
    classes, smoothing = scores.shape[-1], call.op.smoothing
    column = b.add("Unsqueeze", labels, [-1])
    targets = b.add("Where", b.add("Equal", column, range(classes)), 1 - smoothing, 0.0)
    spread = b.add("Where", b.add("Less", column, [0]), 0.0, smoothing / classes)
    weights = Initializer(np.array(call.op.class_weights or 1, np.float32))
    targets = b.add("Mul", b.add("Add", targets, spread), weights)
    terms = b.add("Mul", targets, b.add("LogSoftmax", scores, axis=-1))
    terms = b.add("Where", b.add("Equal", targets, 0.0), 0.0, terms)  # a score may be -inf
    return b.reshape(b.add("Neg", b.add("ReduceSum", terms, [-1])), call.shape).name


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
    "cross_entropy": _cross_entropy,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
