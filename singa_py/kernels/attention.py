"""Self-attention, a whole head at a time, so that its scores stay in the first-level cache.

When causal, row i of a matrix of scores ends at column i, and what lies beyond affects nothing.
Zeros there would not do: a later infinity times zero would reach an earlier position as NaN.
"""

import math

import numpy as np

from singa_py.kernels.compiler import Kernel
from singa_py.kernels.functions import exp
from singa_py.kernels.product import MULTIPLY_ADDS_PER_FLOAT, pack_panel, spaced_rows
from singa_py.kernels.program import Program, split
from singa_py.kernels.simd import (
    LANES,
    Floats,
    add_lanes,
    fma,
    inline,
    keep_first,
    load_lanes,
    load_panel,
    splat_lanes,
    splat_panel,
    store,
)
from singa_py.kernels.strides import contiguous, require, step
from singa_py.kernels.target import TILE_COLUMNS

_BAND = 4  # rows of a product held in registers


@inline
def _band(
    out: Floats, out_step: int, a: Floats, a_row_step: int, a_k_step: int, panel: Floats,
    shared: int, last: int, causal: int, count: int,
) -> None:  # fmt: skip
    """Rows 0 to `last`, which all have `shared` terms. If causal, row i has i more."""
    a1, a2, a3 = a + min(1, last) * a_row_step, a + min(2, last) * a_row_step, a + last * a_row_step
    s0 = s1 = s2 = s3 = splat_panel(0.0)
    for k in range(shared):
        row, place = load_panel(panel + k * TILE_COLUMNS, TILE_COLUMNS), k * a_k_step
        s0, s1 = fma(a[place], row, s0), fma(a1[place], row, s1)
        s2, s3 = fma(a2[place], row, s2), fma(a3[place], row, s3)
    for i in range(_BAND):
        store(out + i * out_step, s0, count)
        if i == last:
            break
        if causal:
            k = shared + i
            row, place = load_panel(panel + k * TILE_COLUMNS, TILE_COLUMNS), k * a_k_step
            s1, s2, s3 = fma(a1[place], row, s1), fma(a2[place], row, s2), fma(a3[place], row, s3)
        s0, s1, s2, a1, a2 = s1, s2, s3, a2, a3


@inline
def _score(
    out: Floats, out_step: int, a: Floats, a_step: int, b: Floats, b_step: int,
    panel: Floats, time: int, size: int, causal: int,
) -> None:  # fmt: skip
    """out (time, time) = a (time, size) @ b.T"""
    for j in range(0, time, TILE_COLUMNS):
        pack_panel(panel, b + j * b_step, 1, b_step, size, min(TILE_COLUMNS, time - j))
        for i in range(j if causal else 0, time, _BAND):
            last, target = min(_BAND, time - i) - 1, out + (i * out_step + j)
            _band(target, out_step, a + i * a_step, a_step, 1, panel, size, last, 0, time - j)


@inline
def _mix(
    out: Floats, out_step: int, weights: Floats, row_step: int, k_step: int, x: Floats, x_step: int,
    panel: Floats, time: int, size: int, causal: int,
) -> None:  # fmt: skip
    """out (time, size) = weights (time, time) @ x"""
    for j in range(0, size, TILE_COLUMNS):
        pack_panel(panel, x + j, x_step, 1, time, size - j)
        for i in range(0, time, _BAND):
            _band(
                out + (i * out_step + j), out_step, weights + i * row_step, row_step, k_step, panel,
                i + 1 if causal else time, min(_BAND, time - i) - 1, causal, size - j,
            )  # fmt: skip


@inline
def _mix_transposed(
    out: Floats, out_step: int, weights: Floats, row_step: int, x: Floats, x_step: int,
    panel: Floats, time: int, size: int, causal: int,
) -> None:  # fmt: skip
    """out = weights.T @ x. With time reversed, that is lower triangular again."""
    last = time - 1
    _mix(
        out + last * out_step, -out_step, weights + last * (row_step + 1), -1, -row_step,
        x + last * x_step, -x_step, panel, time, size, causal,
    )  # fmt: skip


@inline
def _weigh(scores: Floats, row_step: int, time: int, causal: int, scale: float) -> None:
    """Replace each row by exp((row - its largest) * scale), over the sum of those in lanes."""
    for i in range(time):
        row, count = scores + i * row_step, i + 1 if causal else time
        largest, lanes = row[0], splat_lanes(0.0)
        for j in range(1, count):
            largest = row[j] if row[j] > largest else largest
        for j in range(0, count, LANES):
            powers = keep_first(exp((load_lanes(row + j, time - j) - largest) * scale), count - j)
            store(row + j, powers, time - j)
            lanes = lanes + powers
        total = add_lanes(lanes)
        for j in range(0, count, LANES):
            store(row + j, load_lanes(row + j, time - j) / total, time - j)


