"""Sequences packed as rows, one example after another.

An argument `starts` is an int64 array with one entry more than there are examples: example e has
the rows from starts[e] to starts[e + 1]. A plan may refill it before each run.
"""

import functools

import numpy as np

from singa_py.kernels.lang.target import TILE_ROWS
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Program
from singa_py.kernels.runtime.packed import PackedRows
from singa_py.kernels.runtime.strides import step


def even_starts(examples: int, time: int) -> np.ndarray:
    return np.arange(examples + 1, dtype=np.int64) * time


def for_each_example(x: np.ndarray, batch: int) -> np.ndarray:
    return np.broadcast_to(x, (batch, *x.shape[1:])) if len(x) < batch else x


def as_rows(program: Program, x: np.ndarray) -> np.ndarray:
    """(examples, time, width) as (rows, width) with contiguous rows, copied only if need be."""
    examples, time, width = x.shape
    is_evenly_spaced = 1 in (examples, time) or x.strides[0] == time * x.strides[1]
    return (x if is_evenly_spaced and step(x, 2) == 1 else row_major(program, x)).reshape(-1, width)


class Steps:
    """Tables of the rows that a recurrence visits at each step, from either end of the examples.

    Examples are *ranked* from the longest down, so those that a step still has are the first ranks.
    """

    def __init__(self, starts: np.ndarray, longest: int, reverse: bool) -> None:
        self._starts, self.longest, self.batch = starts, longest, len(starts) - 1
        self.direction = -1 if reverse else 1
        self.counts = np.zeros(longest + 2, np.int64)
        """The batch, then how many examples each step has, then 0."""
        self.totals = np.zeros(longest + 1, np.int64)
        """The sum of the `counts` before each."""
        self._tables = {
            ("ranks", 1): np.zeros(self.batch, np.int64),
            ("firsts", 1): np.zeros(self.batch, np.int64),
            ("rows", 1): np.zeros((longest, self.batch + TILE_ROWS), np.int64),
        }
        self._refill()

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def even(examples: int, time: int, reverse: bool) -> "Steps":
        return Steps(even_starts(examples, time), time, reverse)

    @staticmethod
    def following(program: Program, rows: PackedRows, reverse: bool) -> "Steps":
        """Steps that `program`, from here on, has brought up to date with the lengths."""
        steps = Steps(rows.starts, rows.longest, reverse)
        if rows.is_refilled:
            program.pause(steps._refill)
        return steps

    def ranks(self, scale: int) -> np.ndarray:
        """Each example's rank. `scale` multiplies a table, to give offsets."""
        return self._scaled("ranks", scale)

    def firsts(self, scale: int) -> np.ndarray:
        """The row of each example's first step."""
        return self._scaled("firsts", scale)

    def rows(self, scale: int) -> np.ndarray:
        """The row for each step and rank. A step's last row is repeated, for a tile's overhang."""
        return self._scaled("rows", scale)

    def _scaled(self, name: str, scale: int) -> np.ndarray:
        if (name, scale) not in self._tables:
            self._tables[name, scale] = self._tables[name, 1] * scale
        return self._tables[name, scale]

    def _refill(self) -> None:
        starts, lengths = self._starts, np.diff(self._starts)
        order, times = np.argsort(-lengths, kind="stable"), np.arange(lengths.max())[:, None]
        active = (times < lengths).sum(1)
        self.counts[0], self.counts[1:] = self.batch, 0
        self.counts[1 : 1 + len(active)] = active
        np.cumsum(self.counts[:-2], out=self.totals[1:])
        firsts = starts[:-1] if self.direction > 0 else starts[1:] - 1
        ranks = np.minimum(np.arange(self.batch + TILE_ROWS), active[:, None] - 1)
        rows = firsts[order[ranks]] + self.direction * times
        values = {"ranks": np.argsort(order), "firsts": firsts, "rows": rows}
        for (name, scale), table in self._tables.items():
            np.multiply(values[name], scale, out=table[: len(values[name])])
