"""Winograd's convolution on a CPU, a block of tiles at a time.

The points of an image are over twice its size. So a task transforms a few tiles, multiplies them
and transforms the result back, all in its own scratch, which stays in the cache.
"""

import itertools

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import LINE, TILE_COLUMNS
from singa_py.kernels.matmul.in_scratch import ROWS, multiply
from singa_py.kernels.matmul.tasks import cuts
from singa_py.kernels.nn import winograd_transforms as transforms
from singa_py.kernels.nn.windows import Pair
from singa_py.kernels.nn.winograd_transforms import MOST_POINTS, SQUARE_FLOATS, WHOLE
from singa_py.kernels.pointwise.copies import transpose
from singa_py.kernels.runtime import Kernel, Program, ceil_div, split, subroutine, threads

MOST_CHANNELS = 1024
"""A register tile's rows of this many channels just fit in a task's scratch."""

_TAPS = 9
_MOST_TILES = 48  # in a block
_FEWEST_TILES = 24  # that make it worthwhile to read all the filters' points again
_CACHED_FLOATS = 1 << 15  # of a block's points, which then stay in the second-level cache
_PIXEL_FLOATS = MOST_POINTS * (8 * MOST_CHANNELS + 2 * LINE)
_PRODUCT_STEP = _MOST_TILES * TILE_COLUMNS + LINE
_PRODUCT_FLOATS = MOST_POINTS * _PRODUCT_STEP
_MOST_FILTER_FLOATS = 1 << 21  # of the filters' points at a time, so that they stay in a cache
_CHANNELS_AHEAD = 8  # the prefetch distance in the filters

# A task of the filters' gradient makes at most so many filters by so many channels.
_MOST_SHARE = 64
_SUM_FLOATS = MOST_POINTS * ((_MOST_SHARE + ROWS) * (_MOST_SHARE + 8) + 2 * LINE)
_FACTOR_FLOATS = 100_000
_TASK_WORDS = 7


