"""Sparse gradients: a few rows of a table, which are added by the tree row by row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.indexing.rows import ROWS_AHEAD, prefetch_row
from singa_py.kernels.lang import WIDTH, Bytes, Floats, Ints, inline
from singa_py.kernels.lang.simd import load, stack_floats, store
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime import Kernel, Program, contiguous, devices, require, split
from singa_py.kernels.runtime.counted import CountedProgram
from singa_py.kernels.runtime.program import aligned

_DIGIT_BITS = 12  # a digit's counts fit in the first-level cache
_STACK_FLOATS = 64 * WIDTH  # a vector for each level of the tree


class Rows(NamedTuple):
    """`values[i]` belongs to row `ids[i]`. A listed row counts as touched, even if it is zero."""

    ids: np.ndarray
    values: np.ndarray

    @classmethod
    def none(cls, columns: int) -> "Rows":
        return cls(np.empty(0, np.int64), np.empty((0, columns), np.float32))


@inline
def _merge(order: Ints, keys: Ints, middle: int, count: int) -> None:
    """Write the stable order of `keys`, which consist of two sorted runs split at `middle`."""
    left, right, place = 0, middle, 0
    while left < middle and right < count:
        takes_right = int(keys[right] < keys[left])  # branchless, as a branch is unpredictable
        order[place] = left + takes_right * (right - left)
        left, right, place = left + 1 - takes_right, right + takes_right, place + 1
    rest = left if left < middle else right
    for i in range(count - place):
        order[place + i] = rest + i


@inline
def _radix_sort(order: Ints, keys: Ints, count: int, bits: int, spare: Ints) -> None:
    """The stable order of keys below 2^bits. `spare` has room for them and a digit's counts."""
    passes, starts = (bits + _DIGIT_BITS - 1) // _DIGIT_BITS, spare + count
    width = (bits + passes - 1) // passes
    mask = (1 << width) - 1
    source, target = (spare, order) if passes % 2 else (order, spare)
    for i in range(count):
        source[i] = i
    for done in range(passes):
        shift = done * width
        for digit in range(mask + 1):
            starts[digit] = 0
        for i in range(count):
            starts[keys[i] >> shift & mask] += 1
        start = 0
        for digit in range(mask + 1):
            starts[digit], start = start, start + starts[digit]
        for i in range(count):
            digit = keys[source[i]] >> shift & mask
            target[starts[digit]] = source[i]
            starts[digit] += 1
        source, target = target, source


@Kernel
def _group(
    task: int, leaves: Ints, levels: int, count: int, keys: Ints, spare: Ints,
    order: Ints, edges: Ints, ids: Ints, runs: Ints,
) -> None:  # fmt: skip
    """Sort the entries by row. Row ids[i] then has the entries from edges[i], for i < runs[0].

    `keys` start as row ids, and get each entry's leaf as low bits. A negative id gives -1 runs.
    """
    used, bits = 0, 0
    for i in range(count):
        keys[i] = keys[i] << levels | leaves[i]
        used |= keys[i]
    if used < 0:
        runs[0] = -1
        return
    while used >> bits:
        bits += 1
    falls, middle = 0, count
    for i in range(1, count):
        if keys[i] < keys[i - 1]:
            falls, middle = falls + 1, i
            if falls > 1:
                break
    if falls > 1:
        _radix_sort(order, keys, count, bits, spare)
    else:  # such as two siblings' sums
        _merge(order, keys, middle, count)
    run, last = 0, -1
    for place in range(count):
        row = keys[order[place]] >> levels
        edges[run], ids[run] = place, row
        run, last = run + int(row != last), row
    edges[run], runs[0] = count, run


@inline
def _entry(number: int, columns: int, first: Floats, in_first: int, second: Floats) -> Floats:
    return first + number * columns if number < in_first else second + (number - in_first) * columns


@Kernel
def _add_runs(
    task: int, share: int, runs: int, edges: Ints, order: Ints, keys: Ints, columns: int,
    first: Floats, in_first: int, second: Floats, out: Floats,
) -> None:  # fmt: skip
    """Add each row's entries. The highest bit in which two keys differ is their level."""
    stack = stack_floats(_STACK_FLOATS)
    for run in range(task * share, min(runs, (task + 1) * share)):
        start, stop = edges[run], edges[run + 1]
        ahead = order[edges[min(runs - 1, run + ROWS_AHEAD)]]
        prefetch_row(_entry(ahead, columns, first, in_first, second), columns)
        for j in range(0, columns, WIDTH):
            total = load(_entry(order[start], columns, first, in_first, second) + j, columns - j)
            # `waiting` has a bit for the level of each left sibling on the stack.
            depth, waiting = 0, 0
            for place in range(start + 1, stop):
                value = load(
                    _entry(order[place], columns, first, in_first, second) + j, columns - j
                )
                gap = keys[order[place]] ^ keys[order[place - 1]]
                if not gap:
                    total = total + value
                    continue
                while gap & (gap - 1):
                    gap &= gap - 1
                while waiting & (gap - 1):
                    depth, waiting = depth - 1, waiting & (waiting - 1)
                    total = load(stack + depth * WIDTH, WIDTH) + total
                store(stack + depth * WIDTH, total, WIDTH)
                depth, waiting, total = depth + 1, waiting | gap, value
            for below in range(depth - 1, -1, -1):
                total = load(stack + below * WIDTH, WIDTH) + total
            store(out + (run * columns + j), total, columns - j)


