"""Winograd's convolution on a CPU, a block of tiles at a time.

The points of an image are over twice its size, and those of a filter three or four times. So a task
transforms a part of each, multiplies them and transforms the result back, all in its own scratch,
which stays in the cache. Meanwhile it prefetches what it will transform next.
"""

import functools
import itertools

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.functions import relu
from singa_py.kernels.lang.simd import load, prefetch, splat, stack_floats, store
from singa_py.kernels.lang.target import LINE, TILE_COLUMNS, TILE_ROWS
from singa_py.kernels.matmul import tile as registers
from singa_py.kernels.matmul.packing import spaced
from singa_py.kernels.matmul.tasks import Cuts, cuts
from singa_py.kernels.matmul.tile import NARROW_ROWS
from singa_py.kernels.nn.convolutions import winograd_transforms as transforms
from singa_py.kernels.nn.convolutions.winograd_transforms import MOST_POINTS, SQUARE_FLOATS, WHOLE
from singa_py.kernels.nn.windows import Pair
from singa_py.kernels.pointwise.copies import transpose
from singa_py.kernels.runtime import Kernel, Program, ceil_div, split, subroutine, threads

_TAPS = 9
_MOST_TILES = 48  # in a block
_MOST_SHARE = 64  # of the channels or the filters, in a block
_FEW_TILES = 24  # in a block whose filters' points need not be made again
_MOST_KEPT_FLOATS = 1 << 20  # more points of the filters are quicker to make again than to fetch

# A task's scratch. Together they must fit a thread's stack, which may be only 2 MiB.
_SHARE_COLUMNS = ceil_div(_MOST_SHARE, TILE_COLUMNS) * TILE_COLUMNS
_PIXEL_FLOATS = MOST_POINTS * (_MOST_TILES * _SHARE_COLUMNS + 2 * LINE)
_FILTER_FLOATS = MOST_POINTS * (_MOST_SHARE * TILE_COLUMNS + 2 * LINE)
_SUM_FLOATS = MOST_POINTS * ((_MOST_SHARE + NARROW_ROWS) * _SHARE_COLUMNS + 2 * LINE)
_GRADIENT_TILES = 32
_FACTOR_FLOATS = MOST_POINTS * (_GRADIENT_TILES * _SHARE_COLUMNS + 2 * LINE)


_spaced_inline = inline(spaced)


@inline
def _panel_width(columns: int) -> int:
    return TILE_COLUMNS if columns > WIDTH else WIDTH


