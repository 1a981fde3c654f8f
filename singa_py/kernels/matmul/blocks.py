"""The kernel of the matrix product. A task makes one block of the result, panel by panel."""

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
    SCATTERED_DEPTH,
    TILE_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.matmul import packing
from singa_py.kernels.matmul.packing import LEFT_FLOATS, RIGHT_FLOATS
from singa_py.kernels.matmul.tasks import TASK_WORDS
from singa_py.kernels.matmul.tile import ADD, NARROW_ROWS, multiply_any_tile, tile_height
from singa_py.kernels.pointwise.widening import Halves
from singa_py.kernels.runtime import Kernel

FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""How the right operand is stored."""

_STACK_FLOATS = 400_000  # a thread's whole stack may be only 2 MiB
SCRATCH_FLOATS = _STACK_FLOATS - RIGHT_FLOATS
"""The room for a task's unfinished sums, and after them its left operand if it packs that."""

SHORT_DEPTH = 32  # a shorter tile is over before a prefetch would help
_LONG_DEPTH = 288  # a longer tile would push its result out of the first-level cache again
_FEW_ROWS = 48  # these take transposed panels one at a time, which stay in the first-level cache
_FEW_LANES = 2  # up to this many lanes are faster copied singly than stored under a mask


@inline
def _store_part(
    tile: Floats, width: int, rows: int, count: int,
    out: Floats, out_rows: Ints, bias: Floats, has_bias: bool, has_relu: bool,
    other: Floats, operation: int,
) -> None:  # fmt: skip
    for j in range(0, count, WIDTH):
        column, left = tile + j, count - j
        term = load(bias + j, left) if has_bias else splat(-0.0)  # x + -0 is x
        for i in range(rows if has_bias or has_relu else 0):
            value = load(column + i * width, WIDTH) + term
            store(column + i * width, relu(value) if has_relu else value, WIDTH)
        for i in range(rows if operation else 0):
            value = load(column + i * width, WIDTH)
            operand = load(other + (out_rows[i] + j), left)
            value = value + operand if operation == ADD else value * operand
            store(column + i * width, value, WIDTH)
        for i in range(rows):
            row, sums = out + (out_rows[i] + j), column + i * width
            if left > _FEW_LANES:
                store(row, load(sums, WIDTH), left)
            else:
                row[0], row[left - 1] = sums[0], sums[left - 1]


@inline
def _panel_width(columns: int) -> int:
    """The width of the next panel, which leaves less than a vector of its lanes idle."""
    if columns > PANEL_COLUMNS - WIDTH:
        return PANEL_COLUMNS
    return TILE_COLUMNS if columns > WIDTH else WIDTH


@inline
def _prefetch_tile(x: Floats, rows: Ints, for_write: bool) -> None:
    for i in range(TILE_ROWS):
        for j in range(0, PANEL_COLUMNS, LINE):
            if for_write:
                prefetch_for_write(x + (rows[i] + j))
            else:
                prefetch(x + (rows[i] + j))


