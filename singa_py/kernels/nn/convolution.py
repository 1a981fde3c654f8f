"""Convolution of channels-last images (N, H, W, C) with filters (F, C, KH, KW).

Each pass is a matrix product whose left operand is a view of the image's windows, so no im2col
buffer exists. Padding is zeros that take part in the chain.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from singa_py.kernels.matmul import skipping
from singa_py.kernels.matmul.product import grain_product, product
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.runtime import Program, ceil_div, contiguous

Pair = tuple[int, int]


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair

    def positions(self, height: int, width: int) -> Pair:
        """How many windows fit down and across an image; below 1 if none does."""
        down, across = (
            (extent + 2 * padding - size) // stride + 1
            for extent, size, stride, padding in zip((height, width), *self, strict=True)
        )
        return down, across


def pad(program: Program, images: np.ndarray, before: Pair, after: Pair) -> np.ndarray:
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


def _windows(images: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """(N, OH, OW, KH, KW, C), or (N, OH, OW, KH, KW x C) if the images are contiguous."""
    views = sliding_window_view(images, size, axis=(1, 2))[:, :: stride[0], :: stride[1]]
    windows = np.moveaxis(views, 3, -1)
    return windows.reshape(*windows.shape[:4], -1, copy=False) if contiguous(images) else windows


def convolve(
    program: Program,
    out: np.ndarray,
    padded: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None,
    relu: bool,
    skip_zeros: bool,
) -> None:
    """An output's chain runs over the window's rows, then its columns, then the channels."""
    weights = row_major(program, filters.transpose(2, 3, 1, 0)).reshape(-1, len(filters))
    windows = _windows(padded, window.size, window.stride)
    (skipping.product if skip_zeros else product)(program, out, windows, weights, bias, relu)


def filter_gradient(
    program: Program,
    out: np.ndarray,
    padded: np.ndarray,
    gradient: np.ndarray,
    window: Window,
    grain: int,
    skip_zeros: bool,
) -> None:
    """A weight's chain runs over a grain's images, then their rows, then their columns.

    `out` holds the filters' gradient for each grain, or once for their sum by the tree.
    """
    _, height, width, filters = gradient.shape
    (tall, wide), channels = window.size, padded.shape[3]
    pixels, chain = gradient.reshape(-1, filters), grain * height * width
    if skip_zeros and skipping.pays_off(filters, chain, wide * channels):
        windows = _windows(row_major(program, padded), window.size, window.stride)
        sums = program.buffer(len(out), tall, filters, wide * channels)
        skipping.grain_products(program, sums, pixels.T, np.moveaxis(windows, 3, 0), chain)
        copy(program, out, sums.reshape(*sums.shape[:3], wide, channels).transpose(0, 2, 4, 1, 3))
    else:
        windows = np.moveaxis(_windows(padded, window.size, window.stride), (0, 1, 2), (-3, -2, -1))
        sums = program.buffer(len(out), *windows.shape[:-3], filters)
        grain_product(program, sums, windows, pixels, chain)
        copy(program, out, sums.reshape(-1, tall, wide, channels, filters).transpose(0, 4, 3, 1, 2))


def image_gradient(
    program: Program,
    out: np.ndarray,
    gradient: np.ndarray,
    filters: np.ndarray,
    window: Window,
    skip_zeros: bool,
) -> None:
    """A pixel's chain runs over the outputs that saw it, row by row, then over the filters.

    With a stride, pixels fall into phases by which of a filter's taps can meet them. Each phase
    is a convolution of stride 1 over the gradient, with those taps reversed.
    """
    axes = list(zip(out.shape[1:3], gradient.shape[1:3], *window, strict=True))
    before = [
        max(0, ceil_div(size, stride) - 1 - pad_ // stride) for *_, size, stride, pad_ in axes
    ]
    after = [max(0, (n - 1 + pad_) // stride + 1 - outputs) for n, outputs, _, stride, pad_ in axes]
    padded = pad(program, gradient, (before[0], before[1]), (after[0], after[1]))
    (down, across), multiply = window.stride, skipping.product if skip_zeros else product
    for row, column in itertools.product(range(down), range(across)):
        pixels = out[:, row::down, column::across]
        last_row, first_tap_row = divmod(row + window.padding[0], down)
        last_column, first_tap_column = divmod(column + window.padding[1], across)
        taps = filters[:, :, first_tap_row::down, first_tap_column::across][:, :, ::-1, ::-1]
        if pixels.size and taps.size:
            size = taps.shape[2], taps.shape[3]
            top, left = before[0] + last_row + 1 - size[0], before[1] + last_column + 1 - size[1]
            windows = _windows(padded[:, top:, left:], size, (1, 1))
            weights = row_major(program, taps.transpose(2, 3, 0, 1)).reshape(-1, out.shape[3])
            multiply(program, pixels, windows[:, : pixels.shape[1], : pixels.shape[2]], weights)
        elif pixels.size:
            copy(program, pixels, 0.0)
