"""Rows picked by number: batches from a data set, and look-ups in a table."""

from typing import Any

import numpy as np

from singa_py.kernels.lang import WIDTH, Bytes, Doubles, Floats, Ints, inline
from singa_py.kernels.lang.simd import load, prefetch, store
from singa_py.kernels.lang.target import LINE
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split
from singa_py.kernels.runtime.packed import PackedProgram, unpacked
from singa_py.mapped import release

_MOMENT_ROWS = 1024  # rows in one partial sum of `power_sums`
_SUMMED_BYTES = 16 << 20  # of a mapped table, before its pages are dropped
ROWS_AHEAD = 16  # the prefetch distance: every row of a large table is a cache miss
_LONG_ROWS_AHEAD, _PREFETCHED_COLUMNS = 4, 1024


@inline
def prefetch_row(row: Floats, columns: int) -> None:
    """Prefetch a row's first two cache lines. The hardware prefetcher follows a longer row."""
    prefetch(row)
    prefetch(row + (min(columns, 2 * LINE) - 1))


def _gather_kernel(source: Any, name: str) -> Kernel:
    per_line = 4 * LINE // np.dtype(name).itemsize

    def body(
        task: int, share: int, out: Floats, count: int, ids: Ints, table: source, rows: int,
        columns: int, shift: Floats, scale: Floats,
    ) -> None:  # fmt: skip
        for i in range(task * share, min(count, (task + 1) * share)):
            ahead = table + ids[min(count - 1, i + _LONG_ROWS_AHEAD)] * columns
            for j in range(0, min(columns, _PREFETCHED_COLUMNS), per_line):
                prefetch(ahead + j)
            if 0 <= ids[i] < rows:
                target, row = out + i * columns, table + ids[i] * columns
                for j in range(columns):
                    target[j] = (np.float32(row[j]) - shift[j]) / scale[j]

    return Kernel(body, f"rows.gather_{name}")


def _power_sums_kernel(source: Any, name: str) -> Kernel:
    def body(
        task: int, out: Doubles, table: source, rows: int, columns: int,
        centre: Doubles, square: int,
    ) -> None:  # fmt: skip
        sums = out + task * columns
        for j in range(columns):
            sums[j] = 0.0
        for i in range(task * _MOMENT_ROWS, min(rows, (task + 1) * _MOMENT_ROWS)):
            row = table + i * columns
            for j in range(columns):
                deviation = np.float64(row[j]) - centre[j]
                sums[j] += deviation * deviation if square else deviation

    return Kernel(body, f"rows.power_sums_{name}")


_SOURCES = {"float32": Floats, "uint8": Bytes}
_GATHER = {name: _gather_kernel(source, name) for name, source in _SOURCES.items()}
_POWER_SUMS = {name: _power_sums_kernel(source, name) for name, source in _SOURCES.items()}


def gather_scaled(
    program: Program,
    out: np.ndarray,
    table: np.ndarray,
    ids: np.ndarray,
    shift: np.ndarray,
    scale: np.ndarray,
) -> None:
    """out[i] = (table[ids[i]] - shift) / scale, from floats or bytes."""
    columns = table[0].size
    fits = out.size == ids.size * columns and shift.size == scale.size == columns
    require(fits and contiguous(out, table, ids, shift, scale), "gather_scaled", out, table, ids)
    tasks, share = split(ids.size, columns)
    source = (table, len(table), columns)
    program.call(_GATHER[table.dtype.name], tasks, share, out, ids.size, ids, *source, shift, scale)


def power_sums(table: np.ndarray, centre: np.ndarray, square: bool) -> np.ndarray:
    """Float64 sums down each column of `table - centre`, or of its squares.

    The result has a row for each chunk of rows, summed in order. The caller adds those up.
    """
    columns = table[0].size
    require(centre.size == columns and contiguous(table, centre), "power_sums", table, centre)
    out = np.empty((ceil_div(len(table), _MOMENT_ROWS), columns))
    kernel = _POWER_SUMS[table.dtype.name]
    step = ceil_div(_SUMMED_BYTES, _MOMENT_ROWS * table[0].nbytes)
    for start in range(0, len(out), step):
        sums, rows = out[start : start + step], table[start * _MOMENT_ROWS :]
        program = Program()
        program.call(kernel, len(sums), sums, rows, len(rows), columns, centre, square)
        program.run()
        release(table)
    return out


