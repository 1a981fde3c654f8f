"""Resizing pictures in integer arithmetic, and cropping and mirroring them at random."""

import functools
import math
from typing import Literal

import numpy as np

from singa_py.kernels.lang import Bytes, Floats, Ints
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

Filter = Literal["bilinear", "bicubic"]
"""Pillow's filters, with which pretrained models got their pictures."""

_WHOLE = 1 << 22  # the sum of a pixel's weights in Pillow, before they are rounded


@Kernel
def _resample(
    task: int, share: int, out: Bytes, size: int, x: Bytes, length: int, blocks: int, inner: int,
    spans: Ints, weights: Ints, taps: int,
) -> None:  # fmt: skip
    for item in range(task * share, min(blocks * size, (task + 1) * share)):
        block, i = item // size, item % size
        first, count, whole = spans[3 * i], spans[3 * i + 1], spans[3 * i + 2]
        source, weight = x + (block * length + first) * inner, weights + i * taps
        for j in range(inner):
            total = whole // 2
            for k in range(count):
                total += weight[k] * np.int64(source[k * inner + j])
            out[item * inner + j] = min(255, max(0, total // whole))


@functools.lru_cache(maxsize=64)
def _triangles(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each new pixel's (first old pixel, number of old pixels, total weight), and the weights."""
    # In units of 1 / (2 * size) old pixels, every centre is a whole number.
    centres, radius = (2 * np.arange(size) + 1) * length, 2 * max(length, size)
    first = np.maximum((centres - radius - size) // (2 * size) + 1, 0)
    old = first[:, None] + np.arange(radius // size + 1)
    weights = np.maximum(radius - abs((2 * old + 1) * size - centres[:, None]), 0) * (old < length)
    return np.stack([first, (weights > 0).sum(1), weights.sum(1)], axis=1), weights


@functools.lru_cache(maxsize=64)
def _windows(length: int, size: int, kept: range, filter: Filter) -> tuple[np.ndarray, np.ndarray]:
    """As `_triangles`, for the `kept` new pixels. Only + - * / are used, in a fixed order."""
    scale = length / size
    stretch, centres = max(scale, 1.0), (np.array(kept) + 0.5) * scale
    reach = stretch * (2 if filter == "bicubic" else 1)
    first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    counts = np.minimum((centres + reach + 0.5).astype(np.int64), length) - first
    taps = np.arange(counts.max())
    x = abs((first[:, None] + taps - centres[:, None] + 0.5) * (1 / stretch))
    if filter == "bicubic":  # Keys' cubic convolution, with a = -1/2
        inner, outer = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
        heights = np.where(x < 1, inner, outer * (x < 2))
    else:
        heights = np.maximum(1 - x, 0)
    heights = heights * (taps < counts[:, None])
    shares = heights / np.cumsum(heights, axis=1)[:, -1:] * _WHOLE
    weights = (shares + np.copysign(0.5, shares)).astype(np.int64)
    return np.stack([first, counts, np.full(len(kept), _WHOLE)], axis=1), weights


def resized(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize bytes (height, width, channels) with an antialiased bilinear filter.

    The width goes first. Each pass is an exact weighted mean, rounded half up.
    """
    require(picture.ndim == 3 and picture.size > 0 and min(height, width) > 0, "resized", picture)
    sides = zip(picture.shape, (height, width), strict=False)
    return _filtered(picture, [None if old == new else _triangles(old, new) for old, new in sides])


def resized_middle(
    picture: np.ndarray, size: tuple[int, int], shape: tuple[int, int], filter: Filter
) -> np.ndarray:
    """The middle `shape` of the picture as Pillow resizes it to `size`. The rest is never made."""
    fits = all(0 < side <= whole for side, whole in zip(shape, size, strict=True))
    require(fits and picture.ndim == 3 and picture.size > 0, "resized_middle", picture)
    tables = [
        _windows(old, new, range((new - side) // 2, (new - side) // 2 + side), filter)
        for old, new, side in zip(picture.shape, size, shape, strict=False)
    ]
    return _filtered(picture, [*tables])


def _filtered(
    picture: np.ndarray, tables: list[tuple[np.ndarray, np.ndarray] | None]
) -> np.ndarray:
    """`tables` has the spans and weights for the height and for the width, unless it stays."""
    require(contiguous(picture), "resized", picture)
    program = Program()
    for axis in 1, 0:
        if (table := tables[axis]) is not None:
            (spans, weights), length, size = table, picture.shape[axis], len(table[0])
            out = np.empty((*picture.shape[:axis], size, *picture.shape[axis + 1 :]), np.uint8)
            blocks = len(picture) if axis else 1
            inner = out.size // (blocks * size)
            tasks, share = split(blocks * size, inner * weights.shape[1])
            source, filters = (picture, length, blocks, inner), (spans, weights, weights.shape[1])
            program.call(_resample, tasks, share, out, size, *source, *filters)
            picture = out
    program.run()
    return picture


@Kernel
def _crop_and_flip(
    task: int, share: int, out: Floats, x: Floats, images: int, planes: int, height: int,
    width: int, new_height: int, new_width: int, draws: Floats, padding: int, may_flip: int,
) -> None:  # fmt: skip
    tops, lefts = 2 * padding + height - new_height + 1, 2 * padding + width - new_width + 1
    for image in range(task * share, min(images, (task + 1) * share)):
        down = int(np.float64(draws[3 * image]) * tops) - padding
        right = int(np.float64(draws[3 * image + 1]) * lefts) - padding
        flips = may_flip != 0 and draws[3 * image + 2] < 0.5
        for plane in range(image * planes, (image + 1) * planes):
            for i in range(new_height):
                target = out + (plane * new_height + i) * new_width
                source = x + ((plane * height + i + down) * width + right)
                for j in range(new_width):
                    target[j] = 0.0
                if 0 <= i + down < height:
                    for j in range(max(0, -right), min(new_width, width - right)):
                        target[new_width - 1 - j if flips else j] = source[j]


def crop_and_flip(
    program: Program, out: np.ndarray, x: np.ndarray, draws: np.ndarray, padding: int, flip: bool
) -> None:
    """Pad each image (..., height, width) with zeros, cut out `out`'s size, and perhaps mirror it.

    An image's three `draws` from [0, 1) pick the top edge, the left edge, and the mirror if < 1/2.
    """
    fits = x.ndim > 2 and out.shape[:-2] == x.shape[:-2] and draws.shape == (len(x), 3)
    require(fits and contiguous(out, x, draws), "crop_and_flip", out, x, draws)
    tasks, share = split(len(x), x[0].size)
    sizes = len(x), math.prod(x.shape[1:-2]), *x.shape[-2:], *out.shape[-2:]
    program.call(_crop_and_flip, tasks, share, out, x, *sizes, draws, padding, flip)
