"""Normalising each column of a matrix (rows, channels).

A sum down a column adds each block of 64 rows in order, from +0, and then the blocks in order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Vector, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import (
    fma,
    load,
    load_lanes,
    prefetch,
    select,
    splat,
    splat_lanes,
    sqrt,
    store,
)
from singa_py.kernels.pointwise.elementwise import Elementwise, add, multiply, multiply_add
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split

_BLOCK = 64


@Elementwise
def inverse_deviation(variance: Vector, eps: Vector) -> Vector:
    return 1.0 / sqrt(variance + eps)


# The value at which each activation stops rising. No value reaches NaN.
_CEILINGS = {"relu": np.array([math.nan], np.float32), "relu6": np.array([6], np.float32)}


class Normalisation(NamedTuple):
    """fma(x - mean, gain, bias) for each column, and then the activation if there is one.

    Backward computes the activation's argument again, which is quicker than reading its result.
    """

    x: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    """One over the deviation."""
    gain: np.ndarray
    """The weight times the scale."""
    bias: np.ndarray
    activation: str | None
    """Either "relu" or "relu6"."""


@inline
def _passed(gradient: Vector, argument: Vector, ceiling: Vector) -> Vector:
    """The gradient of an activation's argument."""
    return select((argument <= 0.0) | (argument >= ceiling), 0.0, gradient)


