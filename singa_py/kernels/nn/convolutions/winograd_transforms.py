"""The five transforms of Winograd's F(m x m, 3 x 3), from Lavin and Gray, arXiv 1509.09308.

A tile of m x m outputs is A' [(G g G') * (B' d B)] A, where g is a filter, d the m + 2 squared
pixels under the tile, and * multiplies element by element. Each of those elements is a *point*.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang import WIDTH, Floats, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import F32, I64, emit_fma, emit_load, emit_store
from singa_py.kernels.lang.simd import intrinsic, stack_floats
from singa_py.kernels.nn.windows import Pair

SMALL, LARGE = 3, 4
"""The sides of a tile."""
MOST_POINTS = (LARGE + 2) ** 2
SQUARE_FLOATS = MOST_POINTS * WIDTH

# The polynomials are evaluated here, and at infinity. These values round less than the usual
# 0, 1, -1, 2 and -2, and their powers are exact in float32.
_ROOTS = {SMALL: (0, 3 / 4, -3 / 4, 2), LARGE: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}

Matrix = tuple[tuple[float, ...], ...]
Bounds = tuple[int, int, int, int]
"""The start and stop of a square's rows, and of its columns."""


class Matrices(NamedTuple):
    """Each is applied to a square's columns, and then to its rows."""

    of_pixels: Matrix
    """B', from pixels to points."""
    of_filter: Matrix
    """G, from a filter's taps to points."""
    to_outputs: Matrix
    """A', from points to a tile of outputs."""
    of_gradient: Matrix
    """A, from the gradient of a tile to points."""
    to_filter: Matrix
    """G', from points to the gradient of a filter."""


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the product of all x - root, from the constant term up."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [shifted - root * same for shifted, same in pairs]
    return coefficients


def _rounded(rows: Any) -> Matrix:
    return tuple(tuple(float(np.float32(float(x))) for x in row) for row in rows)


@functools.cache
def matrices(side: int) -> Matrices:
    """By Lagrange's interpolation, in exact fractions."""
    roots = [Fraction(x) for x in _ROOTS[side]]
    of_pixels, of_filter, of_gradient = [], [], []
    for root in roots:
        basis = _polynomial([x for x in roots if x != root])
        at_root = sum(x * root**power for power, x in enumerate(basis))
        of_pixels.append([*basis, Fraction(0)])
        of_filter.append([root**power / at_root for power in range(3)])
        of_gradient.append([root**power for power in range(side)])
    of_pixels.append(_polynomial(roots))
    of_filter.append([Fraction(power == 2) for power in range(3)])
    of_gradient.append([Fraction(power == side - 1) for power in range(side)])
    to_outputs, to_filter = zip(*of_gradient, strict=True), zip(*of_filter, strict=True)
    return Matrices(*map(_rounded, (of_pixels, of_filter, to_outputs, of_gradient, to_filter)))


def terms(row: tuple[float, ...]) -> list[tuple[int, float]]:
    """The places and factors of a row's sum, in order: a product, and then fused multiply-adds."""
    return [(place, factor) for place, factor in reversed(list(enumerate(row))) if factor]


def _line(matrix: Matrix) -> Callable[..., None]:
    @intrinsic(lambda out, *_: types.void(out, types.int64, out, *[types.int64] * 3))
    def transform(
        builder: Any, out: Any, out_step: Any, x: Any, x_step: Any, first: Any, stop: Any
    ) -> None:
        """out = matrix @ x, for lines of vectors. Those of `x` outside first..stop count as +0."""
        vector, values = ir.VectorType(F32, WIDTH), []
        for i in map(I64, range(len(matrix[0]))):
            is_inside = builder.and_(
                builder.icmp_signed("<=", first, i), builder.icmp_signed("<", i, stop)
            )
            outside = builder.block
            with builder.if_then(is_inside, likely=True):
                inside = builder.block
                loaded = emit_load(builder, builder.gep(x, [builder.mul(x_step, i)]))
            values.append(builder.phi(vector))
            values[-1].add_incoming(vector(None), outside)
            values[-1].add_incoming(loaded, inside)
        for i, row in enumerate(matrix):
            (place, factor), *others = terms(row)
            total = builder.fmul(vector(factor), values[place])
            for place, factor in others:
                total = emit_fma(builder, vector(factor), values[place], total)
            emit_store(builder, builder.gep(out, [builder.mul(out_step, I64(i))]), total)

    return transform


def _square(matrix: Matrix) -> Callable[..., None]:
    line, size, given = _line(matrix), len(matrix), len(matrix[0])

    @inline
    def transform(out: Floats, out_steps: Pair, x: Floats, steps: Pair, inside: Bounds) -> None:
        half_done, (top, bottom, left, right) = stack_floats(SQUARE_FLOATS), inside
        for j in range(given):
            stop = bottom if left <= j < right else top
            line(half_done + j * WIDTH, given * WIDTH, x + j * steps[1], steps[0], top, stop)
        for i in range(size):
            row = half_done + i * given * WIDTH
            line(out + i * out_steps[0], out_steps[1], row, WIDTH, 0, given)

    return transform


def _of_either_side(name: str) -> Callable[..., None]:
    small, large = (_square(getattr(matrices(side), name)) for side in (SMALL, LARGE))

    @inline
    def transform(
        side: int, out: Floats, out_steps: Pair, x: Floats, steps: Pair, inside: Bounds
    ) -> None:
        """Transform a square of vectors. Steps are those between its rows, and between its columns.

        Only the part `inside` is read, and the other vectors count as +0.
        """
        if side == LARGE:
            large(out, out_steps, x, steps, inside)
        else:
            small(out, out_steps, x, steps, inside)

    return transform


WHOLE = 0, LARGE + 2, 0, LARGE + 2
"""The `inside` of a square that is read whole."""

of_pixels, of_filter, to_outputs, of_gradient, to_filter = map(_of_either_side, Matrices._fields)