@inline
def _spaced(floats: int) -> int:
    """At least `floats`, in an odd number of cache lines, which avoids cache conflicts."""
    return ((floats + LINE - 1) // LINE | 1) * LINE


@inline
def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@inline
def _clear(x: Floats, floats: int) -> None:
    for i in range(0, floats, WIDTH):
        store(x + i, splat(0.0), WIDTH)


@inline
def _corner(tile: int, side: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, row and column of a tile's first output."""
    down, across = (height + side - 1) // side, (width + side - 1) // side
    line = tile // across
    return line // down, line % down * side, tile % across * side


@subroutine
def _tiles_to_points(
    out: Floats, point_step: int, tile_step: int, x: Floats, shape: Ints, channels: int,
    geometry: Ints, first: int, stop: int, is_gradient: int,
) -> None:  # fmt: skip
    """Transform the first `channels` of some tiles of `x`, which has the `shape` (H, W, C)."""
    side, rows, columns = geometry[0], geometry[1], geometry[2]
    height, width, across = shape[0], shape[1], shape[2]
    down = width * across
    for tile in range(first, stop):
        image, top, left = _corner(tile, side, rows, columns)
        if not is_gradient:
            top, left = top - geometry[3], left - geometry[4]
        corner = x + ((image * height + top) * down + left * across)
        points, inside = out + (tile - first) * tile_step, (-top, height - top, -left, width - left)
        for start in range(0, channels, WIDTH):
            c = min(start, channels - WIDTH)  # the last vector overlaps its neighbour
            if is_gradient:
                transforms.of_gradient(
                    side, points + c, point_step, corner + c, down, across, inside
                )
            else:
                transforms.of_pixels(side, points + c, point_step, corner + c, down, across, inside)


@Kernel
def _filter_points(
    task: int, share: int, out: Floats, point_step: int, side: int, x: Floats,
    filters: int, filter_step: int, channels: int, channel_step: int, is_flipped: int,
) -> None:  # fmt: skip
    """`out` is (panel of filters, point, channel, filter)."""
    taps, panels = stack_floats(SQUARE_FLOATS), (filters + TILE_COLUMNS - 1) // TILE_COLUMNS
    first_tap, tap_step = (taps + (_TAPS - 1) * WIDTH, -WIDTH) if is_flipped else (taps, WIDTH)
    for item in range(task * share, min(panels * channels, (task + 1) * share)):
        panel, channel = item // channels, item % channels
        points = out + (panel * (side + 2) ** 2 * point_step + channel * TILE_COLUMNS)
        source = x + (panel * TILE_COLUMNS * filter_step + channel * channel_step)
        for j in range(TILE_COLUMNS):
            prefetch(source + (j * filter_step + _CHANNELS_AHEAD * channel_step))
        for j in range(0, TILE_COLUMNS, WIDTH):
            count = min(WIDTH, filters - panel * TILE_COLUMNS - j)
            if count < WIDTH:
                _clear(taps, _TAPS * WIDTH)
            transpose(taps, WIDTH, source + j * filter_step, filter_step, count, _TAPS)
            transforms.of_filter(
                side, points + j, point_step, first_tap, 3 * tap_step, tap_step, WHOLE
            )


@subroutine
def _points_to_tiles(
    out: Floats, pixel_step: int, filters: int, products: Floats, geometry: Ints,
    first: int, stop: int, bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    side, rows, columns = geometry[0], geometry[1], geometry[2]
    outputs, down = stack_floats(SQUARE_FLOATS), (side + 2) * _PRODUCT_STEP
    for tile in range(first, stop):
        image, top, left = _corner(tile, side, rows, columns)
        corner = out + ((image * rows + top) * columns + left) * pixel_step
        for f in range(0, filters, WIDTH):
            points = products + ((tile - first) * TILE_COLUMNS + f)
            transforms.to_outputs(side, outputs, WIDTH, points, down, _PRODUCT_STEP, WHOLE)
            term = load(bias + f, filters - f) if has_bias else splat(-0.0)  # x + -0 is x
            for i in range(min(side, rows - top)):
                for j in range(min(side, columns - left)):
                    value = load(outputs + (i * side + j) * WIDTH, WIDTH) + term
                    pixel = corner + ((i * columns + j) * pixel_step + f)
                    store(pixel, relu(value) if has_relu else value, filters - f)


@Kernel
def _correlate(
    task: int, ranges: Ints, block: int, geometry: Ints, out: Floats, pixel_step: int,
    x: Floats, shape: Ints, weights: Floats, weight_step: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    """A task has a range of tiles and one of filters, and takes `block` tiles at a time."""
    pixels, products = stack_floats(_PIXEL_FLOATS), stack_floats(_PRODUCT_FLOATS)
    own, channels, points = ranges + 4 * task, shape[2], (geometry[0] + 2) ** 2
    step = _spaced(block * channels)
    for number in range((own[1] - own[0] + block - 1) // block):
        first = own[0] + number * block
        stop = min(own[1], first + block)
        count = stop - first
        # Register tiles also read the rows after the last, where a subnormal would be slow.
        for point in range(points if count % ROWS else 0):
            _clear(pixels + (point * step + count * channels), (ROWS - count % ROWS) * channels)
        _tiles_to_points(pixels, step, channels, x, shape, channels, geometry, first, stop, 0)
        for f in range(own[2], own[3], TILE_COLUMNS):
            filters = min(TILE_COLUMNS, own[3] - f)
            panel = weights + f // TILE_COLUMNS * points * weight_step
            for point in range(points):
                multiply(
                    products + point * _PRODUCT_STEP, TILE_COLUMNS, 0,
                    pixels + point * step, channels, 1, panel + point * weight_step, TILE_COLUMNS,
                    count, filters, channels, channels, 0, count,
                )  # fmt: skip
            _points_to_tiles(
                out + f, pixel_step, filters, products, geometry,
                first, stop, bias + f, has_bias, has_relu,
            )  # fmt: skip


@Kernel
def _band_gradients(
    task: int, table: Ints, geometry: Ints, out: Floats,
    x: Floats, x_shape: Ints, gradient: Floats, gradient_shape: Ints,
) -> None:  # fmt: skip
    """A task has a band's number and tiles, a range of filters and one of channels."""
    sums, taps = stack_floats(_SUM_FLOATS), stack_floats(SQUARE_FLOATS)
    pixels, slopes = stack_floats(_FACTOR_FLOATS), stack_floats(_FACTOR_FLOATS)
    own, side = table + task * _TASK_WORDS, geometry[0]
    filters, channels, points = own[4] - own[3], own[6] - own[5], (side + 2) ** 2
    tall, wide = _rounded_up(filters, ROWS), _rounded_up(channels, TILE_COLUMNS)
    block = min(_MOST_TILES, (_FACTOR_FLOATS // points - 3 * LINE) // max(filters, wide))
    pixel_step, slope_step = _spaced(block * wide), _spaced(block * filters + ROWS)
    sum_step = _spaced(tall * wide)
    # Register tiles also read the spare columns, where a subnormal would be slow.
    if channels % WIDTH or channels % TILE_COLUMNS > WIDTH:
        _clear(pixels, points * pixel_step)
    x, gradient = x + own[5], gradient + own[3]
    for number in range((own[2] - own[1] + block - 1) // block):
        first = own[1] + number * block
        stop = min(own[2], first + block)
        count = stop - first
        _tiles_to_points(pixels, pixel_step, wide, x, x_shape, channels, geometry, first, stop, 0)
        _tiles_to_points(
            slopes, slope_step, filters, gradient, gradient_shape, filters, geometry, first, stop, 1
        )
        for point in range(points):
            store(slopes + (point * slope_step + count * filters), splat(0.0), WIDTH)
            multiply(
                sums + point * sum_step, wide, number,
                slopes + point * slope_step, 1, filters, pixels + point * pixel_step, wide,
                filters, channels, count, count, 0, filters,
            )  # fmt: skip
    for f in range(filters):
        row = out + ((own[0] * gradient_shape[2] + own[3] + f) * x_shape[2] + own[5]) * _TAPS
        for start in range(0, channels, WIDTH):
            c = min(start, channels - WIDTH)
            square = sums + (f * wide + c)
            transforms.to_filter(side, taps, WIDTH, square, (side + 2) * sum_step, sum_step, WHOLE)
            transpose(row + c * _TAPS, _TAPS, taps, WIDTH, _TAPS, WIDTH)


def _words(*numbers: object) -> np.ndarray:
    return np.array(numbers, np.int64)


def _block(points: int, channels: int) -> int:
    """The number of tiles that `_correlate` takes at a time."""
    fitting = (_PIXEL_FLOATS // points - 2 * LINE) // channels
    wanted = max(_FEWEST_TILES, _CACHED_FLOATS // (points * channels))
    return min(wanted, fitting, _MOST_TILES) // ROWS * ROWS


def correlate(
    program: Program, out: np.ndarray, x: np.ndarray, filters: np.ndarray, is_flipped: bool,
    side: int, padding: Pair, bias: np.ndarray | None, relu: bool,
) -> None:  # fmt: skip
    """`filters` (F, C, 3, 3) may have any steps along F and C, and the others are contiguous."""
    count, height, width, all_filters = out.shape
    channels, points = x.shape[3], (side + 2) ** 2
    tiles, block = count * ceil_div(height, side) * ceil_div(width, side), _block(points, channels)
    geometry, shape = _words(side, height, width, *padding), _words(*x.shape[1:])
    step = (ceil_div(channels * TILE_COLUMNS, LINE) | 1) * LINE
    filter_step, channel_step = (stride // filters.itemsize for stride in filters.strides[:2])
    pieces = ceil_div(points * channels * all_filters, _MOST_FILTER_FLOATS)
    for start, stop in cuts(all_filters, pieces, TILE_COLUMNS):
        panels = ceil_div(stop - start, TILE_COLUMNS)
        weights = program.buffer(panels, points, step)
        source = filters[start:stop], stop - start, filter_step, channels, channel_step
        tasks, share = split(panels * channels, points * TILE_COLUMNS)
        program.call(_filter_points, tasks, share, weights, step, side, *source, is_flipped)
        # Cutting the filters makes a task transform its tiles once more, so tiles are cut first.
        wanted, _ = split(tiles * panels, points * channels)
        down = min(wanted, ceil_div(tiles, block))
        across = min(panels, ceil_div(min(wanted, 2 * threads.pool.threads), down))
        blocks = cuts(tiles, down, ROWS), cuts(stop - start, across, TILE_COLUMNS)
        ranges = _words(*itertools.product(*blocks))
        program.call(
            _correlate, len(ranges), ranges, block, geometry, out[..., start:stop], all_filters,
            x, shape, weights, step, out if bias is None else bias[start:stop], bias is not None,
            relu,
        )  # fmt: skip


def band_gradients(
    program: Program, out: np.ndarray, x: np.ndarray, gradient: np.ndarray,
    side: int, padding: Pair, bands: list[Pair],
) -> None:  # fmt: skip
    """The filters' gradient (bands, F, C, 3, 3) from each band of tiles."""
    sizes = out.shape[1:3]
    pieces = [ceil_div(size, _MOST_SHARE) for size in sizes]
    wanted = 2 * threads.pool.threads - 1
    for axis, size in enumerate(sizes):
        # A piece must hold a whole vector, even the last and on any CPU.
        enough = ceil_div(wanted, len(bands) * pieces[1 - axis])
        pieces[axis] = max(pieces[axis], min(enough, size // (2 * LANES)))
    shares = [cuts(size, count, LANES) for size, count in zip(sizes, pieces, strict=True)]
    table = [
        (number, *band, *filters, *channels)
        for (number, band), filters, channels in itertools.product(enumerate(bands), *shares)
    ]
    geometry = _words(side, *gradient.shape[1:3], *padding)
    operands = x, _words(*x.shape[1:]), gradient, _words(*gradient.shape[1:])
    program.call(_band_gradients, len(table), _words(*table), geometry, out, *operands)
