"""A list of kernel calls on fixed buffers, which can be run any number of times."""

import math

import numpy as np

from singa_py.kernels import threads
from singa_py.kernels.compiler import Argument, Kernel, address
from singa_py.kernels.strides import memory_order

_CACHE_LINE = 64
_CHUNK_FLOATS = 1 << 16  # a program without an arena cuts its small buffers from these
_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 8192  # in floats touched: below this, handing a task over costs more than it saves


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -address(memory) % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def task_count(work: int) -> int:
    """How many tasks to cut `work` floats into, so that the threads end together."""
    if threads.pool.threads == 1:
        return 1
    return max(1, min(threads.pool.threads * _TASKS_PER_THREAD, work // _SMALLEST_TASK))


def split(items: int, work_per_item: int, multiple: int = 1) -> tuple[int, int]:
    """The number of tasks for `items`, and the items in each."""
    size = ceil_div(ceil_div(items, task_count(items * work_per_item)), multiple) * multiple
    return ceil_div(items, size or 1), size


class Arena:
    """Buffers for programs that never run at the same time, and so can use the same memory."""

    def __init__(self) -> None:
        self._slots: dict[int, np.ndarray] = {}

    def floats(self, slot: int, count: int) -> np.ndarray:
        if slot not in self._slots or self._slots[slot].size < count:
            self._slots[slot] = aligned((count,))
        return self._slots[slot][:count]


_NO_CHUNK = np.empty(0, np.float32)


class Program:
    def __init__(self, arena: Arena | None = None) -> None:
        self._arena = arena
        self._buffers = 0
        self._chunk, self._chunk_used = _NO_CHUNK, 0
        self._words: list[int] = []
        self._kept_alive: list[tuple[Argument, ...]] = []
        self._table = np.empty(0, np.int64)
        self._table_address = 0

    def buffer(self, *shape: int) -> np.ndarray:
        """Floats for a call to write. Their contents last only until the arena's next program."""
        count = math.prod(shape)
        if self._arena is not None:
            self._buffers += 1
            return self._arena.floats(self._buffers, count).reshape(shape)
        if count > _CHUNK_FLOATS // 4:
            return aligned(shape)
        start = self._chunk_used + -self._chunk_used % (_CACHE_LINE // 4)
        if start + count > len(self._chunk):
            self._chunk, start = aligned((_CHUNK_FLOATS,)), 0
        self._chunk_used = start + count
        return self._chunk[start : start + count].reshape(shape)

    def buffer_like(self, array: np.ndarray) -> np.ndarray:
        """A buffer of the same shape, whose axes lie in memory in the same order."""
        if array.flags.c_contiguous:
            return self.buffer(*array.shape)
        order = memory_order(array)
        buffer = self.buffer(*(array.shape[axis] for axis in order))
        return buffer.transpose([order.index(axis) for axis in range(array.ndim)])

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        row_length = threads.ROW_HEADER + len(arguments)
        self._words += [kernel.address, tasks, row_length, *kernel.pack(arguments)]
        self._kept_alive.append(arguments)

    def keep(self, array: np.ndarray) -> None:
        """Keep alive an array that a call reaches through a table of offsets."""
        self._kept_alive.append((array,))

    def run(self) -> None:
        if len(self._table) != len(self._words):
            self._table = np.array(self._words, np.int64)
            self._table_address = address(self._table)
        threads.pool.walk(self._table_address, len(self._words))
