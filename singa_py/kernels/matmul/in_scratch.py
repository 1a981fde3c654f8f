"""A matrix product inside another kernel, on small operands that lie in the task's scratch.

A row may stop short of the others' terms, as causal attention needs. A zero factor would not do in
place of a missing term: zero times a later infinity is NaN.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from singa_py.kernels.lang import WIDTH, Floats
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
from singa_py.kernels.lang.target import TILE_COLUMNS, TILE_VECTORS
from singa_py.kernels.runtime import subroutine

ROWS = 6 if WIDTH == 8 else 8
"""Of a tile. AVX2 has 16 vector registers, and the others have 32."""

_DEPTH = 96  # of the part of both operands that stays in the first-level cache


def _signature(out: Any, out_step: Any, resume: Any, a: Any, *_: Any) -> Any:
    whole = types.int64
    return types.void(out, whole, types.boolean, a, whole, whole, a, *[whole] * 4)


def _tile(vectors: int) -> Callable[..., None]:
    """`multiply` for ROWS rows of so many `vectors`, which are held in registers."""

    @intrinsic(_signature)
    def multiply_tile(
        builder: Any, out: Any, out_step: Any, resume: Any, a: Any, a_row_step: Any, a_k_step: Any,
        b: Any, b_step: Any, depth: Any, terms: Any, slope: Any,
    ) -> None:  # fmt: skip
        def at(base: Any, index: Any, stride: Any, column: int = 0) -> Any:
            return builder.gep(base, [builder.add(builder.mul(index, stride), I64(column))])

        def bound(kind: str, x: Any, y: Any) -> Any:
            return call_llvm(builder, f"llvm.s{kind}.i64", I64, x, y)

        zero = ir.VectorType(F32, WIDTH)(None)
        places = [(i, j) for i in range(ROWS) for j in range(vectors)]
        sums = {place: cgutils.alloca_once_value(builder, zero) for place in places}

        def add_term(k: Any, rows: range) -> None:
            right = [emit_load(builder, at(b, k, b_step, j * WIDTH)) for j in range(vectors)]
            for i in rows:
                factor = builder.load(at(at(a, k, a_k_step), I64(i), a_row_step))
                left = emit_splat(builder, factor, WIDTH)
                for j in range(vectors):
                    total = emit_fma(builder, left, right[j], builder.load(sums[i, j]))
                    builder.store(total, sums[i, j])

        with builder.if_then(resume):
            for (i, j), total in sums.items():
                builder.store(emit_load(builder, at(out, I64(i), out_step, j * WIDTH)), total)
        fewest = bound("min", terms, builder.add(terms, builder.mul(slope, I64(ROWS - 1))))
        with cgutils.for_range_slice(builder, I64(0), bound("min", fewest, depth), I64(1)) as loop:
            add_term(loop[0], range(ROWS))
        # Each further term goes to one row fewer, so they form a triangle.
        for sign in 1, -1:
            with builder.if_then(builder.icmp_signed("==", slope, I64(sign))):
                for left_out in range(1, ROWS):
                    k = builder.add(fewest, I64(left_out - 1))
                    with builder.if_then(builder.icmp_unsigned("<", k, depth)):  # and not negative
                        add_term(k, range(left_out, ROWS) if sign > 0 else range(ROWS - left_out))
        for (i, j), total in sums.items():
            emit_store(builder, at(out, I64(i), out_step, j * WIDTH), builder.load(total))

    return multiply_tile


_wide_tile, _narrow_tile = _tile(TILE_VECTORS), _tile(1)


@subroutine
def multiply(
    out: Floats, out_step: int, resume: int, a: Floats, a_row_step: int, a_k_step: int,
    b: Floats, b_step: int, rows: int, columns: int, depth: int, terms: int, slope: int,
    wanted: int,
) -> None:  # fmt: skip
    """out = a @ b, each element a chain along k that starts from +0, or from `out` if `resume`.

    Row i takes its first `terms + slope * i` terms, or all `depth` if that is fewer. The slope is
    -1, 0 or 1. Column j may be left unset below its first `wanted + j` rows. Whole tiles are read
    and written, so the operands need room after their last row and column.
    """
    for k in range(0, max(1, depth), _DEPTH):
        for i in range(0, rows, ROWS):
            for j in range(0, columns, TILE_COLUMNS):
                if i >= wanted + j + TILE_COLUMNS - 1:
                    continue
                operands = (
                    out + (i * out_step + j), out_step, resume != 0 or k > 0,
                    a + (i * a_row_step + k * a_k_step), a_row_step, a_k_step,
                    b + (k * b_step + j), b_step,
                    min(_DEPTH, depth - k), terms + slope * i - k, slope,
                )  # fmt: skip
                if columns - j > WIDTH:
                    _wide_tile(*operands)
                else:
                    _narrow_tile(*operands)
