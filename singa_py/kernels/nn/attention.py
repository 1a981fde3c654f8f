"""What attention needs beyond plain products, on stacks (examples, heads, rows, columns).

When causal, row i of a matrix of scores ends at column i, and later columns are ignored. Zeroing
them is not enough: a later infinity times zero would reach an earlier position as NaN.
"""

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Ints, Vector, inline
from singa_py.kernels.lang.functions import exp
from singa_py.kernels.lang.simd import (
    add_lanes,
    fma,
    keep_first,
    load,
    load_lanes,
    splat,
    splat_lanes,
    store,
    sync_lanes,
)
from singa_py.kernels.matmul.tasks import MULTIPLY_ADDS_PER_FLOAT
from singa_py.kernels.runtime import Kernel, Program, ceil_div, require, split
from singa_py.kernels.runtime.strides import offsets, step

_BAND = 4  # rows of a product held in registers, as two vectors each
_SOFTMAX_COST = 8  # in floats touched, for sizing tasks


@inline
def _add_term(weight: float, b: Floats, count: int, sums: tuple[Vector, Vector]) -> Vector:
    low, high = load(b, count), load(b + WIDTH, count - WIDTH)
    return fma(weight, low, sums[0]), fma(weight, high, sums[1])


@inline
def _band(
    out: Floats, out_step: int, a: Floats, a_row_step: int, a_k_step: int, b: Floats, b_step: int,
    shared: int, last: int, causal: int, count: int,
) -> None:  # fmt: skip
    """Compute rows 0 to `last`, which all have `shared` terms. If causal, row i has i more."""
    a1, a2, a3 = a + min(1, last) * a_row_step, a + min(2, last) * a_row_step, a + last * a_row_step
    s0 = s1 = s2 = s3 = splat(0.0), splat(0.0)
    for k in range(shared):
        row, place = b + k * b_step, k * a_k_step
        s0, s1 = _add_term(a[place], row, count, s0), _add_term(a1[place], row, count, s1)
        s2, s3 = _add_term(a2[place], row, count, s2), _add_term(a3[place], row, count, s3)
    for i in range(last + 1):
        for k in range(shared, shared + i * causal):
            s0 = _add_term(a[i * a_row_step + k * a_k_step], b + k * b_step, count, s0)
        store(out + i * out_step, s0[0], count)
        store(out + (i * out_step + WIDTH), s0[1], count - WIDTH)
        s0, s1, s2 = s1, s2, s3


@Kernel
def _mix(
    task: int, share: int, matrices: int, time: int, columns: int, causal: int,
    out: Floats, out_starts: Ints, out_step: int, a: Floats, a_starts: Ints, a_row_step: int,
    b: Floats, b_starts: Ints, b_step: int, a_k_step: int,
) -> None:  # fmt: skip
    bands = (time + _BAND - 1) // _BAND
    for item in range(task * share, min(matrices * bands, (task + 1) * share)):
        matrix, i = item // bands, item % bands * _BAND
        for j in range(0, columns, 2 * WIDTH):
            _band(
                out + (out_starts[matrix] + i * out_step + j), out_step,
                a + (a_starts[matrix] + i * a_row_step), a_row_step, a_k_step,
                b + (b_starts[matrix] + j), b_step,
                i + 1 if causal else time, min(_BAND, time - i) - 1, causal, columns - j,
            )  # fmt: skip


def mix(
    program: Program, out: np.ndarray, weights: np.ndarray, x: np.ndarray, causal: bool
) -> None:
    """out = weights @ x: an element is one chain of fused multiply-adds over the row, from +0."""
    *stack, time, columns = x.shape
    fits = out.shape == x.shape and weights.shape == (*stack, time, time)
    require(fits and step(out, -1) == step(x, -1) == 1, "mix", out, weights, x)
    matrices, work = x.size // (time * columns), _BAND * time * columns // MULTIPLY_ADDS_PER_FLOAT
    tasks, share = split(matrices * ceil_div(time, _BAND), work)
    arrays = [part for y in (out, weights, x) for part in (y, offsets(y, slice(-2)), step(y, -2))]
    program.call(_mix, tasks, share, matrices, time, columns, causal, *arrays, step(weights, -1))


def mix_transposed(
    program: Program, out: np.ndarray, weights: np.ndarray, x: np.ndarray, causal: bool
) -> None:
    """out = weights.T @ x, with chains that run up the columns of `weights` from the last row."""
    flipped = weights.swapaxes(-1, -2)[..., ::-1, ::-1]  # which makes it lower triangular again
    mix(program, out[..., ::-1, :], flipped, x[..., ::-1, :], causal)


@Kernel
def _softmax(
    task: int, share: int, rows: int, time: int, causal: int, scale: float, x: Floats, starts: Ints
) -> None:
    for number in range(task * share, min(rows, (task + 1) * share)):
        row, count = x + starts[number], number % time + 1 if causal else time
        largest, lanes = row[0], splat_lanes(0.0)
        for j in range(1, count):
            largest = row[j] if row[j] > largest else largest
        sync_lanes()
        for j in range(0, count, LANES):
            powers = keep_first(exp((load_lanes(row + j, time - j) - largest) * scale), count - j)
            store(row + j, powers, time - j)
            lanes = lanes + powers
        total = add_lanes(lanes)
        for j in range(0, count, LANES):
            store(row + j, load_lanes(row + j, time - j) / total, time - j)


@Kernel
def _softmax_gradient(
    task: int, share: int, rows: int, time: int, causal: int, scale: float, x: Floats, starts: Ints,
    weights: Floats,
) -> None:  # fmt: skip
    for number in range(task * share, min(rows, (task + 1) * share)):
        row, weight, lanes = x + starts[number], weights + starts[number], splat_lanes(0.0)
        count = number % time + 1 if causal else time
        for j in range(0, count, LANES):
            terms = load_lanes(row + j, time - j) * load_lanes(weight + j, time - j)
            lanes = lanes + keep_first(terms, count - j)
        total = add_lanes(lanes)
        for j in range(0, count, LANES):
            centred = load_lanes(row + j, time - j) - total
            store(row + j, centred * load_lanes(weight + j, time - j) * scale, time - j)


def _each_row(
    program: Program, kernel: Kernel, scale: float, causal: bool, x: np.ndarray, *others: np.ndarray
) -> None:
    time, starts = x.shape[-1], offsets(x, slice(-1))
    alike = all((y.shape, y.strides) == (x.shape, x.strides) for y in others)
    require(alike and x.shape[-2] == time and step(x, -1) == 1, kernel.name, x, *others)
    tasks, share = split(len(starts), _SOFTMAX_COST * time)
    program.call(kernel, tasks, share, len(starts), time, causal, scale, x, starts, *others)


def weigh(program: Program, scores: np.ndarray, scale: float, causal: bool) -> None:
    """Replace each row by its softmax, exp((row - max) * scale) / sum. The sum is in lanes."""
    _each_row(program, _softmax, scale, causal, scores)


def weigh_gradient(
    program: Program, gradient: np.ndarray, weights: np.ndarray, scale: float, causal: bool
) -> None:
    """Replace the weights' gradient g by the scores': (g - sum(g * weights)) * weights * scale."""
    _each_row(program, _softmax_gradient, scale, causal, gradient, weights)
