"""Products that skip the zeros of the left operand, and still give the dense product's bits.

Relu and max pooling leave many zeros in a value or a gradient. Leaving out a term 0 x b changes
the result only if b is not finite, or if the result is -0, which that term might have turned into
+0. A task checks for both cases, and skips nothing if it finds one.

A register tile cannot skip, as its rows have their zeros in different places. So here the registers
hold a strip of one row, and a bitmap says which rows of the packed panel to add to the strip.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang import Floats, Ints, Vector, inline
from singa_py.kernels.lang.deferred import cgutils, types
from singa_py.kernels.lang.emit import I64, call_llvm
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import (
    BUNDLE,
    fma,
    has_negative_zero,
    intrinsic,
    load_bundle,
    prefetch,
    splat_bundle,
    stack_floats,
    store,
)
from singa_py.kernels.lang.target import LINE
from singa_py.kernels.matmul import product as dense
from singa_py.kernels.matmul.tasks import (
    MULTIPLY_ADDS_PER_FLOAT,
    TASK_WORDS,
    Subproduct,
    cuts,
    task_table,
)
from singa_py.kernels.pointwise.copies import row_major, transpose
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split, threads
from singa_py.kernels.runtime.program import task_count
from singa_py.kernels.runtime.strides import offsets, step

WORD = 64  # bits in a word of a bitmap
_STRIP = 3 * BUNDLE  # twelve of AVX2's sixteen registers
_PANEL_FLOATS = WORD * _STRIP  # stays in the first-level cache
_PANEL_AND_STRIP = _PANEL_FLOATS + _STRIP
_SUMS_FLOATS = 512 * _STRIP
_MOST_CHAINS = 8  # the most that one task adds by the tree
_FEWEST_ROWS = 24  # with fewer rows, packing costs more than skipping saves
_ROWS_AHEAD = 4

_Strip = tuple[Vector, Vector, Vector]


@intrinsic(lambda mask: types.int64(mask))
def bits(builder: Any, mask: Any) -> Any:
    """A comparison of vectors as an integer, with lane i in bit i."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), I64)


@intrinsic(lambda word: types.int64(types.int64))
def lowest_bit(builder: Any, word: Any) -> Any:
    """The index of the lowest set bit. The word must not be 0."""
    return builder.cttz(word, cgutils.true_bit)


@intrinsic(lambda upper, lower, count: types.int64(types.int64, types.int64, types.int64))
def _shift_pair(builder: Any, upper: Any, lower: Any, count: Any) -> Any:
    return call_llvm(builder, "llvm.fshr.i64", I64, upper, lower, count)


