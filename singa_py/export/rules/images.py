"""Rules for ops on images."""

import functools

from singa_py.export.builder import Builder
from singa_py.export.rules.call import OpCall, Rule, each


def _sliding(kind: str, b: Builder, call: OpCall, **attributes: int) -> str:
    size, stride, padding = call.op.window
    window = {"kernel_shape": size, "strides": stride, "pads": 2 * padding}
    return b.add(kind, call.x, *call.weights, **window, **attributes)


def _local_response_norm(b: Builder, call: OpCall) -> str:
    op = call.op
    return b.add("LRN", call.x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k)


RULES: dict[str, Rule] = {
    **each(_sliding, conv2d="Conv", max_pool2d="MaxPool"),
    "avg_pool2d": functools.partial(_sliding, "AveragePool", count_include_pad=1),
    "local_response_norm": _local_response_norm,
}
