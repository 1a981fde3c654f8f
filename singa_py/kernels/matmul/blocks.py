"""The kernel of the matrix product. A task makes one block of the result, a panel at a time."""

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import (
    load,
    prefetch,
    prefetch_for_write,
    splat,
    stack_floats,
    store,
)
from singa_py.kernels.lang.target import (
    BLOCK_DEPTH,
    LINE,
    PANEL_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.matmul import packing
from singa_py.kernels.matmul.packing import LEFT_FLOATS
from singa_py.kernels.matmul.tasks import TASK_WORDS
from singa_py.kernels.matmul.tile import NARROW_ROWS, multiply_any_tile, tile_height
from singa_py.kernels.pointwise.widening import Halves
from singa_py.kernels.runtime import Kernel

FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""How the right operand is stored."""

_STACK_FLOATS = 400_000  # a thread's whole stack may be only 2 MiB
_PANEL_FLOATS = BLOCK_DEPTH * PANEL_COLUMNS
SUMS_FLOATS = _STACK_FLOATS - _PANEL_FLOATS - LEFT_FLOATS
"""The room for a task's unfinished sums."""

SHORT_DEPTH = 32  # a shorter tile is over before a prefetch would help
_LONG_DEPTH = 288  # a longer tile would push its result out of the first-level cache again
_FEW_LANES = 2  # up to this many lanes are faster copied singly than stored under a mask


@inline
def _store_part(
    tile: Floats, width: int, rows: int, count: int,
    out: Floats, out_rows: Ints, bias: Floats, has_bias: bool, has_relu: bool,
) -> None:  # fmt: skip
    for j in range(0, count, WIDTH):
        column, left = tile + j, count - j
        term = load(bias + j, left) if has_bias else splat(-0.0)  # x + -0 is x
        for i in range(rows if has_bias or has_relu else 0):
            value = load(column + i * width, WIDTH) + term
            store(column + i * width, relu(value) if has_relu else value, WIDTH)
        for i in range(rows):
            row, sums = out + (out_rows[i] + j), column + i * width
            if left > _FEW_LANES:
                store(row, load(sums, WIDTH), left)
            else:
                row[0], row[left - 1] = sums[0], sums[left - 1]


@inline
def _prefetch_result(out: Floats, out_rows: Ints, rows: int, width: int, depth: int) -> None:
    for i in range(rows):
        for j in range(0, PANEL_COLUMNS, LINE):
            if depth > _LONG_DEPTH:
                prefetch(out + (out_rows[i] + j))
            elif j < width:
                prefetch_for_write(out + (out_rows[i] + j))


@inline
def _panel_width(columns: int) -> int:
    """The width of the next panel, which leaves less than a vector of its lanes idle."""
    if columns > PANEL_COLUMNS - WIDTH:
        return PANEL_COLUMNS
    return TILE_COLUMNS if columns > WIDTH else WIDTH


@Kernel
def multiply(
    task: int, table: Ints, edges: Ints, scale: int, out: Floats, out_rows: Ints,
    a: Floats, a_rows: Ints, a_columns: Ints, packs_left: int, packed_rows: Ints,
    packed_columns: Ints, b: Floats, halves: Halves, kind: int, b_k_step: int, b_column_step: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    """A task's range of k is given in chains, and chain n begins at k = edges[n] * scale.

    Its chains are added by the tree. The right operand is `b`, or `halves` if its `kind` says so.
    """
    words = table + task * TASK_WORDS
    out, a, edges, chains = out + words[0], a + words[1], edges + words[3], words[4] - words[3]
    row_start, row_stop, column_start, column_stop = words[5], words[6], words[7], words[8]
    packed, tiles = stack_floats(_PANEL_FLOATS), stack_floats(SUMS_FLOATS)
    packed_left = stack_floats(LEFT_FLOATS)
    k, k_stop, chain, levels = edges[0] * scale, edges[chains] * scale, 0, 1
    while chains >> levels:
        levels += 1
    blocks = (k_stop - k + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    few_rows = row_stop - row_start <= 2 * TILE_ROWS
    row_tiles = (row_stop - row_start + TILE_ROWS - 1) // TILE_ROWS
    for block in range(blocks):
        depth, is_last = (k_stop - k) // (blocks - block), block == blocks - 1
        while edges[chain + 1] * scale <= k:
            chain += 1
        tile = tiles
        left, left_rows, left_columns = a, a_rows + row_start, a_columns + k
        if packs_left:
            rows = row_stop - row_start
            packing.pack_left(packed_left, a + left_rows[0], left_columns, rows, depth)
            left, left_rows, left_columns = packed_left, packed_rows, packed_columns
        column = column_start
        while column < column_stop:
            width = _panel_width(column_stop - column)
            j, count = column, min(width, column_stop - column)
            if count > WIDTH and column + count - width >= column_start:
                # A last panel overlaps its neighbour, which is quicker than masks.
                j, count = column + count - width, width
            start = words[2] + k * b_k_step + j * b_column_step
            following = start + width * b_column_step
            if j + count == column_stop and is_last:  # this thread's next task, most likely
                following += (edges[0] * scale - k) * b_k_step
            elif j + count == column_stop:
                following = words[2] + (k + depth) * b_k_step + column_start * b_column_step
            panel, panel_step, layout = packed, width, (b_k_step, b_column_step, depth, count)
            if kind != FLOAT32:
                packing.pack_halves(packed, width, halves + start, *layout, kind - FLOAT16)
            elif few_rows and b_column_step == 1 and count == width:
                panel, panel_step = b + start, b_k_step
            else:
                packing.pack_panel(packed, width, b + start, *layout)
            runs, length, run_step = depth, width, b_k_step
            if b_column_step != 1:
                runs, length, run_step = width, depth, b_column_step
            fetched, fetches = runs if few_rows else 0, (runs + row_tiles - 1) // row_tiles
            i, prefetches = row_start, depth >= SHORT_DEPTH and count > WIDTH
            while i < row_stop:
                height = tile_height(row_stop - i) if width == PANEL_COLUMNS else NARROW_ROWS
                rows = min(height, row_stop - i)
                if prefetches:
                    if fetched < runs:
                        share = run_step, fetched, min(runs, fetched + fetches), length
                        if kind == FLOAT32:
                            packing.prefetch_runs(b + following, *share, LINE)
                        else:
                            packing.prefetch_runs(halves + following, *share, 2 * LINE)
                        fetched += fetches
                    if is_last:
                        _prefetch_result(out + j, out_rows + i, rows, width, depth)
                    if column == column_start and not packs_left:
                        later = min(height, row_stop - i - rows)
                        packing.prefetch_rows(a, a_rows + (i + rows), later, left_columns, depth)
                where = out + j, out_rows + i, bias + j, has_bias != 0, has_relu != 0
                is_final = is_last and rows == height and count == width
                multiply_any_tile(
                    height, width, tile, left, left_rows + (i - row_start), left_columns,
                    panel, panel_step, depth, (edges, scale, k, chain, chains), (is_final, *where),
                )  # fmt: skip
                if is_last and not is_final:
                    _store_part(tile, width, rows, count, *where)
                if blocks > 1:
                    tile = tile + levels * height * width
                i += height
            column += width
        k += depth
