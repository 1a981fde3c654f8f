"""The product of one row with a large weight, which is read once, where it lies.

That is nearly all the work of generating a token, and memory sets its pace. Each output is the
same chain along k as in `product`, so squares of a weight (outputs, inputs) are transposed in
registers.
"""

from typing import Any

import numpy as np

from singa_py.halves import BFLOAT16
from singa_py.kernels.lang import WIDTH, Floats
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I64, emit_fma, emit_splat
from singa_py.kernels.lang.simd import fma, intrinsic, load, prefetch, splat, store
from singa_py.kernels.lang.target import LINE
from singa_py.kernels.pointwise.copies import emit_transposed_square
from singa_py.kernels.pointwise.widening import (
    Halves,
    emit_widened_pairs,
    load_bfloat16,
    load_float16,
)
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split
from singa_py.kernels.runtime.packed import unpacked

_SMALLEST_WEIGHT = 1 << 16  # a smaller one is in a cache, and packing it costs little
_ROWS = 2 * WIDTH  # two chains side by side hide the latency of a multiply-add
_DEPTH = 4  # rows of a weight (inputs, outputs) that are read side by side
_FLOAT32, _FLOAT16, _BFLOAT16 = range(3)


def _square_adder(kind: int) -> Any:
    @intrinsic(lambda sums, x, words, step: sums(sums, x, words, types.int64))
    def add_square(builder: Any, sums: Any, x: Any, words: Any, step: Any) -> Any:
        """Continue the chains of WIDTH rows over WIDTH words, each a float or two halves."""
        factors = emit_transposed_square(builder, words, step)
        if kind != _FLOAT32:
            pairs = [emit_widened_pairs(builder, x, kind == _BFLOAT16) for x in factors]
            factors = [factor for pair in pairs for factor in pair]
        for k, factor in enumerate(factors):
            left = builder.load(builder.gep(x, [I64(k)]))
            sums = emit_fma(builder, emit_splat(builder, left, WIDTH), factor, sums)
        return sums

    return add_square


_add_float32, _add_float16, _add_bfloat16 = map(_square_adder, (_FLOAT32, _FLOAT16, _BFLOAT16))


@Kernel
def _outputs(
    task: int, share: int, out: Floats, rows: int, x: Floats, weight: Floats, words: int, kind: int,
    bias: Floats, has_bias: int,
) -> None:  # fmt: skip
    for start in range(task * share, min(rows, (task + 1) * share), _ROWS):
        row = min(start, rows - _ROWS)  # the last block overlaps its neighbour
        block, first, second = weight + row * words, splat(0.0), splat(0.0)
        for k in range(0, words, WIDTH):
            # The next block is fetched in the order of memory, at the pace of this one.
            for line in range(0, _ROWS * WIDTH, LINE):
                prefetch(block + (_ROWS * (words + k) + line))
            upper, lower = block + k, block + (WIDTH * words + k)
            if kind == _FLOAT32:
                first = _add_float32(first, x + k, upper, words)
                second = _add_float32(second, x + k, lower, words)
            elif kind == _FLOAT16:
                first = _add_float16(first, x + 2 * k, upper, words)
                second = _add_float16(second, x + 2 * k, lower, words)
            else:
                first = _add_bfloat16(first, x + 2 * k, upper, words)
                second = _add_bfloat16(second, x + 2 * k, lower, words)
        if has_bias:
            first = first + load(bias + row, WIDTH)
            second = second + load(bias + (row + WIDTH), WIDTH)
        store(out + row, first, WIDTH)
        store(out + (row + WIDTH), second, WIDTH)


@Kernel
def _outputs_of_input_first(
    task: int, share: int, out: Floats, columns: int, x: Floats, depth: int,
    floats: Floats, halves: Halves, kind: int, bias: Floats, has_bias: int,
) -> None:  # fmt: skip
    for first in range(0, depth, _DEPTH):
        for j in range(task * share, min(columns, (task + 1) * share), WIDTH):
            sums = load(out + j, WIDTH) if first else splat(0.0)
            for k in range(first, first + _DEPTH):
                at = k * columns + j
                if kind == _FLOAT32:
                    prefetch(floats + (at + _DEPTH * columns))
                    factors = load(floats + at, WIDTH)
                else:
                    prefetch(floats + (at + _DEPTH * columns) // 2)
                    is_float16 = kind == _FLOAT16
                    factors = (
                        load_float16(halves + at) if is_float16 else load_bfloat16(halves + at)
                    )
                sums = fma(factors, x[k], sums)
            if has_bias and first + _DEPTH == depth:
                sums = sums + load(bias + j, WIDTH)
            store(out + j, sums, WIDTH)


def suits(program: Program, x: np.ndarray, weight: np.ndarray) -> bool:
    """Whether `row_product` takes x (rows, K) and the weight (N, K), and is the quicker way."""
    if len(x) > 1 or weight.size < _SMALLEST_WEIGHT or program.on_gpu or not contiguous(x):
        return False
    outputs, depth = weight.shape
    if contiguous(weight):
        return bool(outputs >= _ROWS and depth * weight.itemsize % (4 * WIDTH) == 0)
    return contiguous(weight.T) and outputs % WIDTH == depth % _DEPTH == 0


def row_product(
    program: Program, out: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> None:
    """out (1, N) = x (1, K) @ weight.T + bias. The weight may be of 16-bit floats."""
    outputs, depth = weight.shape
    fits = suits(program, x, weight) and out.shape == (1, outputs) and x.shape == (1, depth)
    fits = fits and contiguous(out) and (bias is None or bias.shape == (outputs,))
    require(fits, "row_product", out, x, weight)
    kinds = {np.dtype(np.float32): _FLOAT32, np.dtype(np.float16): _FLOAT16, BFLOAT16: _BFLOAT16}
    rest = kinds[weight.dtype], out if bias is None else bias, bias is not None
    tasks, share = split(outputs, depth, multiple=_ROWS)
    # One row is always there, so a program over tokens has nothing to adjust.
    call = unpacked(program).call
    if contiguous(weight):
        words = weight.view(np.float32)
        call(_outputs, tasks, share, out, outputs, x, words, words.shape[1], *rest)
    else:
        views = weight.T.view(np.float32), weight.T.view(np.uint16)
        call(_outputs_of_input_first, tasks, share, out, outputs, x, depth, *views, *rest)
