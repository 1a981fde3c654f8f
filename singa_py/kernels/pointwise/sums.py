"""Sums, each in a fixed order that its docstring states."""

import math
from collections.abc import Sequence

import numpy as np

from singa_py.kernels.lang import LANES, Doubles, Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import (
    BUNDLE,
    add_lanes,
    load_bundle,
    load_lanes,
    prefetch,
    splat_bundle,
    splat_lanes,
    store,
)
from singa_py.kernels.lang.target import LINE
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split
from singa_py.kernels.runtime.packed import PackedProgram
from singa_py.kernels.runtime.strides import step

_STRIP = 512  # columns summed together, so that their running sums stay in the first-level cache
_BAND = 8  # rows that are added in registers. More would be too many streams to prefetch.


@inline
def _add_down(
    total: Floats, x: Floats, x_step: int, factors: Floats, multiplies: int,
    first: int, stop: int, count: int,
) -> None:  # fmt: skip
    for band in range(first, stop, _BAND):
        for j in range(0, count, BUNDLE):
            # -0 + x is x, even for x = -0.
            value = load_bundle(total + j, count - j) if band > first else splat_bundle(-0.0)
            for row in range(band + _BAND, min(stop, band + 2 * _BAND)):
                for line in range(0, BUNDLE, LINE):
                    prefetch(x + (row * x_step + j + line))
            if multiplies:
                for row in range(band, min(stop, band + _BAND)):
                    term = load_bundle(x + (row * x_step + j), count - j)
                    value = value + term * load_bundle(factors + (row * x_step + j), count - j)
            else:
                for row in range(band, min(stop, band + _BAND)):
                    value = value + load_bundle(x + (row * x_step + j), count - j)
            store(total + j, value, count - j)


@Kernel
def _down_tokens(
    task: int, share: int, grains: int, out: Floats, x: Floats, x_step: int,
    factors: Floats, multiplies: int, columns: int, edges: Ints, per_token: int,
) -> None:  # fmt: skip
    strips = (columns + _STRIP - 1) // _STRIP
    for item in range(task * share, min(grains * strips, (task + 1) * share)):
        number, start = item // strips, item % strips * _STRIP
        first, stop = edges[number] * per_token, edges[number + 1] * per_token
        count = min(_STRIP, columns - start)
        terms = x + start, x_step, factors + start, multiplies
        _add_down(out + (number * columns + start), *terms, first, stop, count)


