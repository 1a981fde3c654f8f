"""The steps of attention for one block of queries, in the scratch of a task.

A block of scores has a row of BLOCK floats for each key. Vectors thus lie across the queries, and
a query's softmax runs down one lane. Query i of the block sees its first `visible + i` keys.
The softmax takes LANES queries at a time, and stops at the last key that one of them sees.
"""

import math

from singa_py.kernels.lang import LANES, WIDTH, Floats, Vector, inline
from singa_py.kernels.lang.functions import exp_of_negative
from singa_py.kernels.lang.simd import (
    fma,
    keep_first,
    load,
    load_lanes,
    prefetch,
    select,
    splat_lanes,
    store,
    sync_lanes,
)
from singa_py.kernels.lang.target import TILE_COLUMNS
from singa_py.kernels.matmul.in_scratch import ROWS
from singa_py.kernels.pointwise import copies
from singa_py.kernels.random.philox import block_words
from singa_py.kernels.runtime import subroutine

BLOCK = math.lcm(ROWS, TILE_COLUMNS, LANES)  # queries
LANE_FLOATS = LANES * LANES  # the lanes of the sums of LANES queries
_DRAWN_TOGETHER = max(8, WIDTH)  # queries. LLVM turns a loop of fixed length wholly into vectors.


@inline
def _load(x: Floats) -> Vector:
    return load_lanes(x, LANES)


@inline
def _exp(x: Vector) -> Vector:
    """The bits of `exp` in fewer steps, for an x that is not positive."""
    return select(x != x, x, exp_of_negative(x))


@subroutine
def clear(x: Floats, count: int) -> None:
    """`count` is a multiple of LANES."""
    for i in range(0, count, LANES):
        store(x + i, splat_lanes(0.0), LANES)
    sync_lanes()


@subroutine
def pack(scratch: Floats, pitch: int, x: Floats, x_step: int, rows: int, columns: int) -> None:
    """Copy rows into the scratch, with zeros up to a multiple of LANES."""
    for i in range(rows):
        for j in range(0, columns, LANES):
            store(scratch + (i * pitch + j), load_lanes(x + (i * x_step + j), columns - j), LANES)
            prefetch(x + (i * x_step + j + columns))  # the next head's
    sync_lanes()


@subroutine
def unpack(
    out: Floats, out_step: int, scratch: Floats, pitch: int, rows: int, columns: int
) -> None:
    for i in range(rows):
        for j in range(0, columns, LANES):
            store(out + (i * out_step + j), _load(scratch + (i * pitch + j)), columns - j)
            prefetch(out + (i * out_step + j + columns))
    sync_lanes()


@subroutine
def transpose(out: Floats, out_step: int, x: Floats, x_step: int, rows: int, columns: int) -> None:
    copies.transpose(out, out_step, x, x_step, rows, columns)


@subroutine
def rotate(x: Floats, x_step: int, rows: int, angles: Floats, pairs: int, sign: float) -> None:
    """Turn elements j and j + `pairs` of each row. A row of `angles` is cosines, then sines."""
    for i in range(rows if pairs else 0):
        for j in range(0, pairs, WIDTH):
            place, angle, left = x + (i * x_step + j), angles + (2 * i * pairs + j), pairs - j
            cosine, sine = load(angle, left), load(angle + pairs, left) * sign
            low, high = load(place, left), load(place + pairs, left)
            store(place, low * cosine - high * sine, left)
            store(place + pairs, high * cosine + low * sine, left)
    sync_lanes()


@subroutine
def hide_later_keys(block: Floats, keys: int, visible: int, value: float) -> None:
    for j in range(visible, keys):
        blind = j - visible + 1  # so many queries do not see this key
        place = block + (j * BLOCK + blind - blind % LANES)
        is_hidden = keep_first(splat_lanes(1.0), blind % LANES) > 0.0
        store(place, select(is_hidden, value, _load(place)), LANES)


@subroutine
def add_bias(scores: Floats, bias: Floats, keys: int, scale: float) -> None:
    for i in range(0, keys * BLOCK, WIDTH):
        store(scores + i, fma(load(scores + i, WIDTH), scale, load(bias + i, WIDTH)), WIDTH)
    sync_lanes()


@subroutine
def apply_mask(scores: Floats, mask: Floats, keys: int) -> None:
    for i in range(0, keys * BLOCK, WIDTH):
        is_hidden = load(mask + i, WIDTH) == 0.0
        store(scores + i, select(is_hidden, -math.inf, load(scores + i, WIDTH)), WIDTH)
    sync_lanes()


