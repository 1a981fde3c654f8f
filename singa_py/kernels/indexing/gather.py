"""Gathers rows of many arrays into one batch, and adds them back, in a single call."""

from collections.abc import Mapping

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints
from singa_py.kernels.lang.simd import load, store
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Kernel, Program, require
from singa_py.kernels.runtime.compiler import address

_LAYOUT_WORDS = 3  # an array's offset from the batch, the step between its rows, and their number


@Kernel
def _move(
    _: int, batch: Floats, count: int, columns: int, layouts: Ints, which: Ints, rows: Ints,
    adds: int,
) -> None:  # fmt: skip
    for i in range(count):
        layout = layouts + which[i] * _LAYOUT_WORDS
        if 0 <= rows[i] < layout[2]:
            row, place = batch + i * columns, batch + (layout[0] + rows[i] * layout[1])
            for j in range(0, columns, WIDTH):
                value = load(place + j, columns - j)
                if adds:
                    store(place + j, value + load(row + j, columns - j), columns - j)
                else:
                    store(row + j, value, columns - j)


def _emit(
    program: Program,
    batch: np.ndarray,
    arrays: Mapping[int, np.ndarray],
    keys: np.ndarray,
    rows: np.ndarray,
    adds: bool,
) -> None:
    require(keys.shape == rows.shape == batch.shape[:1], "gather", batch, keys, rows)
    origin, shape, layouts = address(batch), batch.shape[1:], list[int]()
    for array in arrays.values():
        if not array.flags.c_contiguous and not array[:1].flags.c_contiguous:
            require(not adds, "scatter_add", array)
            array = row_major(program, array)
        require(array.shape[1:] == shape and array.dtype == batch.dtype, "gather", batch, array)
        program.keep(array)
        layouts += (address(array) - origin) // 4, array.strides[0] // 4, len(array)
    places = dict(zip(arrays, range(len(arrays)), strict=True))
    which = np.fromiter(map(places.__getitem__, keys.tolist()), np.int64, len(keys))
    tables = np.array(layouts, np.int64), which, np.ascontiguousarray(rows)
    program.call(_move, 1, batch, len(batch), batch.size // len(batch), *tables, adds)


def gather(
    program: Program, arrays: Mapping[int, np.ndarray], keys: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """A new buffer whose row i is arrays[keys[i]][rows[i]]."""
    out = program.buffer(len(rows), *arrays[keys[0]].shape[1:])
    _emit(program, out, arrays, keys, rows, adds=False)
    return out


def scatter_add(
    program: Program,
    arrays: Mapping[int, np.ndarray],
    keys: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
) -> None:
    """arrays[keys[i]][rows[i]] += x[i], in the order of i."""
    _emit(program, row_major(program, x), arrays, keys, rows, adds=True)
