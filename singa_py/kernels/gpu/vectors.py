"""The functions of `simd.py` on a GPU, where a vector is a group of WIDTH threads, a lane each.

A group is one thread, or the LANES threads of half a warp.
"""

from singa_py.kernels.gpu.primitives import (
    Single,
    bits_of,
    fma,
    from_bits,
    other_lane,
    single,
    sync_lanes,
    thread,
    whole,
)
from singa_py.kernels.lang import WIDTH, Floats, inline


@inline
def load(x: Floats, count: int) -> Single:
    lane = thread() & WIDTH - 1
    return x[lane] if lane < count else single(0.0)


@inline
def store(out: Floats, value: Single, count: int) -> None:
    lane = thread() & WIDTH - 1
    if lane < count:
        out[lane] = value


@inline
def keep_first(value: Single, count: int) -> Single:
    return value if thread() & WIDTH - 1 < count else single(0.0)


@inline
def add_lanes(value: Single) -> Single:
    """Every lane gets the sum, since lower + upper is upper + lower."""
    gap = WIDTH // 2
    while gap:
        value, gap = value + other_lane(value, gap), gap >> 1
    return value


@inline
def largest(x: Floats, count: int) -> Single:
    """The largest of `count` floats, ignoring NaN."""
    best, gap = from_bits(0xFF800000), WIDTH // 2
    for j in range(thread() & WIDTH - 1, count, WIDTH):
        best = x[j] if x[j] > best else best
    while gap:
        other = other_lane(best, gap)
        best, gap = other if other > best else best, gap >> 1
    return best


@inline
def transpose(out: Floats, out_step: int, x: Floats, x_step: int, rows: int, columns: int) -> None:
    sync_lanes()
    for i in range(rows):
        for j in range(thread() & WIDTH - 1, columns, WIDTH):
            out[j * out_step + i] = x[i * x_step + j]
    sync_lanes()


@inline
def multiply(
    out: Floats, out_step: int, resume: int, a: Floats, a_row_step: int, a_k_step: int,
    b: Floats, b_step: int, rows: int, columns: int, depth: int, terms: int, slope: int,
    wanted: int,
) -> None:  # fmt: skip
    """As `in_scratch.multiply`."""
    for i in range(rows):
        for j in range(thread() & WIDTH - 1, columns, WIDTH):
            total = out[i * out_step + j] if resume else single(0.0)
            for k in range(min(depth, terms + slope * i)):
                total = fma(a[i * a_row_step + k * a_k_step], b[k * b_step + j], total)
            out[i * out_step + j] = total
    sync_lanes()


@inline
def prefetch(place: Floats) -> None:
    """Does nothing: a GPU hides memory latency by running other threads."""


@inline
def power_of_two(n: Single) -> Single:
    return from_bits(whole(n) + 127 << 23)


@inline
def exponent(x: Single) -> Single:
    return single((bits_of(x) >> 23) - 127)


@inline
def mantissa(x: Single) -> Single:
    return from_bits(bits_of(x) & 0x007FFFFF | 0x3F800000)
