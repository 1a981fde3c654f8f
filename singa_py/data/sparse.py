"""A column of examples that are mostly zeros."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row i has the entries from starts[i] to starts[i + 1], whose features ascend."""

    starts: np.ndarray
    features: np.ndarray
    values: np.ndarray
    width: int
    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @functools.cached_property
    def longest(self) -> int:
        """The most entries that a row has."""
        return int(np.diff(self.starts).max())

    def __getitem__(self, rows: np.ndarray) -> "SparseRows":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        entries = np.repeat(self.starts[rows] - starts[:-1], lengths) + np.arange(starts[-1])
        return SparseRows(starts, self.features[entries], self.values[entries], self.width)

    def row_of_each_entry(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def with_values(self, values: np.ndarray) -> "SparseRows":
        return SparseRows(self.starts, self.features, values, self.width)

    def dense(self) -> np.ndarray:
        out = np.zeros(self.shape, self.values.dtype)
        out[self.row_of_each_entry(), self.features] = self.values
        return out
