"""Ops on (channels, height, width) examples, which are kept channels-last in memory.

An example of (channels, length) counts as an image of one row.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.nn import pooling
from singa_py.kernels.nn.windows import Pair, Window
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.elementwise import add, divide, multiply, multiply_add, power

Sizes = int | Sequence[int]
"""One number, or one for each axis after the channels."""

_AXES = {1: "(channels, length)", 2: "(channels, height, width)"}


def as_images(x: np.ndarray) -> np.ndarray:
    """A view (N, H, W, C) of a batch of either kind of example."""
    return (x if x.ndim == 4 else x[:, :, None]).transpose(0, 2, 3, 1)


def channels_last(program: Program, x: np.ndarray) -> np.ndarray:
    return row_major(program, as_images(x))


def channels_first(images: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The inverse of `as_images`, with as many axes as `like`."""
    x = images.transpose(0, 3, 1, 2)
    return x if like.ndim == 4 else x[:, :, 0]


def lengths_of(op: str, x: Expression, axes: int) -> Shape:
    """The sizes of the axes after the channels. Raises unless there are that many `axes`."""
    dim = dim_of(x)
    if len(dim.shape) != axes + 1:
        raise ValueError(f"{op} of {dim}: it needs examples of {_AXES[axes]}")
    return dim.shape[1:]


def per_axis(op: str, what: str, sizes: Sizes, axes: int, least: int = 1) -> Shape:
    given = sizes if isinstance(sizes, Sequence) else [sizes] * axes
    if len(given) != axes or min(given) < least:
        wanted = f"a whole number from {least}, or one for each of the {axes} axes"
        raise ValueError(f"{op}: the {what} must be {wanted} after the channels, not {sizes!r}")
    return tuple(map(operator.index, given))


def pair(sizes: Sequence[int], height: int = 1) -> Pair:
    """(down, across). For a single axis, which lies across, `height` stands for the other."""
    down, across = (height, *sizes)[-2:]
    return down, across


def window_of(
    op: str, axes: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = 1
) -> Window:
    return Window(
        pair(per_axis(op, "kernel", kernel, axes)),
        pair(per_axis(op, "stride", stride, axes)),
        pair(per_axis(op, "padding", padding, axes, least=0), 0),
        pair(per_axis(op, "dilation", dilation, axes)),
    )


@dataclass(frozen=True)
class Sliding(Op):
    name: str
    window: Window

    def positions(self, inputs: Sequence[Dim]) -> Shape:
        axes = len(lengths := inputs[0].shape[1:])
        positions = self.window.positions(*pair(lengths))
        if min(positions) < 1:
            kind = "kernel" if self.window.dilation == (1, 1) else "dilated kernel"
            size = self.window.extent if axes == 2 else self.window.extent[1]
            raise self.misfit(
                inputs[:1], f"a {kind} of {size} is larger than the padded {_AXES[axes]}"
            )
        return positions[-axes:]


class _Pooling(Sliding):
    def dim(self, inputs: Sequence[Dim]) -> Dim:
        positions, size, padding = self.positions(inputs), self.window.size, self.window.padding
        if any(2 * pad > extent for pad, extent in zip(padding, size, strict=True)):
            shown = padding if len(positions) == 2 else padding[1]
            raise self.misfit(inputs, f"a padding of {shown} is more than half the kernel")
        return Dim((inputs[0].shape[0], *positions), inputs[0].batch)


def largest(
    program: Program, x: np.ndarray, positions: Pair, window: Window | None, relu: bool = False
) -> Result:
    """Max pooling. With no `window`, it is adaptive."""
    shape = len(x), *positions, x.shape[1]
    out, winners = program.buffer(*shape), program.buffer(*shape)
    pooling.max_pool(program, out, winners, channels_last(program, x), window, relu)
    return Result(channels_first(out, x), (winners,))


def largest_gradient(back: Backward, window: Window | None) -> np.ndarray:
    program, (x,), (winners,) = back.program, back.inputs, back.saved
    out, gradient = program.buffer(*as_images(x).shape), channels_last(program, back.gradient)
    pooling.max_pool_gradient(program, out, gradient, winners, window)
    return channels_first(out, x)


@dataclass(frozen=True)
class MaxPool(_Pooling):
    relu: bool = False
    """Whether it also applies a relu to its input, backward too. Only a plan sets it."""

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        positions = self.window.positions(*pair(inputs[0].shape[2:]))
        return largest(program, inputs[0], positions, self.window, self.relu)

    def backward(self, back: Backward) -> Gradients:
        return [largest_gradient(back, self.window)]


class _AvgPool(_Pooling):
    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = channels_last(program, inputs[0])
        out = program.buffer(len(x), *self.window.positions(*x.shape[1:3]), x.shape[3])
        pooling.average_pool(program, out, x, self.window)
        return Result(channels_first(out, inputs[0]))

    def backward(self, back: Backward) -> Gradients:
        program, (x,) = back.program, back.inputs
        out, gradient = program.buffer(*as_images(x).shape), channels_last(program, back.gradient)
        pooling.average_pool_gradient(program, out, gradient, self.window)
        return [channels_first(out, x)]


def pool(
    kind: str, axes: int, x: Expression, kernel: Sizes, stride: Sizes | None, padding: Sizes
) -> Expression:
    """`kind` is "max" or "avg"."""
    name = f"{kind}_pool{axes}d"
    lengths_of(name, x, axes)
    window = window_of(name, axes, kernel, kernel if stride is None else stride, padding)
    return apply((MaxPool if kind == "max" else _AvgPool)(name, window), x)


def max_pool1d(
    x: Expression, kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Expression:
    """`max_pool2d` for examples of (channels, length)."""
    return pool("max", 1, x, kernel, stride, padding)


def max_pool2d(
    x: Expression, kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Expression:
    """The largest value of each window. The stride defaults to the kernel."""
    return pool("max", 2, x, kernel, stride, padding)


def avg_pool1d(
    x: Expression, kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Expression:
    """`avg_pool2d` for examples of (channels, length)."""
    return pool("avg", 1, x, kernel, stride, padding)


def avg_pool2d(
    x: Expression, kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Expression:
    """The mean of each window, in which padding counts as zeros. The stride defaults to the kernel.

    The pixels are added row by row, and then divided by the kernel's size.
    """
    return pool("avg", 2, x, kernel, stride, padding)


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
        return Result(channels_first(out, inputs[0]), (x, base, factor))

    def backward(self, back: Backward) -> Gradients:
        program, (x, base, factor) = back.program, back.saved
        out = program.buffer(*x.shape)
        direct = multiply(program, channels_last(program, back.gradient), factor)
        shares = multiply(program, direct, x)
        divide.into(program, shares, shares, base)
        self._window_sums(program, out, shares)
        multiply.into(program, out, out, x)
        multiply_add.into(program, out, out, -2 * self.alpha * self.beta / self.size, direct)
        return [channels_first(out, back.value)]


def local_response_norm(
    x: Expression, size: int, alpha: float, beta: float, k: float
) -> Expression:
    """x * fma(sum(x * x), alpha / size, k) ** -beta, over a centred window of `size` channels.

    The sum starts at the channel itself and works outwards, the lower neighbour first.
    """
    return apply(_LocalResponseNorm(size, alpha, beta, k), x)
