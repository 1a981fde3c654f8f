"""The matrix product, tiled in shared memory and registers. An output is still one chain along k.

A block of threads makes one tile of one matrix, so the grains of a weight's gradient, which are
matrices of one call, run side by side. No term is padded, since even +0 could change a -0.
"""

import numpy as np

from singa_py.kernels.gpu.primitives import barrier, fma, shared_floats, stack_floats, thread
from singa_py.kernels.lang import Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.matmul.product import Epilogue
from singa_py.kernels.matmul.tasks import Subproduct
from singa_py.kernels.runtime import Kernel, Program, ceil_div
from singa_py.kernels.runtime.strides import offsets, step

SMALL_SIDE, LARGE_SIDE = 8, 16
"""The side of a block's square of threads. Each thread holds a square of outputs half as wide."""

_DEPTH = 16  # the length of the range of k that is in shared memory
_QUAD = 4  # neighbouring floats that one instruction reads from shared memory
_FEWEST_LARGE_TILES = 128  # that keep a large GPU busy
_SUBPRODUCT_WORDS = len(Subproduct._fields)


def _of_side(side: int, name: str) -> Kernel:
    each, threads = side // 2, side * side
    tile, outputs = side * each, each * each
    pitch = tile + _QUAD  # the padding avoids bank conflicts
    floats, loads = 2 * _DEPTH * pitch, _DEPTH * tile // threads

    @inline
    def place(number: int, i: int) -> int:
        """The row, or column, of a thread's output i."""
        return (i // _QUAD * side + number) * _QUAD + i % _QUAD

    @inline
    def source(turn: int, along_k: int) -> tuple[int, int]:
        """A line of the tile and a k, such that neighbouring threads read neighbouring floats."""
        n = thread() + turn * threads
        return (n // _DEPTH, n % _DEPTH) if along_k else (n % tile, n // tile)

    def body(
        item: int, matrices: Ints, rows: int, columns: int, out: Floats, out_rows: Ints,
        a: Floats, a_rows: Ints, a_columns: Ints, a_along_k: int,
        b: Floats, b_k_step: int, b_column_step: int, bias: Floats, has_bias: int, has_relu: int,
    ) -> None:  # fmt: skip
        down, across = (rows + tile - 1) // tile, (columns + tile - 1) // tile
        matrix = matrices + item // (down * across) * _SUBPRODUCT_WORDS
        row, column = item // across % down * tile, item % across * tile
        out, a, b, k, k_stop = out + matrix[0], a + matrix[1], b + matrix[2], matrix[3], matrix[4]
        height, width, y, x = rows - row, columns - column, thread() // side, thread() % side
        left, sums = shared_floats(floats), stack_floats(outputs)
        right = left + _DEPTH * pitch
        for i in range(outputs):
            sums[i] = 0.0
        has_outputs = y * _QUAD < height and x * _QUAD < width
        while k < k_stop:
            depth = min(_DEPTH, k_stop - k)
            for turn in range(loads):
                # Entries past an edge keep stale values, which reach only sums that are dropped.
                i, d = source(turn, a_along_k)
                if i < height and d < depth:
                    left[d * pitch + i] = a[a_rows[row + i] + a_columns[k + d]]
                j, d = source(turn, b_column_step - 1)
                if j < width and d < depth:
                    right[d * pitch + j] = b[(k + d) * b_k_step + (column + j) * b_column_step]
            barrier()
            for d in range(depth if has_outputs else 0):
                for i in range(each):
                    factor = left[d * pitch + place(y, i)]
                    for j in range(each):
                        n = i * each + j
                        sums[n] = fma(factor, right[d * pitch + place(x, j)], sums[n])
            barrier()
            k += _DEPTH
        for i in range(each):
            if place(y, i) < height:
                target = out + (out_rows[row + place(y, i)] + column)
                for j in range(each):
                    value, own = sums[j], place(x, j)
                    if own < width:
                        if has_bias:
                            value = value + bias[column + own]
                        target[own] = relu(value) if has_relu else value
            # Registers cannot be indexed, so shift the rows up in case this loop is not unrolled.
            for n in range(outputs - each):
                sums[n] = sums[n + each]

    return Kernel(body, f"product.{name}")


small_tiles, large_tiles = _of_side(SMALL_SIDE, "small_tiles"), _of_side(LARGE_SIDE, "large_tiles")


def _tiles(side: int, rows: int, columns: int) -> int:
    return ceil_div(rows, side * side // 2) * ceil_div(columns, side * side // 2)


def _is_large(matrices: int, rows: int, columns: int) -> bool:
    """Whether large tiles would be many, and at least half full."""
    large, small = _tiles(LARGE_SIDE, rows, columns), _tiles(SMALL_SIDE, rows, columns)
    small_in_large = (LARGE_SIDE // SMALL_SIDE) ** 4
    return matrices * large >= _FEWEST_LARGE_TILES and 2 * small >= large * small_in_large


def multiply(
    program: Program,
    matrices: list[Subproduct],
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    _grain: int,
    epilogue: Epilogue,
) -> None:
    """The GPU's `matmul.product.multiply`. Each of `matrices` is a single grain here."""
    row_axes, rows, columns = out.ndim - 1, out.size // b.shape[1], b.shape[1]
    is_large, bias = _is_large(len(matrices), rows, columns), epilogue.bias
    table = np.array(matrices, np.int64)
    table.flags.writeable = False
    left = offsets(a, slice(row_axes)), offsets(a, slice(row_axes, None)), step(a, -1) == 1
    program.call(
        large_tiles if is_large else small_tiles,
        len(matrices) * _tiles(LARGE_SIDE if is_large else SMALL_SIDE, rows, columns),
        *(table, rows, columns, _with_others(out, table[:, 0]), offsets(out, slice(row_axes))),
        *(_with_others(a, table[:, 1]), *left),
        *(_with_others(b, table[:, 2]), step(b, 0), step(b, 1)),
        *(b if bias is None else bias, bias is not None, epilogue.relu),
    )


def _with_others(first: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A view of `first` that also spans the other matrices, so that all are copied to the GPU."""
    shape = 2, 2, *first.shape
    strides = 4 * int(starts.min()), 4 * int(starts.max()), *first.strides
    return np.lib.stride_tricks.as_strided(first, shape, strides)
