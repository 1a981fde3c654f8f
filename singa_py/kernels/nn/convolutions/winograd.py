"""Winograd's convolution for 3 x 3 filters at stride 1, with the functions of `convolution.py`.

The outputs are cut into tiles, which are numbered by image, row and column. At each of a tile's
points, the channels and the filters meet in a matrix product. That takes a third or a quarter of
the multiplications of the direct sum, and rounds differently.
"""

import numpy as np

from singa_py.kernels.lang import LANES
from singa_py.kernels.nn.convolutions import winograd_blocks, winograd_steps
from singa_py.kernels.nn.convolutions.winograd_transforms import LARGE, SMALL
from singa_py.kernels.nn.windows import Pair, Window
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import add_by_tree, sum_grains
from singa_py.kernels.runtime import Program, ceil_div, contiguous, require

_BAND_TILES = 256  # the tiles in one chain of the filters' gradient


def _tiles(side: int, lengths: tuple[int, ...]) -> int:
    return ceil_div(lengths[0], side) * ceil_div(lengths[1], side)


def _points(side: int, lengths: tuple[int, ...]) -> int:
    return _tiles(side, lengths) * (side + 2) ** 2


def _side(lengths: tuple[int, ...]) -> int:
    """The side of the tiles that cover an image of outputs with the fewest points."""
    return min(SMALL, LARGE, key=lambda side: _points(side, lengths))


def suits(filters: tuple[int, ...], window: Window, positions: Pair) -> bool:
    """Whether it at least halves the work. The choice changes bits, so no CPU has a say in it."""
    is_plain = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    is_wide = min(filters[:2]) >= LANES
    direct = 9 * positions[0] * positions[1]
    return is_plain and is_wide and 0 < 2 * _points(_side(positions), positions) <= direct


def _check(x: np.ndarray, out: np.ndarray, filters: tuple[int, ...], window: Window) -> None:
    """`x` and `out` are shaped as the convolution's input and result."""
    positions = window.positions(*x.shape[1:3])
    fits = out.shape == (len(x), *positions, filters[0]) and filters[1:] == (x.shape[3], 3, 3)
    require(fits and suits(filters, window, positions) and contiguous(x, out), "winograd", x, out)


def prepare(program: Program, images: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """The images as `convolve` and `filter_gradient` read them. They need no padding."""
    return row_major(program, images)


def convolve(
    program: Program,
    out: np.ndarray,
    images: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None = None,
    relu: bool = False,
    skip_zeros: bool = False,
) -> None:
    """A point's chain runs over the channels. Points have few zeros, so none is skipped."""
    _check(images, out, filters.shape, window)
    kernels = winograd_steps if program.on_gpu else winograd_blocks
    tiling = _side(out.shape[1:3]), window.padding
    kernels.correlate(program, out, images, row_major(program, filters), False, *tiling, bias, relu)


def image_gradient(
    program: Program,
    out: np.ndarray,
    gradient: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None = None,
    skip_zeros: bool = False,
) -> None:
    """The convolution of `gradient` with the flipped filters."""
    _check(out, gradient, filters.shape, window)
    kernels = winograd_steps if program.on_gpu else winograd_blocks
    tiling = _side(out.shape[1:3]), (2 - window.padding[0], 2 - window.padding[1])
    by_channel = row_major(program, filters).swapaxes(0, 1)
    kernels.correlate(program, out, gradient, by_channel, True, *tiling, bias, False)


def filter_gradient(
    program: Program,
    out: np.ndarray,
    images: np.ndarray,
    gradient: np.ndarray,
    window: Window,
    grain: int,
    skip_zeros: bool = False,
    skip_zero_pixels: bool = False,
) -> None:
    """A point's chain runs over a band of a grain's tiles. The bands' taps then add in order.

    `out` holds the filters' gradient for each grain, or once for their sum by the tree.
    """
    _check(images, gradient, out.shape[1:], window)
    require(len(out) in (1, ceil_div(len(images), grain)) and contiguous(out), "winograd", out)
    side = _side(gradient.shape[1:3])
    in_grain, tiles = (count * _tiles(side, gradient.shape[1:3]) for count in (grain, len(images)))
    bands = [
        (first, min(first + _BAND_TILES, start + in_grain, tiles))
        for start in range(0, tiles, in_grain)
        for first in range(start, min(start + in_grain, tiles), _BAND_TILES)
    ]
    parts = out if len(out) == len(bands) else program.buffer(len(bands), *out.shape[1:])
    kernels = winograd_steps if program.on_gpu else winograd_blocks
    kernels.band_gradients(program, parts, images, gradient, side, window.padding, bands)
    if parts is out:
        return
    if in_grain <= _BAND_TILES:
        add_by_tree(program, out, parts)
    else:
        sum_grains(program, out, parts, ceil_div(in_grain, _BAND_TILES))
