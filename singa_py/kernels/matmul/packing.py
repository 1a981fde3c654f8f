"""Copies a block of each operand of a product into the order in which the tiles read it."""

from typing import Any, NamedTuple

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I64, emit_store
from singa_py.kernels.lang.simd import intrinsic, load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import (
    BLOCK_DEPTH,
    GROUP_FLOATS,
    LINE,
    PACKED_DEPTH,
    PANEL_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.pointwise.copies import emit_transposed_square, transpose, transpose_square
from singa_py.kernels.pointwise.widening import Halves, emit_widened_pairs, widen_row
from singa_py.kernels.runtime import ceil_div, subroutine

FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""How the right operand is stored."""

RIGHT_FLOATS = max(GROUP_FLOATS, (BLOCK_DEPTH | 1) * PANEL_COLUMNS)

MOST_LEFT_ROWS = 264
"""The rows of a task that packs its left operand."""

_STRIP_FLOATS = WIDTH * BLOCK_DEPTH
_PAIRED_DEPTH = 2 * WIDTH  # the halves in a vector
_LEFT_READ = ceil_div(TILE_ROWS, WIDTH) * WIDTH  # whole vectors that cover a tile's rows
_STEPS = 4  # along k, that are packed together
_STEPS_AHEAD = 8  # the prefetch distance along k


def spaced(floats: int) -> int:
    """At least `floats`, in an odd number of cache lines, which avoids cache conflicts."""
    return ((floats + LINE - 1) // LINE | 1) * LINE


# A transposed left operand is packed as (row tile, k, row).
LEFT_TILE_FLOATS = spaced(PACKED_DEPTH * TILE_ROWS + WIDTH)
LEFT_FLOATS = MOST_LEFT_ROWS // TILE_ROWS * LEFT_TILE_FLOATS
LEFT_ROWS = np.add.outer(range(0, LEFT_FLOATS, LEFT_TILE_FLOATS), range(TILE_ROWS)).ravel()
LEFT_COLUMNS = np.arange(PACKED_DEPTH) * TILE_ROWS


class Right(NamedTuple):
    """The right operand, which is in `floats`, or in `halves` if its `kind` says so."""

    floats: Floats
    halves: Halves
    kind: int
    k_step: int
    column_step: int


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
def _pack_rows(packed: Floats, b: Floats, k_step: int, depth: int, panels: int) -> None:
    """Whole panels of a `b` whose rows are contiguous, read in the order in which they lie."""
    for k in range(depth):
        target, source = packed + k * PANEL_COLUMNS, b + k * k_step
        for _ in range(panels):
            prefetch(source + _STEPS_AHEAD * k_step)
            for j in range(0, PANEL_COLUMNS, WIDTH):
                store(target + j, load(source + j, WIDTH), WIDTH)
            target, source = target + panel_floats(depth), source + PANEL_COLUMNS


@subroutine
def _pack_panel(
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
def _pack_halves(
    panel: Floats, width: int, b: Halves, k_step: int, column_step: int, depth: int, count: int,
    is_bfloat16: int,
) -> None:  # fmt: skip
    """As `_pack_panel`, from floats of 16 bits."""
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
def pack_right(
    packed: Floats, b: Right, start: int, depth: int, panels: int, width: int, count: int
) -> None:
    """`panels` of `count` columns each, from the element at `start`, in rows of `width` floats."""
    if b.kind == FLOAT32 and b.column_step == 1 and count == PANEL_COLUMNS:
        _pack_rows(packed, b.floats + start, b.k_step, depth, panels)
        return
    for panel in range(panels):
        target, at = packed + panel * panel_floats(depth), start + panel * width * b.column_step
        layout = b.k_step, b.column_step, depth, count
        if b.kind == FLOAT32:
            _pack_panel(target, width, b.floats + at, *layout)
        else:
            _pack_halves(target, width, b.halves + at, *layout, b.kind - FLOAT16)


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
                target, i = target + LEFT_TILE_FLOATS, i + TILE_ROWS
        while i < rows:
            for step in range(steps):
                _pack_step(target + step * TILE_ROWS, a + (a_columns[k + step] + i), rows - i)
            target, i = target + LEFT_TILE_FLOATS, i + TILE_ROWS