@inline
def _next_panels(columns: int, most: int) -> int:
    """How many whole panels to pack together, so that the groups are of about one size."""
    panels = max(1, columns // PANEL_COLUMNS)
    groups = (panels + most - 1) // most
    return (panels + groups - 1) // groups


@Kernel
def multiply(
    task: int, table: Ints, edges: Ints, scale: int, out: Floats, out_rows: Ints,
    a: Floats, a_rows: Ints, a_columns: Ints, a_step: int,
    packs_left: int, packed_rows: Ints, packed_columns: Ints,
    b: Floats, halves: Halves, kind: int, b_k_step: int, b_column_step: int, is_large: int,
    bias: Floats, has_bias: int, has_relu: int, other: Floats, operation: int,
) -> None:  # fmt: skip
    """A task's range of k is given in chains, and chain n begins at k = edges[n] * scale.

    Its chains are added by the tree. The right operand is `b`, or `halves` if its `kind` says so.
    `a_step` is that of `multiply_any_tile`, for the left operand as the tiles read it.
    The operands are prefetched only if the product `is_large`.
    """
    words = table + task * TASK_WORDS
    out, other, a = out + words[0], other + words[0], a + words[1]
    edges, chains = edges + words[3], words[4] - words[3]
    row_start, row_stop, column_start, column_stop = words[5], words[6], words[7], words[8]
    packed, tiles = stack_floats(RIGHT_FLOATS), stack_floats(SCRATCH_FLOATS)
    k, k_stop, chain, levels = edges[0] * scale, edges[chains] * scale, 0, 1
    while chains >> levels:
        levels += 1
    most_depth = BLOCK_DEPTH if a_step else SCATTERED_DEPTH
    blocks, all_rows = (k_stop - k + most_depth - 1) // most_depth, row_stop - row_start
    is_used_once = all_rows <= 2 * TILE_ROWS  # or so nearly, that packing a panel does not pay
    for block in range(blocks):
        depth, is_last = (k_stop - k) // (blocks - block), block == blocks - 1
        while edges[chain + 1] * scale <= k:
            chain += 1
        tile, column = tiles, column_start
        left, left_rows, left_columns = a, a_rows + row_start, a_columns + k
        if packs_left:
            left = tiles + (SCRATCH_FLOATS - LEFT_FLOATS)
            packing.pack_left(left, a + left_rows[0], left_columns, all_rows, depth)
            left_rows, left_columns = packed_rows, packed_columns
        is_few = is_used_once or (all_rows <= _FEW_ROWS and b_column_step != 1)
        most_panels = 1 if is_few else packing.most_panels(depth)
        while column < column_stop:
            width = _panel_width(column_stop - column)
            panels = _next_panels(column_stop - column, most_panels)
            j, count = column, min(width, column_stop - column)
            if count > WIDTH and column + count - width >= column_start:
                # A last panel overlaps its neighbour, which is quicker than masks.
                j, count = column + count - width, width
            start = words[2] + k * b_k_step + j * b_column_step
            right, right_step, apart = packed, width, packing.panel_floats(depth)
            is_plain = kind == FLOAT32 and b_column_step == 1 and count == width
            if is_plain and is_used_once:
                right, right_step = b + start, b_k_step
            elif is_plain and width == PANEL_COLUMNS:
                packing.pack_rows(packed, b + start, b_k_step, depth, panels)
            else:
                for panel in range(panels):
                    target, at = packed + panel * apart, start + panel * width * b_column_step
                    layout = b_k_step, b_column_step, depth, count
                    if kind == FLOAT32:
                        packing.pack_panel(target, width, b + at, *layout)
                    else:
                        packing.pack_halves(target, width, halves + at, *layout, kind - FLOAT16)

            # Each tile prefetches its share of the panels that are packed next.
            following = start + panels * width * b_column_step
            if j + panels * count == column_stop and is_last:  # this thread's next task, likely
                following += (edges[0] * scale - k) * b_k_step
            elif j + panels * count == column_stop:
                following = words[2] + (k + depth) * b_k_step + column_start * b_column_step
            runs, length, run_step = depth, panels * width, b_k_step
            if b_column_step != 1:
                runs, length, run_step = panels * width, depth, b_column_step
            run, place = halves + following, 0
            if kind == FLOAT32:
                run, length, run_step = packing.as_halves(b + following), 2 * length, 2 * run_step
            lines = runs * ((length + 2 * LINE - 1) // (2 * LINE))
            tile_count = panels * ((all_rows + TILE_ROWS - 1) // TILE_ROWS)
            lines = (lines + tile_count - 1) // tile_count if is_large and not is_used_once else 0
            left_share = (depth + panels * LINE - 1) // (panels * LINE) * LINE
            is_left_new = is_large != 0 and column == column_start and not packs_left

            i, prefetches = row_start, depth >= SHORT_DEPTH and count > WIDTH
            while i < row_stop:
                height = tile_height(row_stop - i) if width == PANEL_COLUMNS else NARROW_ROWS
                rows, own_rows = min(height, row_stop - i), left_rows + (i - row_start)
                is_final = is_last and rows == height and count == width
                for panel in range(panels):
                    at = j + panel * width
                    if prefetches:
                        run, place = packing.prefetch_runs(run, place, lines, length, run_step)
                        if is_last:
                            _prefetch_tile(out + at, out_rows + i, depth <= _LONG_DEPTH)
                            if operation:
                                _prefetch_tile(other + at, out_rows + i, False)
                        if is_left_new and i + height < row_stop:
                            share = panel * left_share, min(depth, (panel + 1) * left_share)
                            packing.prefetch_rows(a, own_rows + height, left_columns, *share)
                    epilogue = bias + at, has_bias != 0, has_relu != 0, other + at, operation
                    multiply_any_tile(
                        height, width, tile, left, own_rows, left_columns, a_step,
                        right + panel * apart, right_step, depth, (edges, scale, k, chain, chains),
                        (is_final, out + at, out_rows + i, *epilogue),
                    )  # fmt: skip
                    if is_last and not is_final:
                        _store_part(tile, width, rows, count, out + at, out_rows + i, *epilogue)
                    if blocks > 1:
                        tile = tile + levels * height * width
                i += height
            column += panels * width
        k += depth
