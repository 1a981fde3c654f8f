"""Layers for examples of (channels, height, width), or of (channels, length)."""

import functools
import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.op import Shape
from singa_py.graph.ops.nn.convolutions import convolve, convolve_transposed
from singa_py.graph.ops.nn.images import lengths_of, local_response_norm, per_axis, pool
from singa_py.graph.ops.nn.resizing import adaptive_pool
from singa_py.nn.initial import Uniform
from singa_py.nn.layer import Layer, Positive, Size, weight_and_bias
from singa_py.nn.scope import Scope

Margin = Annotated[int, Meta(ge=0, lt=2**31)]
_Width = Annotated[int, Meta(gt=-(2**31), lt=2**31)]
_PAIR = Meta(min_length=2, max_length=2)
# One number, or (down, across). Not tuple[Size, Size]: in a union with Size that crashes msgspec.
Sizes = Size | Annotated[tuple[Size, ...], _PAIR]
Margins = Margin | Annotated[tuple[Margin, ...], _PAIR]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class _Spatial(Layer, frozen=True):
    _axes: ClassVar[int] = 2
    """How many axes follow the channels."""

    @property
    def _kind(self) -> str:
        return str(self.__struct_config__.tag)

    def _each(self, key: str, least: int = 1) -> Shape:
        return per_axis(self._kind, key, getattr(self, key), self._axes, least)


def reads_length(layer: Layer) -> bool:
    """Whether the layer takes only examples of (channels, length)."""
    if isinstance(layer, Upsample):
        return layer.mode == "linear"
    return isinstance(layer, _Spatial) and layer._axes == 1


class _Filtering(_Spatial, frozen=True):
    filters: Size
    """The number of output channels."""
    kernel: Sizes
    """The window: one number, or `[height, width]`."""

    def _channels(self, x: Expression, groups: int) -> int:
        lengths_of(self._kind, x, self._axes)
        channels = x.dim.shape[0]
        if groups < 1 or channels % groups or self.filters % groups:
            raise ValueError(
                f"{self._kind} of {x.dim}: `groups` must divide both the {channels} channels and "
                f"the {self.filters} filters, and {groups} does not"
            )
        return channels


class Conv2d(_Filtering, tag="conv2d", frozen=True):
    """Cross-correlation with `filters` learned windows."""

    stride: Sizes = 1
    """The window's step, given like `kernel`."""
    padding: Margins | Literal["same", "valid"] = 0
    """On each side, given like `kernel`. `"same"` keeps the size, and `"valid"` is 0."""
    bias: bool = True
    """Whether to add a learned bias."""
    dilation: Sizes = 1
    """The step between the window's taps, given like `kernel`."""
    groups: Size = 1
    """Splits the channels and the filters into this many separate convolutions. With a group for
    each channel, the layer is depthwise."""
    padding_mode: PaddingMode = "zeros"
    """What the padding holds. See `pad`."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        shape = self.filters, self._channels(x, self.groups) // self.groups, *self._each("kernel")
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        options = self.stride, self.padding, self.dilation, self.groups, mode
        weight, bias = weight_and_bias(scope, shape, self.bias)
        return convolve(self._axes, x, weight, bias, *options)


class Conv1d(Conv2d, tag="conv1d", frozen=True):
    """`conv2d` for examples of (channels, length)."""

    kernel: Size
    """The window's length."""
    stride: Size = 1
    """The window's step."""
    padding: Margin | Literal["same", "valid"] = 0
    """On each side. `"same"` keeps the length, and `"valid"` is 0."""
    dilation: Size = 1
    """The step between the window's taps."""
    _axes = 1


class ConvTranspose2d(_Filtering, tag="conv_transpose2d", frozen=True):
    """Spreads each pixel over a learned window. A length n becomes
    (n - 1) stride - 2 padding + (kernel - 1) dilation + output_padding + 1."""

    stride: Sizes = 1
    """The window's step in the result, given like `kernel`."""
    padding: Margins = 0
    """Cut from each side of the result, given like `kernel`."""
    bias: bool = True
    """Whether to add a learned bias."""
    dilation: Sizes = 1
    """The step between the window's taps, given like `kernel`."""
    groups: Size = 1
    """Splits the channels and the filters into this many separate convolutions."""
    output_padding: Margins = 0
    """Added to the end of the result, given like `kernel` and below the stride or the dilation."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        shape = self._channels(x, self.groups), self.filters // self.groups, *self._each("kernel")
        initial = Uniform(1 / math.sqrt(math.prod(shape[1:])))
        weight = scope.parameter("weight", shape, initial)
        bias = scope.parameter("bias", [self.filters], initial) if self.bias else None
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve_transposed(self._axes, x, weight, bias, *options)


class ConvTranspose1d(ConvTranspose2d, tag="conv_transpose1d", frozen=True):
    """`conv_transpose2d` for examples of (channels, length)."""

    kernel: Size
    """The window's length."""
    stride: Size = 1
    """The window's step in the result."""
    padding: Margin = 0
    """Cut from each side of the result."""
    dilation: Size = 1
    """The step between the window's taps."""
    output_padding: Margin = 0
    """Added to the end of the result; below the stride or the dilation."""
    _axes = 1


