"""Copies between layouts."""

import math
from typing import Any

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I64, emit_load, emit_shuffle, emit_store
from singa_py.kernels.lang.simd import intrinsic, load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import LINE
from singa_py.kernels.runtime import Kernel, Program, ceil_div, require, split
from singa_py.kernels.runtime.program import ByLayout
from singa_py.kernels.runtime.strides import broadcast, merge_axes, offsets, step

_SIDE = 64  # of the block of a matrix that is transposed in one item of work
_SQUARE_FLOATS = WIDTH * WIDTH
_FEW = 4  # with a side this short, single floats are copied sooner than squares


def _row(builder: Any, base: Any, stride: Any, number: int) -> Any:
    return builder.gep(base, [builder.mul(stride, I64(number))])


def emit_transposed_square(builder: Any, x: Any, x_step: Any, align: int = 4) -> list[Any]:
    """The columns of WIDTH x WIDTH floats, made in registers by swapping ever smaller corners."""
    rows = [emit_load(builder, _row(builder, x, x_step, i)) for i in range(WIDTH)]
    for row in rows:
        row.align = align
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
def transpose_square(builder: Any, out: Any, out_step: Any, x: Any, x_step: Any) -> None:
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
            transpose_square(out + (j * out_step + i), out_step, x + (i * x_step + j), x_step)


@inline
def _prefetch_block(x: Floats, offsets: Ints, count: int, length: int) -> None:
    for i in range(count):
        for j in range(0, length, LINE):
            prefetch(x + (offsets[i] + j))


@inline
def _transpose_part(
    out: Floats, out_rows: Ints, x: Floats, x_rows: Ints, rows: int, columns: int
) -> None:
    """At most one square."""
    given, turned = stack_floats(_SQUARE_FLOATS), stack_floats(_SQUARE_FLOATS)
    for i in range(rows):
        store(given + i * WIDTH, load(x + x_rows[i], columns), WIDTH)
    transpose_square(turned, WIDTH, given, WIDTH)
    for j in range(columns):
        store(out + out_rows[j], load(turned + j * WIDTH, WIDTH), rows)


@Kernel
def _matrices(
    task: int, share: int, matrices: int, rows: int, columns: int,
    out: Floats, out_starts: Ints, out_rows: Ints, x: Floats, x_starts: Ints, x_rows: Ints,
) -> None:  # fmt: skip
    """out[out_rows[j] + i] = x[x_rows[i] + j] in each matrix."""
    down, across = (rows + _SIDE - 1) // _SIDE, (columns + _SIDE - 1) // _SIDE
    for item in range(task * share, min(matrices * down * across, (task + 1) * share)):
        matrix, block = item // (down * across), item % (down * across)
        top, left = block // across * _SIDE, block % across * _SIDE
        target, source = out + out_starts[matrix], x + x_starts[matrix]
        bottom, right = min(rows, top + _SIDE), min(columns, left + _SIDE)
        if min(rows, columns) <= _FEW:
            for i in range(top, bottom):
                for j in range(left, right):
                    target[out_rows[j] + i] = source[x_rows[i] + j]
            continue
        later = min(_SIDE, columns - right)
        if later:
            # The CPU cannot follow so many rows by itself.
            _prefetch_block(source + right, x_rows + top, bottom - top, later)
            _prefetch_block(target + top, out_rows + right, later, bottom - top)
        for column in range(left, right, WIDTH):
            for row in range(top, bottom, WIDTH):
                # The last square overlaps its neighbour instead of crossing the edge.
                i, j = max(top, min(row, bottom - WIDTH)), max(left, min(column, right - WIDTH))
                tall, wide = min(WIDTH, bottom - i), min(WIDTH, right - j)
                _transpose_part(target + i, out_rows + j, source + j, x_rows + i, tall, wide)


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


def _run_of_axes(x: np.ndarray, innermost: int, taken: list[int]) -> list[int]:
    """The axes from `innermost` outwards that are contiguous together, until they fill a block."""
    run, size = [innermost], x.shape[innermost]
    while size < _SIDE:
        outer = [i for i in range(x.ndim) if step(x, i) == size and i not in run + taken]
        if not outer:
            break
        run, size = [outer[0], *run], size * x.shape[outer[0]]
    return run


def _copy_transposed(program: Program, out: np.ndarray, x: np.ndarray, along: int) -> None:
    """`out` is contiguous in its last axis, and `x` in the axis `along`."""
    of_rows = _run_of_axes(out, out.ndim - 1, [along])
    of_columns = _run_of_axes(x, along, of_rows)
    outer = [axis for axis in range(x.ndim) if axis not in of_rows + of_columns]
    out, x = (y.transpose(*outer, *of_rows, *of_columns) for y in (out, x))
    rest, middle = len(outer), len(outer) + len(of_rows)
    target = out, offsets(out, slice(rest)), offsets(out, slice(middle, None))
    source = x, offsets(x, slice(rest)), offsets(x, slice(rest, middle))
    matrices, rows, columns = math.prod(x.shape[:rest]), len(source[2]), len(target[2])
    blocks = ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE)
    tasks, share = split(matrices * blocks, rows * columns // blocks)
    program.call(_matrices, tasks, share, matrices, rows, columns, *target, *source)


@ByLayout
def copy(program: Program, out: np.ndarray, x: np.ndarray | float) -> None:
    """out[...] = x, for views with any strides that do not overlap."""
    out, x = merge_axes(out, broadcast(x, out.shape))
    along = [axis for axis in range(x.ndim - 1) if abs(step(x, axis)) == 1]
    if step(out, -1) == 1 and step(x, -1) not in (0, 1) and along:
        backwards = tuple(axis for axis in range(x.ndim - 1) if step(x, axis) < 0)
        _copy_transposed(program, np.flip(out, backwards), np.flip(x, backwards), along[0])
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
