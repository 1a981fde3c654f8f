"""Layers for examples of shape (channels, height, width)."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ops.nn.images import local_response_norm, pair
from singa_py.nn.layer import Layer, Positive, Size, weight_and_bias
from singa_py.nn.scope import Scope

Margin = Annotated[int, Meta(ge=0, lt=2**31)]
# One number, or (down, across). Not tuple[Size, Size]: in a union with Size that crashes msgspec.
Sizes = Size | Annotated[tuple[Size, ...], Meta(min_length=2, max_length=2)]
Margins = Margin | Annotated[tuple[Margin, ...], Meta(min_length=2, max_length=2)]


class Conv2d(Layer, tag="conv2d", frozen=True):
    """Cross-correlation with `filters` learned windows."""

    filters: Size
    """The number of output channels."""
    kernel: Sizes
    """The window: one number, or `[height, width]`."""
    stride: Sizes = 1
    """The window's step, given like `kernel`."""
    padding: Margins = 0
    """Zeros on each side, given like `kernel`."""
    bias: bool = True
    """Whether to add a learned bias."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        shape = (self.filters, x.dim.shape[0], *pair(self.kernel))
        return graph.conv2d(x, *weight_and_bias(scope, shape, self.bias), self.stride, self.padding)


class _Pooling(Layer, frozen=True):
    kernel: Sizes
    """The window: one number, or `[height, width]`."""
    stride: Sizes | None = None
    """The window's step, given like `kernel` and by default equal to it."""
    padding: Margins = 0
    """On each side, given like `kernel` and at most half of it."""


class MaxPool2d(_Pooling, tag="max_pool2d", frozen=True):
    """Each window's largest value."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.max_pool2d(x, self.kernel, self.stride, self.padding)


class AvgPool2d(_Pooling, tag="avg_pool2d", frozen=True):
    """Each window's mean."""

    count_padding: bool = True
    """Whether padding counts as zeros, or is left out of the mean."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        means = graph.avg_pool2d(x, self.kernel, self.stride, self.padding)
        if self.count_padding or not any(pair(self.padding)):
            return means
        size, stride = pair(self.kernel), pair(self.stride or self.kernel)
        ratios = []
        for axis, padding in enumerate(pair(self.padding)):
            starts = np.arange(means.dim.shape[axis + 1]) * stride[axis] - padding
            inside = np.minimum(starts + size[axis], x.dim.shape[axis + 1]) - starts.clip(0)
            ratios.append(size[axis] / inside)
        factors = ratios[0][:, None] * ratios[1]
        return means * graph.current_graph().add_input(factors.shape, factors.ravel())


class LocalResponseNorm(Layer, tag="local_response_norm", frozen=True):
    """x / (k + alpha / size * sum(x * x)) ** beta, over a window of neighbouring channels."""

    size: Size
    """The channels in the centred window; odd."""
    alpha: Positive = 1e-4
    """Multiplies the mean square."""
    beta: Positive = 0.75
    """The exponent."""
    k: Positive = 1.0
    """Added before the power is taken."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return local_response_norm(x, self.size, self.alpha, self.beta, self.k)