@inline
def _weigh_gradient(
    gradient: Floats, weights: Floats, row_step: int, time: int, causal: int, scale: float
) -> None:
    """Replace the weights' gradient g by the scores': (g - sum(g * weights)) * weights * scale."""
    for i in range(time):
        row, weight, lanes = gradient + i * row_step, weights + i * row_step, splat_lanes(0.0)
        count = i + 1 if causal else time
        for j in range(0, count, LANES):
            terms = load_lanes(row + j, time - j) * load_lanes(weight + j, time - j)
            lanes = lanes + keep_first(terms, count - j)
        total = add_lanes(lanes)
        for j in range(0, count, LANES):
            centred = load_lanes(row + j, time - j) - total
            store(row + j, centred * load_lanes(weight + j, time - j) * scale, time - j)


@Kernel
def _forward(
    task: int, share: int, batch: int, heads: int, time: int, size: int, causal: int, scale: float,
    qkv: Floats, weights: Floats, row_step: int, panels: Floats, out: Floats,
) -> None:  # fmt: skip
    width, panel = heads * size, panels + task * max(time, size) * TILE_COLUMNS
    for item in range(task * share, min(batch * heads, (task + 1) * share)):
        example, column = item // heads * time * width, item % heads * size
        q, own, apart = qkv + (3 * example + column), weights + item * time * row_step, 3 * width
        _score(own, row_step, q, apart, q + width, apart, panel, time, size, causal)
        _weigh(own, row_step, time, causal, scale)
        mixed = out + (example + column)
        _mix(mixed, width, own, row_step, 1, q + 2 * width, apart, panel, time, size, causal)


@Kernel
def _backward(
    task: int, share: int, batch: int, heads: int, time: int, size: int, causal: int, scale: float,
    qkv: Floats, weights: Floats, row_step: int, panels: Floats, gradient: Floats, scratch: Floats,
    out: Floats,
) -> None:  # fmt: skip
    width, panel = heads * size, panels + task * max(time, size) * TILE_COLUMNS
    of_scores, apart = scratch + task * time * row_step, 3 * width
    for item in range(task * share, min(batch * heads, (task + 1) * share)):
        example, column = item // heads * time * width, item % heads * size
        q, of_q = qkv + (3 * example + column), out + (3 * example + column)
        own, of_mixed = weights + item * time * row_step, gradient + (example + column)
        sizes = panel, time, size, causal
        _mix_transposed(of_q + 2 * width, apart, own, row_step, of_mixed, width, *sizes)
        _score(of_scores, row_step, of_mixed, width, q + 2 * width, apart, *sizes)
        _weigh_gradient(of_scores, own, row_step, time, causal, scale)
        _mix(of_q, apart, of_scores, row_step, 1, q + width, apart, *sizes)
        _mix_transposed(of_q + width, apart, of_scores, row_step, q, apart, *sizes)


def _shared_arguments(
    program: Program, qkv: np.ndarray, weights: np.ndarray, causal: bool
) -> tuple[int, tuple[np.ndarray | int | float, ...]]:
    """The number of tasks, and the arguments that both kernels begin with."""
    (batch, time, columns), heads = qkv.shape, weights.shape[1]
    size = columns // (3 * heads)
    fits = columns == 3 * heads * size and weights.shape == (batch, heads, time, time)
    require(fits and contiguous(qkv) and step(weights, -1) == 1, "attention", qkv, weights)
    tasks, share = split(batch * heads, 2 * time * time * size // MULTIPLY_ADDS_PER_FLOAT)
    scale = 1 / math.sqrt(size)  # IEEE 754 fixes a square root's bits
    arrays = qkv, weights, _row_step(weights), program.buffer(tasks, max(time, size), TILE_COLUMNS)
    return tasks, (share, batch, heads, time, size, causal, scale, *arrays)


def _row_step(weights: np.ndarray) -> int:
    return step(weights.reshape(-1, weights.shape[-1], copy=False), 0)


def attend(
    program: Program, qkv: np.ndarray, heads: int, causal: bool
) -> tuple[np.ndarray, np.ndarray]:
    """(batch, time, 3 * width) to (batch, time, width); and weights (batch, heads, time, time)."""
    batch, time, columns = qkv.shape
    weights = spaced_rows(program, batch, heads, time, time)
    out = program.buffer(batch, time, columns // 3)
    tasks, shared = _shared_arguments(program, qkv, weights, causal)
    program.call(_forward, tasks, *shared, out)
    return out, weights


def attention_gradient(
    program: Program, gradient: np.ndarray, qkv: np.ndarray, weights: np.ndarray, causal: bool
) -> np.ndarray:
    """That of `qkv`, from that of the result of `attend`."""
    batch, time, width = gradient.shape
    fits = qkv.shape == (batch, time, 3 * width) and contiguous(gradient)
    require(fits, "attention", gradient, qkv)
    tasks, shared = _shared_arguments(program, qkv, weights, causal)
    scratch, out = program.buffer(tasks, time, _row_step(weights)), program.buffer(*qkv.shape)
    program.call(_backward, tasks, *shared, gradient, scratch, out)
    return out