@subroutine
def scale_by(block: Floats, factors: Floats, keys: int, queries: int) -> None:
    for first in range(0, queries, WIDTH):
        for i in range(first, keys * BLOCK, BLOCK):
            store(block + i, load(block + i, WIDTH) * load(factors + i, WIDTH), WIDTH)
    sync_lanes()


@subroutine
def draw_dropout(
    factors: Floats, keys: int, queries: int, row: int, row_step: int, example: int, step: int,
    k0: int, k1: int, threshold: int, kept: float,
) -> None:  # fmt: skip
    """`kept` where a draw's upper 24 bits are below `threshold`, and otherwise 0."""
    for j in range(0, keys, 4):
        for first in range(0, queries, _DRAWN_TOGETHER):
            own, own_row = factors + (j * BLOCK + first), row + first * row_step
            for i in range(_DRAWN_TOGETHER):
                position = (own_row + i * row_step) & 0xFFFFFFFF
                words = block_words(j >> 2, position, example, step, k0, k1)
                for n in range(4):
                    own[n * BLOCK + i] = kept if words[n] >> 8 < threshold else 0.0
    sync_lanes()


@inline
def _take_total(lanes: Floats) -> Vector:
    """Add the upper half of the lanes to the lower until one is left, and leave them all zero."""
    half = LANE_FLOATS // 2
    while half >= LANES:
        for lane in range(0, half, LANES):
            store(lanes + lane, _load(lanes + lane) + _load(lanes + (lane + half)), LANES)
            store(lanes + (lane + half), splat_lanes(0.0), LANES)
        half >>= 1
    total = _load(lanes)
    store(lanes, splat_lanes(0.0), LANES)
    return total


@subroutine
def softmax(
    block: Floats, keys: int, queries: int, visible: int, scale: float, is_masked: int,
    lanes: Floats, maxima: Floats, totals: Floats,
) -> None:  # fmt: skip
    """exp((score - max) * scale) / total. If `is_masked`, a query that sees no key gets zeros."""
    for i in range(0, queries, LANES):
        scores, seen = block + i, min(keys, visible + i + LANES - 1)
        largest = splat_lanes(-math.inf)
        for j in range(seen):
            score = _load(scores + j * BLOCK)
            largest = select(score > largest, score, largest)
        if is_masked:
            largest = select(largest == -math.inf, 0.0, largest)
        for j in range(seen):
            power = _exp((_load(scores + j * BLOCK) - largest) * scale)
            store(scores + j * BLOCK, power, LANES)
            lane = lanes + (j & LANES - 1) * LANES
            store(lane, _load(lane) + power, LANES)
        total = _take_total(lanes)
        total = select(total == 0.0, 1.0, total)
        for j in range(seen):
            store(scores + j * BLOCK, _load(scores + j * BLOCK) / total, LANES)
        store(maxima + i, largest, queries - i)
        store(totals + i, total, queries - i)
    sync_lanes()


@subroutine
def repeat_softmax(
    block: Floats, keys: int, queries: int, visible: int, scale: float,
    maxima: Floats, totals: Floats,
) -> None:  # fmt: skip
    """The same weights in one pass, from the `maxima` and `totals` that `softmax` wrote."""
    for i in range(0, queries, LANES):
        largest, total = load_lanes(maxima + i, queries - i), load_lanes(totals + i, queries - i)
        for j in range(min(keys, visible + i + LANES - 1)):
            place = block + (j * BLOCK + i)
            store(place, _exp((_load(place) - largest) * scale) / total, LANES)
    sync_lanes()


@subroutine
def softmax_gradient(
    block: Floats, weights: Floats, keys: int, queries: int, visible: int, scale: float,
    lanes: Floats,
) -> None:  # fmt: skip
    """Replace the weights' gradient g by (g - sum(g * weights)) * weights * scale."""
    for i in range(0, queries, LANES):
        seen = min(keys, visible + i + LANES - 1)
        for j in range(seen):
            place, lane = j * BLOCK + i, lanes + (j & LANES - 1) * LANES
            store(lane, _load(lane) + _load(block + place) * _load(weights + place), LANES)
        total = _take_total(lanes)
        for place in range(i, seen * BLOCK, BLOCK):
            centred = _load(block + place) - total
            store(block + place, centred * _load(weights + place) * scale, LANES)
    sync_lanes()


@subroutine
def scale_all(block: Floats, keys: int, scale: float) -> None:
    for i in range(0, keys * BLOCK, WIDTH):
        store(block + i, load(block + i, WIDTH) * scale, WIDTH)
    sync_lanes()