@subroutine
def _multiply(
    out: Floats, resume: int, a: Floats, a_rows: Ints, a_columns: Ints, panel: Floats,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """A product in rows of `_panel_width(columns)` floats. Its last register tile may overhang."""
    i, width = 0, _panel_width(columns)
    while i < rows:
        left = a, a_rows + i, a_columns
        operands = out + i * width, resume != 0, *left, panel, TILE_COLUMNS, depth
        height = registers.tile_height(rows - i) if width > WIDTH else NARROW_ROWS
        if width == WIDTH:
            registers.multiply_narrow_tile(*operands)
        elif height == TILE_ROWS:
            registers.multiply_tile(*operands)
        else:
            registers.multiply_short_tile(*operands)
        i += height


@inline
def _first_pixel(x: Floats, shape: Ints, corner: Ints) -> Floats:
    """`shape` is an image's (H, W, C), and `corner` an image, a row and a column."""
    return x + ((corner[0] * shape[0] + corner[1]) * shape[1] + corner[2]) * shape[2]


@inline
def _prefetch_runs(x: Floats, step: int, start: int, stop: int, length: int) -> None:
    for run in range(start, stop):
        for i in range(0, length, LINE):
            prefetch(x + (run * step + i))


@subroutine
def _prefetch_tiles(
    x: Floats, shape: Ints, channels: int, corners: Ints, count: int, side: int, point: int
) -> None:
    """Prefetch the share of `count` tiles that goes with the product at one `point`."""
    points = (side + 2) ** 2
    for tile in range(point * count // points, (point + 1) * count // points):
        square = _first_pixel(x, shape, corners + 3 * tile)
        for i in range(side):
            _prefetch_runs(square + i * shape[1] * shape[2], shape[2], 0, side, channels)


@inline
def _past_overlap(x: Floats, shape: Ints) -> Floats:
    """Two rows and columns on, as earlier tiles have read those of a square of pixels."""
    return x + 2 * (shape[1] + 1) * shape[2]


@subroutine
def _tiles_to_points(
    out: Floats, point_step: int, tile_step: int, panel_step: int, side: int,
    x: Floats, shape: Ints, channels: int, corners: Ints, count: int, is_gradient: int,
) -> None:  # fmt: skip
    """Transform the first `channels` of `count` squares of `x`.

    The last vector overlaps its neighbour in `x`. It does so in `out` too, unless a `panel_step`
    asks for panels of TILE_COLUMNS.
    """
    steps, out_steps = (shape[1] * shape[2], shape[2]), ((side + 2) * point_step, point_step)
    for tile in range(count):
        corner = corners + 3 * tile
        square = _first_pixel(x, shape, corner)
        inside = -corner[1], shape[0] - corner[1], -corner[2], shape[1] - corner[2]
        for start in range(0, channels, WIDTH):
            c = min(start, channels - WIDTH)
            place = start // TILE_COLUMNS * panel_step + start % TILE_COLUMNS if panel_step else c
            points = out + (tile * tile_step + place)
            if is_gradient:
                transforms.of_gradient(side, points, out_steps, square + c, steps, inside)
            else:
                transforms.of_pixels(side, points, out_steps, square + c, steps, inside)


@subroutine
def _filters_to_points(
    out: Floats, point_step: int, side: int, x: Floats, layout: Ints, filters: int, channels: int
) -> None:
    """A panel (point, channel, filter) of the first `filters` and `channels` of `x`.

    `layout` is the steps between filters and between channels, and whether taps are flipped.
    """
    taps, filter_step, channel_step = stack_floats(SQUARE_FLOATS), layout[0], layout[1]
    first_tap, tap_step = (taps + (_TAPS - 1) * WIDTH, -WIDTH) if layout[2] else (taps, WIDTH)
    steps, out_steps = (3 * tap_step, tap_step), ((side + 2) * point_step, point_step)
    for c in range(channels):
        for f in range(0, _panel_width(filters), WIDTH):
            count = min(WIDTH, filters - f)
            # Spare lanes are zeroed, as leftovers could be subnormal and slow.
            for tap in range(_TAPS if count < WIDTH else 0):
                store(taps + tap * WIDTH, splat(0.0), WIDTH)
            source = x + (f * filter_step + c * channel_step)
            transpose(taps, WIDTH, source, filter_step, count, _TAPS)
            points = out + (c * TILE_COLUMNS + f)
            transforms.of_filter(side, points, out_steps, first_tap, steps, WHOLE)


@inline
def _prefetch_filters(x: Floats, layout: Ints, channels: int, point: int, points: int) -> None:
    """Prefetch the share of a panel's taps that goes with the product at one `point`."""
    runs, step, length = TILE_COLUMNS, layout[0], channels * _TAPS
    if layout[0] < layout[1]:
        runs, step, length = channels, layout[1], TILE_COLUMNS * _TAPS
    _prefetch_runs(x, step, point * runs // points, (point + 1) * runs // points, length + LINE)


@subroutine
def _points_to_tiles(
    out: Floats, shape: Ints, filters: int, corners: Ints, count: int, side: int,
    products: Floats, point_step: int, bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    outputs, down, across = stack_floats(SQUARE_FLOATS), shape[1] * shape[2], shape[2]
    steps = (side + 2) * point_step, point_step
    for tile in range(count):
        corner, points = corners + 3 * tile, products + tile * _panel_width(filters)
        square = _first_pixel(out, shape, corner)
        rows, columns = min(side, shape[0] - corner[1]), min(side, shape[1] - corner[2])
        is_plain = rows == columns == side and not has_bias and not has_relu
        for f in range(0, filters, WIDTH):
            if is_plain and f + WIDTH <= filters:
                transforms.to_outputs(side, square + f, (down, across), points + f, steps, WHOLE)
                continue
            transforms.to_outputs(side, outputs, (side * WIDTH, WIDTH), points + f, steps, WHOLE)
            term = load(bias + f, filters - f) if has_bias else splat(-0.0)  # x + -0 is x
            for i in range(rows):
                for j in range(columns):
                    value = load(outputs + (i * side + j) * WIDTH, WIDTH) + term
                    pixel = square + (i * down + j * across + f)
                    store(pixel, relu(value) if has_relu else value, filters - f)


@Kernel
def _filter_points(
    panel: int, out: Floats, point_step: int, side: int, x: Floats, layout: Ints,
    filters: int, channels: int,
) -> None:  # fmt: skip
    first, points = panel * TILE_COLUMNS, out + panel * (side + 2) ** 2 * point_step
    count = min(TILE_COLUMNS, filters - first)
    _filters_to_points(points, point_step, side, x + first * layout[0], layout, count, channels)


@Kernel
def _correlate(
    task: int, table: Ints, side: int, block: int, left_rows: Ints, left_columns: Ints,
    shares: int, edges: Ints, out: Floats, out_shape: Ints, out_corners: Ints,
    x: Floats, x_shape: Ints, x_corners: Ints, weights: Floats, layout: Ints, kept_step: int,
    bias: Floats, has_bias: int, has_relu: int,
) -> None:  # fmt: skip
    """A task has a range of tiles and one of filters. It takes `block` tiles at a time.

    The `edges` cut the channels into `shares`. `weights` are the filters' points, which lie
    `kept_step` apart, or their taps if that is 0.
    """
    pixels, sums = stack_floats(_PIXEL_FLOATS), stack_floats(_SUM_FLOATS)
    made, own, points = stack_floats(_FILTER_FLOATS), table + 4 * task, (side + 2) ** 2
    first, stop, first_filter, stop_filter = own[0], own[1], own[2], own[3]
    pixel_step = _spaced_inline(block * left_rows[1])
    sum_step = _spaced_inline((block + NARROW_ROWS) * TILE_COLUMNS)
    weight_step = kept_step or _spaced_inline(_MOST_SHARE * TILE_COLUMNS)
    while first < stop:
        count, following = min(block, stop - first), min(block, stop - first - block)
        # A short block takes the last rows, as an overhanging register tile repeats the last one.
        rows = left_rows + (block - count)
        for share in range(shares):
            c, depth, is_last = edges[share], edges[share + 1] - edges[share], share == shares - 1
            squares = x + c, x_shape, depth, x_corners + 3 * first, count
            _tiles_to_points(pixels + rows[0], pixel_step, left_rows[1], 0, side, *squares, 0)
            for f in range(first_filter, stop_filter, TILE_COLUMNS):
                filters, total = min(TILE_COLUMNS, stop_filter - f), sums
                if shares > 1:
                    total = sums + (f - first_filter) // TILE_COLUMNS * points * sum_step
                tiles = out + f, out_shape, filters, out_corners + 3 * first, count, side
                if kept_step:
                    panel = weights + (f // TILE_COLUMNS * points * kept_step + c * TILE_COLUMNS)
                    taps = weights
                else:
                    panel, taps = made, weights + (f * layout[0] + c * layout[1])
                    _filters_to_points(made, weight_step, side, taps, layout, filters, depth)
                for point in range(points):
                    if not kept_step:
                        later = taps + TILE_COLUMNS * layout[0]
                        _prefetch_filters(later, layout, depth, point, points)
                    if is_last:
                        _prefetch_tiles(*tiles, point)
                    if f == first_filter and following > 0:
                        later = _past_overlap(x + c, x_shape)
                        corners = x_corners + 3 * (first + block)
                        _prefetch_tiles(later, x_shape, depth, corners, following, side, point)
                    _multiply(
                        total + point * sum_step, share, pixels + point * pixel_step, rows,
                        left_columns, panel + point * weight_step, count, filters, depth,
                    )  # fmt: skip
                if is_last:
                    _points_to_tiles(*tiles, total, sum_step, bias + f, has_bias, has_relu)
        first += count


@Kernel
def _band_gradients(
    task: int, table: Ints, side: int, block: int, left_rows: Ints, left_columns: Ints,
    out: Floats, x: Floats, x_shape: Ints, x_corners: Ints,
    gradient: Floats, gradient_shape: Ints, gradient_corners: Ints,
) -> None:  # fmt: skip
    """A task has a band's number and tiles, a range of filters and one of channels."""
    sums, taps = stack_floats(_SUM_FLOATS), stack_floats(SQUARE_FLOATS)
    pixels, slopes = stack_floats(_FACTOR_FLOATS), stack_floats(_FACTOR_FLOATS)
    own, points = table + 7 * task, (side + 2) ** 2
    first, stop, filters, channels = own[1], own[2], own[4] - own[3], own[6] - own[5]
    x, gradient, most_filters = x + own[5], gradient + own[3], left_columns[1]
    tall, wide = filters + NARROW_ROWS, (channels + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    pixel_step, slope_step = _spaced_inline(block * wide), _spaced_inline(block * most_filters)
    sum_step, rows = _spaced_inline(tall * wide), left_rows + (most_filters - filters)
    while first < stop:
        count, following = min(block, stop - first), max(0, min(block, stop - first - block))
        squares = x, x_shape, channels, x_corners + 3 * first, count
        _tiles_to_points(pixels, pixel_step, TILE_COLUMNS, block * TILE_COLUMNS, side, *squares, 0)
        squares = gradient, gradient_shape, filters, gradient_corners + 3 * first, count
        _tiles_to_points(slopes + rows[0], slope_step, most_filters, 0, side, *squares, 1)
        for point in range(points):
            later, share = 3 * (first + count), (following, side, point)
            _prefetch_tiles(_past_overlap(x, x_shape), x_shape, channels, x_corners + later, *share)
            _prefetch_tiles(gradient, gradient_shape, filters, gradient_corners + later, *share)
            for c in range(0, channels, TILE_COLUMNS):
                _multiply(
                    sums + (point * sum_step + c * tall), first - own[1],
                    slopes + point * slope_step, rows, left_columns,
                    pixels + (point * pixel_step + c * block), filters, channels - c, count,
                )  # fmt: skip
        first += count
    steps = (side + 2) * sum_step, sum_step
    for f in range(filters):
        row = out + ((own[0] * gradient_shape[2] + own[3] + f) * x_shape[2] + own[5]) * _TAPS
        for c in range(0, channels, WIDTH):
            panel = c - c % TILE_COLUMNS
            square = sums + (panel * tall + f * _panel_width(channels - panel) + c - panel)
            transforms.to_filter(side, taps, (3 * WIDTH, WIDTH), square, steps, WHOLE)
            transpose(row + min(c, channels - WIDTH) * _TAPS, _TAPS, taps, WIDTH, _TAPS, WIDTH)


def _words(*numbers: object) -> np.ndarray:
    return np.array(numbers, np.int64)


@functools.lru_cache(maxsize=256)
def _corners(outputs: tuple[int, ...], side: int, padding: Pair) -> np.ndarray:
    """The image, row and column at which each tile's square begins."""
    (count, height, width), (top, left) = outputs, padding
    axes = range(count), range(-top, height - top, side), range(-left, width - left, side)
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1, dtype=np.int64).reshape(-1, 3)


def _tiled(
    x: np.ndarray, outputs: np.ndarray, side: int, padding: Pair = (0, 0)
) -> tuple[np.ndarray, ...]:
    """`x`, an image's shape, and the corners of the squares under the tiles of `outputs`."""
    return x, _words(*x.shape[1:]), _corners(outputs.shape[:3], side, padding)


def _offsets(rows: int, row_step: int, columns: int, column_step: int) -> tuple[np.ndarray, ...]:
    """Of the rows and columns of a left operand. The last row repeats, for an overhanging tile."""
    repeating = np.arange(rows + NARROW_ROWS, dtype=np.int64).clip(max=rows - 1)
    return repeating * row_step, np.arange(columns, dtype=np.int64) * column_step


def _shares(size: int, wanted: int = 1) -> Cuts:
    """Cut the channels or filters into shares that fit the scratch, and hold a whole vector."""
    return cuts(size, max(ceil_div(size, _MOST_SHARE), min(wanted, size // (2 * LANES))), LANES)


def _longest(shares: Cuts) -> int:
    return max(stop - start for start, stop in shares)


def correlate(
    program: Program, out: np.ndarray, x: np.ndarray, filters: np.ndarray, is_flipped: bool,
    side: int, padding: Pair, bias: np.ndarray | None, relu: bool,
) -> None:  # fmt: skip
    """`filters` (F, C, 3, 3) may have any steps along F and C, and the others are contiguous."""
    (count, channels), points = filters.shape[:2], (side + 2) ** 2
    squares, shares = _tiled(x, out, side, padding), _shares(channels)
    tiles, panels = len(squares[2]), ceil_div(count, TILE_COLUMNS)
    layout = _words(*(stride // filters.itemsize for stride in filters.strides[:2]), is_flipped)
    weights, kept_step = filters, 0
    block = 2 * ceil_div(tiles, 2 * ceil_div(tiles, _MOST_TILES))
    if tiles > _MOST_TILES and points * channels * count <= _MOST_KEPT_FLOATS:
        block, kept_step = _FEW_TILES, spaced(channels * TILE_COLUMNS)
        weights = program.buffer(panels, points, kept_step)
        source = filters, layout, count, channels
        program.call(_filter_points, panels, weights, kept_step, side, *source)
    # Cutting the filters makes a task transform its tiles once more, so tiles are cut first.
    wanted, _ = split(tiles * panels, points * channels)
    down, across = min(wanted, ceil_div(tiles, block)), 1
    if len(shares) > 1:  # each panel then keeps its unfinished sums
        sum_floats = points * spaced((block + NARROW_ROWS) * TILE_COLUMNS)
        across = ceil_div(panels, _SUM_FLOATS // sum_floats)
    while across < panels and down * across % min(wanted, threads.pool.threads) and down < wanted:
        across += 1
    table = _words(*itertools.product(cuts(tiles, down, 2), cuts(count, across, TILE_COLUMNS)))
    depth, edges = _longest(shares), _words(*(start for start, _ in shares), channels)
    program.call(
        _correlate, len(table), table, side, block, *_offsets(block, depth, depth, 1),
        len(shares), edges, *_tiled(out, out, side), *squares, weights, layout, kept_step,
        out if bias is None else bias, bias is not None, relu,
    )  # fmt: skip


def band_gradients(
    program: Program, out: np.ndarray, x: np.ndarray, gradient: np.ndarray,
    side: int, padding: Pair, bands: list[Pair],
) -> None:  # fmt: skip
    """The filters' gradient (bands, F, C, 3, 3) from each band of tiles."""
    wanted = ceil_div(2 * threads.pool.threads - 1, len(bands))
    of_filters = _shares(out.shape[1], ceil_div(wanted, len(_shares(out.shape[2]))))
    of_channels = _shares(out.shape[2], ceil_div(wanted, len(of_filters)))
    tasks = itertools.product(enumerate(bands), of_filters, of_channels)
    table = [(number, *band, *filters, *channels) for (number, band), filters, channels in tasks]
    rows = _longest(of_filters)
    program.call(
        _band_gradients, len(table), _words(*table), side, _GRADIENT_TILES,
        *_offsets(rows, 1, _GRADIENT_TILES, rows), out,
        *_tiled(x, gradient, side, padding), *_tiled(gradient, gradient, side),
    )  # fmt: skip
