"""The one hot loop: a tile of a matrix product, held in vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from singa_py.kernels.simd import F32, I64, Lowering, emit_fma, emit_load, emit_splat, emit_store
from singa_py.kernels.target import TILE_ROWS, TILE_SIZE, TILE_VECTORS, WIDTH

_UNROLL = 4


# fmt: off
@intrinsic
def multiply_tile(
    typing: Any, tile: Any, resume: Any, merges: Any,
    a: Any, a_rows: Any, a_columns: Any, b: Any, b_step: Any, depth: Any,
) -> Lowering:
    # fmt: on
    """For k in range(depth): sum[i, j] = fma(a[a_rows[i] + a_columns[k]], b[k * b_step + j], sum).

    The sums start from +0, or from `tile` if `resume`. Tiles lie one after another as a stack:
    the `merges` tiles before `tile` are popped and added, and the result is written in the place
    of the last one popped, or to `tile`. The whole tile is always computed, so `a_rows` needs
    TILE_ROWS valid entries and each row of `b` TILE_COLUMNS readable floats.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile, resume, merges, a, a_rows, a_columns, b, b_step, depth = values
        vector = ir.VectorType(F32, WIDTH)
        sums = [
            cgutils.alloca_once_value(builder, vector(None)) for _ in range(TILE_SIZE // WIDTH)
        ]

        def at(base: Any, offset: Any) -> Any:
            return builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])

        def popped(count: Any) -> Any:
            return at(tile, builder.mul(count, I64(-TILE_SIZE)))

        rows = [at(a, builder.load(at(a_rows, i))) for i in range(TILE_ROWS)]

        def add_product(k: Any) -> None:
            column, b_row = builder.load(at(a_columns, k)), at(b, builder.mul(k, b_step))
            right = [emit_load(builder, at(b_row, j * WIDTH)) for j in range(TILE_VECTORS)]
            for i, row in enumerate(rows):
                left = emit_splat(builder, builder.load(at(row, column)), WIDTH)
                for j, factor in enumerate(right):
                    total = sums[i * TILE_VECTORS + j]
                    builder.store(emit_fma(builder, left, factor, builder.load(total)), total)

        with builder.if_then(resume):
            for place, total in enumerate(sums):
                builder.store(emit_load(builder, at(tile, place * WIDTH)), total)
        unrolled = builder.and_(depth, I64(-_UNROLL))
        with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (k, _):
            for ahead in range(_UNROLL):
                add_product(builder.add(k, I64(ahead)))
        with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (k, _):
            add_product(k)
        with cgutils.for_range(builder, merges) as loop:
            sibling = popped(builder.add(loop.index, I64(1)))
            for place, total in enumerate(sums):
                earlier = emit_load(builder, at(sibling, place * WIDTH))
                builder.store(builder.fadd(earlier, builder.load(total)), total)
        for place, total in enumerate(sums):
            emit_store(builder, at(popped(merges), place * WIDTH), builder.load(total))

    number = types.int64
    return types.void(tile, types.boolean, number, a, a_rows, a_columns, b, number, number), emit
