"""Rows of a product's left operand that equal an earlier row, and so need only its result."""

import numpy as np

from singa_py.kernels.matmul.tile import NARROW_ROWS


class Twins:
    """Tables for a batch of up to `capacity` rows. `refill` changes them in place."""

    def __init__(self, capacity: int) -> None:
        self.originals = np.full(capacity, -1, np.int64)
        """For each row, the first that equals it, or -1 if it is that first one."""
        self.distinct = 0
        """How many rows have -1."""
        self._offsets = {1: np.zeros(capacity + NARROW_ROWS, np.int64)}

    def refill(self, originals: np.ndarray) -> None:
        rows = np.flatnonzero(originals < 0)
        self.originals[: len(originals)], self.distinct = originals, len(rows)
        for step, table in self._offsets.items():
            table[: len(rows)], table[len(rows) :] = rows * step, rows[-1] * step

    def offsets(self, step: int) -> np.ndarray:
        """Those of the distinct rows. The last is repeated, for a tile's overhang."""
        return self._offsets.setdefault(step, self._offsets[1] * step)
