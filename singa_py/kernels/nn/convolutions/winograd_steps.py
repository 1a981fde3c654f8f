"""Winograd's convolution as steps on whole arrays, for a GPU. It has `winograd_blocks`' bits."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.kernels.matmul.product import batched_product
from singa_py.kernels.nn.convolutions.winograd_transforms import Matrix, matrices, terms
from singa_py.kernels.nn.windows import Pair
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.runtime import Program, ceil_div


def _transformed(program: Program, matrix: Matrix, squares: np.ndarray) -> np.ndarray:
    """matrix @ square @ matrix', for the squares along the first two axes."""
    for _ in ("columns", "rows"):
        lines, out = row_major(program, squares), program.buffer(len(matrix), *squares.shape[1:])
        for total, row in zip(out, matrix, strict=True):
            (place, factor), *others = terms(row)
            elementwise.multiply.into(program, total, lines[place], factor)
            for place, factor in others:
                elementwise.multiply_add.into(program, total, lines[place], factor, total)
        squares = out.swapaxes(0, 1)
    return squares


def _points(
    program: Program, matrix: Matrix, x: np.ndarray, side: int, padding: Pair, outputs: Pair
) -> np.ndarray:
    """The points (row, column, tile, channel) of the squares of `x` under tiles of `outputs`."""
    size = len(matrix[0])
    lengths = [(ceil_div(length, side) - 1) * side + size for length in outputs]
    padded = program.buffer(len(x), *lengths, x.shape[3])
    copy(program, padded, 0.0)
    top, left = padding  # a negative padding leaves pixels out
    inside = x[:, max(0, -top) : lengths[0] - top, max(0, -left) : lengths[1] - left]
    from_corner = padded[:, max(0, top) :, max(0, left) :]
    copy(program, from_corner[:, : inside.shape[1], : inside.shape[2]], inside)
    squares = sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::side, ::side]
    points = _transformed(program, matrix, np.moveaxis(squares, (4, 5), (0, 1)))
    return points.reshape(*points.shape[:2], -1, x.shape[3], copy=False)


def correlate(
    program: Program, out: np.ndarray, x: np.ndarray, filters: np.ndarray, is_flipped: bool,
    side: int, padding: Pair, bias: np.ndarray | None, relu: bool,
) -> None:  # fmt: skip
    (count, height, width, _), transforms = out.shape, matrices(side)
    taps = filters[..., ::-1, ::-1] if is_flipped else filters
    weights = _transformed(program, transforms.of_filter, taps.transpose(2, 3, 1, 0))
    pixels = _points(program, transforms.of_pixels, x, side, padding, (height, width))
    products = program.buffer(*pixels.shape[:3], len(filters))
    batched_product(program, products, pixels, weights)
    tiles = _transformed(program, transforms.to_outputs, products)
    down, across = ceil_div(height, side), ceil_div(width, side)
    by_tile = tiles.reshape(side, side, count, down, across, -1, copy=False)
    images = row_major(program, by_tile.transpose(2, 3, 0, 4, 1, 5))
    copy(program, out, images.reshape(count, down * side, across * side, -1)[:, :height, :width])
    if bias is not None:
        elementwise.add.into(program, out, out, bias)
    if relu:
        elementwise.relu.into(program, out, out)


def band_gradients(
    program: Program, out: np.ndarray, x: np.ndarray, gradient: np.ndarray,
    side: int, padding: Pair, bands: list[Pair],
) -> None:  # fmt: skip
    transforms, outputs = matrices(side), (gradient.shape[1], gradient.shape[2])
    pixels = _points(program, transforms.of_pixels, x, side, padding, outputs)
    slopes = _points(program, transforms.of_gradient, gradient, side, (0, 0), outputs)
    sums = program.buffer(*pixels.shape[:2], *out.shape[:3])
    for number, (first, stop) in enumerate(bands):
        factors = slopes[:, :, first:stop].mT, pixels[:, :, first:stop]
        batched_product(program, sums[:, :, number], *factors)
    copy(program, out, _transformed(program, transforms.to_filter, sums).transpose(2, 3, 4, 0, 1))
