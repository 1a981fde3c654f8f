"""A GPU's memory. A *resident* array keeps a copy there, which is synchronised only when needed."""

import bisect
import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.lib.array_utils import byte_bounds

from singa_py.kernels.runtime.compiler import address

if TYPE_CHECKING:
    from singa_py.kernels.gpu.driver import Driver
    from singa_py.kernels.gpu.simulator import Simulator

ALIGNMENT = 256  # of any allocation. A copy has its array's address modulo this.
_PIECE = 1 << 24  # bytes of a resident array that go through pinned memory at a time

Newest = Literal["host", "device", "both"]


class Allocation:
    def __init__(self, start: int, size: int, free: Callable[[int], None]) -> None:
        self.start, self.size = start, size
        weakref.finalize(self, free, start).atexit = False

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Exposes host-accessible memory to NumPy, which keeps this object alive for its arrays."""
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.start, False)}


class ResidentRange:
    """The host's addresses from `start` to `stop`, and their copy on the GPU."""

    def __init__(self, start: int, stop: int, copy: Allocation | None, newest: Newest) -> None:
        """Managed memory has no `copy`."""
        self.start, self.stop, self.copy, self.newest = start, stop, copy, newest
        self.shift = copy.start - start + start % ALIGNMENT if copy else 0


class GpuMemory:
    def __init__(self, number: int, driver: "Driver | Simulator") -> None:
        self.number, self.driver = number, driver
        self.in_use = threading.RLock()
        self._regions: list[ResidentRange] = []
        self._pinned_arrays = weakref.WeakValueDictionary[int, np.ndarray]()
        self._staging: tuple[Allocation, Allocation] | None = None
        self._gone: list[ResidentRange] = []  # a finalizer may run at any time, so it only appends

    def free_bytes(self) -> int:
        return self.driver.free_bytes()

    def allocate(self, size: int) -> Allocation:
        return Allocation(self.driver.allocate(size), size, self.driver.free)

    def pinned(self, size: int) -> Allocation:
        return Allocation(self.driver.allocate_pinned(size), size, self.driver.free_pinned)

    def pinned_bytes(self, size: int) -> np.ndarray:
        memory = np.asarray(self.pinned(size))
        self._pinned_arrays[address(memory)] = memory
        return memory

    def has_pinned(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, x) for x in self._pinned_arrays.values())

    def managed_bytes(self, size: int) -> np.ndarray:
        """Unified memory, which is resident and which NumPy can also read and write at any time."""
        memory = np.asarray(Allocation(self.driver.allocate_managed(size), size, self.driver.free))
        self._enter(memory, ResidentRange(address(memory), address(memory) + size, None, "both"))
        return memory

    def place(self, array: np.ndarray, newest: Newest) -> None:
        """Make `array` resident until its memory is freed. `newest` is the side with its values."""
        if array.size and not self.region(*(bounds := byte_bounds(array))):
            copy = self.allocate(bounds[1] - bounds[0] + bounds[0] % ALIGNMENT)
            self._enter(array, ResidentRange(*bounds, copy, newest))

    def is_resident(self, array: np.ndarray) -> bool:
        return bool(array.size and self.region(*byte_bounds(array)))

    def to_host(self, array: np.ndarray, to_write: bool) -> None:
        """Update the host's side of a resident array. `to_write` marks the GPU's side as stale."""
        if array.size and (region := self.region(*byte_bounds(array))):
            self.refresh(region, "host")
            if to_write:
                region.newest = "host"

    def region(self, start: int, stop: int) -> ResidentRange | None:
        with self.in_use:
            while self._gone:
                self._regions.remove(self._gone.pop())
            number = bisect.bisect_right(self._regions, start, key=lambda region: region.start) - 1
            found = self._regions[number] if number >= 0 else None
        return found if found and stop <= found.stop else None

    def staging(self, size: int) -> tuple[Allocation, Allocation]:
        """The staging buffers for all transfers: one in pinned memory, and one on the GPU."""
        if self._staging is None or self._staging[0].size < size:
            size = 1 << max(16, (size - 1).bit_length())
            self._staging = self.pinned(size), self.allocate(size)
        return self._staging

    def refresh(self, region: ResidentRange, side: Literal["host", "device"]) -> None:
        if region.newest in (side, "both") or region.copy is None:
            return
        with self.in_use:
            for start in range(region.start, region.stop, _PIECE):
                size = min(_PIECE, region.stop - start)
                pinned = self.staging(size)[0].start
                if side == "device":
                    ctypes.memmove(pinned, start, size)
                    self.driver.upload(start + region.shift, pinned, size)
                else:
                    self.driver.download(pinned, start + region.shift, size)
                    ctypes.memmove(start, pinned, size)
        region.newest = "both"

    def _enter(self, array: np.ndarray, region: ResidentRange) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        weakref.finalize(array, self._forget, region).atexit = False
        with self.in_use:
            self.region(0, 0)  # drops freed ranges, whose addresses the new one may reuse
            bisect.insort(self._regions, region, key=lambda region: region.start)

    def _forget(self, region: ResidentRange) -> None:
        self._gone.append(region)
        region.copy = None
