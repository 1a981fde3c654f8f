"""A tile of a product whose right operand is packed already, and is too large for the caches.

It prefetches two streams from within its loop, a line at a time. A burst of prefetches between
tiles would fill the queue of misses, and stall the arithmetic behind it.
"""

from typing import Any

from llvmlite import ir

from singa_py.kernels.lang import WIDTH, inline
from singa_py.kernels.lang.deferred import cgutils, types
from singa_py.kernels.lang.emit import (
    F32,
    I32,
    I64,
    call_llvm,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.lang.target import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, UNROLL
from singa_py.kernels.matmul.tile import SHORT_ROWS

_ZERO = ir.VectorType(F32, WIDTH)(None)
_READ, _SECOND_LEVEL, _DATA = I32(0), I32(2), I32(1)


def _emit_tile(
    builder: Any, height: int, tile: Any, a: Any, a_rows: Any, panel: Any, depth: Any,
    streams: list[tuple[Any, Any]],
) -> None:  # fmt: skip
    def at(base: Any, offset: Any) -> Any:
        return builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])

    rows = [at(a, builder.load(at(a_rows, i))) for i in range(height)]
    sums = [cgutils.alloca_once_value(builder, _ZERO) for _ in range(height * TILE_VECTORS)]

    def add_product(k: Any) -> None:
        b_row = at(panel, builder.mul(k, I64(TILE_COLUMNS)))
        right = [emit_load(builder, at(b_row, j * WIDTH)) for j in range(TILE_VECTORS)]
        for i, row in enumerate(rows):
            left = emit_splat(builder, builder.load(at(row, k)), WIDTH)
            for j, factor in enumerate(right):
                total = sums[i * TILE_VECTORS + j]
                builder.store(emit_fma(builder, left, factor, builder.load(total)), total)

    turns = builder.udiv(depth, I64(UNROLL))
    divisor = builder.add(turns, I64(1))
    strides = [builder.add(builder.udiv(floats, divisor), I64(1)) for _, floats in streams]
    with cgutils.for_range(builder, turns) as loop:
        for (start, _), stride in zip(streams, strides, strict=True):
            place = at(start, builder.mul(loop.index, stride))
            call_llvm(
                builder, "llvm.prefetch.p0", ir.VoidType(), place, _READ, _SECOND_LEVEL, _DATA
            )
        for ahead in range(UNROLL):
            add_product(builder.add(builder.mul(loop.index, I64(UNROLL)), I64(ahead)))
    for ahead in range(UNROLL - 1):
        k = builder.add(builder.mul(turns, I64(UNROLL)), I64(ahead))
        with builder.if_then(builder.icmp_signed("<", k, depth)):
            add_product(k)
    for i, total in enumerate(sums):
        emit_store(builder, at(tile, i * WIDTH), builder.load(total))


@intrinsic(lambda _, *rest: types.void(types.int64, *rest[:4], types.int64, *rest[5:]))
def multiply_streaming(
    builder: Any, height: Any, tile: Any, a: Any, a_rows: Any, panel: Any, depth: Any,
    first: Any, second: Any,
) -> None:  # fmt: skip
    """tile[i, j] is the chain over k of a[a_rows[i] + k] * panel[k, j], from +0.

    `height` is one that `even_height` gives, and a row has TILE_COLUMNS. `first` and `second` are
    each a place and the number of floats to prefetch from there.
    """
    streams = [cgutils.unpack_tuple(builder, stream) for stream in (first, second)]
    after = builder.append_basic_block()
    switch = builder.switch(height, after)
    for rows in range(SHORT_ROWS, TILE_ROWS + 1):
        switch.add_case(I64(rows), case := builder.append_basic_block())
        builder.position_at_end(case)
        _emit_tile(builder, rows, tile, a, a_rows, panel, depth, streams)
        builder.branch(after)
    builder.position_at_end(after)


@inline
def even_height(rows: int) -> int:
    """The height of the next tile, chosen so that the fewest tiles share `rows` evenly.

    The shortest tile has too few chains to keep the multipliers busy while it streams a panel.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    return max(SHORT_ROWS, (rows + tiles - 1) // tiles)
