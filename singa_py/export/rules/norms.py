"""Rules for softmax and normalisation."""

import numpy as np

from singa_py.export.builder import Builder, Initializer
from singa_py.export.rules.call import OpCall, Rule, each


def _softmax(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x, axis=call.op.axis + 1)


def _layer_norm(b: Builder, call: OpCall) -> str:
    ones = [] if call.op.has_weight else [Initializer(np.ones(call.shape[-1], np.float32))]
    return b.add("LayerNormalization", call.x, *ones, *call.weights, epsilon=call.op.eps)


def _batch_norm(b: Builder, call: OpCall) -> str:
    weight, bias, moments = call.weights
    mean, variance = map(Initializer, moments.array, ("running_mean", "running_var"))
    return b.add("BatchNormalization", call.x, weight, bias, mean, variance, epsilon=call.op.eps)


RULES: dict[str, Rule] = {
    **each(_softmax, softmax="Softmax", log_softmax="LogSoftmax"),
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
}
