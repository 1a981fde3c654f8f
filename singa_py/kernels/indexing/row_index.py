"""A hash table from row ids to their positions in a short list of a table's rows."""

import numpy as np

from singa_py.kernels.lang import Ints, inline
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which spreads runs of ids


@inline
def _first_slot(row: int, bits: int) -> int:
    return np.int64(np.uint64(row) * _GOLDEN >> np.uint64(64 - bits))  # type: ignore[return-value]


@Kernel
def _enter(task: int, slots: Ints, bits: int, stored: Ints, count: int) -> None:
    for place in range(count):
        slot = _first_slot(stored[place], bits)
        while slots[slot] >= 0:
            slot = (slot + 1) & ((1 << bits) - 1)
        slots[slot] = place


@Kernel
def _find(
    task: int, share: int, out: Ints, count: int, ids: Ints, slots: Ints, bits: int, stored: Ints
) -> None:
    for i in range(task * share, min(count, (task + 1) * share)):
        slot = _first_slot(ids[i], bits)
        while slots[slot] >= 0 and stored[slots[slot]] != ids[i]:
            slot = (slot + 1) & ((1 << bits) - 1)
        out[i] = slots[slot]


class RowIndex:
    """An index of distinct ids. Its size depends on their number, not on the table's size."""

    def __init__(self, stored: np.ndarray) -> None:
        self._stored = np.array(stored, np.int64)
        self._bits = (3 * len(stored) + 1).bit_length()  # two slots in three stay empty
        self._slots, program = np.full(1 << self._bits, -1, np.int64), Program()
        program.call(_enter, 1, self._slots, self._bits, self._stored, len(stored))
        program.run()

    def places(self, ids: np.ndarray) -> np.ndarray:
        """The position of each of `ids` in the index, or -1 if it is absent."""
        require(contiguous(ids), "places", ids)
        out, program = np.empty(ids.shape, np.int64), Program()
        tasks, share = split(ids.size, 1)
        program.call(_find, tasks, share, out, ids.size, ids, self._slots, self._bits, self._stored)
        program.run()
        return out
