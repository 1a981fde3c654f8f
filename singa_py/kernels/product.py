"""Matrix products. Each element is one chain of fused multiply-adds along k, from +0.

The left operand is read through tables of offsets, so it may be any view, such as the windows of
an image. The right operand is packed, a panel at a time.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from singa_py.kernels.compiler import Kernel
from singa_py.kernels.copies import transpose
from singa_py.kernels.functions import relu
from singa_py.kernels.program import ByLayout, Program, ceil_div, task_count
from singa_py.kernels.simd import Floats, Ints, inline, load, prefetch, splat, stack_floats, store
from singa_py.kernels.strides import contiguous, offsets, require, step
from singa_py.kernels.sums import add_by_tree
from singa_py.kernels.target import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_SIZE,
    WIDTH,
)
from singa_py.kernels.tile import multiply_narrow_tile, multiply_tile

LINE = 16  # floats in a cache line
_PANEL_FLOATS = BLOCK_DEPTH * TILE_COLUMNS
_BLOCK_FLOATS = BLOCK_ROWS * BLOCK_COLUMNS
MULTIPLY_ADDS_PER_FLOAT = 16  # what costs as much as touching one float, for sizing tasks
_FEW_LANES = 2  # that are faster copied one by one than stored under a mask
_PAGE_STRIDE = 64  # floats: reading the left operand by this stride along k thrashes the cache

# A transposed left operand is packed too, a block at a time, as (row tile, k, row). Tiles lie an
# odd number of cache lines apart.
_LEFT_TILE_FLOATS = (ceil_div(BLOCK_DEPTH * TILE_ROWS + WIDTH, LINE) | 1) * LINE
_LEFT_FLOATS = BLOCK_ROWS // TILE_ROWS * _LEFT_TILE_FLOATS
_LEFT_ROWS = np.add.outer(range(0, _LEFT_FLOATS, _LEFT_TILE_FLOATS), range(TILE_ROWS)).ravel()
_LEFT_COLUMNS = np.arange(BLOCK_DEPTH) * TILE_ROWS


class Matrix(NamedTuple):
    """One of the products of a call: where its operands start, and its stretch of k."""

    out: int
    a: int
    b: int
    k_start: int
    k_stop: int


_TASK_WORDS = len(Matrix._fields) + 4  # and the task's rows and columns


@inline
def pack_panel(
    panel: Floats, b: Floats, k_step: int, column_step: int, depth: int, count: int
) -> None:
    # Spare columns are zeroed, as leftovers could be subnormal and slow.
    if column_step == 1:
        for k in range(depth):
            for j in range(0, TILE_COLUMNS, WIDTH):
                store(panel + (k * TILE_COLUMNS + j), load(b + (k * k_step + j), count - j), WIDTH)
        return
    if count < TILE_COLUMNS:
        for j in range(0, depth * TILE_COLUMNS, WIDTH):
            store(panel + j, splat(0.0), WIDTH)
    transpose(panel, TILE_COLUMNS, b, column_step, count, depth)


@inline
def _pack_left(packed: Floats, a: Floats, a_columns: Ints, rows: int, depth: int) -> None:
    for k in range(depth):
        source, target = a + a_columns[k], packed + k * TILE_ROWS
        for i in range(0, rows, LINE):
            prefetch(a + (a_columns[min(k + 4, depth - 1)] + i))
        for i in range(0, rows, TILE_ROWS):
            for j in range(0, TILE_ROWS, WIDTH):
                # What is stored past the tile's rows is overwritten by the next k.
                store(target + j, load(source + (i + j), rows - i - j), WIDTH)
            target = target + _LEFT_TILE_FLOATS


@inline
def _prefetch_panel(b: Floats, k_step: int, column_step: int, start: int, stop: int) -> None:
    """Fetch the part of a panel that has k from `start` to `stop`, or as much of it."""
    for k in range(start, stop):
        if column_step == 1:
            for j in range(0, TILE_COLUMNS, LINE):
                prefetch(b + (k * k_step + j))
        else:
            for j in range(0, TILE_COLUMNS, LINE):
                prefetch(b + ((j + k % LINE) * column_step + (k - k % LINE)))


@inline
def store_row(
    out: Floats, sums: Floats, count: int, bias: Floats, has_bias: int, has_relu: int
) -> None:
    for j in range(0, count, WIDTH):
        value = load(sums + j, WIDTH)
        if has_bias:
            value = value + load(bias + j, count - j)
        if has_relu:
            value = relu(value)
        if count - j > _FEW_LANES:
            store(out + j, value, count - j)
        else:
            store(sums + j, value, WIDTH)
            out[j], out[count - 1] = sums[j], sums[count - 1]


@inline
def _store_tile(
    out: Floats, out_rows: Ints, tile: Floats, rows: int, count: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    for i in range(rows):
        store_row(out + out_rows[i], tile + i * TILE_COLUMNS, count, bias, has_bias, has_relu)


@inline
def _finish(
    out: Floats, out_rows: Ints, tile: Floats, rows: int, count: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    if rows == TILE_ROWS and count == TILE_COLUMNS:
        _store_tile(out, out_rows, tile, TILE_ROWS, TILE_COLUMNS, bias, has_bias, has_relu)
    else:
        _store_tile(out, out_rows, tile, rows, count, bias, has_bias, has_relu)


@Kernel
def _blocks(
    task: int, table: Ints, out: Floats, out_rows: Ints, a: Floats, a_rows: Ints, a_columns: Ints,
    packs_left: int, packed_rows: Ints, packed_columns: Ints,
    b: Floats, b_k_step: int, b_column_step: int, grain: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    words = table + task * _TASK_WORDS
    out, a, b, k, k_stop = out + words[0], a + words[1], b + words[2], words[3], words[4]
    row_start, row_stop, column_start, column_stop = words[5], words[6], words[7], words[8]
    packed, tiles = stack_floats(_PANEL_FLOATS), stack_floats(_BLOCK_FLOATS)
    packed_left = stack_floats(_LEFT_FLOATS)
    blocks = (k_stop - k + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    few_rows = row_stop - row_start <= 2 * TILE_ROWS
    row_tiles = (row_stop - row_start + TILE_ROWS - 1) // TILE_ROWS
    for block in range(blocks):
        depth, is_last = (k_stop - k) // (blocks - block), block == blocks - 1
        tile, fetches = tiles, (depth + row_tiles - 1) // row_tiles
        left, left_rows, left_columns = a, a_rows + row_start, a_columns + k
        if packs_left:
            _pack_left(packed_left, a + left_rows[0], left_columns, row_stop - row_start, depth)
            left, left_rows, left_columns = packed_left, packed_rows, packed_columns
        for j in range(column_start, column_stop, TILE_COLUMNS):
            count = min(TILE_COLUMNS, column_stop - j)
            panel, panel_step = b + (k * b_k_step + j * b_column_step), b_k_step
            following = panel + TILE_COLUMNS * b_column_step
            if j + count == column_stop:
                following = b + ((k + depth) * b_k_step + column_start * b_column_step)
            if not (few_rows and b_column_step == 1 and count == TILE_COLUMNS):
                pack_panel(packed, panel, b_k_step, b_column_step, depth, count)
                panel, panel_step = packed, TILE_COLUMNS
            fetched = 0
            for i in range(row_start, row_stop, TILE_ROWS):
                rows = min(TILE_ROWS, row_stop - i)
                if not few_rows and fetched < depth:
                    _prefetch_panel(following, b_k_step, b_column_step, fetched, fetched + fetches)
                    fetched += fetches
                if is_last and depth > 32:
                    for row in range(i, i + rows):
                        prefetch(out + (out_rows[row] + j))
                operands = left, left_rows + (i - row_start), left_columns, panel, panel_step
                if count > WIDTH:
                    multiply_tile(tile, block > 0, *operands, depth, grain)
                else:
                    multiply_narrow_tile(tile, block > 0, *operands, depth, grain)
                if is_last:
                    _finish(out + j, out_rows + i, tile, rows, count, bias + j, has_bias, has_relu)
                if blocks > 1:
                    tile = tile + TILE_SIZE
        k += depth


def cuts(size: int, pieces: int, multiple: int) -> list[tuple[int, int]]:
    units = ceil_div(size, multiple)
    edges = [min(size, units * piece // pieces * multiple) for piece in range(pieces + 1)]
    return [(edges[i], edges[i + 1]) for i in range(pieces)]


@functools.lru_cache(maxsize=1024)
def _task_table(
    matrices: tuple[Matrix, ...], rows: int, columns: int, wanted: int, packs_left: bool
) -> np.ndarray:
    row_tiles, panels = ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_COLUMNS)
    down = ceil_div(row_tiles, BLOCK_ROWS // TILE_ROWS)
    across = ceil_div(panels, BLOCK_COLUMNS // TILE_COLUMNS)
    if packs_left:
        # Any cut packs one of the operands once more, so blocks are kept near square.
        while len(matrices) * down * across < wanted // 2 and (across < panels or down < row_tiles):
            if across == panels or (down < row_tiles and rows * across >= columns * down):
                down += 1
            else:
                across += 1
    else:
        # Columns are cut first, because every cut of the rows packs the panels once more.
        across = max(across, min(panels, ceil_div(wanted, len(matrices) * down)))
        down = max(down, min(row_tiles, ceil_div(wanted // 2, len(matrices) * across)))
    return np.array(
        [
            (*matrix, *row_cut, *column_cut)
            for matrix in matrices
            for row_cut in cuts(rows, down, TILE_ROWS)
            for column_cut in cuts(columns, across, TILE_COLUMNS)
        ],
        np.int64,
    )


def _emit(
    program: Program,
    matrices: list[Matrix],
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    grain: int = BLOCK_DEPTH,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """`out` (*rows, N), `a` (*rows, *k) and `b` (K, N) show the layout of each of `matrices`."""
    row_axes = out.ndim - 1
    fits = out.shape == (*a.shape[:row_axes], b.shape[1]) and math.prod(a.shape[row_axes:]) == len(
        b
    )
    readable = step(out, -1) == 1 and 1 in (step(b, 0), step(b, 1))
    require(fits and readable and out.size * b.size > 0, "product", out, a, b)
    if bias is not None:
        require(bias.shape == out.shape[-1:] and contiguous(bias), "product", out, bias)
    if program.on_gpu:
        from singa_py.kernels.gpu.product import multiply

        return multiply(program, matrices, out, a, b, bias, relu)
    rows, columns = out.size // b.shape[1], b.shape[1]
    depth = sum(matrix.k_stop - matrix.k_start for matrix in matrices)
    multiply_adds = rows * depth * max(columns, TILE_COLUMNS)
    wanted = task_count(multiply_adds // MULTIPLY_ADDS_PER_FLOAT + len(matrices) * out.size // 2)
    is_transposed = row_axes == 1 and step(a, 0) == 1 and step(a, -1) >= _PAGE_STRIDE
    packs_left = is_transposed and columns > 2 * TILE_COLUMNS
    table = _task_table(tuple(matrices), rows, columns, wanted, packs_left)
    program.call(
        _blocks,
        len(table),
        table,
        *(out, offsets(out, slice(row_axes))),
        *(a, offsets(a, slice(row_axes), spare=TILE_ROWS), offsets(a, slice(row_axes, None))),
        *(packs_left, _LEFT_ROWS, _LEFT_COLUMNS),
        *(b, step(b, 0), step(b, 1), grain),
        *(out if bias is None else bias, bias is not None, relu),
    )


def spaced_rows(program: Program, *shape: int) -> np.ndarray:
    """A buffer whose rows lie an odd number of cache lines apart, so a column fills every set."""
    lines = ceil_div(shape[-1], LINE) | 1
    return program.buffer(*shape[:-1], lines * LINE)[..., : shape[-1]]


@ByLayout
def _product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    relu: bool,
) -> None:
    _emit(program, [Matrix(0, 0, 0, 0, len(b))], out, a, b, bias=bias, relu=relu)


def product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """out (*rows, N) = a (*rows, *k) @ b (K, N), then + bias, then relu."""
    _product(program, out, a, b, bias, relu)


def batched_product(program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out = a @ b over the last two axes. The axes before those broadcast."""
    a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    starts = zip(*(offsets(x, slice(-2)).tolist() for x in (out, a, b)), strict=True)
    matrices = [Matrix(i, j, k, 0, b.shape[-2]) for i, j, k in starts]
    first = (0,) * (out.ndim - 2)
    _emit(program, matrices, out[first], a[first], b[first])


def grain_product(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, grain: int
) -> None:
    """a (*rows, *k) @ b (K, N), with a chain of its own for each `grain` of k.

    `out` (grains, *rows, N) takes each grain's product; (1, *rows, N) their sum by the tree.
    """
    depth = len(b)
    require(len(out) in (1, ceil_div(depth, grain)), "grain_product", out, a, b)
    span = grain
    # As many levels of the tree as fit in a block are added inside the tile, at almost no cost.
    adds_in_tile = len(out) == 1 and not program.on_gpu
    while adds_in_tile and span < depth and min(2 * span, depth) <= BLOCK_DEPTH:
        span *= 2
    count = ceil_div(depth, span)
    parts = out if len(out) == count else program.buffer(count, *out.shape[1:])
    matrices = [
        Matrix(number * step(parts, 0), 0, 0, k, min(depth, k + span))
        for number, k in enumerate(range(0, depth, span))
    ]
    _emit(program, matrices, parts[0], a, b, grain)
    if parts is not out:
        add_by_tree(program, out, parts)
