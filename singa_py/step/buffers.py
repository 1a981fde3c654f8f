"""Buffers for dense gradients, lent for as long as a message or a sum refers to them."""

import weakref
from typing import NamedTuple

import numpy as np

from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import aligned

MOST_BUFFERS = 8  # a plan writes to one fixed buffer, so each of them has plans of its own


class BufferLease(NamedTuple):
    place: np.ndarray
    """Where a pass writes: one of a few lasting buffers."""
    array: np.ndarray
    """What the borrower keeps: the same memory or, when all of that is lent, a copy of it."""

    def settle(self, bucket: slice) -> None:
        """Call this for each section, once the pass has written it."""
        if not np.may_share_memory(self.place, self.array):
            self.array[bucket] = devices.to_host(self.place)[bucket]


class BufferPool:
    def __init__(self, size: int, is_resident: bool = False) -> None:
        self._size, self._is_resident = size, is_resident
        self._buffers: list[np.ndarray] = []
        self._loans: dict[int, weakref.ref[np.ndarray]] = {}

    def lend(self) -> BufferLease:
        """The first buffer of which no view is alive."""
        number = 0
        while number in self._loans and self._loans[number]() is not None:
            number += 1
        if number == len(self._buffers):
            self._buffers.append(aligned((self._size,)))
            if self._is_resident:
                devices.make_resident(self._buffers[-1])
        place = self._buffers[number]
        if number == MOST_BUFFERS - 1:
            return BufferLease(place, aligned((self._size,)))
        # NumPy makes a view refer to the first array in its chain. The memoryview ends the chain.
        array = np.frombuffer(place.data, np.float32)
        self._loans[number] = weakref.ref(array)
        return BufferLease(place, array)
