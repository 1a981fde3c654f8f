"""Channels-last images (N, H, W, C) whose pixels are weighted sums of another image's pixels."""

from typing import NamedTuple

import numpy as np

from singa_py.kernels.lang import Floats, Ints
from singa_py.kernels.lang.simd import BUNDLE, fma, load_bundle, splat_bundle, store
from singa_py.kernels.nn.windows import STRETCH
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split


class Blend(NamedTuple):
    """A sparse matrix for one axis. Entries starts[i] to starts[i + 1] make up position i."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    length: int
    """Of the axis that it reads."""

    @staticmethod
    def of(sources: np.ndarray, weights: np.ndarray, length: int) -> "Blend":
        """From two arrays (positions, entries). Entries of weight 0 are left out."""
        kept = weights != 0
        starts = np.append(0, kept.sum(1).cumsum())
        return Blend(starts, sources[kept], weights[kept].astype(np.float32), length)

    def transposed(self) -> "Blend":
        positions = len(self.starts) - 1
        owners = np.repeat(np.arange(positions), np.diff(self.starts))
        order = np.argsort(self.sources, kind="stable")
        starts = np.searchsorted(self.sources[order], np.arange(self.length + 1))
        return Blend(starts, owners[order], self.weights[order], positions)


@Kernel
def _blend(
    task: int, share: int, images: int, rows: int, columns: int, channels: int,
    out: Floats, x: Floats,
    row_starts: Ints, row_sources: Ints, row_weights: Floats, height: int,
    column_starts: Ints, column_sources: Ints, column_weights: Floats, width: int,
) -> None:  # fmt: skip
    stretches = (columns + STRETCH - 1) // STRETCH
    for item in range(task * share, min(images * rows * stretches, (task + 1) * share)):
        line, start = item // stretches, item % stretches * STRETCH
        image = x + line // rows * height * width * channels
        first_row, last_row = row_starts[line % rows], row_starts[line % rows + 1]
        for column in range(start, min(columns, start + STRETCH)):
            first, last = column_starts[column], column_starts[column + 1]
            target = out + (line * columns + column) * channels
            for c in range(0, channels, BUNDLE):
                total, count = splat_bundle(0.0), channels - c
                for i in range(first_row, last_row):
                    source, row_weight = (
                        image + (row_sources[i] * width * channels + c),
                        row_weights[i],
                    )
                    for j in range(first, last):
                        value = load_bundle(source + column_sources[j] * channels, count)
                        total = fma(value, row_weight * column_weights[j], total)
                store(target + c, total, count)


def resample(program: Program, x: np.ndarray, down: Blend, across: Blend) -> np.ndarray:
    """Each pixel is a chain over its sources, row by row, with the product of their two weights."""
    require(x.shape[1:3] == (down.length, across.length) and contiguous(x), "resample", x)
    rows, columns = len(down.starts) - 1, len(across.starts) - 1
    out = program.buffer(len(x), rows, columns, x.shape[3])
    items = len(x) * rows * ceil_div(columns, STRETCH)
    tasks, share = split(items, ceil_div(x.size + out.size, items))
    program.call(_blend, tasks, share, *out.shape, out, x, *down, *across)
    return out
