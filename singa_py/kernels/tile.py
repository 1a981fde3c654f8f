"""The one hot loop: a tile of a matrix product, held in vector registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from singa_py.kernels.deferred import cgutils, types
from singa_py.kernels.simd import (
    F32,
    I64,
    Lowering,
    call_llvm,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    intrinsic,
)
from singa_py.kernels.target import TILE_COLUMNS, TILE_ROWS, TILE_SIZE, TILE_VECTORS, UNROLL, WIDTH

SHORT_ROWS = TILE_ROWS - 2  # so that a mix of both tiles fits any even number of rows but the least


def _tile(
    height: int, vectors: int, tile: Any, a: Any, a_rows: Any, a_columns: Any, b: Any
) -> Lowering:
    """For k in range(depth): sum[i, j] = fma(a[a_rows[i] + a_columns[k]], b[k * b_step + j], sum).

    The sums start from +0, or from `tile` if `resume`, and end in `tile`. Each `grain` of k is a
    chain of its own; finished chains wait in the tiles after `tile`, and are added by the tree.
    The whole tile is always computed, so `a_rows` needs `height` valid entries and each row of
    `b` as many readable `vectors`.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile, resume, a, a_rows, a_columns, b, b_step, depth, grain = values
        zero = ir.VectorType(F32, WIDTH)(None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(height * vectors)]
        held = cgutils.alloca_once_value(builder, I64(0))
        done = cgutils.alloca_once_value(builder, I64(0))

        def at(base: Any, offset: Any) -> Any:
            return builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])

        def places(number: Any) -> list[tuple[Any, Any]]:
            """Each sum, with its place in a waiting tile."""
            start = at(tile, builder.mul(number, I64(TILE_SIZE)))
            return [
                (total, at(start, i // vectors * TILE_COLUMNS + i % vectors * WIDTH))
                for i, total in enumerate(sums)
            ]

        def change(counter: Any, amount: int) -> Any:
            builder.store(builder.add(builder.load(counter), I64(amount)), counter)
            return builder.load(counter)

        rows = [at(a, builder.load(at(a_rows, i))) for i in range(height)]

        def add_product(k: Any) -> None:
            column, b_row = builder.load(at(a_columns, k)), at(b, builder.mul(k, b_step))
            right = [emit_load(builder, at(b_row, j * WIDTH)) for j in range(vectors)]
            for i, row in enumerate(rows):
                left = emit_splat(builder, builder.load(at(row, column)), WIDTH)
                for j, factor in enumerate(right):
                    total = sums[i * vectors + j]
                    builder.store(emit_fma(builder, left, factor, builder.load(total)), total)

        with builder.if_then(resume):
            for total, place in places(I64(0)):
                builder.store(emit_load(builder, place), total)
        with cgutils.for_range_slice(builder, I64(0), depth, grain) as (start, _):
            stop = call_llvm(builder, "llvm.smin.i64", I64, builder.add(start, grain), depth)
            unrolled = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(UNROLL - 1)))
            with cgutils.for_range_slice(builder, start, unrolled, I64(UNROLL)) as (k, _):
                for ahead in range(UNROLL):
                    add_product(builder.add(k, I64(ahead)))
            for ahead in range(UNROLL - 1):
                k = builder.add(unrolled, I64(ahead))
                with builder.if_then(builder.icmp_signed("<", k, stop)):
                    add_product(k)
            # Chain number n completes as many subtrees as n has trailing zeros; the last, all.
            whole = builder.cttz(change(done, 1), cgutils.true_bit)
            merges = builder.select(
                builder.icmp_signed("==", stop, depth), builder.load(held), whole
            )
            with cgutils.for_range(builder, merges):
                for total, place in places(change(held, -1)):
                    builder.store(
                        builder.fadd(emit_load(builder, place), builder.load(total)), total
                    )
            for total, place in places(builder.load(held)):
                emit_store(builder, place, builder.load(total))
                builder.store(zero, total)
            change(held, 1)

    number = types.int64
    return types.void(tile, types.boolean, a, a_rows, a_columns, b, number, number, number), emit


def _of_size(height: int, vectors: int = TILE_VECTORS) -> Callable[..., None]:
    @intrinsic
    def multiply(
        typing: Any, tile: Any, resume: Any, a: Any, a_rows: Any, a_columns: Any,
        b: Any, b_step: Any, depth: Any, grain: Any,
    ) -> Lowering:  # fmt: skip
        return _tile(height, vectors, tile, a, a_rows, a_columns, b)

    return multiply


multiply_tile, multiply_short_tile = _of_size(TILE_ROWS), _of_size(SHORT_ROWS)
multiply_narrow_tile = _of_size(TILE_ROWS, 1)
