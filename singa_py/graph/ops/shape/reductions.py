"""Sums, means and extremes within an example, and sums and means over a batch."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from singa_py.graph.op import Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import checked_axes, dim_of
from singa_py.graph.ops.pointwise.arithmetic import div, mul
from singa_py.graph.ops.shape.sequences import TokenCounts
from singa_py.kernels.indexing.picks import add_picked, first_largest, pick
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import sum_axes, sum_grains

Axes = int | Sequence[int] | None


@dataclass(frozen=True)
class Reduction(Op):
    axes: tuple[int, ...]
    """Ascending, and counted in an array whose axis 0 is the batch."""
    keepdims: bool

    @classmethod
    def over(cls, name: str, x: Expression, axis: Axes, keepdims: bool) -> Self:
        if isinstance(axis, (int, np.integer)):
            axis = (int(axis),)
        elif axis is not None:
            axis = tuple(map(operator.index, axis))
        return cls._of(name, dim_of(x), axis, bool(keepdims))

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def _of(cls, name: str, dim: Dim, axes: tuple[int, ...] | None, keepdims: bool) -> Self:
        checked = range(len(dim.shape)) if axes is None else checked_axes(name, dim, axes)
        return cls(tuple(sorted(axis + 1 for axis in checked)), keepdims)

    def shape(self, shape: Shape, keepdims: bool) -> Shape:
        sizes = enumerate(shape, start=1)
        if keepdims:
            return tuple(1 if axis in self.axes else size for axis, size in sizes)
        return tuple(size for axis, size in sizes if axis not in self.axes) or (1,)

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(self.shape(inputs[0].shape, self.keepdims), inputs[0].batch)


class _Sum(Reduction):
    name = "sum"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        (x,) = inputs
        out = sum_axes(program, x, self.axes)
        return Result(out.reshape(-1, *self.shape(x.shape[1:], self.keepdims)))

    def backward(self, back: Backward) -> Gradients:
        (x,) = back.inputs
        gradient = back.gradient.reshape(-1, *self.shape(x.shape[1:], keepdims=True), copy=False)
        return [np.broadcast_to(gradient, x.shape)]


class Max(Reduction):
    name = "max"

    def _axes_last(self, x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, self.axes, range(-len(self.axes), 0))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        (x,) = inputs
        out = program.buffer(len(x), *self.shape(x.shape[1:], self.keepdims))
        rows = row_major(program, self._axes_last(x)).reshape(out.size, -1)
        winners = first_largest(program, rows)
        pick(program, out.reshape(-1), rows[:, None, :, None], winners)
        return Result(out, (winners,))

    def backward(self, back: Backward) -> Gradients:
        program, (winners,) = back.program, back.saved
        out = program.buffer(*self._axes_last(back.inputs[0]).shape)
        gradient = row_major(program, back.gradient).reshape(-1)
        add_picked(program, out.reshape(len(winners), 1, -1, 1), gradient, winners)
        return [np.moveaxis(out, range(-len(self.axes), 0), self.axes)]


@dataclass(frozen=True)
class _SumBatch(Op):
    name = "sum_batch"
    crosses_examples = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(inputs[0].shape)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        (x,) = inputs
        out = program.buffer(1, *x.shape[1:])
        sum_grains(program, out, row_major(program, x), len(x))
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        return [np.broadcast_to(back.gradient, back.inputs[0].shape)]


def sum(x: Expression, axis: Axes = None, keepdims: bool = False) -> Expression:
    """The sum over one, several or all of an example's axes. With none left, the shape is (1,)."""
    return apply(_Sum.over("sum", x, axis, keepdims), x)


def mean(x: Expression, axis: Axes = None, keepdims: bool = False) -> Expression:
    """`sum`, divided by the number of its terms."""
    op = _Sum.over("mean", x, axis, keepdims)
    total, lengths, shape = apply(op, x), x.dim.lengths, x.dim.of_tokens.shape
    terms = math.prod(shape[axis - 1] for axis in op.axes)
    if lengths is None or op.axes[0] != 1:
        return div(total, terms)
    counts = apply(TokenCounts(lengths), x)
    return div(total, counts if terms == 1 else counts * terms)


def max(x: Expression, axis: Axes = None, keepdims: bool = False) -> Expression:
    """The largest element over axes, as for `sum`. In a tie the first gets the gradient."""
    return apply(Max.over("max", x, axis, keepdims), x)


def min(x: Expression, axis: Axes = None, keepdims: bool = False) -> Expression:
    """The smallest element over axes, as for `max`."""
    negated = mul(x, -1.0)
    return mul(apply(Max.over("min", negated, axis, keepdims), negated), -1.0)


def sum_batch(x: Expression) -> Expression:
    """The sum of the examples, in order."""
    return apply(_SumBatch(), x)


def mean_batch(x: Expression) -> Expression:
    """`sum_batch`, divided by the number of examples."""
    return div(sum_batch(x), x.dim.batch)