@Kernel
def _take_rows(
    task: int, share: int, out: Floats, count: int, ids: Ints,
    table: Floats, rows: int, columns: int,
) -> None:  # fmt: skip
    for i in range(task * share, min(count, (task + 1) * share)):
        prefetch_row(table + ids[min(count - 1, i + ROWS_AHEAD)] * columns, columns)
        if 0 <= ids[i] < rows:
            target, row = out + i * columns, table + ids[i] * columns
            for j in range(0, columns, WIDTH):
                store(target + j, load(row + j, columns - j), columns - j)


def take_rows(program: Program, out: np.ndarray, table: np.ndarray, ids: np.ndarray) -> None:
    """out[i] = table[ids[i]]"""
    columns = table[0].size
    fits = out.size == ids.size * columns
    require(fits and contiguous(out, table, ids), "take_rows", out, table, ids)
    tasks, share = split(ids.size, columns)
    program.call(_take_rows, tasks, share, out, ids.size, ids, table, len(table), columns)


@inline
def _add_row(target: Floats, row: Floats, columns: int) -> None:
    for j in range(0, columns, WIDTH):
        store(target + j, load(target + j, columns - j) + load(row + j, columns - j), columns - j)


@Kernel
def _add_token_rows(
    task: int, edges: Ints, per_token: int, tables: Floats, rows: int, columns: int,
    ids: Ints, x: Floats,
) -> None:  # fmt: skip
    for i in range(edges[task] * per_token, edges[task + 1] * per_token):
        if 0 <= ids[i] < rows:
            _add_row(tables + (task * rows + ids[i]) * columns, x + i * columns, columns)


@Kernel
def _add_rows(
    task: int, share: int, tables: Floats, rows: int, columns: int, ids: Ints, count: int, x: Floats
) -> None:
    for i in range(task * share, min(count, (task + 1) * share)):
        if 0 <= ids[i] < rows:
            _add_row(tables + (task * rows + ids[i]) * columns, x + i * columns, columns)


def add_rows(
    program: Program, tables: np.ndarray, ids: np.ndarray, x: np.ndarray, grain: int
) -> None:
    """tables[i // grain, ids[i]] += x[i], in the order of i. A packed program sets the grains."""
    rows, columns = tables.shape[1], tables[0, 0].size
    grains = program.grains if isinstance(program, PackedProgram) else ceil_div(ids.size, grain)
    fits = x.size == ids.size * columns and len(tables) == grains
    require(fits and contiguous(tables, ids, x), "add_rows", tables, ids, x)
    if isinstance(program, PackedProgram):
        runs = program.edges, program.per_row(ids.size)
        program.plain.call(_add_token_rows, grains, *runs, tables, rows, columns, ids, x)
    else:
        program.call(_add_rows, grains, grain, tables, rows, columns, ids, ids.size, x)


@Kernel
def _first_uses(
    _: int, count: int, used: Ints, per_token: int, ids: Ints, rows: int,
    seen: Ints, places: Ints, firsts: Ints,
) -> None:  # fmt: skip
    stop = used[0] * per_token
    for i in range(stop - 1, -1, -1):
        if 0 <= ids[i] < rows:
            seen[ids[i]] = i
    for i in range(count):
        places[i] = seen[ids[i]] if i < stop and 0 <= ids[i] < rows else -1
        firsts[i] = ids[i] if places[i] == i else -1


def first_uses(program: Program, ids: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For ids of a table of `rows`: where each first occurs, and the ids with -1 for repeats."""
    require(contiguous(ids), "first_uses", ids)
    used = np.array([ids.size]), 1
    if isinstance(program, PackedProgram):
        used = program.rows.starts[-1:], program.per_row(ids.size)
    seen, (places, firsts) = np.empty(rows, np.int64), np.empty((2, ids.size), np.int64)
    unpacked(program).call(_first_uses, 1, ids.size, *used, ids, rows, seen, places, firsts)
    return places, firsts
