"""Rules for ops on images."""

import functools
from typing import Any

import numpy as np

from singa_py.export.builder import Builder, Initializer
from singa_py.export.rules.call import OpCall, Rule, each


def _sliding(kind: str, b: Builder, call: OpCall, **attributes: Any) -> str:
    size, stride, padding, _ = (_own_axes(call, pair) for pair in call.op.window)
    window = {"kernel_shape": size, "strides": stride, "pads": 2 * padding}
    return b.add(kind, call.x, *call.weights, **window, **attributes)


def _own_axes(call: OpCall, pair: tuple[int, int]) -> tuple[int, ...]:
    """An op on one axis has its setting in the second place."""
    return pair[1 - len(call.shape) :]


def _convolution(kind: str, b: Builder, call: OpCall, **attributes: Any) -> str:
    dilation = _own_axes(call, call.op.window.dilation)
    return _sliding(kind, b, call, dilations=dilation, group=call.op.groups, **attributes)


def _transposed_convolution(b: Builder, call: OpCall) -> str:
    extra = _own_axes(call, call.op.output_padding)
    return _convolution("ConvTranspose", b, call, output_padding=extra)


def _pad(b: Builder, call: OpCall) -> str:
    op, x = call.op, call.x.name
    if op.mode == "circular":  # this opset's Pad cannot wrap around
        for axis, (length, widths) in enumerate(zip(call.x.shape, op.widths, strict=True), 1):
            if any(widths):
                x = b.add("Gather", x, np.pad(range(length), widths, "wrap").tolist(), axis=axis)
        return x
    before, after = zip((0, 0), *op.widths, strict=True)
    value = np.frombuffer(op.value, np.float32).item()
    return b.add("Pad", x, before + after, value, mode={"replicate": "edge"}.get(op.mode, op.mode))


def _resample(b: Builder, call: OpCall) -> str:
    """From the op's own tables, as runtimes differ in where their Resize rounds a position."""
    x = call.x.name
    for axis, resizing in enumerate(call.op.axes, 2):
        sources, weights = resizing.entries()
        if sources.shape[1] == 1:
            x = b.add("Gather", x, Initializer(sources[:, 0]), axis=axis)
            continue
        later_axes = (1,) * (len(call.shape) - axis)
        factors = Initializer(weights.astype(np.float32).reshape(weights.shape + later_axes))
        terms = b.add("Mul", b.add("Gather", x, Initializer(sources), axis=axis), factors)
        x = b.add("ReduceSum", terms, [axis + 1], keepdims=0)
    return x


def _adaptive_max_pool(b: Builder, call: OpCall) -> str:
    x = call.x.name
    for axis, resizing in enumerate(call.op.axes, 2):
        windows = b.add("Gather", x, Initializer(resizing.entries()[0]), axis=axis)
        x = b.add("ReduceMax", windows, axes=[axis + 1], keepdims=0)
    return x


def _local_response_norm(b: Builder, call: OpCall) -> str:
    op = call.op
    return b.add("LRN", call.x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k)


_average_pool = functools.partial(_sliding, "AveragePool", count_include_pad=1)

RULES: dict[str, Rule] = {
    **each(_convolution, conv1d="Conv", conv2d="Conv"),
    "conv_transpose1d": _transposed_convolution,
    "conv_transpose2d": _transposed_convolution,
    **each(_sliding, max_pool1d="MaxPool", max_pool2d="MaxPool"),
    "avg_pool1d": _average_pool,
    "avg_pool2d": _average_pool,
    "pad": _pad,
    **dict.fromkeys(["upsample", "adaptive_avg_pool1d", "adaptive_avg_pool2d"], _resample),
    **dict.fromkeys(["adaptive_max_pool1d", "adaptive_max_pool2d"], _adaptive_max_pool),
    "local_response_norm": _local_response_norm,
}
