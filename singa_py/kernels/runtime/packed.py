"""Calls on sequences that lie end to end in a buffer, whose lengths change from run to run.

The calls are appended once, for buffers of a fixed capacity. Before each run, the few words of
their table that count rows and tasks are written anew, so that they stop at the last token.
"""

import functools
import inspect
import weakref
from collections.abc import Callable

import numpy as np

from singa_py.errors import JobError
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.compiler import Argument, Kernel, address
from singa_py.kernels.runtime.program import Program, ceil_div

ONLY_ON_CPU = 'sequences of mixed lengths run only on the CPU. Use the device "cpu".'
_COUNTS = ("size", "rows", "count", "examples", "matrices")
_LINE_FLOATS = 16

TaskTable = Callable[[], np.ndarray]
"""Gives a row for each task of a call, for the lengths of the moment."""


class PackedRows:
    """Where each example's tokens lie among `capacity` rows. `refill` changes the arrays in place.

    With no `capacity`, there is a row for each token, and the lengths never change.
    """

    def __init__(self, counts: np.ndarray, longest: int, capacity: int | None = None) -> None:
        self.longest, self.is_refilled = longest, capacity is not None
        self.capacity = capacity or int(counts.sum())
        self.tokens = 0
        self.counts = np.zeros(len(counts), np.int64)
        self.float_counts = np.zeros((len(counts), 1), np.float32)
        self.starts = np.zeros(len(counts) + 1, np.int64)
        """Example e has the rows from starts[e] to starts[e + 1]."""
        self.lasts = np.zeros(len(counts), np.int64)
        """The row of each example's last token."""
        self.examples = np.zeros(self.capacity, np.int64)
        """The example of each row."""
        self.positions = np.zeros(self.capacity, np.int64)
        """Each row's place in its example."""
        self.shifted_positions = {0: self.positions}
        """By the place that an example's first row counts as."""
        self._edges: dict[int, np.ndarray] = {1: self.starts}
        self._calls = weakref.WeakKeyDictionary[Program, _VaryingCalls]()
        self.refill(counts)

    def refill(self, counts: np.ndarray) -> None:
        tokens = int(counts.sum())
        if counts.min() < 1 or counts.max() > self.longest or tokens > self.capacity:
            raise ValueError(
                f"the lengths {counts} are not from 1 to {self.longest}, in {self.capacity} rows"
            )
        self.tokens, self.counts[:], self.float_counts[:, 0] = tokens, counts, counts
        np.cumsum(counts, out=self.starts[1:])
        self.lasts[:] = self.starts[1:] - 1
        self.examples[:tokens] = np.arange(len(counts)).repeat(counts)
        self.positions[:tokens] = np.arange(tokens) - self.starts[:-1].repeat(counts)
        for start, shifted in self.shifted_positions.items():
            np.add(self.positions, start, out=shifted)
        for grain, edges in self._edges.items():
            edges[:-1], edges[-1] = self.starts[:-1:grain], tokens

    def positions_from(self, start: int) -> np.ndarray:
        return self.shifted_positions.setdefault(start, self.positions + start)

    def edges(self, grain: int) -> np.ndarray:
        """The first row of each `grain` of examples, and then the number of tokens."""
        if grain not in self._edges:
            self._edges[grain] = np.append(self.starts[:-1:grain], self.tokens)
        return self._edges[grain]

    def program(self, program: Program, grain: int | None = None) -> "PackedProgram":
        """`program` for calls over these rows. Their sums restart at each `grain` of examples."""
        if program.on_gpu:
            raise JobError(ONLY_ON_CPU)
        return PackedProgram(unpacked(program), self, min(grain or self.capacity, len(self.counts)))

    def _calls_in(self, program: Program) -> "_VaryingCalls":
        if program not in self._calls:
            calls = self._calls[program] = _VaryingCalls()
            # A strong reference would be a cycle, and keep a dropped plan's memory.
            program.pause(functools.partial(calls.resize, weakref.proxy(program), self))
        return self._calls[program]


