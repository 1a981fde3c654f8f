"""The microkernel: a tile of a matrix product, accumulated in vector registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from singa_py.kernels.lang import WIDTH, inline
from singa_py.kernels.lang.deferred import cgutils, types
from singa_py.kernels.lang.emit import (
    F32,
    I64,
    call_llvm,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.lang.target import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, UNROLL

SHORT_ROWS = TILE_ROWS - 2  # full and short tiles together fit almost any even number of rows
NARROW_ROWS = 8  # of one vector each: enough chains to hide the latency of a multiply-add


def _signature(tile: Any, resume: Any, *kinds: Any) -> Any:
    *pointers, _, _, _, ending = kinds
    return types.void(tile, types.boolean, *pointers, *[types.int64] * 3, ending)


def _tile(height: int, vectors: int = TILE_VECTORS) -> Callable[..., None]:
    """For k in range(depth): sum[i, j] = fma(a[a_rows[i] + a_columns[k]], b[k * b_step + j], sum).

    The sums start from +0, or from `tile` if `resume`, and end in `tile`. Each `grain` of k is a
    chain of its own; finished chains wait in the tiles after `tile`, and are added by the tree.
    The whole tile is always computed, so `a_rows` needs `height` valid entries and each row of
    `b` as many readable `vectors`.

    `ending` is empty, or (is_final, out, out_rows, bias, has_bias, has_relu). A final tile gets its
    bias and relu in the registers, and goes whole to `out` instead.
    """

    @intrinsic(_signature)
    def multiply(
        builder: Any, tile: Any, resume: Any, a: Any, a_rows: Any, a_columns: Any,
        b: Any, b_step: Any, depth: Any, grain: Any, ending: Any,
    ) -> None:  # fmt: skip
        zero = ir.VectorType(F32, WIDTH)(None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(height * vectors)]
        pending = cgutils.alloca_once_value(builder, I64(0))
        done = cgutils.alloca_once_value(builder, I64(0))

        def at(base: Any, offset: Any) -> Any:
            return builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])

        def places(number: Any) -> list[tuple[Any, Any]]:
            """Each sum, with its address in the pending tile `number`."""
            start = at(tile, builder.mul(number, I64(height * TILE_COLUMNS)))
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
        finished = builder.append_basic_block()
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
            is_last = builder.icmp_signed("==", stop, depth)
            with cgutils.for_range(builder, builder.select(is_last, builder.load(pending), whole)):
                for total, place in places(change(pending, -1)):
                    builder.store(
                        builder.fadd(emit_load(builder, place), builder.load(total)), total
                    )
            with builder.if_then(is_last):
                builder.branch(finished)
            for total, place in places(builder.load(pending)):
                emit_store(builder, place, builder.load(total))
                builder.store(zero, total)
            change(pending, 1)
        builder.branch(finished)
        builder.position_at_end(finished)
        is_final, *where = cgutils.unpack_tuple(builder, ending) or [cgutils.false_bit]
        with builder.if_else(is_final) as (final, unfinished):
            with final:
                if where:
                    _finish(builder, sums, vectors, *where)
            with unfinished:
                for total, place in places(I64(0)):
                    emit_store(builder, place, builder.load(total))

    return multiply


def _finish(
    builder: Any, sums: list[Any], vectors: int,
    out: Any, out_rows: Any, bias: Any, has_bias: Any, has_relu: Any,
) -> None:  # fmt: skip
    columns = [I64(i % vectors * WIDTH) for i in range(len(sums))]
    with builder.if_then(has_bias):
        for total, column in zip(sums, columns, strict=True):
            term = emit_load(builder, builder.gep(bias, [column]))
            builder.store(builder.fadd(builder.load(total), term), total)
    with builder.if_then(has_relu):
        for total in sums:
            value = builder.load(total)
            is_off = builder.fcmp_ordered("<=", value, value.type(None))
            builder.store(builder.select(is_off, value.type(None), value), total)
    for i, (total, column) in enumerate(zip(sums, columns, strict=True)):
        if not i % vectors:
            row = builder.gep(out, [builder.load(builder.gep(out_rows, [I64(i // vectors)]))])
        emit_store(builder, builder.gep(row, [column]), builder.load(total))


multiply_tile, multiply_short_tile = _tile(TILE_ROWS), _tile(SHORT_ROWS)
multiply_narrow_tile = _tile(NARROW_ROWS, 1)


@inline
def tile_height(rows: int) -> int:
    """The height of the next tile, chosen so that the tiles overhang `rows` the least."""
    return SHORT_ROWS if 0 < rows % TILE_ROWS <= SHORT_ROWS else TILE_ROWS
