"""The kernel of the matrix product. A task makes one block of the result.

From the outside in, its loops go over blocks of k, groups of panels of the right operand, tiles of
rows, and the panels of a group. So a packed group stays in the second-level cache, and a tile's
rows in the first.
"""

from typing import NamedTuple

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import load, splat, stack_floats, store
from singa_py.kernels.lang.target import (
    BLOCK_DEPTH,
    LINE,
    PACKED_DEPTH,
    PANEL_COLUMNS,
    SCATTERED_DEPTH,
    TILE_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.matmul import packing, prefetching, tile
from singa_py.kernels.matmul.packing import FLOAT32, LEFT_FLOATS, RIGHT_FLOATS, Right
from singa_py.kernels.matmul.prefetching import NextPanels
from singa_py.kernels.matmul.tasks import TASK_WORDS
from singa_py.kernels.matmul.tile import ADD, NARROW_ROWS, Chains, Left, Output, Stream
from singa_py.kernels.pointwise.widening import Halves
from singa_py.kernels.runtime import Kernel

_STACK_FLOATS = 400_000  # a thread's whole stack may be only 2 MiB
SCRATCH_FLOATS = _STACK_FLOATS - RIGHT_FLOATS
"""The room for a task's unfinished sums, and after them its left operand if it packs that."""

_SHORT_DEPTH = 32  # a shorter tile is over before a prefetch would help
_FEW_ROWS = 48  # these take transposed panels one at a time, which stay in the first-level cache
_FEW_LANES = 2  # up to this many lanes are faster copied singly than stored under a mask
_HAS_WHOLE_TILES = WIDTH > 4  # with NEON, constant steps make LLVM pair loads and spill the sums


class _Block(NamedTuple):
    """A range of k."""

    depth: int
    chains: Chains
    is_last: bool
    levels: int
    """How many sums each element keeps between blocks. 0 if there is one block."""
    most_panels: int
    """In a group. All of a task's blocks have the same, or they would not find their sums again."""


class _Group(NamedTuple):
    """Panels of the right operand, over the k of a block."""

    values: Floats
    k_step: int
    panels: int
    width: int
    columns: int
    """How many of a panel's `width` belong to the result."""


@inline
def _from_row(left: Left, row: int) -> Left:
    return Left(left.values, left.rows + row, left.columns)


@inline
def _output_at(output: Output, row: int, column: int) -> Output:
    values, rows, bias, has_bias, has_relu, other, operation = output
    return Output(
        values + column, rows + row, bias + column, has_bias, has_relu, other + column, operation
    )


@inline
def _store_part(sums: Floats, width: int, rows: int, columns: int, output: Output) -> None:
    """Finish a tile that overhangs the result."""
    out, out_rows, bias, has_bias, has_relu, other, operation = output
    for j in range(0, columns, WIDTH):
        column, left = sums + j, columns - j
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
            row, own = out + (out_rows[i] + j), column + i * width
            if left > _FEW_LANES:
                store(row, load(own, WIDTH), left)
            else:
                row[0], row[left - 1] = own[0], own[left - 1]


@inline
def _whole_tiles(
    stack: Floats, left: Left, is_packed: bool, group: _Group, block: _Block, output: Output,
    rows: int, ahead: NextPanels,
) -> tuple[int, Floats, NextPanels]:  # fmt: skip
    """As `_other_tiles` with fewer instructions, for as long as tiles have the largest shape.

    It returns the rows that it has done, and the rest of the stack and of `ahead`.
    """
    depth, stack_step = block.depth, block.levels * TILE_ROWS * PANEL_COLUMNS
    stack_stream = tile.spread(stack, stack_step, depth)
    i = 0
    while rows - i >= TILE_ROWS and tile.tile_height(rows - i) == TILE_ROWS:
        own = _from_row(left, i)
        for panel in range(group.panels):
            right = group.values + panel * packing.panel_floats(depth)
            target = _output_at(output, i, panel * PANEL_COLUMNS)
            ahead = prefetching.prefetch_panels(ahead)
            if block.is_last and depth >= _SHORT_DEPTH:
                prefetching.prefetch_output(target, depth)
            # Each panel's tile prefetches one of the next rows, and the next tile's sums.
            row = min(panel, TILE_ROWS - 1)
            next_sums = Stream(stack + stack_step, stack_stream.bytes_per_k)
            operands = stack, own, right, depth, block.chains, block.is_last, target
            if is_packed:
                next_row = own.values + (own.rows[0] + packing.LEFT_TILE_FLOATS + row * depth)
                tile.multiply_packed_tile(*operands, Stream(next_row, 4), next_sums)
            else:
                next_row = own.values + (own.rows[TILE_ROWS + row] + own.columns[0])
                tile.multiply_contiguous_tile(*operands, Stream(next_row, 4), next_sums)
            stack = stack + stack_step
        i += TILE_ROWS
    return i, stack, ahead


@inline
def _other_tiles(
    stack: Floats, left: Left, is_left_new: bool, group: _Group, block: _Block, output: Output,
    first: int, rows: int, ahead: NextPanels,
) -> Floats:  # fmt: skip
    """Multiply the rows from `first` on by a group, and return the rest of the stack."""
    depth, width = block.depth, group.width
    prefetches = depth >= _SHORT_DEPTH and group.columns > WIDTH
    share = (depth + group.panels * LINE - 1) // (group.panels * LINE) * LINE
    i = first
    while i < rows:
        height = tile.tile_height(rows - i) if width == PANEL_COLUMNS else NARROW_ROWS
        is_final = block.is_last and i + height <= rows and group.columns == width
        for panel in range(group.panels):
            right = group.values + panel * packing.panel_floats(depth)
            target = _output_at(output, i, panel * width)
            if prefetches:
                ahead = prefetching.prefetch_panels(ahead)
                if block.is_last:
                    prefetching.prefetch_output(target, depth)
                if is_left_new and i + height < rows:
                    k, stop = panel * share, min(depth, (panel + 1) * share)
                    prefetching.prefetch_left(_from_row(left, i + height), k, stop)
            tile.multiply_any_tile(
                height, width, stack, _from_row(left, i), right, group.k_step, depth,
                block.chains, is_final, target,
            )  # fmt: skip
            if block.is_last and not is_final:
                _store_part(stack, width, min(height, rows - i), group.columns, target)
            stack = stack + block.levels * height * width
        i += height
    return stack


@inline
def _panel_width(columns: int) -> int:
    """The width of the next panel, which leaves less than a vector of its lanes idle."""
    if columns > PANEL_COLUMNS - WIDTH:
        return PANEL_COLUMNS
    return TILE_COLUMNS if columns > WIDTH else WIDTH


@inline
def _group_size(columns: int, most: int) -> int:
    """How many whole panels to pack together, so that the groups are of about one size."""
    panels = max(1, columns // PANEL_COLUMNS)
    groups = (panels + most - 1) // most
    return (panels + groups - 1) // groups


@inline
def _multiply_block(
    stack: Floats, packed: Floats, left: Left, a_step: int, b: Right, start: int, following: int,
    block: _Block, output: Output, rows: int, columns: int, is_large: bool,
) -> None:  # fmt: skip
    """The block of `b` begins at the element `start`, and the next block at `following`."""
    depth, is_packed = block.depth, a_step == TILE_ROWS
    is_used_once = rows <= 2 * TILE_ROWS  # or so nearly, that packing a panel does not pay
    is_few = is_used_once or (rows <= _FEW_ROWS and b.column_step != 1)
    most_panels = 1 if is_few else block.most_panels
    has_steps = _HAS_WHOLE_TILES and (is_packed or (a_step == 1 and block.chains.total == 1))
    done = 0
    while done < columns:
        width, panels = _panel_width(columns - done), _group_size(columns - done, most_panels)
        j, count = done, min(width, columns - done)
        if count > WIDTH and done + count >= width:
            # A last panel overlaps its neighbour, which is quicker than masks.
            j, count = done + count - width, width
        at = start + j * b.column_step
        if is_used_once and b.kind == FLOAT32 and b.column_step == 1 and count == width:
            group = _Group(b.floats + at, b.k_step, panels, width, count)
        else:
            packing.pack_right(packed, b, at, depth, panels, width, count)
            group = _Group(packed, width, panels, width, count)

        is_last_group = j + panels * count == columns
        after = following if is_last_group else at + panels * width * b.column_step
        tiles = panels * ((rows + TILE_ROWS - 1) // TILE_ROWS)
        if not is_large or is_used_once or depth < _SHORT_DEPTH:
            tiles = 0
        ahead = prefetching.next_panels(b, after, depth, panels * width, tiles)

        first, target = 0, _output_at(output, 0, j)
        if has_steps and count == PANEL_COLUMNS and group.k_step == PANEL_COLUMNS:
            first, stack, ahead = _whole_tiles(
                stack, left, is_packed, group, block, target, rows, ahead
            )
        is_left_new = is_large and done == 0 and not is_packed
        stack = _other_tiles(stack, left, is_left_new, group, block, target, first, rows, ahead)
        done += panels * width


@Kernel
def multiply(
    task: int, table: Ints, edges: Ints, scale: int, out: Floats, out_rows: Ints,
    a: Floats, a_rows: Ints, a_columns: Ints, a_step: int, packed_rows: Ints, packed_columns: Ints,
    b: Floats, halves: Halves, kind: int, b_k_step: int, b_column_step: int, is_large: int,
    bias: Floats, has_bias: int, has_relu: int, other: Floats, operation: int,
) -> None:  # fmt: skip
    """A task's range of k is given in chains, and chain n begins at k = edges[n] * scale.

    `a_step` is 1 if the left operand's rows are contiguous, TILE_ROWS if the task is to pack it,
    and otherwise 0. The right operand is prefetched only if the product `is_large`.
    """
    words = table + task * TASK_WORDS
    out, other, a = out + words[0], other + words[0], a + words[1]
    edges, chains = edges + words[3], words[4] - words[3]
    row, rows, column, columns = words[5], words[6] - words[5], words[7], words[8] - words[7]
    whole = Output(out, out_rows, bias, has_bias != 0, has_relu != 0, other, operation)
    output, right = _output_at(whole, row, column), Right(b, halves, kind, b_k_step, b_column_step)
    packed, stack = stack_floats(RIGHT_FLOATS), stack_floats(SCRATCH_FLOATS)

    k_start, k_stop = edges[0] * scale, edges[chains] * scale
    most_depth = PACKED_DEPTH if a_step == TILE_ROWS else BLOCK_DEPTH if a_step else SCATTERED_DEPTH
    blocks, levels = (k_stop - k_start + most_depth - 1) // most_depth, 0
    while blocks > 1 and chains >> levels:
        levels += 1
    most_panels = packing.most_panels((k_stop - k_start + blocks - 1) // blocks)
    k, chain = k_start, 0
    for number in range(blocks):
        depth, is_last = (k_stop - k) // (blocks - number), number == blocks - 1
        while edges[chain + 1] * scale <= k:
            chain += 1
        block = _Block(depth, Chains(edges, scale, k, chain, chains), is_last, levels, most_panels)
        left = Left(a, a_rows + row, a_columns + k)
        if a_step == TILE_ROWS:
            room = stack + (SCRATCH_FLOATS - LEFT_FLOATS)
            packing.pack_left(room, a + left.rows[0], left.columns, rows, depth)
            left = Left(room, packed_rows, packed_columns)
        start = words[2] + k * b_k_step + column * b_column_step
        following = start + depth * b_k_step
        if is_last:  # this thread's next task is likely to have the next columns
            following = start + (k_start - k) * b_k_step + columns * b_column_step
        _multiply_block(
            stack, packed, left, a_step, right, start, following, block, output, rows, columns,
            is_large != 0,
        )  # fmt: skip
        k += depth
