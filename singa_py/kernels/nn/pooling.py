"""Max and average pooling of channels-last images (N, H, W, C)."""

import functools
import math
from typing import NamedTuple

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import load, select, splat, store, sync_lanes
from singa_py.kernels.nn.windows import Pair, Window
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split


@inline
def _first_candidate(has_relu: int) -> tuple[Vector, Vector]:
    """The initial maximum and its tap. A fused relu acts as a first candidate of 0, with tap -1."""
    return splat(0.0 if has_relu else -math.inf), splat(-1 if has_relu else 0)


@inline
def _keep_larger(best: Vector, winner: Vector, value: Vector, tap: int) -> tuple[Vector, Vector]:
    wins = (value > best) | (value != value)
    return select(wins, value, best), select(wins, tap, winner)


@Kernel
def _maximum(
    task: int, share: int, images: int, height: int, width: int, channels: int, rows: int,
    columns: int, row_spans: Ints, column_spans: Ints, widest: int,
    x: Floats, out: Floats, winners: Floats, has_relu: int,
) -> None:  # fmt: skip
    for line in range(task * share, min(images * rows, (task + 1) * share)):
        top = row_spans[line % rows * 2]
        tall = row_spans[line % rows * 2 + 1] - top
        for column in range(columns):
            left = column_spans[column * 2]
            wide = column_spans[column * 2 + 1] - left
            corner = x + ((line // rows * height + top) * width + left) * channels
            place = (line * columns + column) * channels
            for c in range(0, channels, WIDTH):
                best, winner = _first_candidate(has_relu)
                for i in range(tall):
                    for j in range(wide):
                        value = load(corner + ((i * width + j) * channels + c), channels - c)
                        best, winner = _keep_larger(best, winner, value, i * widest + j)
                store(out + (place + c), best, channels - c)
                store(winners + (place + c), winner, channels - c)


@Kernel
def _route(
    task: int, share: int, images: int, height: int, width: int, channels: int, rows: int,
    columns: int, row_spans: Ints, column_spans: Ints, widest: int, covers: Ints,
    out: Floats, gradient: Floats, winners: Floats,
) -> None:  # fmt: skip
    row_floats = width * channels
    for line in range(task * share, min(images * height, (task + 1) * share)):
        y, target = line % height, out + line * row_floats
        for c in range(0, row_floats, WIDTH):
            store(target + c, splat(0.0), row_floats - c)
        sync_lanes()
        for row in range(covers[y * 2], covers[y * 2 + 1]):
            first_tap = (y - row_spans[row * 2]) * widest
            first_window = (line // height * rows + row) * columns
            for column in range(columns):
                left = column_spans[column * 2]
                wide = column_spans[column * 2 + 1] - left
                place = (first_window + column) * channels
                for c in range(0, channels, WIDTH):
                    count = channels - c
                    amount = load(gradient + (place + c), count)
                    winner = load(winners + (place + c), count)
                    for j in range(wide):
                        pixel = target + ((left + j) * channels + c)
                        routed = select(winner == first_tap + j, amount, 0.0)
                        store(pixel, load(pixel, count) + routed, count)


@Kernel
def _maximum_of_four(
    task: int, share: int, lines: int, columns: int, channels: int,
    x: Floats, out: Floats, winners: Floats, has_relu: int,
) -> None:  # fmt: skip
    for line in range(task * share, min(lines, (task + 1) * share)):
        for column in range(columns):
            corner = x + (2 * line * columns + column) * 2 * channels
            place = (line * columns + column) * channels
            for c in range(0, channels, WIDTH):
                best, winner = _first_candidate(has_relu)
                for tap in range(4):
                    pixel = corner + ((tap // 2 * 2 * columns + tap % 2) * channels + c)
                    best, winner = _keep_larger(best, winner, load(pixel, WIDTH), tap)
                store(out + (place + c), best, WIDTH)
                store(winners + (place + c), winner, WIDTH)


@Kernel
def _route_to_four(
    task: int, share: int, lines: int, columns: int, channels: int,
    out: Floats, gradient: Floats, winners: Floats,
) -> None:  # fmt: skip
    for line in range(task * share, min(lines, (task + 1) * share)):
        for column in range(columns):
            corner = out + (2 * line * columns + column) * 2 * channels
            place = (line * columns + column) * channels
            for c in range(0, channels, WIDTH):
                amount = 0.0 + load(gradient + (place + c), WIDTH)
                winner = load(winners + (place + c), WIDTH)
                for tap in range(4):
                    pixel = corner + ((tap // 2 * 2 * columns + tap % 2) * channels + c)
                    store(pixel, select(winner == tap, amount, 0.0), WIDTH)


def _is_two_by_two(window: Window | None, images: np.ndarray) -> bool:
    """Whether this is 2 x 2 pooling without edge cases, which has faster kernels of its own."""
    _, height, width, channels = images.shape
    has_edges = height % 2 or width % 2 or channels % WIDTH
    return window == Window((2, 2), (2, 2), (0, 0)) and not has_edges


@Kernel
def _boxes(
    task: int, share: int, images: int, height: int, width: int, channels: int, x: Floats,
    rows: int, columns: int, row_spans: Ints, column_spans: Ints, divisor: int, out: Floats,
) -> None:  # fmt: skip
    for line in range(task * share, min(images * rows, (task + 1) * share)):
        image, down = x + line // rows * height * width * channels, row_spans + line % rows * 2
        for column in range(columns):
            across, target = column_spans + column * 2, out + (line * columns + column) * channels
            for c in range(0, channels, WIDTH):
                total = splat(0.0)
                for i in range(down[0], down[1]):
                    for j in range(across[0], across[1]):
                        total = total + load(image + ((i * width + j) * channels + c), channels - c)
                store(target + c, total / divisor, channels - c)


def adaptive_spans(length: int, size: int) -> np.ndarray:
    """The start and stop of each of `size` windows that cover an axis evenly."""
    edges = np.arange(size + 1) * length
    return np.stack([edges[:-1] // size, -(-edges[1:] // size)], 1)


class _Windows(NamedTuple):
    """The part of each window that lies inside the image, as a start and a stop on each axis."""

    row_spans: np.ndarray
    column_spans: np.ndarray
    widest: int
    covers: np.ndarray
    """For each row of the image, the start and stop of the rows of windows over it."""


@functools.lru_cache(maxsize=256)
def _windows(window: Window | None, lengths: Pair, positions: Pair) -> _Windows:
    if window is None:
        down, across = map(adaptive_spans, lengths, positions)
    else:
        down, across = (
            (np.arange(count)[:, None] * stride - padding + [0, size]).clip(0, length)
            for length, count, size, stride, padding, _ in zip(
                lengths, positions, *window, strict=True
            )
        )
    covers = [np.searchsorted(down[:, side], range(lengths[0]), "right") for side in (1, 0)]
    return _Windows(down, across, int(np.diff(across).max()), np.stack(covers, 1))


def _checked_windows(window: Window | None, images: np.ndarray, *pooled: np.ndarray) -> _Windows:
    """With no `window`, the windows are adaptive."""
    count, height, width, channels = images.shape
    positions = window.positions(height, width) if window else pooled[0].shape[1:3]
    fits = all(array.shape == (count, *positions, channels) for array in pooled)
    require(fits and contiguous(images, *pooled), "pooling", images, *pooled)
    return _windows(window, (height, width), positions)


def max_pool(
    program: Program,
    out: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    window: Window | None,
    relu: bool,
) -> None:
    """Each window's largest value, after relu if asked, and in `winners` which tap held it."""
    windows, lines = _checked_windows(window, x, out, winners), len(x) * out.shape[1]
    tasks, share = split(lines, x[0, 0].size * windows.widest)
    if _is_two_by_two(window, x) and not program.on_gpu:
        program.call(_maximum_of_four, tasks, share, lines, *out.shape[2:], x, out, winners, relu)
    else:
        geometry = (
            *x.shape,
            *out.shape[1:3],
            windows.row_spans,
            windows.column_spans,
            windows.widest,
        )
        program.call(_maximum, tasks, share, *geometry, x, out, winners, relu)


def max_pool_gradient(
    program: Program,
    out: np.ndarray,
    gradient: np.ndarray,
    winners: np.ndarray,
    window: Window | None,
) -> None:
    """Each pixel adds up the gradients of the windows whose maximum it was, row by row, from +0."""
    windows, arrays = _checked_windows(window, out, gradient, winners), (out, gradient, winners)
    if _is_two_by_two(window, out) and not program.on_gpu:
        lines = len(out) * gradient.shape[1]
        tasks, share = split(lines, 2 * out[0, 0].size)
        program.call(_route_to_four, tasks, share, lines, *gradient.shape[2:], *arrays)
    else:
        tasks, share = split(len(out) * out.shape[1], out[0, 0].size)
        program.call(_route, tasks, share, *out.shape, *gradient.shape[1:3], *windows, *arrays)


def _average_boxes(
    program: Program, out: np.ndarray, x: np.ndarray, spans: list[np.ndarray], window: Window
) -> None:
    """`spans` has, for each row and each column of `out`, the start and stop of its box in `x`."""
    inside = [span.clip(0, extent) for span, extent in zip(spans, x.shape[1:3], strict=True)]
    tasks, share = split(len(x) * out.shape[1], max(x[0, 0].size, out[0, 0].size) * window.size[0])
    taps = math.prod(window.size)
    program.call(_boxes, tasks, share, *x.shape, x, *out.shape[1:3], *inside, taps, out)


def average_pool(program: Program, out: np.ndarray, x: np.ndarray, window: Window) -> None:
    """A window's pixels are added row by row, from +0, and divided by the size of the window."""
    windows = _checked_windows(window, x, out)
    _average_boxes(program, out, x, [windows.row_spans, windows.column_spans], window)


def average_pool_gradient(
    program: Program, out: np.ndarray, gradient: np.ndarray, window: Window
) -> None:
    """The gradients of the windows over a pixel are added and divided in the same way."""
    _checked_windows(window, out, gradient)
    spans = [
        (np.arange(count)[:, None] + padding - [size, 0]) // stride + 1
        for count, size, stride, padding, _ in zip(out.shape[1:3], *window, strict=True)
    ]
    _average_boxes(program, out, gradient, spans, window)
