"""The geometry of a window that slides over channels-last images (N, H, W, C)."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Pair = tuple[int, int]

STRETCH = 64
"""The columns in one item of work, so that threads can share an image of one long row."""


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)

    @property
    def extent(self) -> Pair:
        """The rows and columns from the first tap to the last."""
        tall, wide = (
            (size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)
        )
        return tall, wide

    def positions(self, height: int, width: int) -> Pair:
        """How many windows fit down and across an image; below 1 if none does."""
        axes = zip((height, width), self.extent, self.stride, self.padding, strict=True)
        down, across = (
            (length + 2 * padding - extent) // stride + 1
            for length, extent, stride, padding in axes
        )
        return down, across


class Phase(NamedTuple):
    """Some pixels of a convolution's input, which all meet the same taps of its filters."""

    pixels: np.ndarray
    taps: np.ndarray
    """Those taps, from last to first. There may be none."""
    window: Window
    """The outputs that a pixel reaches through them. A negative padding leaves outputs out."""


def _phase_along(start: int, size: int, stride: int, padding: int, gap: int) -> tuple[slice, int]:
    """The taps that meet the pixel at `start`, and the output that the last of them feeds."""
    last = next((i for i in reversed(range(size)) if not (start + padding - i * gap) % stride), -1)
    if last < 0:
        return slice(0), 0
    step = stride // math.gcd(stride, gap)
    return slice(last, None, -step), (start + padding - last * gap) // stride


def phases(images: np.ndarray, filters: np.ndarray, window: Window) -> Iterator[Phase]:
    """Split the gradient of a convolution's `images` into convolutions of stride 1.

    With a stride, a tap meets only every so many pixels, so the pixels fall into phases.
    """
    (down, across), (height, width) = window.stride, images.shape[1:3]
    row_gap, column_gap = (
        gap // math.gcd(gap, stride)
        for gap, stride in zip(window.dilation, window.stride, strict=True)
    )
    for row, column in itertools.product(range(min(down, height)), range(min(across, width))):
        (rows, top), (columns, left) = map(_phase_along, (row, column), *window)
        taps = filters[..., rows, columns]
        size = taps.shape[-2], taps.shape[-1]
        reached = Window(size, (1, 1), (-top, -left), (row_gap, column_gap))
        yield Phase(images[:, row::down, column::across], taps, reached)
