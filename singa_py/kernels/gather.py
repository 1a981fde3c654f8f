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
    origin, starts = address(batch), {}
    for key, array in {id(array): array for array, _ in places}.items():
        if not adds and not array[:1].flags.c_contiguous:
            array = row_major(program, array)
        fits = array.shape[1:] == batch.shape[1:] and array.dtype == batch.dtype
        require(fits and array[:1].flags.c_contiguous, "gather", batch, array)
        start, step = (address(array) - origin) // 4, array.strides[0] // 4
        rows = len(array)  # indexing what follows checks each row's number
        starts[key] = range(start, start + step * rows, step) if step else [start] * rows
        program.keep(array)
    offsets = np.array([starts[id(array)][row] for array, row in places], np.int64)
    program.call(_move, 1, batch, len(batch), batch.size // len(batch), offsets, adds)


def gather(program: Program, places: Sequence[Place]) -> np.ndarray:
    """A new buffer whose row i is the row at places[i]."""
    out = program.buffer(len(places), *places[0][0].shape[1:])
    _emit(program, out, places, adds=False)
    return out


def scatter_add(program: Program, places: Sequence[Place], x: np.ndarray) -> None:
    """Add x[i] to the row at places[i], in the order of i."""
    _emit(program, row_major(program, x), places, adds=True)