@Kernel
def _down_grains(
    task: int, share: int, rows: int, out: Floats, x: Floats, x_step: int,
    factors: Floats, multiplies: int, columns: int, grain: int,
) -> None:  # fmt: skip
    strips = (columns + _STRIP - 1) // _STRIP
    for item in range(task * share, min((rows + grain - 1) // grain * strips, (task + 1) * share)):
        number, start = item // strips, item % strips * _STRIP
        count, first = min(_STRIP, columns - start), number * grain
        total = out + (number * columns + start)
        terms = x + start, x_step, factors + start, multiplies
        _add_down(total, *terms, first, min(rows, first + grain), count)


@inline
def _pair(x: Floats, x_step: int, first: int, rows: int, count: int) -> Vector:
    """The sum of two rows, of which those from `rows` on are missing. x + -0 is x."""
    if first >= rows:
        return splat_bundle(-0.0)
    left = load_bundle(x + first * x_step, count)
    return left + load_bundle(x + (first + 1) * x_step, count) if first + 1 < rows else left


@Kernel
def _tree(task: int, share: int, out: Floats, parts: Floats, rows: int, columns: int) -> None:
    """Three levels are added in registers, so up to eight parts are only read."""
    for start in range(task * share, min(columns, (task + 1) * share), _STRIP):
        count, gap = min(_STRIP, columns - start), 1
        while gap < rows:
            nodes, apart = (rows + gap - 1) // gap, gap * columns
            for first in range(0, nodes, 8):
                x, left = parts + (first * apart + start), nodes - first
                total = x if nodes > 8 else out + start
                for j in range(0, count, BUNDLE):
                    n = count - j
                    low = _pair(x + j, apart, 0, left, n) + _pair(x + j, apart, 2, left, n)
                    high = _pair(x + j, apart, 4, left, n) + _pair(x + j, apart, 6, left, n)
                    store(total + j, low + high, n)
            gap *= 8


def add_by_tree(program: Program, out: np.ndarray, parts: np.ndarray) -> None:
    """Add two or more `parts` pairwise by position, using them as scratch."""
    fits = len(parts) > 1 and out.size * len(parts) == parts.size
    require(fits and contiguous(out, parts), "add_by_tree", out, parts)
    tasks, share = split(out.size, len(parts), multiple=_STRIP)
    program.call(_tree, tasks, share, out, parts, len(parts), out.size)


def sum_grains(
    program: Program, out: np.ndarray, x: np.ndarray, grain: int, factors: np.ndarray | None = None
) -> None:
    """Add the rows of `x`, or of the rounded `x * factors`, in order, `grain` at a time.

    `out` has a row for each grain, or a single row for their sum by the tree. In a packed
    program, a `grain` of all the rows stands for that program's grains.
    """
    grains, columns, runs = ceil_div(len(x), grain), x[0].size, None
    if isinstance(program, PackedProgram) and grain == len(x):
        grains, runs = program.grains, (program.edges, program.per_row(len(x)))
        grain, program = ceil_div(len(x), grains), program.plain
    fits = len(out) in (1, grains) and out[0].size == columns
    fits = fits and (factors is None or (factors.shape == x.shape and contiguous(x, factors)))
    require(fits and contiguous(out, x[:1]), "sum_grains", out, x)
    terms = x, step(x, 0), x if factors is None else factors, factors is not None
    parts = out if len(out) == grains else program.buffer(grains, columns)
    tasks, share = split(grains * ceil_div(columns, _STRIP), grain * min(columns, _STRIP))
    if runs:
        program.call(_down_tokens, tasks, share, grains, parts, *terms, columns, *runs)
    else:
        program.call(_down_grains, tasks, share, len(x), parts, *terms, columns, grain)
    if parts is not out:
        add_by_tree(program, out, parts)


@Kernel
def _along_rows(task: int, share: int, out: Floats, x: Floats, rows: int, columns: int) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        total = splat_lanes(0.0)
        for j in range(0, columns, LANES):
            total = total + load_lanes(x + (row * columns + j), columns - j)
        out[row] = add_lanes(total)


def sum_each_row(program: Program, out: np.ndarray, x: np.ndarray) -> None:
    """Element j of a row is added to lane j % LANES, and then the lanes are added."""
    require(out.size == len(x) and contiguous(out, x), "sum_each_row", out, x)
    tasks, share = split(len(x), x[0].size)
    program.call(_along_rows, tasks, share, out, x, len(x), x[0].size)


def sum_axes(program: Program, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The sums over ascending `axes`, which are kept with size 1.

    Terms are taken in row-major order. They are added in lanes if no later axis is longer than 1,
    and otherwise one by one, so that either way the vectors lie along the last axis.
    """
    last = axes[-1]
    count, inner = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[last + 1 :])
    terms = row_major(program, np.moveaxis(x, axes, range(last + 1 - len(axes), last + 1)))
    out = program.buffer(*(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    if inner == 1:
        sum_each_row(program, out, terms.reshape(-1, count))
    else:
        sum_grains(program, out.reshape(-1, inner), terms.reshape(-1, inner), count)
    return out


@Kernel
def _metric_sums(_: int, out: Doubles, x: Floats, count: int, grain: int) -> None:
    for number in range((count + grain - 1) // grain):
        total = 0.0
        for i in range(number * grain, min(count, (number + 1) * grain)):
            total += x[i]
        out[number] = total


def metric_sums(program: Program, out: np.ndarray, x: np.ndarray, grain: int) -> None:
    """Each grain's sum of `x`, in order and in float64, which keeps counts exact."""
    require(out.size == ceil_div(len(x), grain) and contiguous(out, x), "metric_sums", out, x)
    program.call(_metric_sums, 1, out, x, x.size, grain * x[0].size)
