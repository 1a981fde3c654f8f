"""Matrix products. Each element is one chain of fused multiply-adds along k, from +0.

The left operand is read through tables of offsets, so it may be any view, such as the windows of
an image. The right operand is packed, a panel at a time.
"""

import functools
import math

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import (
    load,
    load_panel,
    prefetch,
    prefetch_for_write,
    splat,
    stack_floats,
    store,
)
from singa_py.kernels.lang.target import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    LINE,
    TILE_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.matmul.tasks import (
    MULTIPLY_ADDS_PER_FLOAT,
    TASK_WORDS,
    Subproduct,
    cuts,
    task_table,
)
from singa_py.kernels.matmul.tile import (
    NARROW_ROWS,
    multiply_narrow_tile,
    multiply_short_tile,
    multiply_tile,
    tile_height,
)
from singa_py.kernels.pointwise.copies import copy, transpose
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, threads
from singa_py.kernels.runtime.packed import PackedProgram, unpacked
from singa_py.kernels.runtime.program import ByLayout, task_count
from singa_py.kernels.runtime.strides import offsets, step

_PANEL_FLOATS = BLOCK_DEPTH * TILE_COLUMNS
_BLOCK_FLOATS = BLOCK_ROWS * BLOCK_COLUMNS
_SMALL_FLOATS = 1 << 15  # a weight up to this size moves between cores faster than the batch
_REPACKING_ROWS = 32  # the rows that make it worthwhile for a task to pack such a weight again
_SHORT_DEPTH = 32  # a shorter tile is over before a prefetch would help
_LEAST_SHARED = 1 << 14  # below this much work, in floats, a second thread gains nothing
_STEPS_AHEAD = 12  # the prefetch distance along k while packing the left operand
_FEW_LANES = 2  # up to this many lanes are faster copied singly than stored under a mask
_BY_EDGES = 0  # in place of a grain: a packed program's edges cut k
_PAGE_STRIDE = 64  # floats: reading the left operand by this stride along k thrashes the cache

# A transposed left operand is packed too, a block at a time, as (row tile, k, row). Tiles lie an
# odd number of cache lines apart.
_LEFT_TILE_FLOATS = (ceil_div(BLOCK_DEPTH * TILE_ROWS + WIDTH, LINE) | 1) * LINE
_LEFT_FLOATS = BLOCK_ROWS // TILE_ROWS * _LEFT_TILE_FLOATS
_LEFT_ROWS = np.add.outer(range(0, _LEFT_FLOATS, _LEFT_TILE_FLOATS), range(TILE_ROWS)).ravel()
_LEFT_COLUMNS = np.arange(BLOCK_DEPTH) * TILE_ROWS


@inline
def _pack_panel(
    panel: Floats, b: Floats, k_step: int, column_step: int, depth: int, count: int
) -> None:
    # Spare columns are zeroed, as leftovers could be subnormal and slow.
    if column_step == 1:
        for k in range(depth):
            store(panel + k * TILE_COLUMNS, load_panel(b + k * k_step, count), TILE_COLUMNS)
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
            prefetch(a + (a_columns[min(k + _STEPS_AHEAD, depth - 1)] + i))
        for i in range(0, rows, TILE_ROWS):
            for j in range(0, TILE_ROWS, WIDTH):
                # What is stored past the tile's rows is overwritten by the next k.
                store(target + j, load(source + (i + j), rows - i - j), WIDTH)
            target = target + _LEFT_TILE_FLOATS


@inline
def _prefetch_panel(b: Floats, k_step: int, column_step: int, start: int, stop: int) -> None:
    """Prefetch a panel's rows `start` to `stop`, or as many cache lines if it is transposed."""
    for k in range(start, stop):
        if column_step == 1:
            for j in range(0, TILE_COLUMNS, LINE):
                prefetch(b + (k * k_step + j))
        else:
            for j in range(0, TILE_COLUMNS, LINE):
                prefetch(b + ((j + k % LINE) * column_step + (k - k % LINE)))


@inline
def _prefetch_rows(a: Floats, a_rows: Ints, rows: int, a_columns: Ints, depth: int) -> None:
    for i in range(rows):
        for k in range(0, depth, LINE):
            prefetch(a + (a_rows[i] + a_columns[k]))


