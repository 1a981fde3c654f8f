"""What a product prefetches between its tiles."""

from typing import Any, NamedTuple

from llvmlite import ir

from singa_py.kernels.lang import Floats, Ints, inline
from singa_py.kernels.lang.deferred import numba_types, types
from singa_py.kernels.lang.simd import intrinsic, prefetch, prefetch_for_write
from singa_py.kernels.lang.target import LINE, PANEL_COLUMNS, TILE_ROWS
from singa_py.kernels.matmul.packing import FLOAT32, Right
from singa_py.kernels.matmul.tile import Left, Output
from singa_py.kernels.pointwise.widening import Halves

_LINE_HALVES = 2 * LINE
_LONG_DEPTH = 288  # a longer tile would push its result out of the first-level cache again


class NextPanels(NamedTuple):
    """The part of the right operand that is packed next, of which each tile prefetches `lines`.

    It lies in contiguous runs of `length`, which are `step` apart. Both count halves of a float.
    """

    run: Halves
    place: int
    """How far into the run the prefetches have come."""
    length: int
    step: int
    lines: int


@intrinsic(lambda pointer: numba_types.PointerType(types.uint16)(pointer))
def _as_halves(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.IntType(16).as_pointer())


@inline
def next_panels(b: Right, start: int, depth: int, columns: int, tiles: int) -> NextPanels:
    """A block from the element at `start`, shared out among `tiles`. With 0, none is prefetched."""
    runs, length, step = depth, columns, b.k_step
    if b.column_step != 1:
        runs, length, step = columns, depth, b.column_step
    run = b.halves + start
    if b.kind == FLOAT32:
        run, length, step = _as_halves(b.floats + start), 2 * length, 2 * step
    lines = runs * ((length + _LINE_HALVES - 1) // _LINE_HALVES)
    return NextPanels(run, 0, length, step, (lines + tiles - 1) // tiles if tiles else 0)


@inline
def prefetch_panels(ahead: NextPanels) -> NextPanels:
    """Prefetch one tile's share, and return what is left."""
    run, place, length, step, lines = ahead
    while lines:
        prefetch(run + place)
        lines, place = lines - 1, place + _LINE_HALVES
        if place >= length:
            run, place = run + step, 0
    return NextPanels(run, place, length, step, ahead.lines)


@inline
def _prefetch_tile(x: Floats, rows: Ints, for_write: bool) -> None:
    for i in range(TILE_ROWS):
        for j in range(0, PANEL_COLUMNS, LINE):
            if for_write:
                prefetch_for_write(x + (rows[i] + j))
            else:
                prefetch(x + (rows[i] + j))


@inline
def prefetch_output(output: Output, depth: int) -> None:
    _prefetch_tile(output.values, output.rows, depth <= _LONG_DEPTH)
    if output.operation:
        _prefetch_tile(output.other, output.rows, False)


@inline
def prefetch_left(left: Left, k: int, stop: int) -> None:
    """Prefetch a range of k in a tile's rows."""
    while k < stop:
        for i in range(TILE_ROWS):
            prefetch(left.values + (left.rows[i] + left.columns[k]))
        k += LINE
