"""A program whose calls are launches on a GPU.

Any array may be an argument. The arrays that are not resident are *transient*: they go to the GPU
in one copy before each segment of calls, and the written ones come back in one copy after it.
"""

import bisect
import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from singa_py.kernels.gpu import product
from singa_py.kernels.gpu.launch_specs import GpuKernel, gpu_kernel
from singa_py.kernels.gpu.memory import ALIGNMENT, Allocation, GpuMemory, ResidentRange
from singa_py.kernels.matmul.product import multiply
from singa_py.kernels.runtime import Kernel, Program
from singa_py.kernels.runtime.arena import Arena, DryRun, Placement
from singa_py.kernels.runtime.compiler import Argument


class _ByteRange(NamedTuple):
    start: int
    stop: int
    is_written: bool


class _Launch(NamedTuple):
    kernel: GpuKernel
    items: int
    words: list[int]
    spans: dict[int, _ByteRange]
    """The memory of each array argument, by its index in `words`."""


def _joined(spans: list[_ByteRange]) -> list[_ByteRange]:
    """Merge overlapping ranges, since arrays that overlap must do so on the GPU too."""
    joined: list[_ByteRange] = []
    for span in sorted(spans):
        if joined and span.start < (last := joined[-1]).stop:
            stop, is_written = max(last.stop, span.stop), last.is_written or span.is_written
            joined[-1] = _ByteRange(last.start, stop, is_written)
        else:
            joined.append(span)
    return joined


class _Segment:
    """The launches between two pauses of a program."""

    def __init__(self, gpu: GpuMemory, calls: Sequence[_Launch]) -> None:
        self._gpu, self._calls = gpu, [call for call in calls if call.items]
        spans = {span for call in self._calls for span in call.spans.values()}
        self._homes = {span: gpu.region(span.start, span.stop) for span in spans}
        self._residents: set[ResidentRange] = set(filter(None, self._homes.values()))
        self._written = {home for span, home in self._homes.items() if home and span.is_written}
        self._transients = _joined([span for span, home in self._homes.items() if not home])
        self._places: dict[_ByteRange, int] = {}
        self._size = self._returning = 0
        for span in sorted(self._transients, key=lambda span: not span.is_written):
            self._places[span] = self._size + (span.start - self._size) % ALIGNMENT
            self._size = self._places[span] + span.stop - span.start
            self._returning = self._size if span.is_written else self._returning
        self._staged_in: Allocation | None = None
        self._launches: list[Callable[[], None]] = []

    def run(self) -> None:
        gpu, driver = self._gpu, self._gpu.driver
        with gpu.in_use:
            for region in self._residents:
                gpu.refresh(region, "device")
            pinned, staged = gpu.staging(self._size)
            if staged is not self._staged_in:
                self._launches = [self._prepare(call, staged) for call in self._calls]
                self._staged_in = staged
            for span, place in self._places.items():
                ctypes.memmove(pinned.start + place, span.start, span.stop - span.start)
            if self._size:
                driver.upload(staged.start, pinned.start, self._size)
            for region in self._written:
                region.newest = "device"
            driver.run(self._launches)
            if self._returning:
                driver.download(pinned.start, staged.start, self._returning)
            for span, place in self._places.items():
                if span.is_written:
                    ctypes.memmove(span.start, pinned.start + place, span.stop - span.start)

    def _prepare(self, call: _Launch, staged: Allocation) -> Callable[[], None]:
        words = list(call.words)
        for place, span in call.spans.items():
            if home := self._homes[span]:
                words[place] += home.shift
            else:
                after = bisect.bisect_right(self._transients, span.start, key=lambda x: x.start)
                transient = self._transients[after - 1]
                words[place] += staged.start + self._places[transient] - transient.start
        return self._gpu.driver.prepare(call.kernel, call.items, words)


class Gpu(GpuMemory):
    """An open GPU: its memory, and arenas whose programs run on it."""

    def arena(self) -> Arena:
        return GpuArena(self)


class GpuArena(Arena):
    def __init__(self, gpu: GpuMemory) -> None:
        super().__init__()
        self._gpu = gpu

    def dry_run(self) -> DryRun:
        return _GpuDryRun()

    def program(self, placement: Placement | None = None) -> Program:
        return GpuProgram(self._gpu, self._buffer_source(placement))

    def _allocate(self, count: int) -> np.ndarray:
        floats = super()._allocate(count)
        self._gpu.place(floats, "both")
        return floats


class _GpuDryRun(DryRun):
    on_gpu = True


class GpuProgram(Program):
    on_gpu, uses_templates = True, False

    def __init__(self, gpu: GpuMemory, take_floats: Callable[[int], np.ndarray]) -> None:
        super().__init__(take_floats)
        self._gpu = gpu
        self._calls: list[_Launch] = []
        self._segments: dict[tuple[int, int], _Segment] = {}

    @property
    def needs_python(self) -> bool:
        return True

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        spec, packed = gpu_kernel(kernel), kernel.pack(arguments)
        words, spans = [packed[place] for place in spec.places], {}
        for number, (place, is_written) in enumerate(zip(spec.places, spec.writes, strict=True)):
            if not isinstance(array := arguments[place], np.ndarray):
                continue
            if array.flags.owndata and not array.flags.writeable:  # such as a table of offsets
                self._gpu.place(array, "host")
            if array.size:
                spans[number] = _ByteRange(*byte_bounds(array), is_written)
            else:
                words[number] = 0
        self._calls.append(_Launch(spec, spec.items(tasks, arguments), words, spans))
        self._words.append(tasks)  # a position counts calls here
        self._kept_alive.append(arguments)

    def _execute(self, start: int, stop: int) -> None:
        if start < stop:
            if (start, stop) not in self._segments:
                self._segments[start, stop] = _Segment(self._gpu, self._calls[start:stop])
            self._segments[start, stop].run()


multiply.register(GpuProgram | _GpuDryRun, product.multiply)
