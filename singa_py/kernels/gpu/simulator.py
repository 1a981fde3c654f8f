"""A replacement for the driver in tests, which runs the kernels' Python in numba's simulator.

Its memory is separate from the host's, starts as NaN, and is copied only to or from pinned memory.
"""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
from numba.cuda.simulator.kernel import FakeCUDAKernel

from singa_py.kernels.gpu import primitives
from singa_py.kernels.gpu.launch_specs import GpuKernel
from singa_py.kernels.gpu.translation import Translator
from singa_py.kernels.runtime import ceil_div
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.devices import NoRoom
from singa_py.kernels.runtime.program import aligned

_GROUPS_IN_BLOCK, _MOST_BLOCKS = 2, 2  # a simulated thread is a Python thread, so they are few
_SWITCH_SECONDS = 1e-5  # the simulator polls its barriers, and would hold the GIL for 5 ms

_translator = Translator(lambda function: function)


def _within(allocations: dict[int, np.ndarray], place: int, size: int) -> tuple[np.ndarray, int]:
    for start, memory in list(allocations.items()):
        if start <= place and place + size <= start + len(memory):
            return memory, place - start
    raise ValueError(f"{size} bytes at {place:#x} are in no allocation of the right kind")


class Simulator:
    name = "a simulator"
    size = 1 << 30

    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}
        self._pinned: dict[int, np.ndarray] = {}
        self.copied = 0
        """The bytes copied so far, in both directions."""

    def free_bytes(self) -> int:
        return self.size - sum(map(len, list(self._memory.values())))

    def allocate(self, size: int) -> int:
        if size > self.free_bytes():
            raise NoRoom(f"taking {size:,} bytes")
        memory = aligned((size,), np.uint8)
        memory.fill(0xFF)
        self._memory[address(memory)] = memory
        return address(memory)

    allocate_managed = allocate

    def allocate_pinned(self, size: int) -> int:
        memory = aligned((size,), np.uint8)
        self._pinned[address(memory)] = memory
        return address(memory)

    def free(self, start: int) -> None:
        del self._memory[start]

    def free_pinned(self, start: int) -> None:
        del self._pinned[start]

    def upload(self, target: int, pinned: int, size: int) -> None:
        self._note_copy(target, pinned, size)
        ctypes.memmove(target, pinned, size)

    def download(self, pinned: int, source: int, size: int) -> None:
        self._note_copy(source, pinned, size)
        ctypes.memmove(pinned, source, size)

    def _note_copy(self, on_device: int, pinned: int, size: int) -> None:
        _within(self._memory, on_device, size)
        _within(self._pinned, pinned, size)
        self.copied += size

    def prepare(self, kernel: GpuKernel, items: int, words: list[int]) -> Callable[[], None]:
        groups_in_block = min(items, _GROUPS_IN_BLOCK, kernel.threads_in_block // kernel.group_size)
        blocks = min(_MOST_BLOCKS, ceil_div(items, groups_in_block))
        entry, threads = kernel.entry(_translator), groups_in_block * kernel.group_size

        def quietly(arguments: tuple[Any, ...]) -> None:
            with np.errstate(all="ignore"):
                entry(items, groups_in_block, blocks * groups_in_block, arguments)

        def launch() -> None:
            primitives.shared_memory.clear()
            arguments = tuple(map(self._argument, words, kernel.annotations, kernel.writes))
            FakeCUDAKernel(quietly, device=False)[blocks, threads](arguments)

        return launch

    def run(self, launches: list[Callable[[], None]]) -> None:
        before = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            for launch in launches:
                launch()
        finally:
            sys.setswitchinterval(before)

    def _argument(self, word: int, annotation: Any, is_written: bool) -> Any:
        if annotation in (int, float):
            return word if annotation is int else struct.unpack("<d", struct.pack("<q", word))[0]
        if not word:
            return None
        dtype = np.dtype(get_args(annotation)[1])
        memory, start = _within(self._memory, word, dtype.itemsize)
        elements = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        elements.flags.writeable = is_written
        return primitives.SimulatedPointer(elements, start // dtype.itemsize)