@Kernel
def _block_sums(
    task: int, share: int, blocks: int, grain: int, sums: Floats, products: Floats,
    rows: int, columns: int, a: Floats, b: Floats, a_centre: Floats, b_centre: Floats,
    b_scale: Floats, rectifies: int, gain: Floats, bias: Floats, ceiling: Floats,
) -> None:  # fmt: skip
    per_grain, top = (grain + _BLOCK - 1) // _BLOCK, splat_lanes(ceiling[0])
    for block in range(task * share, min(blocks, (task + 1) * share)):
        start = block // per_grain * grain + block % per_grain * _BLOCK
        stop = min(rows, start + _BLOCK, (block // per_grain + 1) * grain)
        # Walking down the columns hides from the CPU that the next block follows in memory.
        ahead = stop * columns
        for j in range(0, columns, LANES):
            count, total, product = columns - j, splat_lanes(0.0), splat_lanes(0.0)
            a_zero, b_zero = load_lanes(a_centre + j, count), load_lanes(b_centre + j, count)
            scale = load_lanes(b_scale + j, count)
            slope, offset = load_lanes(gain + j, count), load_lanes(bias + j, count)
            for row in range(start, stop):
                prefetch(a + ahead)
                prefetch(b + ahead)
                ahead += LANES
                left = load_lanes(a + (row * columns + j), count) - a_zero
                centred = load_lanes(b + (row * columns + j), count) - b_zero
                if rectifies:
                    left = _passed(left, fma(centred, slope, offset), top)
                total, product = total + left, fma(left, centred * scale, product)
            store(sums + (block * columns + j), total, count)
            store(products + (block * columns + j), product, count)


@Kernel
def _affine(
    task: int, share: int, out: Floats, rows: int, columns: int, x: Floats, mean: Floats,
    rectifies: int, gain: Floats, bias: Floats, ceiling: Floats,
) -> None:  # fmt: skip
    top = splat(ceiling[0])
    for row in range(task * share, min(rows, (task + 1) * share)):
        for j in range(0, columns, WIDTH):
            place, count = row * columns + j, columns - j
            centred = load(x + place, count) - load(mean + j, count)
            value = fma(centred, load(gain + j, count), load(bias + j, count))
            if rectifies:
                value = select(value >= top, top, relu(value))
            store(out + place, value, count)


@Kernel
def _affine_gradient(
    task: int, share: int, out: Floats, rows: int, columns: int, x: Floats, mean: Floats,
    gradient: Floats, from_batch: int, slope: Floats, offset: Floats,
    rectifies: int, gain: Floats, bias: Floats, ceiling: Floats,
) -> None:  # fmt: skip
    top = splat(ceiling[0])
    for row in range(task * share, min(rows, (task + 1) * share)):
        for j in range(0, columns, WIDTH):
            place, count = row * columns + j, columns - j
            centred = load(x + place, count) - load(mean + j, count)
            value, factor = load(gradient + place, count), load(gain + j, count)
            if rectifies:
                value = _passed(value, fma(centred, factor, load(bias + j, count)), top)
            if from_batch:
                value = value + fma(centred, load(slope + j, count), load(offset + j, count))
            store(out + place, value * factor, count)


def _check(matrices: Sequence[np.ndarray], vectors: Sequence[np.ndarray]) -> None:
    shape, arrays = matrices[0].shape, (*matrices, *vectors)
    fits = all(x.shape == shape for x in matrices) and all(x.size == shape[1] for x in vectors)
    require(fits and contiguous(*arrays), "batch_norm", *arrays)


def _last_arguments(norm: Normalisation) -> tuple[bool, np.ndarray, np.ndarray, np.ndarray]:
    """What each kernel needs to apply the activation."""
    _check([norm.x], [norm.mean, norm.scale, norm.gain, norm.bias])
    return norm.activation is not None, norm.gain, norm.bias, _CEILINGS[norm.activation or "relu"]


def _column_sums(
    program: Program,
    sums: np.ndarray,
    products: np.ndarray,
    grain: int,
    a: np.ndarray,
    centre: np.ndarray,
    norm: Normalisation,
) -> None:
    """The column sums of d = a - centre and of d * (x - mean) * scale, for each grain.

    With an activation, d is 0 wherever that is flat.
    """
    _check([a, norm.x], [centre])
    per_grain, (whole, rest) = ceil_div(grain, _BLOCK), divmod(len(a), grain)
    blocks = whole * per_grain + ceil_div(rest, _BLOCK)
    parts = program.buffer(2, blocks, a.shape[1])
    tasks, share = split(blocks, 2 * min(grain, _BLOCK) * a.shape[1])
    operands = *a.shape, a, norm.x, centre, norm.mean, norm.scale, *_last_arguments(norm)
    program.call(_block_sums, tasks, share, blocks, grain, *parts, *operands)
    sum_grains(program, sums, parts[0], per_grain)
    sum_grains(program, products, parts[1], per_grain)


def column_moments(program: Program, out: np.ndarray, x: np.ndarray) -> None:
    """Each column's mean and biased variance, into `out` (2, channels).

    Both come from deviations, so a large mean costs no precision. Deviations from the first row
    give a rough mean. Deviations from the rough mean give its error and the variance.
    """
    sums = program.buffer(2, 1, x.shape[1])
    ones, share = np.ones(x.shape[1], np.float32), 1 / len(x)

    def sum_deviations(centre: np.ndarray) -> None:
        centring = Normalisation(x, centre, ones, ones, ones, None)
        _column_sums(program, sums[0], sums[1], len(x), x, centre, centring)

    sum_deviations(x[0])
    rough = multiply_add(program, sums[0, 0], share, x[0])
    sum_deviations(rough)
    error, mean_square = multiply(program, sums[:, 0], share)
    add.into(program, out[0], rough, error)
    multiply_add.into(program, out[1], multiply(program, error, -1.0), error, mean_square)


def normalise_columns(program: Program, out: np.ndarray, norm: Normalisation) -> None:
    _check([x := norm.x, out], [])
    program.call(_affine, *split(*x.shape), out, *x.shape, x, norm.mean, *_last_arguments(norm))


def parameter_gradients(
    program: Program,
    of_weight: np.ndarray,
    of_bias: np.ndarray,
    gradient: np.ndarray,
    norm: Normalisation,
    grain: int,
) -> None:
    """Sums of gradient * ((x - mean) * scale) and of gradient, afresh for each `grain` of rows."""
    zeros = np.zeros(norm.x.shape[1], np.float32)
    _column_sums(program, of_bias, of_weight, grain, gradient, zeros, norm)


def column_gradient(
    program: Program,
    out: np.ndarray,
    gradient: np.ndarray,
    norm: Normalisation,
    sums: tuple[np.ndarray, np.ndarray] | None,
) -> None:
    """The gradient of `x`, which for constant moments is gradient * gain.

    If the moments are those of the n rows of `x`, `sums` are the gradients of weight and bias. It
    is then (gradient + fma(x - mean, of_weight * (-1 / n) * scale, of_bias * (-1 / n))) * gain.
    """
    x, slope, offset = norm.x, norm.gain, norm.gain
    if sums is not None:
        slope = multiply(program, multiply(program, sums[0], -1 / len(x)), norm.scale)
        offset = multiply(program, sums[1], -1 / len(x))
    _check([x, gradient, out], [slope, offset])
    tasks, share = split(len(x), 2 * x.shape[1])
    operands = x, norm.mean, gradient, sums is not None, slope, offset, *_last_arguments(norm)
    program.call(_affine_gradient, tasks, share, out, *x.shape, *operands)
