"""softmax and log_softmax of rows, and their gradients. Sums along a row are in lanes."""

import math

import numpy as np

from singa_py.kernels.lang import LANES, Floats, inline
from singa_py.kernels.lang.functions import exp, log
from singa_py.kernels.lang.simd import (
    add_lanes,
    fma,
    keep_first,
    load_lanes,
    select,
    splat_lanes,
    stack_floats,
    store,
)
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_EXP_COST = 8  # in floats touched, for sizing tasks


@inline
def _largest(x: Floats, count: int) -> float:
    lanes, scratch = splat_lanes(-math.inf), stack_floats(LANES)
    for j in range(0, count, LANES):
        is_inside = keep_first(splat_lanes(1.0), count - j) > 0.0
        entries = select(is_inside, load_lanes(x + j, count - j), lanes)
        lanes = select(entries > lanes, entries, lanes)
    store(scratch, lanes, LANES)
    largest: float = scratch[0]
    for j in range(1, LANES):
        if scratch[j] > largest:
            largest = scratch[j]
    return largest


@Kernel
def _softmax(
    task: int, share: int, rows: int, count: int, as_log: int, out: Floats, x: Floats
) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        target, scores = out + row * count, x + row * count
        largest, lanes = _largest(scores, count), splat_lanes(0.0)
        for j in range(0, count, LANES):
            shifted = load_lanes(scores + j, count - j) - largest
            powers = keep_first(exp(shifted), count - j)
            store(target + j, shifted if as_log else powers, count - j)
            lanes = lanes + powers
        total = splat_lanes(add_lanes(lanes))
        if as_log:
            total = log(total)
        for j in range(0, count, LANES):
            entries = load_lanes(target + j, count - j)
            store(target + j, entries - total if as_log else entries / total, count - j)


@Kernel
def _softmax_gradient(
    task: int, share: int, rows: int, count: int, as_log: int,
    out: Floats, gradient: Floats, y: Floats,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        start, lanes = row * count, splat_lanes(0.0)
        for j in range(start, start + count, LANES):
            left = start + count - j
            slopes = load_lanes(gradient + j, left)
            lanes = lanes + slopes if as_log else fma(slopes, load_lanes(y + j, left), lanes)
        total = add_lanes(lanes)
        for j in range(start, start + count, LANES):
            left = start + count - j
            slopes, values = load_lanes(gradient + j, left), load_lanes(y + j, left)
            result = fma(exp(values), -total, slopes) if as_log else (slopes - total) * values
            store(out + j, result, left)


def _each_row(program: Program, kernel: Kernel, as_log: bool, *arrays: np.ndarray) -> np.ndarray:
    out = program.buffer(*arrays[0].shape)
    require(arrays[-1].shape == out.shape and contiguous(*arrays), "softmax", *arrays)
    rows, count = out.size // out.shape[-1], out.shape[-1]
    tasks, share = split(rows, _EXP_COST * count)
    program.call(kernel, tasks, share, rows, count, as_log, out, *arrays)
    return out


def softmax(program: Program, x: np.ndarray, as_log: bool) -> np.ndarray:
    """softmax or log_softmax along the last axis."""
    return _each_row(program, _softmax, as_log, x)


def softmax_gradient(
    program: Program, gradient: np.ndarray, y: np.ndarray, as_log: bool
) -> np.ndarray:
    """The gradient of softmax's input, from its result `y` and the result's gradient."""
    return _each_row(program, _softmax_gradient, as_log, gradient, y)
