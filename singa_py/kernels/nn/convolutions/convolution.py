"""Convolution of channels-last images (N, H, W, C) with filters (F, C / groups, KH, KW).

Each pass is a matrix product for each group, whose left operand is a view of the image's windows,
so no im2col buffer exists. Padding is zeros that take part in the chain.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.kernels.lang import WIDTH
from singa_py.kernels.matmul import skipping
from singa_py.kernels.matmul.product import grain_product, product
from singa_py.kernels.nn.windows import Pair, Window, phases
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.runtime import Program, contiguous

# Only about half of a picture's values are zero after relu, and with this few filters a row's
# chains are too few to hide the latency of a multiply-add.
_TOO_FEW_TO_SKIP = 4 * WIDTH
# To skip a picture's zeros in the filters' gradient, its windows must be copied tap by tap. That
# pays in a network's late layers, which have many filters and small pictures.
_FILTERS_FOR_A_COPY = 256
_MOST_COPIED = 1 << 22


def _pad(program: Program, images: np.ndarray, before: Pair, after: Pair) -> np.ndarray:
    """`images` with rows and columns of zeros around them."""
    if not any(before + after):
        return images
    count, height, width, channels = images.shape
    (top, left), bottom, right = before, before[0] + height, before[1] + width
    padded = program.buffer(count, bottom + after[0], right + after[1], channels)
    middle = padded[:, top:bottom]
    for border in (padded[:, :top], padded[:, bottom:], middle[:, :, :left], middle[:, :, right:]):
        if border.size:
            copy(program, border, 0.0)
    copy(program, middle[:, :, left:right], images)
    return padded


def _windows(images: np.ndarray, window: Window, positions: tuple[int, ...]) -> np.ndarray:
    """(N, *positions, KH, KW, C), or (N, *positions, KH, KW x C) if a window's rows are whole."""
    (down, across), (row_gap, column_gap) = window.stride, window.dilation
    views = sliding_window_view(images, window.extent, axis=(1, 2))
    views = views[:, ::down, ::across, :, ::row_gap, ::column_gap]
    windows = np.moveaxis(views[:, : positions[0], : positions[1]], 3, -1)
    has_whole_rows = contiguous(windows[0, 0, 0, 0])
    return windows.reshape(*windows.shape[:4], -1, copy=False) if has_whole_rows else windows


def _shares(channels: int, groups: int) -> list[slice]:
    """Each group's channels."""
    size = channels // groups
    return [slice(start, start + size) for start in range(0, channels, size)]


def prepare(program: Program, images: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """The images as `convolve` and `filter_gradient` read them, which is padded."""
    return _pad(program, images, window.padding, window.padding)


def convolve(
    program: Program,
    out: np.ndarray,
    padded: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None = None,
    relu: bool = False,
    skip_zeros: bool = False,
) -> None:
    """An output's chain runs over the window's rows, then its columns, then the channels."""
    channels = padded.shape[3]
    groups = channels // filters.shape[1]
    skips = skip_zeros and len(filters) // groups > _TOO_FEW_TO_SKIP
    multiply = skipping.product if skips else product
    weights = row_major(program, filters.transpose(2, 3, 1, 0)).reshape(-1, len(filters))
    for inputs, own in zip(_shares(channels, groups), _shares(len(filters), groups), strict=True):
        windows = _windows(padded[..., inputs], window, out.shape[1:3])
        own_bias = None if bias is None else bias[own]
        multiply(program, out[..., own], windows, weights[:, own], own_bias, relu)


def filter_gradient(
    program: Program,
    out: np.ndarray,
    padded: np.ndarray,
    gradient: np.ndarray,
    window: Window,
    grain: int,
    skip_zeros: bool = False,
    skip_zero_pixels: bool = False,
) -> None:
    """A weight's chain runs over a grain's images, then their rows, then their columns.

    `out` holds the filters' gradient for each grain, or once for their sum by the tree. The last
    two arguments say whether to expect many zeros in `gradient`, and in `padded`.
    """
    _, height, width, filters = gradient.shape
    channels, tall, wide = out.shape[2:]
    pixels, chain = gradient.reshape(-1, filters), grain * height * width
    groups = padded.shape[3] // channels
    can_skip = groups == 1 and window.dilation[1] == 1
    if skip_zeros and can_skip and skipping.pays_off(filters, chain, wide * channels):
        windows = _windows(row_major(program, padded), window, (height, width))
        sums = program.buffer(len(out), tall, filters, wide * channels)
        skipping.grain_products(program, sums, pixels.T, np.moveaxis(windows, 3, 0), chain)
        copy(program, out, sums.reshape(*sums.shape[:3], wide, channels).transpose(0, 2, 4, 1, 3))
        return
    for inputs, own in zip(_shares(padded.shape[3], groups), _shares(filters, groups), strict=True):
        windows = _windows(padded[..., inputs], window, (height, width))
        windows = np.moveaxis(windows, (0, 1, 2), (-3, -2, -1))
        sums = program.buffer(len(out), *windows.shape[:-3], filters // groups)
        is_worth_a_copy = filters // groups >= _FILTERS_FOR_A_COPY and windows.size <= _MOST_COPIED
        if skip_zero_pixels and is_worth_a_copy and len(out) * chain >= len(pixels):
            taps = row_major(program, windows).reshape(-1, len(pixels))
            by_grain = sums.reshape(len(out), 1, len(taps), -1)
            skipping.grain_products(program, by_grain, taps, pixels[None, :, own], chain)
        else:
            grain_product(program, sums, windows, pixels[:, own], chain)
        by_tap = sums.reshape(len(out), tall, wide, channels, -1)
        copy(program, out[:, own], by_tap.transpose(0, 4, 3, 1, 2))


def image_gradient(
    program: Program,
    out: np.ndarray,
    gradient: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None = None,
    skip_zeros: bool = False,
) -> None:
    """A pixel's chain runs over the outputs that saw it, row by row, then over the filters.

    With a `bias`, this is a transposed convolution of `gradient`.
    """
    all_phases = list(phases(out, filters, window))
    before, after = [0, 0], [0, 0]
    for pixels, taps, reached in all_phases:
        for axis in (0, 1) if taps.size else ():
            needed = pixels.shape[axis + 1] - 1 + reached.extent[axis] - reached.padding[axis]
            before[axis] = max(before[axis], reached.padding[axis])
            after[axis] = max(after[axis], needed - gradient.shape[axis + 1])
    padded = _pad(program, gradient, (before[0], before[1]), (after[0], after[1]))
    channels, multiply = out.shape[3], skipping.product if skip_zeros else product
    groups = channels // filters.shape[1]
    shares = list(zip(_shares(channels, groups), _shares(len(filters), groups), strict=True))
    for pixels, taps, reached in all_phases:
        if not taps.size:
            copy(program, pixels, 0.0 if bias is None else bias)
            continue
        top, left = before[0] - reached.padding[0], before[1] - reached.padding[1]
        for inputs, own in shares:
            windows = _windows(padded[:, top:, left:, own], reached, pixels.shape[1:3])
            weights = row_major(program, taps[own].transpose(2, 3, 0, 1)).reshape(-1, taps.shape[1])
            own_bias = None if bias is None else bias[inputs]
            multiply(program, pixels[..., inputs], windows, weights, own_bias)