class _VaryingCalls:
    """The calls of one program that depend on one batch's lengths."""

    def __init__(self) -> None:
        self.even: list[tuple[int, ...]] = []
        """For a call that cuts its items evenly: its position, that of its count, the count for
        each row, its tasks, the items that they cover, and the multiple for a task's share."""
        self.tabled: list[tuple[int, TaskTable]] = []
        self._tables: list[np.ndarray] = []

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        return np.array(self.even, np.int64).reshape(-1, 6).T.copy()

    def resize(self, program: Program, rows: PackedRows) -> None:
        words, tokens, capacity = program._table, rows.tokens, rows.capacity
        at, count_at, count, most_tasks, covered, multiple = self._columns
        pool = threads.pool.threads
        tasks = np.minimum(most_tasks, ceil_div(most_tasks * tokens, capacity * pool) * pool)
        items = ceil_div(covered * tokens, capacity)
        share = ceil_div(items, tasks * multiple) * multiple
        words[at + threads.TASKS], words[at + threads.ROW_HEADER] = ceil_div(items, share), share
        words[count_at] = count * tokens
        self._tables = [make() for _, make in self.tabled]  # they must outlast the run
        for (start, _), table in zip(self.tabled, self._tables, strict=True):
            words[start + threads.TASKS] = len(table)
            words[start + threads.ROW_HEADER] = address(table)


@functools.cache
def _count_of(kernel: Kernel) -> tuple[int, str]:
    """The place and the name of the argument that counts a kernel's outermost items."""
    first, *others = list(inspect.signature(kernel._body).parameters.values())[1:]
    place, name = next((i, x.name) for i, x in enumerate(others, 1) if x.annotation is int)
    if first.name != "share" or name not in _COUNTS:
        raise TypeError(f"{kernel.name} cannot stop at a batch's last token")
    return place, name


class PackedProgram(Program):
    """Appends to `plain` calls that go over all of `rows`, and run on those that hold tokens.

    The rows must be the outermost axis of a call's work. Its kernel's first argument is `share`,
    and the next whole number counts that work's outermost items, under a name in `_COUNTS`.
    """

    uses_templates = False

    def __init__(self, plain: Program, rows: PackedRows, grain: int) -> None:
        self.plain, self.rows, self.edges = plain, rows, rows.edges(grain)
        self.grains = len(self.edges) - 1

    def per_row(self, count: int) -> int:
        """How many of a call's `count` items each row has."""
        if count % self.rows.capacity:
            raise TypeError(f"a call on {count} items does not go over {self.rows.capacity} rows")
        return count // self.rows.capacity

    def buffer(self, *shape: int) -> np.ndarray:
        return self.plain.buffer(*shape)

    def pause(self, action: Callable[[], None]) -> None:
        self.plain.pause(action)

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        place, name = _count_of(kernel)
        count, at = self.per_row(int(arguments[place])), self.plain.position
        if self.rows.is_refilled:
            count_at, covered = at + threads.ROW_HEADER + place, tasks * int(arguments[0])
            multiple = _LINE_FLOATS if name == "size" else 1
            row = at, count_at, count, tasks, covered, multiple
            self.rows._calls_in(self.plain).even.append(row)
        self.plain.call(kernel, tasks, *arguments)

    def call_by_table(self, kernel: Kernel, table: TaskTable, *arguments: Argument) -> None:
        """Append a call whose first argument is its table of tasks."""
        if self.rows.is_refilled:
            self.rows._calls_in(self.plain).tabled.append((self.plain.position, table))
        first = table()
        self.plain.call(kernel, len(first), first, *arguments)


def unpacked(program: Program) -> Program:
    """The program for calls that do not go over tokens, such as those on weights."""
    return program.plain if isinstance(program, PackedProgram) else program
