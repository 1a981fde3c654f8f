"""NumPy's matmul of each example, in as few and as large products as broadcasting allows.

Both operands are seen as (batch, *leading, rows, k), so the right one is transposed. Where only
one operand varies along the batch or a leading axis, that axis is folded into its rows. So one
product applies a shared matrix to all examples, and a broadcast operand's gradient is one chain
over all its uses: by example within a grain, then by leading axes, then by row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.graph.op import Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.kernels.matmul.product import batched_product, grain_product, product
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.runtime.strides import step

_AxisGroups = Sequence[list[int]]
"""For each axis of a folded array, the axes that it is made of."""


class _Axes(NamedTuple):
    """The batch and leading axes, by whether both operands have them, or one alone."""

    both: list[int]
    left: list[int]
    right: list[int]

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray) -> "_Axes":
        axes = cls([], [], [])
        for axis, (in_a, in_b) in enumerate(zip(a.shape[:-2], b.shape[:-2], strict=True)):
            (axes.both if in_a == in_b else axes.left if in_a > in_b else axes.right).append(axis)
        return axes

    def of_operand(self, position: int) -> _AxisGroups:
        own, others = (self.right, self.left) if position else (self.left, self.right)
        return [*self.both, *others], [*own, -2], [-1]  # it has size 1 along `others`

    def of_result(self) -> _AxisGroups:
        return self.both, [*self.left, -2], [*self.right, -1]


def _as_matrices(position: int, x: np.ndarray, rank: int) -> np.ndarray:
    """An operand as (batch, *leading, rows, k), with `rank` axes in all."""
    if position and x.ndim > 2:
        x = x.mT
    return x[:, *[None] * (rank - x.ndim)]


def _arranged(x: np.ndarray, groups: _AxisGroups) -> np.ndarray:
    return x.transpose([axis for group in groups for axis in group])


def _sizes(x: np.ndarray, groups: _AxisGroups) -> list[int]:
    return [math.prod(x.shape[axis] for axis in group) for group in groups]


def _folded_view(x: np.ndarray, groups: _AxisGroups) -> np.ndarray | None:
    """`x` folded into matrices with contiguous rows or columns, or None if that needs a copy."""
    try:
        folded = _arranged(x, groups).reshape(_sizes(x, groups), copy=False)
    except ValueError:
        return None
    return folded if 1 in (step(folded, -1), step(folded, -2)) else None


def _folded(program: Program, x: np.ndarray, groups: _AxisGroups) -> np.ndarray:
    if (view := _folded_view(x, groups)) is not None:
        return view
    return row_major(program, _arranged(x, groups)).reshape(_sizes(x, groups))


def _folded_operands(program: Program, axes: _Axes, *operands: np.ndarray) -> list[np.ndarray]:
    return [_folded(program, x, axes.of_operand(i)) for i, x in enumerate(operands)]


def _unfolded(folded: np.ndarray, groups: _AxisGroups, shape: Sequence[int]) -> np.ndarray:
    order = [axis % len(shape) for group in groups for axis in group]
    split = folded.reshape([shape[axis] for axis in order], copy=False)
    return split.transpose([order.index(axis) for axis in range(len(order))])


def _multiply(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, grain: int | None = None
) -> None:
    """out[i] = a[i] @ b[i]. With a `grain` of k, `out` is as for `grain_product`, by i."""
    if step(out, -1) != 1 or (out.shape[-1] == 1 and step(out, -2) == 1):
        # The kernel's vectors lie along a row of the result. The transpose has the same bits.
        out, a, b = out.mT, b.mT, a.mT
    if grain:
        for i in range(len(a)):
            grain_product(program, out[:, i], a[i], b[i], grain)
    elif len(out) == 1:
        product(program, out[0], a[0], b[0])
    else:
        batched_product(program, out, a, b)


class Matmul(Op):
    name = "matmul"
    postpones_shared_gradients = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (a, _), (b, _) = inputs
        if a[-1] != b[-2:][0]:
            raise self.misfit(inputs, f"it needs {a[-1]} rows on the right")
        leading = a[:-2] if len(b) < 3 else broadcast_shapes([a[:-2], b[:-2]])
        if leading is None:
            raise self.misfit(inputs, "the sizes of leading axes must be equal, or 1")
        shape = (*leading, *a[-2:-1], *b[1:][-1:])
        return Dim(shape or (1,), self.common_batch(inputs))

    def _matrices(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, Shape]:
        """The operands, and the shape of the result, with no axis left out for a vector."""
        rank = max(3, *(x.ndim for x in inputs))
        a, b = (_as_matrices(position, x, rank) for position, x in enumerate(inputs))
        return a, b, (*map(max, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        a, b, full_shape = self._matrices(inputs)
        axes = _Axes.of(a, b)
        a, b = _folded_operands(program, axes, a, b)
        (count, rows, _), columns = a.shape, b.shape[1]
        if 0 in axes.right:  # keep each example's elements together
            out = program.buffer(count, columns, rows).mT
        else:
            out = program.buffer(count, rows, columns)
        _multiply(program, out, a, b.mT)
        shape, batch = self.dim([Dim(x.shape[1:], len(x)) for x in inputs])
        value = _unfolded(out, axes.of_result(), full_shape).reshape(batch, *shape, copy=False)
        return Result(value, (a, b))

    def backward(self, back: Backward) -> Gradients:
        a, b, full_shape = self._matrices(back.inputs)
        axes = _Axes.of(a, b)
        gradient = back.gradient.reshape(full_shape, copy=False)
        gradient = _folded(back.program, gradient, axes.of_result())
        left, right = back.saved or _folded_operands(back.program, axes, a, b)
        factors = (gradient, right), (gradient.mT, left)
        return [
            _operand_gradient(back, i, axes, a.ndim, *factors[i]) if wanted else None
            for i, wanted in enumerate(back.wanted)
        ]


def _operand_gradient(
    back: Backward, position: int, axes: _Axes, rank: int, gradient: np.ndarray, other: np.ndarray
) -> np.ndarray:
    program, out, examples = back.program, back.buffer(position), len(back.value)
    target, groups, grain = _as_matrices(position, out, rank), axes.of_operand(position), None
    if len(back.inputs[position]) < examples:
        # Axis 0 of `out` then counts grains, and the examples are outermost along k.
        groups = [[0], [axis for axis in groups[0] if axis != 0], *groups[1:]]
        grain = back.grain * other.shape[1] // examples
    direct = _folded_view(target, groups)
    if direct is not None and (direct.flags.c_contiguous or direct.mT.flags.c_contiguous):
        _multiply(program, direct, gradient, other, grain)
    else:
        scratch = program.buffer(*_arranged(target, groups).shape)
        _multiply(program, scratch.reshape(_sizes(target, groups)), gradient, other, grain)
        copy(program, _arranged(target, groups), scratch)
    return out


_MATMUL = Matmul()


def matmul(a: Expression, b: Expression) -> Expression:
    """`a @ b` for each example, by NumPy's rules for vectors and for leading axes."""
    return apply(_MATMUL, a, b)
