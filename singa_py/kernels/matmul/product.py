"""Matrix products. Each element is one chain of fused multiply-adds along k, from +0.

The left operand is read through tables of offsets, so it may be any view, such as the windows of
an image. The right operand is packed, a panel at a time, and so may hold floats of 16 bits.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from singa_py.halves import BFLOAT16, is_half
from singa_py.kernels.lang.target import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    PACKED_DEPTH,
    PANEL_COLUMNS,
    SCATTERED_DEPTH,
    TILE_COLUMNS,
    TILE_ROWS,
)
from singa_py.kernels.matmul import blocks, packing
from singa_py.kernels.matmul.packing import LEFT_COLUMNS, LEFT_FLOATS, LEFT_ROWS, MOST_LEFT_ROWS
from singa_py.kernels.matmul.tasks import (
    MULTIPLY_ADDS_PER_FLOAT,
    Subproduct,
    cuts,
    tapering_cuts,
    task_table,
)
from singa_py.kernels.matmul.tile import ADD, MULTIPLY, NARROW_ROWS
from singa_py.kernels.matmul.twins import Twins
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import Program, ceil_div, contiguous, require, threads
from singa_py.kernels.runtime.packed import PackedProgram, unpacked
from singa_py.kernels.runtime.program import ByLayout, task_count
from singa_py.kernels.runtime.strides import offsets, step

_SMALL_FLOATS = 1 << 15  # a weight up to this size moves between cores faster than the batch
_REPACKING_ROWS = 32  # the rows that make it worthwhile for a task to pack such a weight again
_TALL = 128  # the rows that make it worthwhile to pack a large weight again
_EVEN_PANELS = 20  # of so many panels, one more or less does not matter
_LEAST_SHARED = 1 << 14  # below this much work, in floats, a second thread gains nothing
_BY_EDGES = 0  # in place of a grain: a packed program's edges cut k, and its ranges count grains
_PAGE_STRIDE = 64  # floats: reading the left operand by this stride along k thrashes the cache
_MOST_CHAINS = 8  # that a task adds over several blocks of k, as their sums take room
_USUAL_DEPTH = 288  # from which a product is worth a copy or a task of its own
_NO_HALVES = np.zeros(1, np.uint16)


class Epilogue(NamedTuple):
    """What is done to each element, in this order, before it leaves the registers."""

    bias: np.ndarray | None = None
    relu: bool = False
    addend: np.ndarray | None = None
    factor: np.ndarray | None = None
    """At most one of these two, with the result's layout and memory of its own. Not on a GPU."""


_NO_EPILOGUE = Epilogue()


