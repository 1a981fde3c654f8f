"""Ops on (channels, height, width) examples, which are kept channels-last in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import WeightProduct
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.nn import convolution, pooling
from singa_py.kernels.nn.convolution import Pair, Window
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.elementwise import add, divide, multiply, multiply_add, power
from singa_py.kernels.pointwise.sums import sum_grains

_Sizes = int | Sequence[int]
"""One number, or (down, across)."""


def channels_last(program: Program, x: np.ndarray) -> np.ndarray:
    return row_major(program, x.transpose(0, 2, 3, 1))


def channels_first(x: np.ndarray) -> np.ndarray:
    return x.transpose(0, 3, 1, 2)


def pair(size: _Sizes) -> Pair:
    down, across = size if isinstance(size, Sequence) else (size, size)
    return down, across


@dataclass(frozen=True)
class _Sliding(Op):
    window: Window

    def positions(self, inputs: Sequence[Dim]) -> Pair:
        size, stride, padding = self.window
        if len(inputs[0].shape) != 3:
            raise self.misfit(inputs[:1], "it needs examples of (channels, height, width)")
        if min(*size, *stride) < 1 or min(padding) < 0:
            raise self.misfit(inputs[:1], "kernel and stride start at 1, and padding at 0")
        positions = self.window.positions(*inputs[0].shape[1:])
        if min(positions) < 1:
            raise self.misfit(
                inputs[:1],
                f"a kernel of {size} is larger than the padded (channels, height, width)",
            )
        return positions


@dataclass(frozen=True)
class Conv2d(_Sliding, WeightProduct):
    name = "conv2d"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (x, filters, *bias), positions = inputs, self.positions(inputs)
        if filters.shape[1] != x.shape[0] or filters.batch > 1:
            raise self.misfit(inputs, f"it needs one set of filters, of {x.shape[0]} channels")
        if bias and bias[0] != Dim(filters.shape[:1]):
            raise self.misfit(inputs, f"the bias must be one vector of {filters.shape[0]}")
        return Dim((filters.shape[0], *positions), x.batch)

    def operands(
        self, program: Program, inputs: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The padded images, the filters and the bias."""
        x, padding = inputs[0].transpose(0, 2, 3, 1), self.window.padding
        bias = row_major(program, inputs[2][0]) if len(inputs) > 2 else None
        return convolution.pad(program, x, padding, padding), inputs[1][0], bias

    def convolve(
        self, program: Program, padded: np.ndarray, filters: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        positions = self.window._replace(padding=(0, 0)).positions(*padded.shape[1:3])
        out, skip = program.buffer(len(padded), *positions, len(filters)), self.zeros_in_input
        convolution.convolve(program, out, padded, filters, self.window, bias, self.relu, skip)
        return out

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        padded, filters, bias = self.operands(program, inputs)
        return Result(channels_first(self.convolve(program, padded, filters, bias)), (padded,))

    @staticmethod
    def gradient_buffers(back: Backward) -> list[np.ndarray | None]:
        out = [back.buffer(i) if wanted else None for i, wanted in enumerate(back.wanted[1:], 1)]
        shape = back.inputs[0].transpose(0, 2, 3, 1).shape
        return [channels_first(back.program.buffer(*shape)) if back.wanted[0] else None, *out]

    def write_gradients(
        self, back: Backward, out: Gradients, gradient: np.ndarray, padded: np.ndarray
    ) -> None:
        """Write whole grains' gradients, from channels-last `gradient` and `padded` images."""
        program, filters, skip = back.program, back.inputs[1][0], self.zeros_in_gradient
        if out[1] is not None:
            convolution.filter_gradient(
                program, out[1], padded, gradient, self.window, back.grain, skip
            )
        if len(out) > 2 and out[2] is not None:
            pixels = gradient.reshape(-1, len(filters))
            sum_grains(program, out[2], pixels, back.grain * len(pixels) // len(gradient))
        if out[0] is not None:
            images = out[0].transpose(0, 2, 3, 1)
            convolution.image_gradient(program, images, gradient, filters, self.window, skip)

    def backward(self, back: Backward) -> Gradients:
        out = self.gradient_buffers(back)
        with back.program.temporaries():
            gradient = channels_last(back.program, back.gradient)
            self.write_gradients(back, out, gradient, back.saved[0])
        return out


class _Pooling(_Sliding):
    def dim(self, inputs: Sequence[Dim]) -> Dim:
        positions, (size, _, padding) = self.positions(inputs), self.window
        if any(2 * pad > extent for pad, extent in zip(padding, size, strict=True)):
            raise self.misfit(inputs, f"a padding of {padding} is more than half the kernel")
        return Dim((inputs[0].shape[0], *positions), inputs[0].batch)

    def new_images(self, program: Program, x: np.ndarray) -> np.ndarray:
        return program.buffer(len(x), *self.window.positions(*x.shape[1:3]), x.shape[3])


@dataclass(frozen=True)
class MaxPool2d(_Pooling):
    relu: bool = False
    """Whether it also applies a relu to its input, backward too. Only a plan sets it."""
    name = "max_pool2d"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = channels_last(program, inputs[0])
        out, winners = self.new_images(program, x), self.new_images(program, x)
        pooling.max_pool(program, out, winners, x, self.window, self.relu)
        return Result(channels_first(out), (x, winners))

    def backward(self, back: Backward) -> Gradients:
        program, (x, winners) = back.program, back.saved
        out, gradient = program.buffer(*x.shape), channels_last(program, back.gradient)
        pooling.max_pool_gradient(program, out, gradient, winners, self.window)
        return [channels_first(out)]


class _AvgPool2d(_Pooling):
    name = "avg_pool2d"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = channels_last(program, inputs[0])
        out = self.new_images(program, x)
        pooling.average_pool(program, out, x, self.window)
        return Result(channels_first(out), (x,))

    def backward(self, back: Backward) -> Gradients:
        program, (x,) = back.program, back.saved
        out, gradient = program.buffer(*x.shape), channels_last(program, back.gradient)
        pooling.average_pool_gradient(program, out, gradient, self.window)
        return [channels_first(out)]


def _pool_window(kernel: _Sizes, stride: _Sizes | None, padding: _Sizes) -> Window:
    return Window(pair(kernel), pair(kernel if stride is None else stride), pair(padding))


def conv2d(
    x: Expression,
    filters: Expression,
    bias: Expression | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
) -> Expression:
    """Cross-correlation with `filters` of shape (filters, channels, height, width)."""
    if len(filters.dim.shape) != 4:
        raise ValueError(f"conv2d of {x.dim} and {filters.dim}: the filters need four axes")
    window = Window(pair(filters.dim.shape[2:]), pair(stride), pair(padding))
    return apply(Conv2d(window), x, filters, *([] if bias is None else [bias]))


def max_pool2d(
    x: Expression, kernel: _Sizes, stride: _Sizes | None = None, padding: _Sizes = 0
) -> Expression:
    """The largest value of each window. The stride defaults to the kernel."""
    return apply(MaxPool2d(_pool_window(kernel, stride, padding)), x)


def avg_pool2d(
    x: Expression, kernel: _Sizes, stride: _Sizes | None = None, padding: _Sizes = 0
) -> Expression:
    """The mean of each window, in which padding counts as zeros. The stride defaults to the kernel.

    The pixels are added row by row, and then divided by the kernel's size.
    """
    return apply(_AvgPool2d(_pool_window(kernel, stride, padding)), x)


@dataclass(frozen=True)
class _LocalResponseNorm(Op):
    size: int
    alpha: float
    beta: float
    k: float
    name = "local_response_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if len(inputs[0].shape) != 3:
            raise self.misfit(inputs, "it needs examples of (channels, height, width)")
        if self.size % 2 == 0:
            raise self.misfit(inputs, f"a centred window needs an odd size, not {self.size}")
        return inputs[0]

    def _window_sums(self, program: Program, out: np.ndarray, x: np.ndarray) -> None:
        copy(program, out, x)
        for shift in range(1, min(self.size // 2 + 1, x.shape[3])):
            lower, upper = np.s_[..., :-shift], np.s_[..., shift:]
            add.into(program, out[upper], out[upper], x[lower])
            add.into(program, out[lower], out[lower], x[upper])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = channels_last(program, inputs[0])
        base, factor, out = (program.buffer(*x.shape) for _ in range(3))
        multiply.into(program, out, x, x)
        self._window_sums(program, base, out)
        multiply_add.into(program, base, base, self.alpha / self.size, self.k)
        power.into(program, factor, base, -self.beta)
        multiply.into(program, out, x, factor)
        return Result(channels_first(out), (x, base, factor))

    def backward(self, back: Backward) -> Gradients:
        program, (x, base, factor) = back.program, back.saved
        out = program.buffer(*x.shape)
        with program.temporaries():
            direct = multiply(program, channels_last(program, back.gradient), factor)
            shares = multiply(program, direct, x)
            divide.into(program, shares, shares, base)
            self._window_sums(program, out, shares)
            multiply.into(program, out, out, x)
            multiply_add.into(program, out, out, -2 * self.alpha * self.beta / self.size, direct)
        return [channels_first(out)]


def local_response_norm(
    x: Expression, size: int, alpha: float, beta: float, k: float
) -> Expression:
    """x * fma(sum(x * x), alpha / size, k) ** -beta, over a centred window of `size` channels.

    The sum starts at the channel itself and works outwards, the lower neighbour first.
    """
    return apply(_LocalResponseNorm(size, alpha, beta, k), x)
