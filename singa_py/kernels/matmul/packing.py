"""Copies a block of each operand of a product into the order in which the tiles read it."""

from typing import Any

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import numba_types, types
from singa_py.kernels.lang.emit import I64, emit_store
from singa_py.kernels.lang.simd import intrinsic, load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import BLOCK_DEPTH, GROUP_FLOATS, LINE, PANEL_COLUMNS, TILE_ROWS
from singa_py.kernels.pointwise.copies import emit_transposed_square, transpose, transpose_square
from singa_py.kernels.pointwise.widening import Halves, emit_widened_pairs, widen_row
from singa_py.kernels.runtime import ceil_div, subroutine

RIGHT_FLOATS = max(GROUP_FLOATS, (BLOCK_DEPTH | 1) * PANEL_COLUMNS)

MOST_LEFT_ROWS = 264
"""The rows of a task that packs its left operand."""

_STRIP_FLOATS = WIDTH * BLOCK_DEPTH
_PAIRED_DEPTH = 2 * WIDTH  # the halves in a vector
_LEFT_READ = (
    ceil_div(TILE_ROWS, WIDTH) * WIDTH
)  # the floats in the vectors that cover a tile's rows
_STEPS = 4  # along k, that are packed together
_STEPS_AHEAD = 8  # the prefetch distance along k

# A transposed left operand is packed as (row tile, k, row). Tiles lie an odd number of cache lines
# apart.
_LEFT_TILE_FLOATS = (ceil_div(BLOCK_DEPTH * TILE_ROWS + WIDTH, LINE) | 1) * LINE
LEFT_FLOATS = MOST_LEFT_ROWS // TILE_ROWS * _LEFT_TILE_FLOATS
LEFT_ROWS = np.add.outer(range(0, LEFT_FLOATS, _LEFT_TILE_FLOATS), range(TILE_ROWS)).ravel()
LEFT_COLUMNS = np.arange(BLOCK_DEPTH) * TILE_ROWS


@inline
def _clear(panel: Floats, floats: int) -> None:
    """Spare columns are zeroed, as leftovers could be subnormal and slow."""
    for j in range(0, floats, WIDTH):
        store(panel + j, splat(0.0), WIDTH)


@subroutine
def _transpose(out: Floats, out_step: int, x: Floats, x_step: int, rows: int, columns: int) -> None:
    transpose(out, out_step, x, x_step, rows, columns)


@inline
def panel_floats(depth: int) -> int:
    """The distance between packed panels. It is odd in rows, which avoids cache conflicts."""
    return (depth | 1) * PANEL_COLUMNS