@functools.lru_cache(maxsize=1024)
def _task_table(
    matrices: tuple[Subproduct, ...], rows: int, depth: int, columns: int, packs_left: bool,
    thread_count: int,
) -> np.ndarray:  # fmt: skip
    """The ranges of k in `matrices` count chains, and `depth` is the terms of all of them."""
    count, multiply_adds = len(matrices), rows * depth * max(columns, TILE_COLUMNS)
    work = multiply_adds // MULTIPLY_ADDS_PER_FLOAT + count * rows * columns // 2
    wanted = task_count(work) if work >= _LEAST_SHARED else 1
    needed = max(wanted // 2, min(wanted, thread_count))  # the fewest tasks, even if they pack more
    row_tiles, panels = ceil_div(rows, TILE_ROWS), ceil_div(columns, PANEL_COLUMNS)
    across = ceil_div(panels, BLOCK_COLUMNS // PANEL_COLUMNS)
    down = ceil_div(row_tiles, (MOST_LEFT_ROWS if packs_left else BLOCK_ROWS) // TILE_ROWS)
    if depth > (PACKED_DEPTH if packs_left else SCATTERED_DEPTH):
        # Between blocks of k, each element keeps a sum for each level of its tree.
        levels = max(x.k_stop - x.k_start for x in matrices).bit_length()
        while True:
            tall = ceil_div(row_tiles, down) * TILE_ROWS + NARROW_ROWS
            wide = ceil_div(panels, across) * PANEL_COLUMNS
            if levels * tall * wide <= blocks.SCRATCH_FLOATS - packs_left * LEFT_FLOATS:
                break
            # Cutting the columns is free, unless the left operand is then packed once more.
            if wide > PANEL_COLUMNS and (wide > 2 * tall or not packs_left):
                across += 1
            else:
                down += 1
    # Threads that share out a few panels unevenly lose more than packing them again costs.
    is_uneven = -panels % thread_count * _EVEN_PANELS > panels
    cuts_rows = down >= thread_count or (is_uneven and rows >= _TALL * thread_count)
    is_shared_out = packs_left and down * across % thread_count == 0 and not is_uneven
    if count == 1 and cuts_rows and not is_shared_out:
        down += -down % thread_count  # so that the threads end together
    is_small = depth * columns <= _SMALL_FLOATS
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
    elif count == 1 and wanted > 2 * thread_count and panels * down >= wanted and not is_uneven:
        shares, widest = ceil_div(thread_count, down), ceil_div(panels, across) * PANEL_COLUMNS
        tapering = tapering_cuts(columns, shares, PANEL_COLUMNS, widest)
        return task_table(matrices, cuts(rows, down, 2), tapering)
    else:
        # Columns are cut first, because every cut of the rows packs the panels once more.
        across = max(across, min(panels, ceil_div(wanted, count * down)))
        down = max(down, min(row_tiles, ceil_div(needed, count * across)))
    by_rows = cuts(rows, down, TILE_ROWS if packs_left else 2)
    return task_table(matrices, by_rows, cuts(columns, across, PANEL_COLUMNS))


def _emit(
    program: Program,
    matrices: list[Subproduct],
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    grain: int,
    epilogue: Epilogue = _NO_EPILOGUE,
) -> None:
    """`out` (*rows, N), `a` (*rows, *k) and `b` (K, N) show the layout of each of `matrices`."""
    _check(program, out, a, b, epilogue)
    multiply(program, matrices, out, a, b, grain, epilogue)


def _check(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, epilogue: Epilogue
) -> None:
    row_axes = out.ndim - 1
    depth = math.prod(a.shape[row_axes:])
    fits = out.shape == (*a.shape[:row_axes], b.shape[1]) and depth == len(b)
    readable = step(out, -1) == 1 and 1 in (step(b, 0), step(b, 1))
    require(fits and readable and out.size * b.size > 0, "product", out, a, b)
    if (bias := epilogue.bias) is not None:
        require(bias.shape == out.shape[-1:] and contiguous(bias), "product", out, bias)
    if others := [x for x in (epilogue.addend, epilogue.factor) if x is not None]:
        fits = len(others) == 1 and others[0].shape == out.shape and contiguous(out, *others)
        require(fits and not program.on_gpu, "product", out, *others)


@functools.lru_cache(maxsize=1024)
def _even_edges(depth: int, grain: int) -> np.ndarray:
    return np.append(np.arange(0, depth, grain), depth)


@functools.singledispatch
def multiply(
    program: Program, matrices: list[Subproduct], out: np.ndarray, a: np.ndarray, b: np.ndarray,
    grain: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Append the call for checked operands. The GPU registers its own version for its programs."""
    depth = sum(x.k_stop - x.k_start for x in matrices)
    in_chains = tuple(
        Subproduct(*x[:3], x.k_start // grain, ceil_div(x.k_stop, grain)) for x in matrices
    )
    sizes = out.size // b.shape[1], depth, b.shape[1], _packs_left(out, a)
    table = _task_table(in_chains, *sizes, threads.pool.threads)
    edges = _even_edges(len(b), grain)
    program.call(blocks.multiply, len(table), table, edges, 1, *_operands(out, a, b, epilogue))


@multiply.register
def _multiply_tokens(
    program: PackedProgram, matrices: list[Subproduct], out: np.ndarray, a: np.ndarray,
    b: np.ndarray, grain: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    """The tokens are the rows of a single product, or else k, with a chain for each grain."""
    rows, packed, operands = out.size // b.shape[1], program.rows, _operands(out, a, b, epilogue)
    sizes = *b.shape, _packs_left(out, a)
    if grain == _BY_EDGES:
        table = _task_table(tuple(matrices), rows, *sizes, threads.pool.threads)
        chains = program.edges, program.per_row(len(b))
        program.plain.call(blocks.multiply, len(table), table, *chains, *operands)
        return
    per_token, (matrix,) = program.per_row(rows), matrices
    whole = (matrix._replace(k_stop=1),)

    def tasks() -> np.ndarray:
        return _task_table(whole, packed.tokens * per_token, *sizes, threads.pool.threads)

    program.call_by_table(blocks.multiply, tasks, _even_edges(len(b), grain), 1, *operands)


def _packs_left(out: np.ndarray, a: np.ndarray) -> bool:
    is_transposed = out.ndim == 2 and step(a, 0) == 1 and step(a, -1) >= _PAGE_STRIDE
    return is_transposed and out.shape[-1] > 2 * PANEL_COLUMNS


def _operands(
    out: np.ndarray, a: np.ndarray, b: np.ndarray, epilogue: Epilogue, twins: Twins | None = None
) -> tuple[np.ndarray | int, ...]:
    """The arguments of `blocks.multiply` from `out` on."""
    row_axes, right = out.ndim - 1, (b, _NO_HALVES, packing.FLOAT32)
    if is_half(b):
        kind = packing.BFLOAT16 if b.dtype == BFLOAT16 else packing.FLOAT16
        right = out, b.view(np.uint16), kind
    bias, relu, addend, factor = epilogue
    packs_left = _packs_left(out, a)
    a_step = TILE_ROWS if packs_left else int(contiguous(a[(0,) * row_axes]))
    other = (out, 0) if addend is None else (addend, ADD)
    out_rows = offsets(out, slice(row_axes), spare=TILE_ROWS)
    a_rows = offsets(a, slice(row_axes), spare=NARROW_ROWS)
    if twins is not None:
        out_rows, a_rows = twins.offsets(step(out, 0)), twins.offsets(step(a, 0))
    return (
        *(out, out_rows, a, a_rows, offsets(a, slice(row_axes, None))),
        *(a_step, LEFT_ROWS, LEFT_COLUMNS),
        *(*right, step(b, 0), step(b, 1), a.size + b.size > _SMALL_FLOATS),
        *(out if bias is None else bias, bias is not None, relu),
        *(other if factor is None else (factor, MULTIPLY)),
    )


def spaced_rows(program: Program, *shape: int) -> np.ndarray:
    """A buffer whose rows lie `packing.spaced` apart."""
    return program.buffer(*shape[:-1], packing.spaced(shape[-1]))[..., : shape[-1]]


def _is_quicker_transposed(a: np.ndarray, b: np.ndarray) -> bool:
    """Vectors lie along a row of the result, so a narrow one would leave lanes idle."""
    is_narrow = b.shape[1] < TILE_COLUMNS <= len(a) and len(b) >= _USUAL_DEPTH
    return is_narrow and a.ndim == 2 and step(a, 0) == 1 and not is_half(b)


@ByLayout
def product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    relu: bool = False,
    addend: np.ndarray | None = None,
    factor: np.ndarray | None = None,
) -> None:
    """out (*rows, N) = a (*rows, *k) @ b (K, N), and then what `Epilogue` says of the others."""
    is_plain = bias is None and addend is None and factor is None and not relu
    if is_plain and _is_quicker_transposed(a, b) and not program.on_gpu:
        transposed = program.buffer(*out.shape[::-1])
        product(program, transposed, b.T, a.T)
        copy(program, out, transposed.T)
    else:
        epilogue = Epilogue(bias, relu, addend, factor)
        _emit(program, [Subproduct(0, 0, 0, 0, len(b))], out, a, b, len(b), epilogue)


def product_without_twins(
    program: PackedProgram, out: np.ndarray, a: np.ndarray, b: np.ndarray, epilogue: Epilogue,
    twins: Twins,
) -> None:  # fmt: skip
    """As `product`, with a row for each token. The rows of `twins` are left unwritten."""
    _check(program, out, a, b, epilogue)
    fits = out.ndim == a.ndim == 2 and len(out) == len(twins.originals) and contiguous(a)
    require(fits, "product_without_twins", out, a, twins.originals)

    def tasks() -> np.ndarray:
        whole = (Subproduct(0, 0, 0, 0, 1),)
        return _task_table(whole, twins.distinct, *b.shape, False, threads.pool.threads)

    operands = _operands(out, a, b, epilogue, twins)
    program.call_by_table(blocks.multiply, tasks, _even_edges(len(b), len(b)), 1, *operands)


def batched_product(program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out = a @ b over the last two axes. The axes before those broadcast."""
    a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    starts = zip(*(offsets(x, slice(-2)).tolist() for x in (out, a, b)), strict=True)
    matrices = [Subproduct(i, j, k, 0, b.shape[-2]) for i, j, k in starts]
    first = (0,) * (out.ndim - 2)
    _emit(program, matrices, out[first], a[first], b[first], b.shape[-2])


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
    is_packed = isinstance(program, PackedProgram)
    span = 1
    if len(out) == 1 and not program.on_gpu:
        span = _grains_in_task(out.size, grains, depth if is_packed else grain, depth)
        if a.ndim == 2:
            span = _within_threads(span, grains, out.size, a.size + b.size)
    count = ceil_div(grains, span)
    parts = out if len(out) == count else program.buffer(count, *out.shape[1:])
    size, end = (span, grains) if is_packed else (span * grain, depth)
    matrices = [
        Subproduct(number * step(parts, 0), 0, 0, k, min(end, k + size))
        for number, k in enumerate(range(0, end, size))
    ]
    _emit(program, matrices, parts[0], a, b, _BY_EDGES if is_packed else grain)
    if parts is not out:
        add_by_tree(unpacked(program), out, parts)


def _within_threads(span: int, grains: int, floats: int, operands: int) -> int:
    """A `span` that leaves each thread its own grains, if their sums are less than the operands.

    The sums then move between cores instead of the operands, which cores may be slow to share.
    """
    own, rest = divmod(grains, threads.pool.threads)
    if rest or own == grains:
        return span
    within = math.gcd(own, span)
    return within if grains // within * floats <= operands else span


def _grains_in_task(floats: int, grains: int, longest: int, depth: int) -> int:
    """How many grains a task adds by the tree, at almost no cost, for a result of `floats`.

    A large result is shared among the threads by its blocks. For a small one, each thread takes
    the grains that it has in its cache.
    """
    span, is_small = 1, floats <= _SMALL_FLOATS
    fewest_parts = threads.pool.threads * _SMALL_FLOATS // max(floats, _SMALL_FLOATS)
    while span < grains and ceil_div(grains, 2 * span) >= fewest_parts:
        is_short = min(2 * span * longest, depth) <= _USUAL_DEPTH
        if not is_short and (is_small or 2 * span > _MOST_CHAINS):
            break
        span *= 2
    return span