class RowSums:
    """A prepared `sum_rows`, for parts whose arrays are refilled between calls."""

    def __init__(self, parts: Sequence[Rows], grains: Sequence[np.ndarray] | None = None) -> None:
        self._columns = columns = parts[0].values.shape[1]
        fits = all(part.values.shape == (len(part.ids), columns) for part in parts)
        require(fits, "sum_rows", *(part.values for part in parts))
        self._parts = [part for part in parts if len(part.ids)]
        count = sum(len(part.ids) for part in parts)
        leaves = np.concatenate(grains) if grains else np.zeros(count, np.int64)
        require(leaves.shape == (count,), "sum_rows", leaves)
        levels = int(leaves.max(initial=0)).bit_length() if grains else 0
        self._keys, self._order, self._edges, self._ids = np.empty((4, count + 1), np.int64)
        spare, self._runs = np.empty(count + (1 << _DIGIT_BITS), np.int64), np.empty(1, np.int64)
        self._sorting, found = Program(), (self._order, self._edges, self._ids, self._runs)
        self._sorting.call(_group, 1, leaves, levels, count, self._keys, spare, *found)

    def total(self) -> Rows:
        """The sums of the parts' current contents, in new arrays."""
        if not self._parts:
            return Rows.none(self._columns)
        np.concatenate([part.ids for part in self._parts], out=self._keys[:-1])
        self._sorting.run()
        runs, columns = int(self._runs[0]), self._columns
        require(runs > 0, "sum_rows", self._keys)
        # One or two parts are read in place. More are concatenated first.
        *earlier, last = [np.ascontiguousarray(part.values) for part in self._parts]
        first = (*earlier, last)[0]
        if earlier[1:]:
            first = np.concatenate([*map(devices.to_host, earlier)])
        program = devices.program_on(first, last)
        out = np.empty((runs, columns), np.float32)
        self._append_sums(program, out, first, last)
        program.run()
        return Rows(self._ids[:runs].copy(), out)

    @property
    def needs_python(self) -> bool:
        """If not, `append_total` can take the place of `total`."""
        return not (1 <= len(self._parts) <= 2 and all(contiguous(*x) for x in self._parts))

    def buffers(self) -> tuple[Rows, np.ndarray]:
        """For `append_total`: room for the sums, and where it writes how many rows they have."""
        ids = self._ids[:-1]
        ids.fill(0)  # they are checked when a call on them is appended
        return Rows(ids, aligned((len(ids), self._columns))), self._runs

    def append_total(self, program: Program, out: np.ndarray) -> None:
        """`out` are the values of `buffers`."""
        start = 0
        for ids, _ in self._parts:
            keys = self._keys[start : start + len(ids)]
            copy(program, keys.view(np.float32), ids.view(np.float32))  # which keeps their bits
            start += len(ids)
        program.extend(self._sorting)
        counted = CountedProgram(program, self._runs, len(out))
        self._append_sums(counted, out, self._parts[0].values, self._parts[-1].values)

    def _append_sums(
        self, program: Program, out: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> None:
        entries = self._edges, self._order, self._keys, self._columns, first, len(first), last
        program.call(_add_runs, *split(len(out), self._columns), len(out), *entries, out)


def sum_rows(parts: Sequence[Rows], grains: Sequence[np.ndarray] | None = None) -> Rows:
    """Each touched row's sum, in the order of `parts` and of their entries.

    With `grains`, the number of each entry's grain, those sums are made for each grain and then
    added by the tree. A row that a sibling lacks moves up unchanged.
    """
    return RowSums(parts, grains).total()


@Kernel
def _find_blocks(
    _: int, edges: Ints, blocks: Ints, ids: Ints, count: Ints, block_rows: int, columns: int
) -> None:
    found, last, per_row = 0, -1, 1.0 / block_rows
    for i in range(count[0]):
        block = int((ids[i] + 0.5) * per_row)  # exact below 2^50, and quicker than a division
        edges[found] = i * columns
        found, last = found + int(block != last), block
    edges[found], blocks[0] = count[0] * columns, found


def find_blocks(
    program: Program, edges: np.ndarray, blocks: np.ndarray, ids: np.ndarray, count: np.ndarray,
    block_rows: int, columns: int,
) -> None:  # fmt: skip
    """Of the first count[0] sorted ids: how many blocks of the table they touch, and the edges of
    those blocks among the rows' floats."""
    require(contiguous(edges, ids), "find_blocks", edges, ids)
    program.call(_find_blocks, 1, edges, blocks, ids, count, block_rows, columns)


@Kernel
def _mark_rows(task: int, share: int, count: int, ids: Ints, marks: Bytes) -> None:
    for i in range(task * share, min(count, (task + 1) * share)):
        marks[ids[i]] = 1


def mark_rows(program: Program, marks: np.ndarray, ids: np.ndarray) -> None:
    """marks[ids] = True, for distinct ids that the caller keeps in bounds."""
    require(marks.dtype == bool and contiguous(marks, ids), "mark_rows", marks, ids)
    program.call(_mark_rows, *split(len(ids), 1), len(ids), ids, marks.view(np.uint8))