@inline
def word_at(bitmap: Ints, place: int) -> int:
    """The WORD bits from `place` on."""
    return int(_shift_pair(bitmap[place // WORD + 1], bitmap[place // WORD], place))


@Kernel
def _mark(task: int, share: int, words: int, bitmap: Ints, x: Floats, size: int) -> None:
    for word in range(task * share, min(words, (task + 1) * share)):
        start = word * WORD
        lower = bits(load_bundle(x + start, size - start) != 0.0)
        upper = bits(load_bundle(x + (start + BUNDLE), size - start - BUNDLE) != 0.0)
        bitmap[word] = upper << BUNDLE | lower


def nonzeros(program: Program, x: np.ndarray) -> np.ndarray:
    """A bit for each float in the memory that `x` spans, set if the float is not zero."""
    require(min(x.strides) >= 0, "nonzeros", x)
    size = 1 + sum((n - 1) * stride // 4 for n, stride in zip(x.shape, x.strides, strict=True))
    words = ceil_div(size, WORD) + 1  # `word_at` reads one more
    bitmap = program.buffer(2 * words).view(np.int64)
    program.call(_mark, *split(words, WORD), words, bitmap, x, size)
    return bitmap


@inline
def _load_strip(x: Floats, width: int) -> _Strip:
    second = load_bundle(x + BUNDLE, BUNDLE) if width > BUNDLE else splat_bundle(0.0)
    third = load_bundle(x + 2 * BUNDLE, BUNDLE) if width > 2 * BUNDLE else splat_bundle(0.0)
    return load_bundle(x, BUNDLE), second, third


@inline
def _pack(
    panel: Floats, width: int, b: Floats, b_rows: Ints, column_step: int, depth: int, count: int
) -> bool:
    """Pack a panel of `b`. Returns True only if all its values are finite."""
    total = splat_bundle(0.0)
    if column_step == 1:
        for k in range(depth):
            for j in range(0, width, BUNDLE):
                value = load_bundle(b + (b_rows[k] + j), count - j)
                store(panel + (k * width + j), value, BUNDLE)
                total = total + value
    else:
        for k in range(depth if count < width else 0):
            store(panel + ((k + 1) * width - BUNDLE), splat_bundle(0.0), BUNDLE)
        transpose(panel, width, b + b_rows[0], column_step, count, depth)
        for j in range(0, depth * width, BUNDLE):
            total = total + load_bundle(panel + j, BUNDLE)
    return bool(bits(total - total != 0.0) == 0)


@inline
def _store_strip(x: Floats, strip: _Strip, width: int, count: int) -> None:
    store(x, strip[0], count if width == BUNDLE else BUNDLE)
    if width > BUNDLE:
        store(x + BUNDLE, strip[1], count - BUNDLE if width == 2 * BUNDLE else BUNDLE)
    if width > 2 * BUNDLE:
        store(x + 2 * BUNDLE, strip[2], count - 2 * BUNDLE)


@inline
def _add_strips(left: _Strip, right: _Strip) -> _Strip:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2]


@inline
def _add_terms(strip: _Strip, terms: int, factors: Floats, panel: Floats, width: int) -> _Strip:
    x, y, z = strip
    while terms:
        k = lowest_bit(terms)
        terms &= terms - 1
        p, q, r = _load_strip(panel + k * width, width)
        x, y, z = fma(p, factors[k], x), fma(q, factors[k], y), fma(r, factors[k], z)
    return x, y, z


@inline
def _add_panel(
    sums: Floats, rows: int, resume: bool, merges: int, sibling: int,
    a: Floats, bitmap: Ints, a_rows: Ints, a_column: int, depth: int, skips: bool,
    needed: Floats, needed_rows: Ints, needed_count: int,
    is_final: bool, out: Floats, out_rows: Ints, count: int, bias: Floats, has_relu: int,
    panel: Floats, width: int,
) -> bool:  # fmt: skip
    """Continue each row's chain with one panel, then add the last `merges` finished chains to it.

    The terms that the bits of `sibling` mark form a second chain, which is added before those.
    The rows that are `needed` next are prefetched. Returns whether a final sum was -0.
    """
    every, zero, spare = ~(-2 << (depth - 1)), splat_bundle(0.0), panel + _PANEL_FLOATS
    is_in_doubt = False
    for i in range(rows):
        for k in range(0, WORD, LINE):
            prefetch(a + (a_rows[i + _ROWS_AHEAD] + a_column + k))
        if i < needed_count:
            for j in range(0, width, LINE):
                prefetch(needed + (needed_rows[i] + j))
        place, pending = a_rows[i] + a_column, sums + i * width
        terms, factors = word_at(bitmap, place) & every if skips else every, a + place
        strip = _load_strip(pending, width) if resume else (zero, zero, zero)
        strip = _add_terms(strip, terms & ~sibling, factors, panel, width)
        if sibling & every:
            _store_strip(spare, strip, width, width)
            strip = _add_terms((zero, zero, zero), terms & sibling, factors, panel, width)
            strip = _add_strips(_load_strip(spare, width), strip)
        for _ in range(merges):
            pending = pending + -rows * width
            strip = _add_strips(_load_strip(pending, width), strip)
        if not is_final:
            _store_strip(pending, strip, width, width)
            continue
        x, y, z = strip  # vectors past the width stay unused, so that LLVM removes them
        in_use = x, y if width > BUNDLE else x, z if width > 2 * BUNDLE else x
        is_in_doubt |= has_negative_zero(in_use)
        x, y, z = _add_strips(strip, _load_strip(bias, width))
        strip = (relu(x), relu(y), relu(z)) if has_relu else (x, y, z)
        _store_strip(out + out_rows[i], strip, width, count)
    return is_in_doubt


@Kernel
def _strips(
    task: int, table: Ints, out: Floats, out_rows: Ints,
    a: Floats, bitmap: Ints, a_rows: Ints, a_runs: Ints, run: int,
    b: Floats, b_rows: Ints, b_columns: Ints, column_step: int, grain: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    words = table + task * TASK_WORDS
    k_start, k_stop, first, column = words[3], words[4], words[5], words[7]
    rows, count = words[6] - first, words[8] - column
    out, out_rows, a_rows = out + (words[0] + column), out_rows + first, a_rows + first
    b, width = b + (words[2] + b_columns[column]), (count + BUNDLE - 1) // BUNDLE * BUNDLE
    panel, sums = stack_floats(_PANEL_AND_STRIP), stack_floats(_SUMS_FLOATS)
    biases = stack_floats(_STRIP)
    for j in range(0, width, BUNDLE):
        value = load_bundle(bias + (column + j), count - j) if has_bias else splat_bundle(-0.0)
        store(biases + j, value, BUNDLE)  # x + -0 is x
    # Two short chains share a panel, and count as one from there on.
    sibling = 0
    if run == 2 * grain <= min(WORD, k_stop - k_start):
        sibling, grain = -1 << grain, run
    for attempt in range(2):
        k, chain_start, chains, pending, is_in_doubt = k_start, k_start, 0, 0, False
        while k < k_stop:
            chain_stop = min(k_stop, chain_start + grain)
            depth = min(WORD, chain_stop - k, run - k % run)
            is_finite = _pack(panel, width, b, b_rows + k, column_step, depth, count)
            left = a, bitmap, a_rows, a_runs[k // run] + k % run, depth, is_finite and not attempt
            strips, resume, merges = sums + pending * rows * width, k > chain_start, 0
            k += depth
            if k == chain_stop:
                # Chain number n completes as many subtrees as n has trailing zeros; the last, all.
                chain_start, chains = k, chains + 1
                merges = pending if k == k_stop else lowest_bit(chains)
                pending += 1 - merges
            if k == k_stop:
                needed = out, out_rows, rows
            elif column_step == 1:
                needed = b, b_rows + k, min(depth, k_stop - k)
            else:
                needed = b + k, b_columns, count
            ending = k == k_stop, out, out_rows, count, biases, has_relu
            # Each width is compiled apart, so that the strip stays in registers.
            arguments = (strips, rows, resume, merges, sibling, *left, *needed, *ending, panel)
            if width == _STRIP:
                is_in_doubt = _add_panel(*arguments, _STRIP)
            elif width == BUNDLE:
                is_in_doubt = _add_panel(*arguments, BUNDLE)
            else:
                is_in_doubt = _add_panel(*arguments, 2 * BUNDLE)
        if not is_in_doubt:
            return


def _task_table(
    matrices: list[Subproduct], rows: int, columns: int, grain: int, run: int
) -> np.ndarray:
    strips = cuts(columns, ceil_div(columns, _STRIP), BUNDLE)
    depths, count = [matrix.k_stop - matrix.k_start for matrix in matrices], threads.pool.threads
    levels = ceil_div(max(depths), grain).bit_length()
    if run == 2 * grain <= WORD:  # a pair of chains is finished within one panel
        levels = max(1, ceil_div(max(depths), run).bit_length() - 1)
    down = ceil_div(rows, _SUMS_FLOATS // (levels * _STRIP))
    tasks = len(matrices) * len(strips) * down
    wanted = task_count(rows * columns * sum(depths) // MULTIPLY_ADDS_PER_FLOAT)
    if tasks < wanted or tasks % count:
        down = max(down, min(down + -down % count, rows // _FEWEST_ROWS))
    return task_table(matrices, cuts(rows, down, 1), strips)


def _emit(
    program: Program,
    matrices: list[Subproduct],
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    grain: int,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """`out` (*rows, N), `a` (*rows, *k) and `b` (*k, N) show the layout of each of `matrices`."""
    row_axes, columns = out.ndim - 1, b.shape[-1]
    fits = out.shape == (*a.shape[:row_axes], columns) and a.size * columns**2 == out.size * b.size
    is_transposed = b.ndim == 2 and step(b, 0) == 1
    readable = step(out, -1) == step(a, -1) == 1 and (step(b, -1) == 1 or is_transposed)
    require(fits and readable and out.size * b.size > 0, "skipping", out, a, b)
    if bias is not None:
        require(bias.shape == (columns,) and contiguous(bias), "skipping", out, bias)
    table = _task_table(matrices, out.size // columns, columns, grain, a.shape[-1])
    program.call(
        _strips,
        len(table),
        table,
        *(out, offsets(out, slice(row_axes))),
        *(a, nonzeros(program, a), offsets(a, slice(row_axes), spare=_ROWS_AHEAD)),
        *(offsets(a, slice(row_axes, -1)), a.shape[-1]),
        *(b, offsets(b, slice(-1)), offsets(b, slice(-1, None)), step(b, -1), grain),
        *(out if bias is None else bias, bias is not None, relu),
    )


def pays_off(rows: int, run: int, columns: int) -> bool:
    """Whether skipping beats the dense tile. `run` is the number of adjacent terms along k."""
    return rows >= _FEWEST_ROWS and min(run, columns) >= BUNDLE


def product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """The dense `product`, skipping the zeros of `a` if that is faster."""
    if step(a, -1) == 1 and pays_off(math.prod(out.shape[:-1]), a.shape[-1], b.shape[1]):
        _emit(program, [Subproduct(0, 0, 0, 0, len(b))], out, a, b, len(b), bias, relu)
    else:
        dense.product(program, out, a, b, bias, relu)


def grain_products(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, grain: int
) -> None:
    """The dense `grain_product` of one `a` (M, K) with each b[i] (*k, N), into out[:, i]."""
    depth = a.shape[1]
    require(len(out) in (1, ceil_div(depth, grain)) and out.shape[1] == len(b), "skipping", out, b)
    span = grain * _MOST_CHAINS if len(out) == 1 and grain <= WORD else grain
    count = ceil_div(depth, span)
    parts = out if len(out) == count else program.buffer(count, *out.shape[1:])
    matrices = [
        Subproduct(
            n * step(parts, 0) + i * step(parts, 1), 0, i * step(b, 0), k, min(depth, k + span)
        )
        for n, k in enumerate(range(0, depth, span))
        for i in range(len(b))
    ]
    # Copy `a` so that all its rows are adjacent for each panel's range of k, unless it can stay.
    chains = 2 * grain if span > grain else grain
    runs = () if contiguous(a) and span == grain else (WORD, BUNDLE)
    run = next((n for n in runs if chains % n == depth % n == 0), depth)
    a = row_major(program, a.reshape(len(a), -1, run).swapaxes(0, 1)).swapaxes(0, 1)
    _emit(program, matrices, parts[0, 0], a, b[0], grain)
    if parts is not out:
        add_by_tree(program, out, parts)
