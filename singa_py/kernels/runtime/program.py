"""A list of kernel calls on fixed buffers, which can be run any number of times."""

import itertools
import math
import operator
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.compiler import Argument, Kernel, address
from singa_py.kernels.runtime.strides import memory_order

_Count = TypeVar("_Count", int, np.ndarray)
_CACHE_LINE = 64
_WORD = 8
_CHUNK_FLOATS = 1 << 16  # a program without an arena cuts small buffers from chunks of this size
_MOST_TEMPLATES = 8192
_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 2048  # in floats touched: below this, handing a task over costs more than it saves
_SMALLEST_SPARE_TASK = 1 << 15  # of extra tasks for work stealing, which moves their data

Pause = tuple[int, Callable[[], None]]
"""A position in a program, and the Python function to call there."""


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -address(memory) % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def ceil_div(count: _Count, size: _Count | int) -> _Count:
    quotient: _Count = -(-count // size)
    return quotient


def task_count(work: int) -> int:
    """How many tasks to cut `work` floats into, so that the threads end together."""
    count = threads.pool.threads
    if count > 1:
        count *= max(1, min(_TASKS_PER_THREAD, work // (count * _SMALLEST_SPARE_TASK)))
    return max(1, min(count, work // _SMALLEST_TASK))


def split(items: int, work_per_item: int, multiple: int = 1) -> tuple[int, int]:
    """The number of tasks for `items`, and the items in each."""
    size = ceil_div(ceil_div(items, task_count(items * work_per_item)), multiple) * multiple
    return ceil_div(items, size or 1), size


class Program:
    on_gpu: ClassVar[bool] = False
    uses_templates: ClassVar[bool] = True
    """Whether `ByLayout` may append a call's words directly, without `call`."""
    timer: ClassVar[Callable[[str, float, float], None] | None] = None
    """While profiling, a callback that gets each name with the start and stop time of its calls."""

    def __init__(self, take_floats: Callable[[int], np.ndarray] | None = None) -> None:
        """`take_floats` gives the buffers of a program in an arena."""
        self._names: dict[int, str] = {}
        self._take_floats = take_floats
        self._chunk, self._chunk_used = np.empty(0, np.float32), 0
        self._words: list[int] = []
        self._kept_alive: list[Sequence[Argument]] = []
        self._checks: list[Callable[[], None]] = []
        self._pauses: list[Pause] = []
        self._table = np.empty(0, np.int64)
        self._table_address = 0

    def buffer(self, *shape: int) -> np.ndarray:
        """Floats for a call to write. In an arena, they last until the last call that gets them."""
        count = math.prod(shape)
        if self._take_floats is not None:
            return self._take_floats(count).reshape(shape)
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

    def stop_if(self, flag: np.ndarray) -> None:
        """Append a conditional stop: a run without pauses ends here if `flag[0]` is not 0."""
        self._words += [threads.STOP_IF, 0, threads.ROW_HEADER + 1, address(flag)]
        self.keep(flag)

    def extend(self, other: "Program") -> None:
        """Append the calls that `other` has so far."""
        if other.needs_python:
            raise ValueError("a program's pauses and checks cannot be appended to another")
        self._words += other._words
        self._kept_alive += other._kept_alive

    def side_by_side(self, others: Sequence["Program"]) -> None:
        """Append one call that runs `others` in parallel, a thread each. None may need Python."""
        tables = [np.array(other._words, np.int64) for other in others]
        self._kept_alive += [tables, *(kept for other in others for kept in other._kept_alive)]
        places = np.array([(address(table), len(table)) for table in tables], np.int64)
        self.call(threads.walk_own_table, len(tables), places)

    @property
    def needs_python(self) -> bool:
        return bool(self._pauses or self._checks)

    def keep(self, array: np.ndarray) -> None:
        """Keep alive, and unshared, an array that a call reaches through a table of offsets."""
        self._kept_alive.append((array,))

    def after_each_run(self, check: Callable[[], None]) -> None:
        """Call `check` after each run. A kernel cannot raise, but can set a flag for it."""
        self._checks.append(check)

    @property
    def position(self) -> int:
        """The position just after the last call so far."""
        return len(self._words)

    def name_calls(self, name: str, suffix: str = "") -> None:
        """Give the following calls a name in the profile."""
        if Program.timer is not None:
            self._names[self.position] = name + suffix

    def pause(self, action: Callable[[], None]) -> None:
        """Every run stops here for `action`, which may run other programs."""
        self._pauses.append((self.position, action))

    def run(self, pauses: Sequence[Pause] = ()) -> None:
        """Run all calls. `pauses` are added to the program's own, for this run only."""
        start = 0
        if pauses or self._pauses:
            for stop, action in sorted([*self._pauses, *pauses], key=operator.itemgetter(0)):
                self._walk(start, stop)
                action()
                start = stop
        self._walk(start, len(self._words))

    def run_until(self, position: int, start: int = 0) -> None:
        """Run the calls from `start` up to `position`. The program must have no pauses."""
        self._walk(start, position)

    def _walk(self, start: int, stop: int) -> None:
        if len(self._table) != len(self._words):
            self._table = np.array(self._words, np.int64)
            self._table_address = address(self._table)
        if self._names and (timer := Program.timer) is not None:
            edges = [start, *(at for at in self._names if start < at < stop), stop]
            name = next((x for at, x in reversed(self._names.items()) if at <= start), "other")
            for first, last in itertools.pairwise(edges):
                name, began = self._names.get(first, name), time.perf_counter()
                self._execute(first, last)
                timer(name, began, time.perf_counter())
        else:
            self._execute(start, stop)
        for check in self._checks:
            check()

    def _execute(self, start: int, stop: int) -> None:
        threads.pool.walk(self._table_address + start * _WORD, stop - start)


class _Template(NamedTuple):
    words: list[int]
    holes: list[tuple[int, int]]
    """Pairs of a word's index, and the index of the array whose address belongs there."""
    tables: tuple[Argument, ...]


class ByLayout:
    """Wraps a function of (program, *arguments), and caches its call by the arguments' layouts.

    An eager graph asks for the same few thousand calls in every grain, and preparing a call takes
    longer than running it. The function must not look at its arrays' contents. Floats reach it
    as arrays, and its other arguments must be hashable.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit, self.__doc__ = emit, emit.__doc__
        self._templates: dict[Hashable, _Template] = {}

    def __call__(self, program: Program, *given: Any) -> None:
        arguments, addresses, layouts = [], [], [threads.pool.threads]
        for x in given:
            if isinstance(x, float):
                x = np.array(x, np.float32)
            arguments.append(x)
            if isinstance(x, np.ndarray):
                addresses.append(address(x))
                x = x.shape, x.strides, x.dtype
            layouts.append(x)
        if not program.uses_templates:
            self._emit(program, *arguments)
            return
        template = self._templates.get(tuple(layouts))
        if template is None:
            self._learn(program, arguments, addresses, tuple(layouts))
            return
        words, start = program._words, len(program._words)
        words += template.words
        for word, i in template.holes:
            words[start + word] = addresses[i]
        program._kept_alive += template.tables, arguments

    def _learn(
        self, program: Program, arguments: list[Any], addresses: list[int], layouts: Hashable
    ) -> None:
        start, kept = len(program._words), len(program._kept_alive)
        self._emit(program, *arguments)
        # A template needs a single call, on no floats but these arrays, at distinct addresses.
        if len(program._kept_alive) != kept + 1 or len(set(addresses)) < len(addresses):
            return
        holes, tables = [], []
        for word, x in enumerate(program._kept_alive[-1], threads.ROW_HEADER):
            if not isinstance(x, np.ndarray):
                continue
            if address(x) in addresses:
                holes.append((word, addresses.index(address(x))))
            elif x.dtype == np.float32:
                return
            else:
                tables.append(x)
        if len(self._templates) >= _MOST_TEMPLATES:
            self._templates.clear()
        self._templates[layouts] = _Template(program._words[start:], holes, tuple(tables))
