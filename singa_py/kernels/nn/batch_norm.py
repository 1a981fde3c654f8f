"""Normalising each column of a matrix (rows, channels).

A sum down a column adds each block of 64 rows in order, from +0, and then the blocks in order.
"""

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Vector
from singa_py.kernels.lang.simd import fma, load, load_lanes, splat_lanes, sqrt, store
from singa_py.kernels.pointwise.elementwise import Elementwise, add, multiply, multiply_add
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split

_BLOCK = 64


@Elementwise
def inverse_deviation(variance: Vector, eps: Vector) -> Vector:
    return 1.0 / sqrt(variance + eps)


@Kernel
def _block_sums(
    task: int, share: int, blocks: int, grain: int, sums: Floats, products: Floats,
    rows: int, columns: int, a: Floats, b: Floats, a_centre: Floats, b_centre: Floats,
    b_scale: Floats,
) -> None:  # fmt: skip
    per_grain = (grain + _BLOCK - 1) // _BLOCK
    for block in range(task * share, min(blocks, (task + 1) * share)):
        start = block // per_grain * grain + block % per_grain * _BLOCK
        stop = min(rows, start + _BLOCK, (block // per_grain + 1) * grain)
        for j in range(0, columns, LANES):
            count, total, product = columns - j, splat_lanes(0.0), splat_lanes(0.0)
            a_zero, b_zero = load_lanes(a_centre + j, count), load_lanes(b_centre + j, count)
            scale = load_lanes(b_scale + j, count)
            for row in range(start, stop):
                left = load_lanes(a + (row * columns + j), count) - a_zero
                right = (load_lanes(b + (row * columns + j), count) - b_zero) * scale
                total, product = total + left, fma(left, right, product)
            store(sums + (block * columns + j), total, count)
            store(products + (block * columns + j), product, count)


@Kernel
def _affine(
    task: int, share: int, out: Floats, has_gradient: int, rows: int, columns: int,
    x: Floats, gradient: Floats, centre: Floats, slope: Floats, offset: Floats, gain: Floats,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        for j in range(0, columns, WIDTH):
            place, count = row * columns + j, columns - j
            centred = load(x + place, count) - load(centre + j, count)
            value = fma(centred, load(slope + j, count), load(offset + j, count))
            if has_gradient:
                value = (load(gradient + place, count) + value) * load(gain + j, count)
            store(out + place, value, count)


def _checked(a: np.ndarray, b: np.ndarray, *vectors: np.ndarray) -> tuple[np.ndarray | int, ...]:
    """Check the arrays, and return them as the last arguments of either kernel."""
    fits = a.shape == b.shape and all(vector.size == a.shape[1] for vector in vectors)
    require(fits and contiguous(a, b, *vectors), "batch_norm", a, b, *vectors)
    return *a.shape, a, b, *vectors


def _column_sums(
    program: Program,
    sums: np.ndarray,
    products: np.ndarray,
    grain: int,
    a: np.ndarray,
    *others: np.ndarray,
) -> None:
    """The column sums of d = a - a_centre and of d * (b - b_centre) * b_scale, for each grain."""
    per_grain, (whole, rest) = ceil_div(grain, _BLOCK), divmod(len(a), grain)
    blocks = whole * per_grain + ceil_div(rest, _BLOCK)
    parts = program.buffer(2, blocks, a.shape[1])
    tasks, share = split(blocks, 2 * min(grain, _BLOCK) * a.shape[1])
    program.call(_block_sums, tasks, share, blocks, grain, *parts, *_checked(a, *others))
    sum_grains(program, sums, parts[0], per_grain)
    sum_grains(program, products, parts[1], per_grain)


def column_moments(program: Program, x: np.ndarray) -> np.ndarray:
    """Each column's mean and biased variance, as (2, channels).

    Both come from deviations, so a large mean costs no precision. Deviations from the first row
    give a rough mean. Deviations from the rough mean give its error and the variance.
    """
    out, sums = program.buffer(2, x.shape[1]), program.buffer(2, 1, x.shape[1])
    ones, share = np.ones(x.shape[1], np.float32), 1 / len(x)
    _column_sums(program, sums[0], sums[1], len(x), x, x, x[0], x[0], ones)
    rough = multiply_add(program, sums[0, 0], share, x[0])
    _column_sums(program, sums[0], sums[1], len(x), x, x, rough, rough, ones)
    error, mean_square = multiply(program, sums[:, 0], share)
    add.into(program, out[0], rough, error)
    multiply_add.into(program, out[1], multiply(program, error, -1.0), error, mean_square)
    return out


def normalise_columns(
    program: Program, x: np.ndarray, mean: np.ndarray, gain: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """fma(x - mean, gain, bias)"""
    out = program.buffer(*x.shape)
    tasks, share = split(*x.shape)
    program.call(_affine, tasks, share, out, False, *_checked(x, x, mean, gain, bias, gain))
    return out


def parameter_gradients(
    program: Program,
    of_weight: np.ndarray,
    of_bias: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    grain: int,
) -> None:
    """Sums of gradient * ((x - mean) * scale) and of gradient, afresh for each `grain` of rows."""
    zeros = np.zeros(x.shape[1], np.float32)
    _column_sums(program, of_bias, of_weight, grain, gradient, x, zeros, mean, scale)


def column_gradient(
    program: Program,
    of_weight: np.ndarray,
    of_bias: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    gain: np.ndarray,
) -> np.ndarray:
    """The gradient of `x` in training, from the gradients of weight and bias over its n rows.

    It is (gradient + fma(x - mean, of_weight * (-1 / n) * scale, of_bias * (-1 / n))) * gain.
    """
    slope = multiply(program, multiply(program, of_weight, -1 / len(x)), scale)
    offset, out = multiply(program, of_bias, -1 / len(x)), program.buffer(*x.shape)
    tasks, share = split(len(x), 2 * x.shape[1])
    program.call(
        _affine, tasks, share, out, True, *_checked(x, gradient, mean, slope, offset, gain)
    )
    return out