@inline
def most_panels(depth: int) -> int:
    return max(1, GROUP_FLOATS // panel_floats(depth))


@inline
def _transpose_strip(panel: Floats, b: Floats, column_step: int, depth: int) -> None:
    """WIDTH columns of a whole panel. With constant strides, a square needs few addresses."""
    for start in range(0, depth, WIDTH):
        k = min(start, depth - WIDTH)
        if start % LINE == 0:
            for column in range(PANEL_COLUMNS, PANEL_COLUMNS + WIDTH):  # of the next panel
                prefetch(b + (column * column_step + k))
        transpose_square(panel + k * PANEL_COLUMNS, PANEL_COLUMNS, b + k, column_step)


@subroutine
def pack_rows(packed: Floats, b: Floats, k_step: int, depth: int, panels: int) -> None:
    """Whole panels of a `b` whose rows are contiguous, read in the order in which they lie."""
    for k in range(depth):
        target, source = packed + k * PANEL_COLUMNS, b + k * k_step
        for _ in range(panels):
            prefetch(source + _STEPS_AHEAD * k_step)
            for j in range(0, PANEL_COLUMNS, WIDTH):
                store(target + j, load(source + j, WIDTH), WIDTH)
            target, source = target + panel_floats(depth), source + PANEL_COLUMNS


@subroutine
def pack_panel(
    panel: Floats, width: int, b: Floats, k_step: int, column_step: int, depth: int, count: int
) -> None:
    """Copy `count` columns of `b` into a panel of `depth` rows, which are `width` floats long."""
    if column_step == 1:
        for k in range(depth):
            row, source = panel + k * width, b + k * k_step
            for j in range(0, width, WIDTH):
                store(row + j, load(source + j, count - j), WIDTH)
        return
    if count == PANEL_COLUMNS and depth >= WIDTH:
        for j in range(0, PANEL_COLUMNS, WIDTH):
            _transpose_strip(panel + j, b + j * column_step, column_step, depth)
        return
    if count < width:
        _clear(panel, depth * width)
    _transpose(panel, width, b, column_step, count, depth)


def _square_widener(is_bfloat16: bool) -> Any:
    @intrinsic(lambda panel, b, step: types.void(panel, b, types.int64))
    def widen_square(builder: Any, panel: Any, b: Any, step: Any) -> None:
        """WIDTH columns of _PAIRED_DEPTH rows. Halves move in pairs, which halves the shuffles."""
        for k, pairs in enumerate(emit_transposed_square(builder, b, step, align=2)):
            for i, row in enumerate(emit_widened_pairs(builder, pairs, is_bfloat16)):
                emit_store(builder, builder.gep(panel, [I64((2 * k + i) * PANEL_COLUMNS)]), row)

    return widen_square


_float16_square, _bfloat16_square = _square_widener(False), _square_widener(True)


@subroutine
def pack_halves(
    panel: Floats, width: int, b: Halves, k_step: int, column_step: int, depth: int, count: int,
    is_bfloat16: int,
) -> None:  # fmt: skip
    """As `pack_panel`, from floats of 16 bits."""
    if count == PANEL_COLUMNS and column_step == 1:
        # Each row is a cache miss, and the shorter this loop is, the more of them overlap.
        for k in range(depth):
            widen_row(panel + k * PANEL_COLUMNS, b + k * k_step, PANEL_COLUMNS, is_bfloat16)
        return
    if count == PANEL_COLUMNS and depth >= _PAIRED_DEPTH:
        for j in range(0, PANEL_COLUMNS, WIDTH):
            for start in range(0, depth, _PAIRED_DEPTH):
                k = min(start, depth - _PAIRED_DEPTH)  # the last square overlaps its neighbour
                square = panel + (k * PANEL_COLUMNS + j), b + (j * column_step + k), column_step
                if is_bfloat16:
                    _bfloat16_square(*square)
                else:
                    _float16_square(*square)
        return
    if count < width:
        _clear(panel, depth * width)
    if column_step == 1:
        for k in range(depth):
            widen_row(panel + k * width, b + k * k_step, count, is_bfloat16)
        return
    strip = stack_floats(_STRIP_FLOATS)
    for j in range(0, count, WIDTH):
        columns = min(WIDTH, count - j)
        for i in range(columns):
            widen_row(strip + i * BLOCK_DEPTH, b + (j + i) * column_step, depth, is_bfloat16)
        _transpose(panel + j, width, strip, BLOCK_DEPTH, columns, depth)


@inline
def _pack_step(target: Floats, source: Floats, count: int) -> None:
    """One k of a tile. What is stored past the tile's rows is overwritten by the next k."""
    for j in range(0, TILE_ROWS, WIDTH):
        store(target + j, load(source + j, count - j), WIDTH)


@subroutine
def pack_left(packed: Floats, a: Floats, a_columns: Ints, rows: int, depth: int) -> None:
    """Pack `rows` that are adjacent in memory. LEFT_ROWS and LEFT_COLUMNS then give the offsets."""
    for k in range(0, depth, _STEPS):
        steps, target, i = min(_STEPS, depth - k), packed + k * TILE_ROWS, 0
        if steps == _STEPS:
            columns = a_columns[k], a_columns[k + 1], a_columns[k + 2], a_columns[k + 3]
            ahead = a_columns[min(k + _STEPS_AHEAD, depth - 1)] - columns[0]
            while i + _LEFT_READ <= rows:  # this loop needs no masks
                for step in range(_STEPS):
                    source = a + (columns[step] + i)
                    prefetch(source + ahead)
                    _pack_step(target + step * TILE_ROWS, source, _LEFT_READ)
                target, i = target + _LEFT_TILE_FLOATS, i + TILE_ROWS
        while i < rows:
            for step in range(steps):
                _pack_step(target + step * TILE_ROWS, a + (a_columns[k + step] + i), rows - i)
            target, i = target + _LEFT_TILE_FLOATS, i + TILE_ROWS


@intrinsic(lambda pointer: numba_types.PointerType(types.uint16)(pointer))
def as_halves(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.IntType(16).as_pointer())


@inline
def prefetch_runs(
    run: Halves, place: int, lines: int, length: int, run_step: int
) -> tuple[Halves, int]:
    """Prefetch `lines` of some contiguous runs, from a `place` in one. Returns where they end."""
    while lines:
        prefetch(run + place)
        lines, place = lines - 1, place + 2 * LINE
        if place >= length:
            run, place = run + run_step, 0
    return run, place


@inline
def prefetch_rows(a: Floats, a_rows: Ints, a_columns: Ints, k: int, stop: int) -> None:
    """Prefetch a range of k in a tile's rows."""
    while k < stop:
        for i in range(TILE_ROWS):
            prefetch(a + (a_rows[i] + a_columns[k]))
        k += LINE
