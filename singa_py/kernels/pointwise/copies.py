"""Copies between layouts."""

from typing import Any

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I64, emit_load, emit_shuffle, emit_store
from singa_py.kernels.lang.simd import intrinsic, load, splat, store
from singa_py.kernels.runtime import Kernel, Program, ceil_div, require, split
from singa_py.kernels.runtime.program import ByLayout
from singa_py.kernels.runtime.strides import broadcast, merge_axes, offsets, step

_BAND = 16  # source rows in one item of work: a cache line of each target row


def _row(builder: Any, base: Any, stride: Any, number: int) -> Any:
    return builder.gep(base, [builder.mul(stride, I64(number))])


def emit_transposed_square(builder: Any, x: Any, x_step: Any) -> list[Any]:
    """The columns of WIDTH x WIDTH floats, made in registers by swapping ever smaller corners."""
    rows = [emit_load(builder, _row(builder, x, x_step, i)) for i in range(WIDTH)]
    block = WIDTH
    while block := block // 2:
        upper = [WIDTH + j - block if j & block else j for j in range(WIDTH)]
        lower = [WIDTH + j if j & block else j + block for j in range(WIDTH)]
        for i in (i for i in range(WIDTH) if not i & block):
            pair = rows[i], rows[i + block]
            rows[i] = emit_shuffle(builder, *pair, upper)
            rows[i + block] = emit_shuffle(builder, *pair, lower)
    return rows


@intrinsic(lambda out, out_step, x, x_step: types.void(out, types.int64, x, types.int64))
def _transpose_square(builder: Any, out: Any, out_step: Any, x: Any, x_step: Any) -> None:
    for i, column in enumerate(emit_transposed_square(builder, x, x_step)):
        emit_store(builder, _row(builder, out, out_step, i), column)


@inline
def transpose(out: Floats, out_step: int, x: Floats, x_step: int, rows: int, columns: int) -> None:
    """out[j, i] = x[i, j]"""
    if rows < WIDTH or columns < WIDTH:
        for i in range(rows):
            for j in range(columns):
                out[j * out_step + i] = x[i * x_step + j]
        return
    for column in range(0, columns, WIDTH):
        for row in range(0, rows, WIDTH):
            # The last square overlaps its neighbour instead of crossing the edge.
            i, j = min(row, rows - WIDTH), min(column, columns - WIDTH)
            _transpose_square(out + (j * out_step + i), out_step, x + (i * x_step + j), x_step)


@Kernel
def _matrices(
    task: int, share: int, matrices: int, rows: int, columns: int,
    out: Floats, out_starts: Ints, out_step: int, x: Floats, x_starts: Ints, x_step: int,
) -> None:  # fmt: skip
    bands = (rows + _BAND - 1) // _BAND
    for item in range(task * share, min(matrices * bands, (task + 1) * share)):
        matrix, row = item // bands, item % bands * _BAND
        target, source = out + (out_starts[matrix] + row), x + (x_starts[matrix] + row * x_step)
        transpose(target, out_step, source, x_step, min(_BAND, rows - row), columns)


@Kernel
def _rows(
    task: int, share: int, size: int, columns: int,
    out: Floats, out_starts: Ints, out_step: int, x: Floats, x_starts: Ints, x_step: int,
) -> None:  # fmt: skip
    start, stop = task * share, min(size, (task + 1) * share)
    for row in range(start // columns, (stop - 1) // columns + 1):
        target, source = out + out_starts[row], x + x_starts[row]
        begin, end = max(0, start - row * columns), min(columns, stop - row * columns)
        if out_step == 1 and 0 <= x_step <= 1:
            for i in range(begin, end, WIDTH):
                store(
                    target + i, load(source + i, end - i) if x_step else splat(source[0]), end - i
                )
        else:
            for i in range(begin, end):
                target[i * out_step] = source[i * x_step]


@ByLayout
def copy(program: Program, out: np.ndarray, x: np.ndarray | float) -> None:
    """out[...] = x, for views with any strides that do not overlap."""
    out, x = merge_axes(out, broadcast(x, out.shape))
    along = [axis for axis in range(x.ndim - 1) if step(x, axis) == 1]
    if step(out, -1) == 1 and step(x, -1) not in (0, 1) and along:
        out, x = np.moveaxis(out, along[0], -2), np.moveaxis(x, along[0], -2)
        columns, rows = x.shape[-2:]
        out_starts, x_starts = offsets(out, slice(-2)), offsets(x, slice(-2))
        tasks, share = split(len(x_starts) * ceil_div(rows, _BAND), _BAND * columns)
        target, source = (out, out_starts, step(out, -2)), (x, x_starts, step(x, -1))
        program.call(_matrices, tasks, share, len(x_starts), rows, columns, *target, *source)
    else:
        tasks, share = split(out.size, 1, multiple=WIDTH)
        target, source = ((y, offsets(y, slice(-1)), step(y, -1)) for y in (out, x))
        program.call(_rows, tasks, share, out.size, out.shape[-1], *target, *source)


def copy_rows(
    program: Program, out: np.ndarray, out_starts: np.ndarray, x: np.ndarray, x_starts: np.ndarray
) -> None:
    """Copy the rows of `x` at the offsets `x_starts`, to those of `out` at `out_starts`.

    The tables are read when the call runs, and the caller keeps them in bounds.
    """
    columns = out.shape[-1]
    fits = x.shape[-1] == columns and out_starts.shape == x_starts.shape
    require(fits, "copy_rows", out, out_starts, x, x_starts)
    tasks, share = split(len(x_starts) * columns, 1, multiple=WIDTH)
    target, source = (out, out_starts, step(out, -1)), (x, x_starts, step(x, -1))
    program.call(_rows, tasks, share, len(x_starts) * columns, columns, *target, *source)


def row_major(program: Program, x: np.ndarray) -> np.ndarray:
    """`x` itself if it is contiguous, and otherwise a buffer that the program copies it to."""
    if x.flags.c_contiguous:
        return x
    out = program.buffer(*x.shape)
    copy(program, out, x)
    return out
