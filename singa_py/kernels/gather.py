"""Rows that lie in many arrays, moved to and from one batch in a single call."""

from collections.abc import Sequence

import numpy as np

from singa_py.kernels.compiler import Kernel, address
from singa_py.kernels.copies import row_major
from singa_py.kernels.program import Program
from singa_py.kernels.simd import Floats, Ints, load, store
from singa_py.kernels.strides import require
from singa_py.kernels.target import WIDTH

Place = tuple[np.ndarray, int]
"""An array, and the number of one of its rows."""


@Kernel
def _move(_: int, batch: Floats, rows: int, columns: int, offsets: Ints, adds: int) -> None:
    for i in range(rows):
        row, place = batch + i * columns, batch + offsets[i]
        for j in range(0, columns, WIDTH):
            value = load(place + j, columns - j)
            if adds:
                store(place + j, value + load(row + j, columns - j), columns - j)
            else:
                store(row + j, value, columns - j)


def _emit(program: Program, batch: np.ndarray, places: Sequence[Place], adds: bool) -> None:
    require(len(batch) == len(places), "gather", batch)
    origin, offsets = address(batch), []
    layouts: dict[int, tuple[int, int]] = {}
    for array, row in places:
        if id(array) not in layouts:
            layouts[id(array)] = _layout(program, batch, array, adds)
        start, step = layouts[id(array)]
        if not 0 <= row < len(array):
            raise IndexError(f"gather of row {row} in an array of {len(array)} rows")
        offsets.append((start + row * step - origin) // 4)
    columns = batch.size // len(batch)
    program.call(_move, 1, batch, len(batch), columns, np.array(offsets, np.int64), adds)


def _layout(program: Program, batch: np.ndarray, array: np.ndarray, adds: bool) -> tuple[int, int]:
    """The address of an array with contiguous rows, and the bytes from one row to the next."""
    if not array.flags.c_contiguous and not array[:1].flags.c_contiguous:
        require(not adds, "scatter_add", array)
        array = row_major(program, array)
    fits = array.shape[1:] == batch.shape[1:] and array.dtype == batch.dtype
    require(fits, "gather", batch, array)
    program.keep(array)
    return address(array), array.strides[0]


def gather(program: Program, places: Sequence[Place]) -> np.ndarray:
    """A new buffer whose row i is the row at places[i]."""
    out = program.buffer(len(places), *places[0][0].shape[1:])
    _emit(program, out, places, adds=False)
    return out


def scatter_add(program: Program, places: Sequence[Place], x: np.ndarray) -> None:
    """Add x[i] to the row at places[i], in the order of i."""
    _emit(program, row_major(program, x), places, adds=True)
