"""Which floats of an array are not zero, a bit for each."""

from typing import Any

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang.deferred import cgutils, types
from singa_py.kernels.lang.simd import (
    BUNDLE,
    I64,
    Floats,
    Ints,
    Lowering,
    call_llvm,
    inline,
    intrinsic,
    load_bundle,
)
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program, ceil_div, split
from singa_py.kernels.runtime.strides import require

WORD = 64


@intrinsic
def bits(typing: Any, mask: Any) -> Lowering:
    """A comparison of vectors as an integer, with lane i in bit i."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.width)), I64)

    return types.int64(mask), emit


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Lowering:
    """The index of the lowest set bit. The word must not be 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), emit


@intrinsic
def _shift_pair(typing: Any, upper: Any, lower: Any, count: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, "llvm.fshr.i64", I64, *values)

    return types.int64(types.int64, types.int64, types.int64), emit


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
