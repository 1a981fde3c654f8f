"""A linear map of sparse rows, and its weight's gradient, from the rows' entries alone.

Each element is the dense product's chain of fused multiply-adds, without the terms that are zero.
"""

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints
from singa_py.kernels.lang.simd import fma, load, splat, splat_one, stack_floats, store
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split

_LEVELS = 64  # the greatest depth of the reduction tree
_SCRATCH = (_LEVELS + 1) * WIDTH
_ALL_GRAINS = -1


class SparseBatch:
    """Rows of `width` features in fixed buffers, which a plan's caller refills between runs."""

    def __init__(self, rows: int, width: int, most_entries: int) -> None:
        self.rows, self.width = rows, width
        self.starts, self.values = np.zeros(rows + 1, np.int64), np.empty(most_entries, np.float32)
        self.features, self.row_of, self.by_feature = np.empty((3, most_entries), np.int64)

    def fill(self, starts: np.ndarray, features: np.ndarray, values: np.ndarray) -> None:
        """Row i has the entries from starts[i] to starts[i + 1], with ascending features."""
        count = len(features)
        if count and not 0 <= features.min() <= features.max() < self.width:
            raise IndexError(f"a sparse row has a feature outside 0 to {self.width - 1}")
        require(starts[0] == 0 and starts[-1] == count, "a sparse batch", starts, features)
        self.row_of[:count] = np.repeat(np.arange(self.rows), np.diff(starts))
        self.starts[:], self.features[:count], self.values[:count] = starts, features, values
        self.by_feature[:count] = np.argsort(features, kind="stable")


@Kernel
def _forward(
    task: int, share: int, out: Floats, rows: int, starts: Ints, features: Ints, values: Floats,
    weight: Floats, units: int, width: int,
) -> None:  # fmt: skip
    for unit in range(task * share, min(units, (task + 1) * share)):
        factors = weight + unit * width
        for row in range(rows):
            total = splat_one(0.0)
            for entry in range(starts[row], starts[row + 1]):
                total = fma(values[entry], factors[features[entry]], total)
            store(out + (row * units + unit), total, 1)


def sparse_product(program: Program, out: np.ndarray, x: SparseBatch, weight: np.ndarray) -> None:
    """out = x @ weight.T"""
    fits = out.shape == (x.rows, len(weight)) and weight.shape[1:] == (x.width,)
    require(fits and contiguous(out, weight), "sparse_product", out, weight)
    tasks, share = split(len(weight), len(x.values), multiple=WIDTH)
    entries = x.rows, x.starts, x.features, x.values
    program.call(_forward, tasks, share, out, *entries, weight, *weight.shape)


@Kernel
def _weight_gradient(
    task: int, out: Floats, units: int, width: int, gradient: Floats, rows: int, starts: Ints,
    features: Ints, values: Floats, row_of: Ints, by_feature: Ints, grain: int, only: int,
) -> None:  # fmt: skip
    # For each level of the tree, the sum of a left sibling that waits for its right one, or +0.
    pending = stack_floats(_SCRATCH)
    for i in range(_SCRATCH):
        pending[i] = 0.0
    first, entries, lanes = task * WIDTH, starts[rows], pending + _LEVELS * WIDTH
    total = splat(0.0)
    for place in range(entries):
        entry = by_feature[place]
        number = row_of[entry] // grain
        if only in (_ALL_GRAINS, number):
            factors = load(gradient + (row_of[entry] * units + first), units - first)
            total = fma(factors, values[entry], total)
        after = by_feature[min(place + 1, entries - 1)]
        is_last = after == entry or features[after] != features[entry]
        # The highest bit in which two grains' numbers differ is the level where the tree adds them.
        apart = 2 * (rows // grain + 1) if is_last else number ^ row_of[after] // grain
        if apart:
            # With no -0 among the sums, a grain that lacks the feature can be left out of the tree.
            total, waiting = total + 0.0, pending
            while apart > 1:
                total = load(waiting, WIDTH) + total
                store(waiting, splat(0.0), WIDTH)
                waiting, apart = waiting + WIDTH, apart >> 1
            store(lanes if is_last else waiting, total, WIDTH)
            total = splat(0.0)
        if is_last:
            for lane in range(min(WIDTH, units - first)):
                out[(first + lane) * width + features[entry]] = lanes[lane]


def sparse_grain_product(
    program: Program, out: np.ndarray, gradient: np.ndarray, x: SparseBatch, grain: int
) -> None:
    """gradient.T @ x for each `grain` of rows. `out` holds each, or their one sum by the tree."""
    units = gradient.shape[1]
    fits = len(out) in (1, ceil_div(x.rows, grain)) and out.shape[1:] == (units, x.width)
    fits = fits and len(gradient) == x.rows and contiguous(out, gradient)
    require(fits, "sparse_grain_product", out, gradient)
    copy(program, out, 0.0)
    entries = x.rows, x.starts, x.features, x.values, x.row_of, x.by_feature
    for number, part in enumerate(out):
        only, tasks = number if len(out) > 1 else _ALL_GRAINS, ceil_div(units, WIDTH)
        program.call(_weight_gradient, tasks, part, *part.shape, gradient, *entries, grain, only)
