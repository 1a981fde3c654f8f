"""The memory of programs that are kept, in which buffers share a place if their lifetimes allow.

Such a program is built twice. A dry run notes which calls are given each buffer, and the real
build then takes its buffers from the places that were chosen. So the code that appends calls
always works with final addresses, and knows nothing of the sharing.

Calls and buffers depend on the number of threads, so both builds must see the same number.
"""

import bisect
import itertools
import math
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.kernels.runtime.compiler import Argument, Kernel, address
from singa_py.kernels.runtime.program import Program, aligned

_LINE_FLOATS = 16
# A buffer below this size shares only with buffers of its own size. A thread then tends to write
# the part that it last read, and so a small model's data does not move between cores.
_SMALL_FLOATS = 1 << 16


def placeholder(*shape: int) -> np.ndarray:
    """Read-only floats with addresses of their own, which take no memory however many they are."""
    memory = mmap.mmap(-1, 4 * math.prod(shape) + 1, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.ndarray(shape, np.float32, memory)


@dataclass
class Lifetime:
    """A buffer's size, and the first and the last call that are given any part of it."""

    floats: int
    memory: weakref.ref[object]
    """Alive for as long as any view of the buffer is."""
    first: int | None = None
    last: int = -1


class Placement(NamedTuple):
    """Where a program's buffers lie, in the order in which it asks for them."""

    sizes: list[int]
    starts: list[int | None]
    """In the block that the buffers share. None for a buffer that has its own memory."""
    block: int
    """The floats in that block."""

    @property
    def nbytes(self) -> int:
        pairs = zip(self.sizes, self.starts, strict=True)
        return 4 * (self.block + sum(size for size, start in pairs if start is None))


class DryRun(Program):
    """Takes calls only to learn the lifetimes of their buffers. It compiles and runs nothing."""

    uses_templates = False

    def __init__(self) -> None:
        super().__init__()
        self.lifetimes: list[Lifetime] = []
        self._addresses: list[int] = []
        self._at: dict[int, Lifetime] = {}

    def buffer(self, *shape: int) -> np.ndarray:
        buffer = placeholder(*shape)
        start, lifetime = address(buffer), Lifetime(buffer.size, weakref.ref(buffer.base))
        # The system may have given out the addresses of buffers that are gone.
        low = bisect.bisect_left(self._addresses, start)
        high = bisect.bisect_right(self._addresses, start + buffer.nbytes)
        self._addresses[low:high], self._at[start] = [start], lifetime
        self.lifetimes.append(lifetime)
        return buffer

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        for array in arguments:
            if isinstance(array, np.ndarray) and (lifetime := self._lifetime_at(address(array))):
                lifetime.last = self.position
                if lifetime.first is None:
                    lifetime.first = self.position
        self._words.append(tasks)  # a position counts calls here

    def _lifetime_at(self, place: int) -> Lifetime | None:
        if not (after := bisect.bisect_right(self._addresses, place)):
            return None
        lifetime = self._at[start := self._addresses[after - 1]]
        return lifetime if place <= start + 4 * lifetime.floats and lifetime.memory() else None

    def placement(self) -> Placement:
        """Call this while the results of the build are still referred to.

        Something other than a call may use a buffer of which a view is left: a pause, a check, a
        table of offsets or the program's owner. Such a buffer is never shared.
        """
        lives = self.lifetimes
        shared = [i for i, life in enumerate(lives) if life.memory() is None]
        used = [i for i in shared if lives[i].first is not None]
        spans = {i: (lives[i].first or 0, lives[i].last, _padded(lives[i].floats)) for i in used}
        small = [i for i in used if lives[i].floats < _SMALL_FLOATS]
        large = [i for i in used if lives[i].floats >= _SMALL_FLOATS]
        starts = dict(zip(small, _by_equal_sizes([spans[i] for i in small]), strict=True))
        floor = max((starts[i] + spans[i][2] for i in small), default=0)
        for i, start in zip(large, _largest_first([spans[i] for i in large]), strict=True):
            starts[i] = floor + start
        starts = dict.fromkeys(shared, 0) | starts  # no call is given the others
        block = max((start + lives[i].floats for i, start in starts.items()), default=0)
        return Placement([x.floats for x in lives], [*map(starts.get, range(len(lives)))], block)


_Span = tuple[int, int, int]
"""A buffer's first call, last call and floats."""


def _padded(floats: int) -> int:
    return floats + -floats % _LINE_FLOATS


def _by_equal_sizes(spans: Sequence[_Span]) -> list[int]:
    """Each buffer takes the place of the latest one of its size that has ended, or a new place."""
    starts, end, free = [0] * len(spans), 0, defaultdict[int, list[int]](list)
    ending = deque(sorted(range(len(spans)), key=lambda i: spans[i][1]))
    for i in sorted(range(len(spans)), key=lambda i: spans[i][0]):
        first, _, floats = spans[i]
        while spans[ending[0]][1] < first:
            ended = ending.popleft()
            free[spans[ended][2]].append(starts[ended])
        if free[floats]:
            starts[i] = free[floats].pop()
        else:
            starts[i], end = end, end + floats
    return starts


def _largest_first(spans: Sequence[_Span]) -> list[int]:
    """From the largest down, each buffer takes the lowest place that is free for its lifetime."""
    first, last, floats = np.array(spans, np.int64).reshape(-1, 3).T
    starts = np.full(len(spans), -1)
    for i in np.argsort(-floats, kind="stable"):
        others = np.flatnonzero((starts >= 0) & (first <= last[i]) & (last >= first[i]))
        others = others[np.argsort(starts[others])]
        gap_starts = np.maximum.accumulate(np.append(0, starts[others] + floats[others]))
        is_wide_enough = np.append(starts[others] - gap_starts[:-1] >= floats[i], True)
        starts[i] = gap_starts[is_wide_enough.argmax()]
    return list(map(int, starts))


class Arena:
    """Buffers for programs that never run at the same time, and so can use the same memory."""

    def __init__(self) -> None:
        self._slots: dict[int, np.ndarray] = {}  # slot 0 is the block that buffers share

    def dry_run(self) -> DryRun:
        return DryRun()

    def program(self, placement: Placement | None = None) -> Program:
        """A program with a `placement` must be built exactly as its dry run was."""
        return Program(self._buffer_source(placement))

    def is_too_small_for(self, placement: Placement) -> bool:
        """If so, the arena will take a new block, and older programs will keep the old one."""
        return 0 in self._slots and self._slots[0].size < placement.block

    def _buffer_source(self, placement: Placement | None) -> Callable[[int], np.ndarray]:
        slots = itertools.count(1)
        if placement is None:
            return lambda count: self._floats(next(slots), count)
        places: Iterator[tuple[int, int | None]] = zip(*placement[:2], strict=True)

        def take(count: int) -> np.ndarray:
            size, start = next(places, (None, None))
            if size != count:
                raise RuntimeError("a plan asked for other buffers than it did in its dry run")
            if start is None:
                return self._floats(next(slots), count)
            return self._floats(0, placement.block)[start : start + count]

        return take

    def _floats(self, slot: int, count: int) -> np.ndarray:
        if slot not in self._slots or self._slots[slot].size < count:
            self._slots.pop(slot, None)  # first, as a GPU may lack the room for both
            self._slots[slot] = self._allocate(count)
        return self._slots[slot][:count]

    def _allocate(self, count: int) -> np.ndarray:
        return aligned((count,))
