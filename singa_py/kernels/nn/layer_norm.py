"""Normalising each row of a matrix. Sums along a row are in lanes, as in `sum_each_row`.

Layer norm `centres` a row first. RMS norm does not: it takes the mean to be 0.
"""

import numpy as np

from singa_py.kernels.lang import LANES, Floats
from singa_py.kernels.lang.simd import (
    add_lanes,
    fma,
    keep_first,
    load_lanes,
    splat_lanes,
    sqrt,
    store,
)
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_PASSES = 4  # over a row, for sizing tasks


@Kernel
def _forward(
    task: int, share: int, rows: int, columns: int, out: Floats, x: Floats, standard: Floats,
    scales: Floats, weight: Floats, bias: Floats, eps: float, centres: int,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        start, total, squares = row * columns, splat_lanes(0.0), splat_lanes(0.0)
        if centres:
            for j in range(0, columns, LANES):
                total = total + load_lanes(x + (start + j), columns - j)
        mean = add_lanes(total) / np.float32(columns)
        for j in range(0, columns, LANES):
            centred = keep_first(load_lanes(x + (start + j), columns - j) - mean, columns - j)
            squares = fma(centred, centred, squares)
        scale = 1.0 / sqrt(splat_lanes(add_lanes(squares) / np.float32(columns)) + eps)
        store(scales + row, scale, 1)
        for j in range(0, columns, LANES):
            count = columns - j
            value = (load_lanes(x + (start + j), count) - mean) * scale
            store(standard + (start + j), value, count)
            value = fma(value, load_lanes(weight + j, count), load_lanes(bias + j, count))
            store(out + (start + j), value, count)


@Kernel
def _backward(
    task: int, share: int, rows: int, columns: int, out: Floats, gradient: Floats,
    standard: Floats, scales: Floats, weight: Floats, centres: int, earlier: Floats, adds: int,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        start, total, products = row * columns, splat_lanes(0.0), splat_lanes(0.0)
        for j in range(0, columns, LANES):
            count = columns - j
            value = load_lanes(gradient + (start + j), count) * load_lanes(weight + j, count)
            total = total + value
            products = fma(value, load_lanes(standard + (start + j), count), products)
        mean = add_lanes(total) / np.float32(columns) if centres else np.float32(0)
        slope = add_lanes(products) / np.float32(columns)
        for j in range(0, columns, LANES):
            count = columns - j
            value = load_lanes(gradient + (start + j), count) * load_lanes(weight + j, count)
            value = fma(load_lanes(standard + (start + j), count), -slope, value - mean)
            value = value * scales[row]
            if adds:
                value = load_lanes(earlier + (start + j), count) + value
            store(out + (start + j), value, count)


def _tasks(matrices: list[np.ndarray], scales: np.ndarray, *vectors: np.ndarray) -> tuple[int, ...]:
    rows, columns = len(scales), len(vectors[0])
    fits = all(x.shape == (rows, columns) for x in matrices)
    fits = fits and all(vector.shape == (columns,) for vector in vectors)
    require(fits and contiguous(*matrices, scales, *vectors), "layer_norm", *matrices, *vectors)
    return *split(rows, _PASSES * columns), rows, columns


def normalise_rows(
    program: Program, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, centres: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result, the rows before weight and bias, and each row's 1 / sqrt(variance + eps)."""
    out, standard = program.buffer(*x.shape), program.buffer(*x.shape)
    scales = program.buffer(len(x))
    tasks, *sizes = _tasks([x], scales, weight, bias)
    program.call(_forward, tasks, *sizes, out, x, standard, scales, weight, bias, eps, centres)
    return out, standard, scales


def row_gradient(
    program: Program,
    gradient: np.ndarray,
    standard: np.ndarray,
    scales: np.ndarray,
    weight: np.ndarray,
    centres: bool,
    earlier: np.ndarray | None,
) -> np.ndarray:
    """fma(standard, -mean(g * standard), g - mean(g)) * scale, where g = gradient * weight.

    That is then added to `earlier`, if there is one.
    """
    out, addend = program.buffer(*gradient.shape), gradient if earlier is None else earlier
    tasks, *sizes = _tasks([gradient, standard, addend], scales, weight)
    known = gradient, standard, scales, weight, centres
    program.call(_backward, tasks, *sizes, out, *known, addend, earlier is not None)
    return out
