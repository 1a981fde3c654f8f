"""Convolutions and transposed convolutions, of one axis or two."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from singa_py.graph.algorithms import allows_fast_algorithms
from singa_py.graph.op import Shape, WeightProduct
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.graph.ops.nn.images import (
    Sizes,
    Sliding,
    as_images,
    channels_first,
    channels_last,
    lengths_of,
    pair,
    per_axis,
    window_of,
)
from singa_py.graph.ops.shape.padding import pad
from singa_py.kernels.nn.convolutions import convolution, depthwise, winograd
from singa_py.kernels.nn.windows import Pair, Window
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import sum_grains


def _with_rows(filters: np.ndarray) -> np.ndarray:
    """A view (sets, F, C, KH, KW) of sets of filters, which may have one axis or two."""
    return filters if filters.ndim == 5 else filters[..., None, :]


@dataclass(frozen=True)
class _Filtering(Sliding):
    """Its inputs are the images, the filters and perhaps a bias."""

    groups: int

    def check(self, inputs: Sequence[Dim], channels_in: int, channels_out: int) -> None:
        x, filters, *bias = inputs
        if x.shape[0] % self.groups or filters.shape[0] % self.groups:
            reason = f"{x.shape[0]} channels and {filters.shape[0]} filters"
            raise self.misfit(inputs, f"{reason} cannot both be split into {self.groups} groups")
        if channels_in != x.shape[0] or filters.batch > 1:
            raise self.misfit(inputs, f"it needs one set of filters, of {self.fitting(x)}")
        if bias and bias[0] != Dim((channels_out,)):
            raise self.misfit(inputs, f"the bias must be one vector of {channels_out}")

    def fitting(self, x: Dim) -> str:
        """What filters for `x` must have."""
        return f"{x.shape[0] // self.groups} channels"

    def kernels(self, filters: np.ndarray) -> ModuleType:
        return depthwise if depthwise.suits(filters.shape, self.groups) else convolution

    @staticmethod
    def weights(
        program: Program, inputs: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The filters and the bias."""
        bias = row_major(program, inputs[2][0]) if len(inputs) > 2 else None
        return _with_rows(inputs[1])[0], bias

    @staticmethod
    def gradient_buffers(back: Backward) -> list[np.ndarray | None]:
        out = [back.buffer(i) if wanted else None for i, wanted in enumerate(back.wanted[1:], 1)]
        if not back.wanted[0]:
            return [None, *out]
        x = back.inputs[0]
        return [channels_first(back.program.buffer(*as_images(x).shape), x), *out]

    @staticmethod
    def write_bias_gradient(back: Backward, out: Gradients, gradient: np.ndarray) -> None:
        if len(out) > 2 and out[2] is not None:
            pixels = gradient.reshape(-1, gradient.shape[3])
            sum_grains(back.program, out[2], pixels, back.grain * len(pixels) // len(gradient))


@dataclass(frozen=True)
class Convolution(_Filtering, WeightProduct):
    is_winograd: bool = False

    def kernels(self, filters: np.ndarray) -> ModuleType:
        return winograd if self.is_winograd else super().kernels(filters)

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        positions, (filters, channels, *_) = self.positions(inputs), inputs[1].shape
        self.check(inputs, channels * self.groups, filters)
        return Dim((filters, *positions), inputs[0].batch)

    def operands(
        self, program: Program, inputs: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The images as the kernels read them, the filters and the bias."""
        x, (filters, bias) = as_images(inputs[0]), self.weights(program, inputs)
        return self.kernels(filters).prepare(program, x, self.window, self.groups), filters, bias

    def convolve(
        self,
        program: Program,
        out: np.ndarray,
        prepared: np.ndarray,
        filters: np.ndarray,
        bias: np.ndarray | None,
    ) -> None:
        options = bias, self.relu, self.zeros_in_input
        self.kernels(filters).convolve(program, out, prepared, filters, self.window, *options)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, (prepared, filters, bias) = inputs[0], self.operands(program, inputs)
        out = program.buffer(len(x), *self.window.positions(*pair(x.shape[2:])), len(filters))
        self.convolve(program, out, prepared, filters, bias)
        return Result(channels_first(out, x), (prepared,))

    def write_gradients(
        self, back: Backward, out: Gradients, gradient: np.ndarray, prepared: np.ndarray
    ) -> None:
        """Write whole grains' gradients, from a channels-last `gradient` and `prepared` images."""
        program, filters, skip = back.program, _with_rows(back.inputs[1])[0], self.zeros_in_gradient
        kernels, window = self.kernels(filters), self.window
        if out[1] is not None:
            sums, skips = _with_rows(out[1]), (skip, self.zeros_in_input)
            kernels.filter_gradient(program, sums, prepared, gradient, window, back.grain, *skips)
        self.write_bias_gradient(back, out, gradient)
        if out[0] is not None:
            images = as_images(out[0])
            kernels.image_gradient(program, images, gradient, filters, window, None, skip)

    def backward(self, back: Backward) -> Gradients:
        out = self.gradient_buffers(back)
        self.write_gradients(back, out, channels_last(back.program, back.gradient), back.saved[0])
        return out


@dataclass(frozen=True)
class _TransposedConvolution(_Filtering):
    """A convolution's three passes, with the images and their gradient in each other's place."""

    output_padding: Pair

    def fitting(self, x: Dim) -> str:
        return f"{x.shape[0]} along their first axis"

    def _lengths(self, lengths: Shape) -> Pair:
        window = self.window
        axes = pair(lengths), window.stride, window.padding, window.extent, self.output_padding
        height, width = (
            (length - 1) * stride - 2 * padding + extent + extra
            for length, stride, padding, extent, extra in zip(*axes, strict=True)
        )
        return height, width

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (x, filters, *_), window = inputs, self.window
        self.check(inputs, filters.shape[0], channels := filters.shape[1] * self.groups)
        limits = map(max, window.stride, window.dilation)
        if any(map(operator.ge, self.output_padding, limits)):
            raise self.misfit(inputs, "the output padding must be below the stride or the dilation")
        if min(lengths := self._lengths(x.shape[1:])) < 1:
            raise self.misfit(inputs, "the padding leaves nothing of the result")
        return Dim((channels, *lengths[1 - len(x.shape) :]), x.batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, (filters, bias) = channels_last(program, inputs[0]), self.weights(program, inputs)
        out = program.buffer(len(x), *self._lengths(x.shape[1:3]), filters.shape[1] * self.groups)
        self.kernels(filters).image_gradient(program, out, x, filters, self.window, bias)
        return Result(channels_first(out, inputs[0]), (x,))

    def backward(self, back: Backward) -> Gradients:
        program, (x,), filters = back.program, back.saved, _with_rows(back.inputs[1])[0]
        out, kernels, window = self.gradient_buffers(back), self.kernels(filters), self.window
        gradient = channels_last(program, back.gradient)
        self.write_bias_gradient(back, out, gradient)
        prepared = kernels.prepare(program, gradient, window, self.groups)
        if out[1] is not None:
            kernels.filter_gradient(program, _with_rows(out[1]), prepared, x, window, back.grain)
        if out[0] is not None:
            kernels.convolve(program, as_images(out[0]), prepared, filters, window)
        return out


def _window(
    op: str, axes: int, x: Expression, filters: Expression, groups: int, *sliding: Sizes
) -> Window:
    """Check the operands. `sliding` is the stride, the padding and the dilation."""
    lengths_of(op, x, axes)
    if len(shape := dim_of(filters).shape) != axes + 2:
        count = "four" if axes == 2 else "three"
        raise ValueError(f"{op} of {x.dim} and {filters.dim}: the filters need {count} axes")
    if operator.index(groups) < 1:
        raise ValueError(f"{op} of {x.dim}: it needs one or more groups, not {groups}")
    return window_of(op, axes, shape[2:], *sliding)


def convolve(
    axes: int,
    x: Expression,
    filters: Expression,
    bias: Expression | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    mode: str = "constant",
) -> Expression:
    """`mode` is that of `pad`."""
    name, given = f"conv{axes}d", 0 if padding in ("same", "valid") else padding
    if isinstance(given, str):
        raise ValueError(f'{name}: the padding must be numbers, "same" or "valid", not {given!r}')
    window = _window(name, axes, x, filters, groups, stride, given, dilation)
    before = after = window.padding
    if padding == "same":
        if window.stride != (1, 1):
            raise ValueError(f'{name}: padding "same" needs a stride of 1. Give it as a number')
        tall, wide = window.extent
        before, after = ((tall - 1) // 2, (wide - 1) // 2), (tall // 2, wide // 2)
    # The op itself adds only zeros, and as many on each side.
    own = before if mode == "constant" else (0, 0)
    rest = [side[axis] - own[axis] for axis in (1, 0)[:axes] for side in (before, after)]
    x, window = pad(x, rest, mode), window._replace(padding=own)
    may_be_winograd = allows_fast_algorithms() and axes == 2 and groups == 1
    is_winograd = may_be_winograd and winograd.suits(
        filters.dim.shape, window, window.positions(*x.dim.shape[1:])
    )
    op = Convolution(name, window, groups, is_winograd)
    return apply(op, x, filters, *([] if bias is None else [bias]))


def conv1d(
    x: Expression,
    filters: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expression:
    """`conv2d` for examples of (channels, length), and (filters, channels / groups, length)."""
    return convolve(1, x, filters, bias, stride, padding, dilation, groups)


def conv2d(
    x: Expression,
    filters: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expression:
    """Cross-correlation with `filters` of shape (filters, channels / groups, height, width).

    A `padding` of "same" keeps the size, with any odd row or column last. "valid" is 0.
    """
    return convolve(2, x, filters, bias, stride, padding, dilation, groups)


def convolve_transposed(
    axes: int,
    x: Expression,
    filters: Expression,
    bias: Expression | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Expression:
    name = f"conv_transpose{axes}d"
    window = _window(name, axes, x, filters, groups, stride, padding, dilation)
    extra = pair(per_axis(name, "output padding", output_padding, axes, least=0), 0)
    op = _TransposedConvolution(name, window, groups, extra)
    return apply(op, x, filters, *([] if bias is None else [bias]))


def conv_transpose1d(
    x: Expression,
    filters: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Expression:
    """`conv_transpose2d` for examples of (channels, length)."""
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(1, x, filters, bias, *options)


def conv_transpose2d(
    x: Expression,
    filters: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Expression:
    """What `conv2d` does to a gradient. `filters` is (channels, filters / groups, height, width).

    A length n becomes (n - 1) stride - 2 padding + (kernel - 1) dilation + output_padding + 1.
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(2, x, filters, bias, *options)
