"""A product whose right operand may be a frozen weight of 16-bit floats."""

import numpy as np

from singa_py.kernels.lang.target import TILE_COLUMNS
from singa_py.kernels.matmul.product import product
from singa_py.kernels.pointwise.widening import widen_matrix
from singa_py.kernels.runtime import Program
from singa_py.kernels.runtime.packed import unpacked

_SLAB_FLOATS = 1 << 20
_FEWEST_COLUMNS = 4 * TILE_COLUMNS  # each slab reads the whole left operand again


def half_product(
    program: Program,
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    relu: bool = False,
) -> None:
    """As `product`. `b` is widened a slab of columns at a time, so it is never whole in float32."""
    depth, columns = b.shape
    width = max(_FEWEST_COLUMNS, _SLAB_FLOATS // depth // TILE_COLUMNS * TILE_COLUMNS)
    memory = program.buffer(depth * min(width, columns))
    for start in range(0, columns, width):
        own = slice(start, start + width)
        part = b[:, own]
        is_transposed = part.strides[1] != part.itemsize
        stored = part.T if is_transposed else part
        slab = memory[: part.size].reshape(stored.shape)
        widen_matrix(unpacked(program), slab, stored)
        slab = slab.T if is_transposed else slab
        product(program, out[..., own], a, slab, None if bias is None else bias[own], relu)