@inline
def _store_part(
    tile: Floats, rows: int, count: int,
    out: Floats, out_rows: Ints, bias: Floats, has_bias: bool, has_relu: bool,
) -> None:  # fmt: skip
    for j in range(0, count, WIDTH):
        column, left = tile + j, count - j
        term = load(bias + j, left) if has_bias else splat(-0.0)  # x + -0 is x
        for place in range(0, rows * TILE_COLUMNS if has_bias or has_relu else 0, TILE_COLUMNS):
            value = load(column + place, WIDTH) + term
            store(column + place, relu(value) if has_relu else value, WIDTH)
        for i in range(rows):
            row, sums = out + (out_rows[i] + j), column + i * TILE_COLUMNS
            if left > _FEW_LANES:
                store(row, load(sums, WIDTH), left)
            else:
                row[0], row[left - 1] = sums[0], sums[left - 1]


@Kernel
def _blocks(
    task: int, table: Ints, out: Floats, out_rows: Ints, a: Floats, a_rows: Ints, a_columns: Ints,
    packs_left: int, packed_rows: Ints, packed_columns: Ints,
    b: Floats, b_k_step: int, b_column_step: int, grain: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    words = table + task * TASK_WORDS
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
        for column in range(column_start, column_stop, TILE_COLUMNS):
            j, count = column, min(TILE_COLUMNS, column_stop - column)
            if count > WIDTH and column > column_start:
                # A last panel overlaps its neighbour, which is quicker than masks.
                j, count = column + count - TILE_COLUMNS, TILE_COLUMNS
            panel, panel_step = b + (k * b_k_step + j * b_column_step), b_k_step
            following = panel + TILE_COLUMNS * b_column_step
            if j + count == column_stop:
                following = b + ((k + depth) * b_k_step + column_start * b_column_step)
            if not (few_rows and b_column_step == 1 and count == TILE_COLUMNS):
                _pack_panel(packed, panel, b_k_step, b_column_step, depth, count)
                panel, panel_step = packed, TILE_COLUMNS
            i, fetched, prefetches = row_start, 0, depth >= _SHORT_DEPTH and count > WIDTH
            while i < row_stop:
                height = tile_height(row_stop - i) if count > WIDTH else NARROW_ROWS
                rows = min(height, row_stop - i)
                if prefetches:
                    if not few_rows and fetched < depth:
                        stop = fetched + fetches
                        _prefetch_panel(following, b_k_step, b_column_step, fetched, stop)
                        fetched = stop
                    for row in range(TILE_ROWS if is_last else 0):
                        prefetch_for_write(out + (out_rows[i + row] + j))
                    if column == column_start and not packs_left:
                        later = min(TILE_ROWS, row_stop - i - rows)
                        _prefetch_rows(a, a_rows + (i + rows), later, left_columns, depth)
                factors = left, left_rows + (i - row_start), left_columns, panel, panel_step
                operands = (tile, block > 0, *factors, depth, grain)
                where = out + j, out_rows + i, bias + j, has_bias != 0, has_relu != 0
                is_final = is_last and rows == height and count == TILE_COLUMNS
                if count <= WIDTH:
                    multiply_narrow_tile(*operands, ())
                elif height == TILE_ROWS:
                    multiply_tile(*operands, (is_final, *where))
                else:
                    multiply_short_tile(*operands, (is_final, *where))
                if is_last and not is_final:
                    _store_part(tile, rows, count, *where)
                if blocks > 1:
                    tile = tile + height * TILE_COLUMNS
                i += height
        k += depth


@functools.lru_cache(maxsize=1024)
def _task_table(
    matrices: tuple[Subproduct, ...], rows: int, columns: int, packs_left: bool, thread_count: int
) -> np.ndarray:
    count, depth = len(matrices), sum(matrix.k_stop - matrix.k_start for matrix in matrices)
    multiply_adds = rows * depth * max(columns, TILE_COLUMNS)
    work = multiply_adds // MULTIPLY_ADDS_PER_FLOAT + count * rows * columns // 2
    wanted = task_count(work) if work >= _LEAST_SHARED else 1
    needed = max(wanted // 2, min(wanted, thread_count))  # the fewest tasks, even if they pack more
    row_tiles, panels = ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_COLUMNS)
    down = ceil_div(row_tiles, BLOCK_ROWS // TILE_ROWS)
    if count == 1 and down >= thread_count:
        down += -down % thread_count  # so that the threads end together
    across = ceil_div(panels, BLOCK_COLUMNS // TILE_COLUMNS)
    is_small = depth >= _SHORT_DEPTH and depth * columns <= _SMALL_FLOATS
    if is_small and rows >= _REPACKING_ROWS * thread_count:
        # Each thread keeps the rows that it had in the previous call, which are in its cache.
        down = max(down, min(row_tiles, ceil_div(needed, count)))
    elif packs_left:
        # Any cut packs one of the operands once more, so blocks are kept near square.
        while count * down * across < needed and (across < panels or down < row_tiles):
            if across == panels or (down < row_tiles and rows * across >= columns * down):
                down += 1
            else:
                across += 1
    else:
        # Columns are cut first, because every cut of the rows packs the panels once more.
        across = max(across, min(panels, ceil_div(wanted, count * down)))
        down = max(down, min(row_tiles, ceil_div(needed, count * across)))
    return task_table(matrices, cuts(rows, down, 2), cuts(columns, across, TILE_COLUMNS))


def _emit(
    program: Program,
    matrices: list[Subproduct],
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    grain: int = BLOCK_DEPTH,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """`out` (*rows, N), `a` (*rows, *k) and `b` (K, N) show the layout of each of `matrices`."""
    row_axes = out.ndim - 1
    depth = math.prod(a.shape[row_axes:])
    fits = out.shape == (*a.shape[:row_axes], b.shape[1]) and depth == len(b)
    readable = step(out, -1) == 1 and 1 in (step(b, 0), step(b, 1))
    require(fits and readable and out.size * b.size > 0, "product", out, a, b)
    if bias is not None:
        require(bias.shape == out.shape[-1:] and contiguous(bias), "product", out, bias)
    multiply(program, matrices, out, a, b, grain, bias, relu)


@functools.singledispatch
def multiply(
    program: Program, matrices: list[Subproduct], out: np.ndarray, a: np.ndarray, b: np.ndarray,
    grain: int, bias: np.ndarray | None, relu: bool,
) -> None:  # fmt: skip
    """Append the call for checked operands. The GPU registers its own version for its programs."""
    rows, columns = out.size // b.shape[1], b.shape[1]
    table = _task_table(tuple(matrices), rows, columns, _packs_left(out, a), threads.pool.threads)
    program.call(_blocks, len(table), table, *_operands(out, a, b, grain, bias, relu))


@multiply.register
def _multiply_tokens(
    program: PackedProgram, matrices: list[Subproduct], out: np.ndarray, a: np.ndarray,
    b: np.ndarray, grain: int, bias: np.ndarray | None, relu: bool,
) -> None:  # fmt: skip
    """The tokens are the rows of a single product, or else k, with a product for each grain."""
    rows, columns = out.size // b.shape[1], b.shape[1]
    packed, edges, sizes = program.rows, program.edges, (columns, _packs_left(out, a))
    if grain == _BY_EDGES:
        per_token = program.per_row(len(b))
        table = _task_table(tuple(matrices), rows, *sizes, threads.pool.threads).copy()
        depths = table.reshape(len(matrices), -1, TASK_WORDS)[..., 3:5]

        def tasks() -> np.ndarray:
            depths[..., 0], depths[..., 1] = (edges[:-1, None], edges[1:, None])
            np.multiply(depths, per_token, out=depths)
            return table

    else:
        per_token, (matrix,) = program.per_row(rows), matrices

        def tasks() -> np.ndarray:
            return _task_table((matrix,), packed.tokens * per_token, *sizes, threads.pool.threads)

    program.call_by_table(_blocks, tasks, *_operands(out, a, b, BLOCK_DEPTH, bias, relu))


def _packs_left(out: np.ndarray, a: np.ndarray) -> bool:
    is_transposed = out.ndim == 2 and step(a, 0) == 1 and step(a, -1) >= _PAGE_STRIDE
    return is_transposed and out.shape[-1] > 2 * TILE_COLUMNS


def _operands(
    out: np.ndarray, a: np.ndarray, b: np.ndarray, grain: int, bias: np.ndarray | None, relu: bool
) -> tuple[np.ndarray | int, ...]:
    """The arguments of `_blocks` after its table."""
    row_axes = out.ndim - 1
    return (
        *(out, offsets(out, slice(row_axes), spare=TILE_ROWS)),
        *(a, offsets(a, slice(row_axes), spare=NARROW_ROWS), offsets(a, slice(row_axes, None))),
        *(_packs_left(out, a), _LEFT_ROWS, _LEFT_COLUMNS),
        *(b, step(b, 0), step(b, 1), grain),
        *(out if bias is None else bias, bias is not None, relu),
    )


def spaced_rows(program: Program, *shape: int) -> np.ndarray:
    """A buffer whose rows lie an odd number of cache lines apart, which avoids cache conflicts."""
    lines = ceil_div(shape[-1], LINE) | 1
    return program.buffer(*shape[:-1], lines * LINE)[..., : shape[-1]]


def _is_quicker_transposed(a: np.ndarray, b: np.ndarray) -> bool:
    """Vectors lie along a row of the result, so a narrow one would leave lanes idle."""
    is_narrow = b.shape[1] < TILE_COLUMNS <= len(a) and len(b) >= BLOCK_DEPTH
    return is_narrow and a.ndim == 2 and step(a, 0) == 1


@ByLayout
def product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """out (*rows, N) = a (*rows, *k) @ b (K, N), then + bias, then relu."""
    if bias is None and not relu and _is_quicker_transposed(a, b) and not program.on_gpu:
        transposed = program.buffer(*out.shape[::-1])
        product(program, transposed, b.T, a.T)
        copy(program, out, transposed.T)
    else:
        _emit(program, [Subproduct(0, 0, 0, 0, len(b))], out, a, b, bias=bias, relu=relu)


def batched_product(program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out = a @ b over the last two axes. The axes before those broadcast."""
    a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    starts = zip(*(offsets(x, slice(-2)).tolist() for x in (out, a, b)), strict=True)
    matrices = [Subproduct(i, j, k, 0, b.shape[-2]) for i, j, k in starts]
    first = (0,) * (out.ndim - 2)
    _emit(program, matrices, out[first], a[first], b[first])


def grain_product(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, grain: int
) -> None:
    """a (*rows, *k) @ b (K, N), with a chain of its own for each `grain` of k.

    `out` (grains, *rows, N) takes each grain's product; (1, *rows, N) their sum by the tree. In a
    packed program, k goes over the tokens, and the grains are that program's.
    """
    depth = len(b)
    grains = program.grains if isinstance(program, PackedProgram) else ceil_div(depth, grain)
    require(len(out) in (1, grains), "grain_product", out, a, b)
    if _is_quicker_transposed(a, b) and not program.on_gpu:
        transposed = program.buffer(*out.mT.shape)
        grain_product(program, transposed, b.T, a.T, grain)
        copy(unpacked(program), out, transposed.mT)
        return
    if isinstance(program, PackedProgram):
        parts = out if len(out) == grains else program.buffer(grains, *out.shape[1:])
        # The ranges of k only size the tasks. The true ones are set before each run.
        even = [Subproduct(i * step(parts, 0), 0, 0, 0, depth // grains) for i in range(grains)]
        _emit(program, even, parts[0], a, b, _BY_EDGES)
        if parts is not out:
            add_by_tree(program.plain, out, parts)
        return
    span = grain
    # As many levels of the tree as fit in a block are added inside the tile, at almost no cost.
    adds_in_tile = len(out) == 1 and not program.on_gpu
    while adds_in_tile and span < depth and min(2 * span, depth) <= BLOCK_DEPTH:
        if out.size <= _SMALL_FLOATS and ceil_div(depth, 2 * span) < threads.pool.threads:
            break  # each thread takes the grains that it has in its cache
        span *= 2
    count = ceil_div(depth, span)
    parts = out if len(out) == count else program.buffer(count, *out.shape[1:])
    matrices = [
        Subproduct(number * step(parts, 0), 0, 0, k, min(depth, k + span))
        for number, k in enumerate(range(0, depth, span))
    ]
    _emit(program, matrices, parts[0], a, b, grain)
    if parts is not out:
        add_by_tree(program, out, parts)