class _Pooling(_Spatial, frozen=True):
    kernel: Sizes
    """The window: one number, or `[height, width]`."""
    stride: Sizes | None = None
    """The window's step, given like `kernel` and by default equal to it."""
    padding: Margins = 0
    """On each side, given like `kernel` and at most half of it."""


class MaxPool2d(_Pooling, tag="max_pool2d", frozen=True):
    """Each window's largest value."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return pool("max", self._axes, x, self.kernel, self.stride, self.padding)


class MaxPool1d(MaxPool2d, tag="max_pool1d", frozen=True):
    """`max_pool2d` for examples of (channels, length)."""

    kernel: Size
    """The window's length."""
    stride: Size | None = None
    """The window's step, by default equal to `kernel`."""
    padding: Margin = 0
    """On each side, and at most half of `kernel`."""
    _axes = 1


class AvgPool2d(_Pooling, tag="avg_pool2d", frozen=True):
    """Each window's mean."""

    count_padding: bool = True
    """Whether padding counts as zeros, or is left out of the mean."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        means = pool("avg", self._axes, x, self.kernel, self.stride, self.padding)
        paddings = self._each("padding", least=0)
        if self.count_padding or not any(paddings):
            return means
        size, stride = self._each("kernel"), self._each("stride" if self.stride else "kernel")
        ratios = []
        for axis, padding in enumerate(paddings):
            starts = np.arange(means.dim.shape[axis + 1]) * stride[axis] - padding
            inside = np.minimum(starts + size[axis], x.dim.shape[axis + 1]) - starts.clip(0)
            ratios.append(size[axis] / inside)
        factors = functools.reduce(np.multiply.outer, ratios)
        return means * graph.current_graph().add_input(factors.shape, factors.ravel())


class AvgPool1d(AvgPool2d, tag="avg_pool1d", frozen=True):
    """`avg_pool2d` for examples of (channels, length)."""

    kernel: Size
    """The window's length."""
    stride: Size | None = None
    """The window's step, by default equal to `kernel`."""
    padding: Margin = 0
    """On each side, and at most half of `kernel`."""
    _axes = 1


class _AdaptivePooling(_Spatial, frozen=True):
    size: Sizes = 1
    """Of the result: one number, or `[height, width]`."""


class AdaptiveAvgPool2d(_AdaptivePooling, tag="adaptive_avg_pool2d", frozen=True):
    """The means of windows that cover the image, and give a result of this `size`."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return adaptive_pool("avg", self._axes, x, self.size)


class AdaptiveAvgPool1d(AdaptiveAvgPool2d, tag="adaptive_avg_pool1d", frozen=True):
    """`adaptive_avg_pool2d` for examples of (channels, length)."""

    size: Size = 1
    """The result's length."""
    _axes = 1


class AdaptiveMaxPool2d(_AdaptivePooling, tag="adaptive_max_pool2d", frozen=True):
    """The largest value in each window of `adaptive_avg_pool2d`."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return adaptive_pool("max", self._axes, x, self.size)


class AdaptiveMaxPool1d(AdaptiveMaxPool2d, tag="adaptive_max_pool1d", frozen=True):
    """`adaptive_max_pool2d` for examples of (channels, length)."""

    size: Size = 1
    """The result's length."""
    _axes = 1


class Upsample(Layer, tag="upsample", frozen=True):
    """Resizes the one or two axes after the channels, to a `size` or by a `scale_factor`."""

    size: Sizes | None = None
    """Of the result: one number, or `[height, width]`."""
    scale_factor: Positive | Annotated[tuple[Positive, ...], _PAIR] | None = None
    """Given like `size`. Its product with a length is rounded down."""
    mode: Literal["nearest", "linear", "bilinear"] = "nearest"
    """`"linear"` is for one axis, and `"bilinear"` for two."""
    align_corners: bool = False
    """In a linear mode, whether the centres of the corner pixels stay in place, and not their outer
    edges."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.upsample(x, self.size, self.scale_factor, self.mode, self.align_corners)


class Pad(Layer, tag="pad", frozen=True):
    """Adds borders."""

    padding: _Width | Annotated[tuple[_Width, ...], Meta(min_length=2)]
    """One width for every side of the axes after the channels, or the widths before and after each
    axis from the last one back: `[left, right, top, bottom]`. A negative constant padding cuts."""
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    """The borders hold `value`, mirror the example about its edge, repeat the edge, or wrap
    around."""
    value: float = 0.0
    """For constant padding."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        sides = 2 * max(1, len(x.dim.shape) - 1)
        padding = [self.padding] * sides if isinstance(self.padding, int) else self.padding
        return graph.pad(x, padding, self.mode, self.value)


class Transpose(Layer, tag="transpose", frozen=True):
    """Reorders an example's axes, as from a sequence's (time, features) to (channels, length)."""

    axes: Annotated[tuple[int, ...], Meta(min_length=1)] | None = None
    """For each axis of the result, the input's axis. By default they are reversed."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.transpose(x, self.axes)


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
