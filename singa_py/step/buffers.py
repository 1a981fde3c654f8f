"""Buffers for dense gradients, each leased for as long as a message or a sum refers to it."""

import weakref
from typing import NamedTuple

import numpy as np

from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import aligned

MOST_BUFFERS = 8  # a plan writes to one fixed buffer, so every buffer needs plans of its own


class BufferLease(NamedTuple):
    buffer: np.ndarray
    """Where the pass writes: one of the pool's buffers."""
    array: np.ndarray
    """What the caller keeps: the same memory, or a copy if every other buffer is leased."""

    @property
    def is_copy(self) -> bool:
        return address(self.buffer) != address(self.array)

    def finish(self, bucket: slice) -> None:
        """Call this for each bucket, once the pass has written it."""
        if self.is_copy:
            self.array[bucket] = devices.to_host(self.buffer)[bucket]


class BufferPool:
    def __init__(self, size: int, is_resident: bool = False) -> None:
        self._size, self._is_resident = size, is_resident
        self._buffers: list[np.ndarray] = []
        self._leases: dict[int, weakref.ref[np.ndarray]] = {}

    def lease(self) -> BufferLease:
        """The first buffer of which no view is alive."""
        number = 0
        while number in self._leases and self._leases[number]() is not None:
            number += 1
        if number == len(self._buffers):
            self._buffers.append(aligned((self._size,)))
            if self._is_resident:
                devices.make_resident(self._buffers[-1])
        buffer = self._buffers[number]
        if number == MOST_BUFFERS - 1:
            return BufferLease(buffer, aligned((self._size,)))
        # A NumPy view refers to the array that owns the memory. Going through a memoryview makes
        # views refer to this array instead, so it lives exactly as long as they do.
        array = np.frombuffer(buffer.data, np.float32)
        self._leases[number] = weakref.ref(array)
        return BufferLease(buffer, array)
