"""Finite float16 and bfloat16 values as float32, exactly, with instructions that any CPU has."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from llvmlite import ir

from singa_py.halves import BFLOAT16, is_half
from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.deferred import numba_types
from singa_py.kernels.lang.emit import F32, I32
from singa_py.kernels.lang.simd import intrinsic, store
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

Halves: TypeAlias = Annotated[Any, "uint16"]

_SIGN = 0x8000
_SMALLEST_NORMAL = 0x0400
_SUBNORMAL_UNIT = 2.0**-24
_EXPONENT_SHIFT = 13  # float32 has this many more bits of mantissa than float16
_EXPONENT_GAP = (127 - 15) << 23  # the difference of their exponents' biases, in its place


def emit_widened(builder: Any, bits: Any, is_bfloat16: bool) -> Any:
    """A vector of floats, from one of 32-bit words whose lower halves hold them."""
    words, floats = bits.type, ir.VectorType(F32, bits.type.count)
    if is_bfloat16:
        return builder.bitcast(builder.shl(bits, words(16)), floats)
    size = builder.and_(bits, words(_SIGN - 1))
    normal = builder.add(builder.shl(size, words(_EXPONENT_SHIFT)), words(_EXPONENT_GAP))
    tiny = builder.fmul(builder.sitofp(size, floats), floats(_SUBNORMAL_UNIT))
    is_tiny = builder.icmp_signed("<", size, words(_SMALLEST_NORMAL))
    unsigned = builder.select(is_tiny, builder.bitcast(tiny, words), normal)
    sign = builder.shl(builder.and_(bits, words(_SIGN)), words(16))
    return builder.bitcast(builder.or_(unsigned, sign), floats)


def emit_widened_pairs(builder: Any, pairs: Any, is_bfloat16: bool) -> list[Any]:
    """Two vectors of floats, from the lower and then the upper halves of one of 32-bit words."""
    words = ir.VectorType(I32, pairs.type.count)
    bits = builder.bitcast(pairs, words)
    halves = builder.and_(bits, words(0xFFFF)), builder.lshr(bits, words(16))
    return [emit_widened(builder, half, is_bfloat16) for half in halves]


def _loader(width: int, is_bfloat16: bool) -> Any:
    @intrinsic(lambda pointer: numba_types.VectorType(width)(pointer))
    def load(builder: Any, pointer: Any) -> Any:
        stored = ir.VectorType(ir.IntType(16), width)
        loaded = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=2)
        return emit_widened(builder, builder.zext(loaded, ir.VectorType(I32, width)), is_bfloat16)

    return load


load_float16, load_bfloat16 = _loader(WIDTH, False), _loader(WIDTH, True)
_one_float16, _one_bfloat16 = _loader(1, False), _loader(1, True)


@inline
def widen_row(out: Floats, x: Halves, count: int, is_bfloat16: int) -> None:
    if count < WIDTH:
        for j in range(count):
            store(out + j, _one_bfloat16(x + j) if is_bfloat16 else _one_float16(x + j), 1)
        return
    for column in range(0, count, WIDTH):
        j = min(column, count - WIDTH)  # the last vector overlaps its neighbour
        store(out + j, load_bfloat16(x + j) if is_bfloat16 else load_float16(x + j), WIDTH)


@Kernel
def _rows(
    task: int, share: int, out: Floats, count: int, ids: Ints,
    table: Halves, rows: int, row_step: int, columns: int, is_bfloat16: int,
) -> None:  # fmt: skip
    for i in range(task * share, min(count, (task + 1) * share)):
        if 0 <= ids[i] < rows:
            widen_row(out + i * columns, table + ids[i] * row_step, columns, is_bfloat16)


def widen_rows(program: Program, out: np.ndarray, table: np.ndarray, ids: np.ndarray) -> None:
    """out[i] = table[ids[i]], from 16-bit floats. The table's rows may lie apart."""
    columns, row_step = table.size // len(table), table.strides[0] // table.itemsize
    fits = out.size == ids.size * columns and is_half(table)
    require(fits and contiguous(out, table[:1], ids), "widen_rows", out, table, ids)
    tasks, share = split(ids.size, columns)
    source = table.view(np.uint16), len(table), row_step, columns, table.dtype == BFLOAT16
    program.call(_rows, tasks, share, out, ids.size, ids, *source)


def as_float32(program: Program, x: np.ndarray) -> np.ndarray:
    """`x` itself, or a buffer that the program widens it to if it is a tensor of 16-bit floats."""
    if not is_half(x):
        return x
    out = program.buffer(*x.shape)
    matrix = np.atleast_2d(x.squeeze())
    widen_rows(program, out, matrix, np.arange(len(matrix)))
    return out
