"""Copies a block of each operand of a product into the order in which the tiles read it."""

from typing import Any

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I64, emit_store
from singa_py.kernels.lang.simd import intrinsic, load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import BLOCK_DEPTH, LINE, PANEL_COLUMNS, TILE_ROWS
from singa_py.kernels.pointwise.copies import emit_transposed_square, transpose, transpose_square
from singa_py.kernels.pointwise.widening import Halves, emit_widened_pairs, widen_row
from singa_py.kernels.runtime import ceil_div, subroutine

MOST_LEFT_ROWS = 264
"""The rows of a task that packs its left operand."""

_STRIP_FLOATS = WIDTH * BLOCK_DEPTH
_PAIRED_DEPTH = 2 * WIDTH  # the halves in a vector
_STEPS = 8  # along k, that are packed together so that whole cache lines are written
_STEPS_AHEAD = 16  # the prefetch distance along k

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
def _transpose_strip(panel: Floats, b: Floats, column_step: int, depth: int) -> None:
    """WIDTH columns of a whole panel. With constant strides, a square needs few addresses."""
    for start in range(0, depth, WIDTH):
        k = min(start, depth - WIDTH)
        transpose_square(panel + k * PANEL_COLUMNS, PANEL_COLUMNS, b + k, column_step)


@subroutine
def pack_panel(
    panel: Floats, width: int, b: Floats, k_step: int, column_step: int, depth: int, count: int
) -> None:
    """Copy `count` columns of `b` into a panel of `depth` rows, which are `width` floats long."""
    if column_step == 1:
        for k in range(depth):
            row, source = panel + k * width, b + k * k_step
            if count == PANEL_COLUMNS:
                for j in range(0, PANEL_COLUMNS, WIDTH):
                    store(row + j, load(source + j, WIDTH), WIDTH)
                continue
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


@subroutine
def pack_left(packed: Floats, a: Floats, a_columns: Ints, rows: int, depth: int) -> None:
    """Pack `rows` that are adjacent in memory. LEFT_ROWS and LEFT_COLUMNS then give the offsets."""
    for first in range(0, depth, _STEPS):
        target = packed
        for i in range(0, rows, TILE_ROWS):
            for k in range(first, min(depth, first + _STEPS)):
                if i % LINE < TILE_ROWS:
                    prefetch(a + (a_columns[min(k + _STEPS_AHEAD, depth - 1)] + i))
                for j in range(0, TILE_ROWS, WIDTH):
                    # What is stored past the tile's rows is overwritten by the next k.
                    value = load(a + (a_columns[k] + i + j), rows - i - j)
                    store(target + (k * TILE_ROWS + j), value, WIDTH)
            target = target + _LEFT_TILE_FLOATS


@inline
def prefetch_runs(b: Any, run_step: int, start: int, stop: int, length: int, per_line: int) -> None:
    """Prefetch some of a panel's contiguous runs: its rows, or its columns if it is transposed."""
    for run in range(start, stop):
        place, end = run * run_step, run * run_step + length
        while place < end:
            prefetch(b + place)
            place += per_line


@inline
def prefetch_rows(a: Floats, a_rows: Ints, rows: int, a_columns: Ints, depth: int) -> None:
    for i in range(rows):
        for k in range(0, depth, LINE):
            prefetch(a + (a_rows[i] + a_columns[k]))
