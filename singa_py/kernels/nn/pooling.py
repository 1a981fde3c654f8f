"""Max and average pooling of channels-last images (N, H, W, C)."""

import math

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import load, select, splat, store, sync_lanes
from singa_py.kernels.nn.convolution import Window
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split


@inline
def _taps(position: int, size: int, stride: int, padding: int, extent: int) -> tuple[int, int, int]:
    """Where a window starts along one axis, and the range of its taps that are inside the image."""
    start = position * stride - padding
    return start, max(0, -start), min(size, extent - start)


@inline
def _first_candidate(has_relu: int, first_tap: int) -> tuple[Vector, Vector]:
    """The initial maximum and its tap. A fused relu acts as a first candidate of 0, with tap -1."""
    return splat(0.0 if has_relu else -math.inf), splat(-1 if has_relu else first_tap)


@inline
def _keep_larger(best: Vector, winner: Vector, value: Vector, tap: int) -> tuple[Vector, Vector]:
    wins = (value > best) | (value != value)
    return select(wins, value, best), select(wins, tap, winner)


@Kernel
def _maximum(
    task: int, share: int, images: int, height: int, width: int, channels: int, rows: int,
    columns: int, tall: int, wide: int, down: int, across: int, top: int, left: int,
    x: Floats, out: Floats, winners: Floats, has_relu: int,
) -> None:  # fmt: skip
    for line in range(task * share, min(images * rows, (task + 1) * share)):
        y0, i_start, i_stop = _taps(line % rows, tall, down, top, height)
        for column in range(columns):
            x0, j_start, j_stop = _taps(column, wide, across, left, width)
            corner = x + ((line // rows * height + y0) * width + x0) * channels
            place = (line * columns + column) * channels
            for c in range(0, channels, WIDTH):
                best, winner = _first_candidate(has_relu, i_start * wide + j_start)
                for i in range(i_start, i_stop):
                    for j in range(j_start, j_stop):
                        value = load(corner + ((i * width + j) * channels + c), channels - c)
                        best, winner = _keep_larger(best, winner, value, i * wide + j)
                store(out + (place + c), best, channels - c)
                store(winners + (place + c), winner, channels - c)


@Kernel
def _route(
    task: int, share: int, images: int, height: int, width: int, channels: int, rows: int,
    columns: int, tall: int, wide: int, down: int, across: int, top: int, left: int,
    out: Floats, gradient: Floats, winners: Floats,
) -> None:  # fmt: skip
    row_floats = width * channels
    for line in range(task * share, min(images * height, (task + 1) * share)):
        y, target = line % height + top, out + line * row_floats
        for c in range(0, row_floats, WIDTH):
            store(target + c, splat(0.0), row_floats - c)
        sync_lanes()
        for row in range(max(0, (y - tall) // down + 1), min(rows, y // down + 1)):
            first_tap = (y - row * down) * wide
            first_window = (line // height * rows + row) * columns
            for column in range(columns):
                x0, j_start, j_stop = _taps(column, wide, across, left, width)
                place = (first_window + column) * channels
                for c in range(0, channels, WIDTH):
                    count = channels - c
                    amount = load(gradient + (place + c), count)
                    winner = load(winners + (place + c), count)
                    for j in range(j_start, j_stop):
                        pixel = target + ((x0 + j) * channels + c)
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
                best, winner = _first_candidate(has_relu, 0)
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


def _is_two_by_two(window: Window, images: np.ndarray) -> bool:
    """Whether this is 2 x 2 pooling without edge cases, which has faster kernels of its own."""
    _, height, width, channels = images.shape
    return window == ((2, 2), (2, 2), (0, 0)) and not (height % 2 or width % 2 or channels % WIDTH)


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


def _geometry(window: Window, images: np.ndarray, *pooled: np.ndarray) -> tuple[int, ...]:
    count, height, width, channels = images.shape
    positions = window.positions(height, width)
    fits = all(array.shape == (count, *positions, channels) for array in pooled)
    require(fits and contiguous(images, *pooled), "pooling", images, *pooled)
    return (*images.shape, *positions, *window.size, *window.stride, *window.padding)


def max_pool(
    program: Program,
    out: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    window: Window,
    relu: bool,
) -> None:
    """Each window's largest value, after relu if asked, and in `winners` which tap held it."""
    geometry, lines = _geometry(window, x, out, winners), len(x) * out.shape[1]
    tasks, share = split(lines, x[0, 0].size * window.size[0])
    if _is_two_by_two(window, x) and not program.on_gpu:
        program.call(_maximum_of_four, tasks, share, lines, *out.shape[2:], x, out, winners, relu)
    else:
        program.call(_maximum, tasks, share, *geometry, x, out, winners, relu)


def max_pool_gradient(
    program: Program, out: np.ndarray, gradient: np.ndarray, winners: np.ndarray, window: Window
) -> None:
    """Each pixel adds up the gradients of the windows whose maximum it was, row by row, from +0."""
    geometry, arrays = _geometry(window, out, gradient, winners), (out, gradient, winners)
    if _is_two_by_two(window, out) and not program.on_gpu:
        lines = len(out) * gradient.shape[1]
        tasks, share = split(lines, 2 * out[0, 0].size)
        program.call(_route_to_four, tasks, share, lines, *gradient.shape[2:], *arrays)
    else:
        tasks, share = split(len(out) * out.shape[1], out[0, 0].size)
        program.call(_route, tasks, share, *geometry, *arrays)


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
    _geometry(window, x, out)
    spans = [
        np.arange(count)[:, None] * stride - padding + [0, size]
        for count, size, stride, padding in zip(out.shape[1:3], *window, strict=True)
    ]
    _average_boxes(program, out, x, spans, window)


def average_pool_gradient(
    program: Program, out: np.ndarray, gradient: np.ndarray, window: Window
) -> None:
    """The gradients of the windows over a pixel are added and divided in the same way."""
    _geometry(window, out, gradient)
    spans = [
        (np.arange(count)[:, None] + padding - [size, 0]) // stride + 1
        for count, size, stride, padding in zip(out.shape[1:3], *window, strict=True)
    ]
    _average_boxes(program, out, gradient, spans, window)
