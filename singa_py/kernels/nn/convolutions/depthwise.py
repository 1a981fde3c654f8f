"""Convolution in groups too narrow to fill a vector, with the functions of `convolution.py`.

Here a vector's lanes are groups, so each lane is a convolution of its own. If a group has several
channels, each pixel is first reordered from (group, member) to (member, group). The members then
count as further columns of the image and of the window. Taps on the padding are left out.
"""

import numpy as np

from singa_py.kernels.lang import LANES, Floats, Ints, Vector, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import fma, load_lanes, prefetch, splat_lanes, store
from singa_py.kernels.nn.windows import STRETCH, Window, phases
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split
from singa_py.kernels.runtime.strides import step

_TILE = 4  # neighbouring outputs that share the load of a weight
_BAND_PIXELS = 512  # a band of a weight's gradient is the fewest rows that hold this many pixels
_FEWEST_GROUPS = 8


def suits(filters: tuple[int, ...], groups: int) -> bool:
    """Whether filters of this shape go here. The choice changes bits, so no CPU has a say in it."""
    members = max(filters[0] // groups, filters[1])
    return groups > 1 and (members == 1 or (members < LANES and groups >= _FEWEST_GROUPS))


@inline
def _taps_inside(top: int, tall: int, wide: int, row_gap: int, height: int) -> tuple[int, int]:
    """The range of a window's taps whose rows lie inside the image."""
    first, last = (row_gap - 1 - top) // row_gap, (height - top - 1) // row_gap + 1
    return max(0, first) * wide, min(tall, last) * wide


@inline
def _prefetch_tile(pixels: Floats, j: int) -> None:
    """Prefetch the share of a tile's adjacent pixels that is due at channel `j`.

    A tile's pixels are read side by side, which hides from the CPU that they follow in memory.
    """
    for line in range(_TILE):
        prefetch(pixels + (j * _TILE + line * LANES))


@inline
def _tile(
    x: Floats, weights: Floats, first: int, last: int, tap_offsets: Ints, tap_columns: Ints,
    left: int, across: int, width: int, channels: int, count: int,
) -> tuple[Vector, Vector, Vector, Vector]:  # fmt: skip
    """One vector of channels for four outputs. `x` and `left` place the first one's window."""
    a = b = c = d = splat_lanes(0.0)
    apart = across * channels
    for tap in range(first, last):
        column, pixel = left + tap_columns[tap], x + tap_offsets[tap]
        weight = load_lanes(weights + tap * channels, count)
        if 0 <= column < width - 3 * across:
            a = fma(load_lanes(pixel, count), weight, a)
            b = fma(load_lanes(pixel + apart, count), weight, b)
            c = fma(load_lanes(pixel + 2 * apart, count), weight, c)
            d = fma(load_lanes(pixel + 3 * apart, count), weight, d)
            continue
        if 0 <= column < width:
            a = fma(load_lanes(pixel, count), weight, a)
        if 0 <= column + across < width:
            b = fma(load_lanes(pixel + apart, count), weight, b)
        if 0 <= column + 2 * across < width:
            c = fma(load_lanes(pixel + 2 * apart, count), weight, c)
        if 0 <= column + 3 * across < width:
            d = fma(load_lanes(pixel + 3 * apart, count), weight, d)
    return a, b, c, d


@inline
def _store_tile(
    sums: tuple[Vector, Vector, Vector, Vector], out: Floats, bias: Floats, outputs: int,
    column_step: int, has_bias: int, has_relu: int, count: int,
) -> None:  # fmt: skip
    a, b, c, d = sums
    if has_bias:
        term = load_lanes(bias, count)
        a, b, c, d = a + term, b + term, c + term, d + term
    if has_relu:
        a, b, c, d = relu(a), relu(b), relu(c), relu(d)
    store(out, a, count)
    if outputs > 1:
        store(out + column_step, b, count)
    if outputs > 2:
        store(out + 2 * column_step, c, count)
    if outputs > 3:
        store(out + 3 * column_step, d, count)


@Kernel
def _correlate(
    task: int, share: int, images: int, rows: int, columns: int, channels: int,
    height: int, width: int, tall: int, wide: int, tap_offsets: Ints, tap_columns: Ints,
    down: int, across: int, padding: int, row_gap: int, x: Floats, weights: Floats,
    out: Floats, image_step: int, row_step: int, column_step: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    stretches, whole = (columns + STRETCH - 1) // STRETCH, channels - channels % LANES
    ahead = tap_offsets[tall * wide - 1] + _TILE * across * channels
    for item in range(task * share, min(images * rows * stretches, (task + 1) * share)):
        image, row = item // stretches // rows, item // stretches % rows
        top, start = row * down - padding, item % stretches * STRETCH
        first, last = _taps_inside(top, tall, wide, row_gap, height)
        for column in range(start, min(columns, start + STRETCH), _TILE):
            source = x + ((image * height + top) * width + column * across) * channels
            target = out + (image * image_step + row * row_step + column * column_step)
            window = first, last, tap_offsets, tap_columns, column * across, across, width, channels
            ending = columns - column, column_step, has_bias, has_relu
            for j in range(0, whole, LANES):  # compiled apart, so that it needs no masks
                _prefetch_tile(source + ahead, j)
                _prefetch_tile(target + 2 * _TILE * column_step, j)
                sums = _tile(source + j, weights + j, *window, LANES)
                _store_tile(sums, target + j, bias + j, *ending, LANES)
            if whole < channels:
                sums = _tile(source + whole, weights + whole, *window, channels - whole)
                _store_tile(sums, target + whole, bias + whole, *ending, channels - whole)


@inline
def _add_tile(
    x: Floats, gradient: Floats, sums: Floats, outputs: int, column_step: int,
    first: int, last: int, tap_offsets: Ints, tap_columns: Ints,
    left: int, across: int, width: int, channels: int, count: int,
) -> None:  # fmt: skip
    """Continue each tap's chain with the next four `outputs`, or with all if they are fewer."""
    zero, apart = splat_lanes(0.0), across * channels
    a = load_lanes(gradient, count)
    b = load_lanes(gradient + column_step, count) if outputs > 1 else zero
    c = load_lanes(gradient + 2 * column_step, count) if outputs > 2 else zero
    d = load_lanes(gradient + 3 * column_step, count) if outputs > 3 else zero
    all_inside = width - 3 * across if outputs > 3 else 0
    for tap in range(first, last):
        column, pixel = left + tap_columns[tap], x + tap_offsets[tap]
        total = load_lanes(sums + tap * channels, count)
        if 0 <= column < all_inside:
            total = fma(load_lanes(pixel, count), a, total)
            total = fma(load_lanes(pixel + apart, count), b, total)
            total = fma(load_lanes(pixel + 2 * apart, count), c, total)
            total = fma(load_lanes(pixel + 3 * apart, count), d, total)
        else:
            if 0 <= column < width:
                total = fma(load_lanes(pixel, count), a, total)
            if outputs > 1 and 0 <= column + across < width:
                total = fma(load_lanes(pixel + apart, count), b, total)
            if outputs > 2 and 0 <= column + 2 * across < width:
                total = fma(load_lanes(pixel + 2 * apart, count), c, total)
            if outputs > 3 and 0 <= column + 3 * across < width:
                total = fma(load_lanes(pixel + 3 * apart, count), d, total)
        store(sums + tap * channels, total, count)


@Kernel
def _band_sums(
    task: int, share: int, images: int, rows: int, columns: int, channels: int,
    height: int, width: int, tall: int, wide: int, tap_offsets: Ints, tap_columns: Ints,
    down: int, across: int, padding: int, row_gap: int, x: Floats,
    gradient: Floats, column_step: int, band: int, out: Floats, out_step: int,
) -> None:  # fmt: skip
    bands, whole = (rows + band - 1) // band, channels - channels % LANES
    ahead = tap_offsets[tall * wide - 1] + _TILE * across * channels
    for item in range(task * share, min(images * bands, (task + 1) * share)):
        image, start, sums = item // bands, item % bands * band, out + item * out_step
        for tap in range(tall * wide):
            for j in range(0, channels, LANES):
                store(sums + (tap * channels + j), splat_lanes(0.0), channels - j)
        for row in range(start, min(rows, start + band)):
            top = row * down - padding
            first, last = _taps_inside(top, tall, wide, row_gap, height)
            for column in range(0, columns, _TILE):
                source = x + ((image * height + top) * width + column * across) * channels
                own = gradient + ((image * rows + row) * columns + column) * column_step
                taps = first, last, tap_offsets, tap_columns
                tile = (
                    columns - column,
                    column_step,
                    *taps,
                    column * across,
                    across,
                    width,
                    channels,
                )
                for j in range(0, whole, LANES):  # compiled apart, so that it needs no masks
                    _prefetch_tile(source + ahead, j)
                    _prefetch_tile(own + 2 * _TILE * column_step, j)
                    _add_tile(source + j, own + j, sums + j, *tile, LANES)
                if whole < channels:
                    _add_tile(source + whole, own + whole, sums + whole, *tile, channels - whole)


def _geometry(x: np.ndarray, outputs: np.ndarray, window: Window) -> tuple[np.ndarray | int, ...]:
    """Both kernels' first arguments, for prepared images and for outputs (N, rows, columns, G)."""
    images, height, width, members, groups = x.shape
    fits = (images, groups) == (len(outputs), outputs.shape[3]) and step(outputs, 3) == 1
    require(fits and contiguous(x), "depthwise", x, outputs)
    (tall, wide), (down, across), (top, left), (row_gap, column_gap) = window
    row, column, member = np.indices((tall, wide, members), np.int64).reshape(3, -1)
    tap_columns = (column * column_gap - left) * members + member
    tap_offsets = (row * row_gap * width * members + tap_columns) * groups
    taps = tall, wide * members, tap_offsets, tap_columns
    return *outputs.shape, height, width * members, *taps, down, across * members, top, row_gap, x


def _by_member(images: np.ndarray, groups: int) -> np.ndarray:
    """A view whose last axis is split, and ordered as (member, group)."""
    return images.reshape(*images.shape[:-1], groups, -1, copy=False).swapaxes(-1, -2)


def _correlate_members(
    program: Program,
    out: np.ndarray,
    x: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None,
    has_relu: bool,
) -> None:
    """`filters` is (groups, members of `out`, members of `x`, KH, KW)."""
    groups, members = filters.shape[:2]
    require(filters.shape[2:] == (x.shape[3], *window.size), "depthwise", x, filters)
    weights = row_major(program, filters.transpose(1, 3, 4, 2, 0))
    biases = weights if bias is None else row_major(program, _by_member(bias, groups))
    final = _by_member(out, groups)
    targets = final if members == 1 else program.buffer(*final.shape)
    count, rows, columns, _ = out.shape
    work = min(columns, STRETCH) * weights[0].size // _TILE
    tasks, share = split(count * rows * ceil_div(columns, STRETCH), work + 1)
    for member in range(members):
        target = targets[:, :, :, member]
        operands = *_geometry(x, target, window), weights[member]
        result = target, step(target, 0), step(target, 1), step(target, 2)
        ending = biases[member], bias is not None, has_relu
        program.call(_correlate, tasks, share, *operands, *result, *ending)
    if targets is not final:
        copy(program, final, targets)


def prepare(program: Program, images: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """The images as `convolve` and `filter_gradient` read them: (N, H, W, members, groups)."""
    return row_major(program, _by_member(images, groups))


def convolve(
    program: Program,
    out: np.ndarray,
    x: np.ndarray,
    filters: np.ndarray,
    window: Window,
    bias: np.ndarray | None = None,
    relu: bool = False,
    skip_zeros: bool = False,
) -> None:
    """An output's chain runs over the window's rows, then its columns, then the channels."""
    grouped = filters.reshape(x.shape[4], -1, *filters.shape[1:], copy=False)
    _correlate_members(program, out, x, grouped, window, bias, relu)


def filter_gradient(
    program: Program,
    out: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    window: Window,
    grain: int,
    skip_zeros: bool = False,
    skip_zero_pixels: bool = False,
) -> None:
    """A weight has a chain over each band of an image's rows. A grain's bands add in order.

    `out` holds the filters' gradient for each grain, or once for their sum by the tree.
    """
    groups, (count, rows, columns, _) = x.shape[4], gradient.shape
    outputs, band = prepare(program, gradient, window, groups), ceil_div(_BAND_PIXELS, columns)
    members, bands = outputs.shape[3], ceil_div(rows, band)
    parts = program.buffer(count * bands, members, *window.size, *x.shape[3:])
    tasks, share = split(len(parts), min(band, rows) * columns * parts[0, 0].size // _TILE + 1)
    for member in range(members):
        own = outputs[:, :, :, member]
        operands = *_geometry(x, own, window), own, members * groups
        program.call(_band_sums, tasks, share, *operands, band, parts[:, member], parts[0].size)
    sums = program.buffer(len(out), *parts.shape[1:])
    sum_grains(program, sums, parts, grain * bands)
    grouped = out.reshape(len(out), groups, members, *out.shape[2:], copy=False)
    copy(program, grouped, sums.transpose(0, 5, 1, 4, 2, 3))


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
    groups = out.shape[3] // filters.shape[1]
    outputs = prepare(program, gradient, window, groups)
    grouped = filters.reshape(groups, -1, *filters.shape[1:], copy=False).swapaxes(1, 2)
    for pixels, taps, reached in phases(out, grouped, window):
        if taps.size:
            _correlate_members(program, pixels, outputs, taps, reached, bias, False)
        else:
            copy(program, pixels, 0.0 if bias is None else bias)
