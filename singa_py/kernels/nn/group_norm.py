"""Normalising groups of channels in each example of an array (examples, positions, channels).

A channel's values are added in order, in blocks of 64 positions. The blocks' sums then add in
float64, by channel and then by block.
"""

import numpy as np

from singa_py.kernels.lang import LANES, WIDTH, Floats, inline
from singa_py.kernels.lang.simd import (
    double,
    fma,
    load,
    load_lanes,
    prefetch,
    splat,
    splat_lanes,
    sqrt,
    store,
)
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split, threads

_BLOCK = 64
_FLOATS_PER_THREAD = 1 << 16  # of a piece


@inline
def _rows_of(block: int, positions: int) -> tuple[int, int, int]:
    """A block's example, its first row among those of all examples, and the row after its last."""
    per_example = (positions + _BLOCK - 1) // _BLOCK
    example = block // per_example
    first = example * positions + block % per_example * _BLOCK
    return example, first, min(first + _BLOCK, (example + 1) * positions)


@inline
def _ahead(first: int, stop: int, row: int, j: int, channels: int) -> int:
    """The place to prefetch. A block is read by columns, but fetches the next in memory's order."""
    return stop * channels + j * (stop - first) + (row - first) * LANES


@Kernel
def _block_moments(
    task: int, share: int, blocks: int, positions: int, channels: int,
    sums: Floats, squares: Floats, x: Floats,
) -> None:  # fmt: skip
    """The sums are of deviations from the block's first row, so a large mean does no harm."""
    for block in range(task * share, min(blocks, (task + 1) * share)):
        _, first, stop = _rows_of(block, positions)
        for j in range(0, channels, LANES):
            count, total, square = channels - j, splat_lanes(0.0), splat_lanes(0.0)
            origin = load_lanes(x + (first * channels + j), count)
            for row in range(first, stop):
                prefetch(x + _ahead(first, stop, row, j, channels))
                deviation = load_lanes(x + (row * channels + j), count) - origin
                total, square = total + deviation, fma(deviation, deviation, square)
            store(sums + (block * channels + j), total, count)
            store(squares + (block * channels + j), square, count)


@Kernel
def _statistics(
    task: int, share: int, groups: int, size: int, positions: int, channels: int,
    mean: Floats, scale: Floats, gain: Floats,
    sums: Floats, squares: Floats, x: Floats, weight: Floats, eps: float,
) -> None:  # fmt: skip
    blocks, count = (positions + _BLOCK - 1) // _BLOCK, size * positions
    for group in range(task * share, min(groups, (task + 1) * share)):
        example, first = group * size // channels, group * size % channels
        values = x + example * positions * channels
        origin, total, square = double(values[first]), 0.0, 0.0
        for channel in range(first, first + size):
            for block in range(blocks):
                place = (example * blocks + block) * channels + channel
                shift = double(values[block * _BLOCK * channels + channel]) - origin
                own = double(sums[place])
                moved = own + shift * min(_BLOCK, positions - block * _BLOCK)
                total += moved
                square += double(squares[place]) + shift * (own + moved)
        offset = total / count
        variance = square / count - offset * offset
        its_mean = splat(np.float32(origin + offset))
        its_scale = 1.0 / sqrt(splat(np.float32(0.0 if variance < 0 else variance)) + eps)
        for j in range(0, size, WIDTH):
            place = group * size + j
            store(mean + place, its_mean, size - j)
            store(scale + place, its_scale, size - j)
            store(gain + place, its_scale * load(weight + (first + j), size - j), size - j)


@Kernel
def _normalise(
    task: int, share: int, blocks: int, positions: int, channels: int,
    out: Floats, x: Floats, mean: Floats, gain: Floats, bias: Floats,
) -> None:  # fmt: skip
    for block in range(task * share, min(blocks, (task + 1) * share)):
        example, first, stop = _rows_of(block, positions)
        for row in range(first, stop):
            for j in range(0, channels, LANES):
                place, own, count = row * channels + j, example * channels + j, channels - j
                centred = load_lanes(x + place, count) - load_lanes(mean + own, count)
                value = fma(centred, load_lanes(gain + own, count), load_lanes(bias + j, count))
                store(out + place, value, count)


@Kernel
def _block_gradients(
    task: int, share: int, blocks: int, positions: int, channels: int,
    sums: Floats, products: Floats, gradient: Floats, x: Floats, mean: Floats,
) -> None:  # fmt: skip
    for block in range(task * share, min(blocks, (task + 1) * share)):
        example, first, stop = _rows_of(block, positions)
        for j in range(0, channels, LANES):
            count, total, product = channels - j, splat_lanes(0.0), splat_lanes(0.0)
            centre = load_lanes(mean + (example * channels + j), count)
            for row in range(first, stop):
                ahead = _ahead(first, stop, row, j, channels)
                prefetch(gradient + ahead)
                prefetch(x + ahead)
                value = load_lanes(gradient + (row * channels + j), count)
                centred = load_lanes(x + (row * channels + j), count) - centre
                total, product = total + value, fma(value, centred, product)
            store(sums + (block * channels + j), total, count)
            store(products + (block * channels + j), product, count)


@Kernel
def _group_gradients(
    task: int, share: int, groups: int, size: int, positions: int, channels: int,
    of_weight: Floats, of_bias: Floats, slope: Floats, offset: Floats,
    sums: Floats, products: Floats, scale: Floats, gain: Floats,
) -> None:  # fmt: skip
    blocks, count = (positions + _BLOCK - 1) // _BLOCK, size * positions
    for group in range(task * share, min(groups, (task + 1) * share)):
        example, first = group * size // channels, group * size % channels
        its_scale = double(scale[group * size])
        through_mean, through_variance = 0.0, 0.0
        for channel in range(first, first + size):
            total, product, own = 0.0, 0.0, example * channels + channel
            for block in range(example * blocks, (example + 1) * blocks):
                total += double(sums[block * channels + channel])
                product += double(products[block * channels + channel])
            of_weight[own], of_bias[own] = product * its_scale, total
            through_mean += double(gain[own]) * total
            through_variance += double(gain[own]) * product
        its_slope, its_offset = (
            through_variance * its_scale * its_scale / count,
            through_mean / count,
        )
        for own in range(group * size, (group + 1) * size):
            slope[own], offset[own] = -its_slope, -its_offset


@Kernel
def _input_gradient(
    task: int, share: int, blocks: int, positions: int, channels: int,
    out: Floats, gradient: Floats, x: Floats,
    mean: Floats, gain: Floats, slope: Floats, offset: Floats,
) -> None:  # fmt: skip
    for block in range(task * share, min(blocks, (task + 1) * share)):
        example, first, stop = _rows_of(block, positions)
        for row in range(first, stop):
            for j in range(0, channels, LANES):
                place, own, count = row * channels + j, example * channels + j, channels - j
                centred = load_lanes(x + place, count) - load_lanes(mean + own, count)
                value = fma(
                    centred, load_lanes(slope + own, count), load_lanes(offset + own, count)
                )
                value = fma(
                    load_lanes(gradient + place, count), load_lanes(gain + own, count), value
                )
                store(out + place, value, count)


def _for_blocks(
    program: Program, kernel: Kernel, shape: tuple[int, ...], *arrays: np.ndarray
) -> None:
    examples, positions, channels = shape
    blocks = examples * ceil_div(positions, _BLOCK)
    tasks, share = split(blocks, 2 * min(positions, _BLOCK) * channels)
    program.call(kernel, tasks, share, blocks, positions, channels, *arrays)


def _for_groups(
    program: Program,
    kernel: Kernel,
    shape: tuple[int, ...],
    groups: int,
    *others: np.ndarray | float,
) -> None:
    examples, positions, channels = shape
    size = channels // groups
    tasks, share = split(examples * groups, LANES * size * ceil_div(positions, _BLOCK))
    program.call(kernel, tasks, share, examples * groups, size, positions, channels, *others)


def _pieces(x: np.ndarray) -> list[slice]:
    """A few examples at a time, so that the second pass over them finds them in the cache."""
    size = threads.pool.threads * ceil_div(_FLOATS_PER_THREAD, x[0].size)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _block_buffers(program: Program, x: np.ndarray) -> list[np.ndarray]:
    return list(program.buffer(2, len(x), ceil_div(x.shape[1], _BLOCK), x.shape[2]))


def normalise_groups(
    program: Program, x: np.ndarray, groups: int, weight: np.ndarray, bias: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """fma(x - mean, gain, bias), and the statistics (3, examples, channels).

    Those are the mean, the scale 1 / sqrt(variance + eps), and the gain, scale * weight.
    """
    fits = weight.shape == bias.shape == x.shape[2:] and len(weight) % groups == 0
    require(fits and contiguous(x, weight, bias), "group_norm", x, weight, bias)
    out, statistics = program.buffer(*x.shape), program.buffer(3, len(x), len(bias))
    for piece in _pieces(x):
        own, (mean, scale, gain) = x[piece], statistics[:, piece]
        parts = _block_buffers(program, own)
        _for_blocks(program, _block_moments, own.shape, *parts, own)
        given = *parts, own, weight
        _for_groups(program, _statistics, own.shape, groups, mean, scale, gain, *given, eps)
        _for_blocks(program, _normalise, own.shape, out[piece], own, mean, gain, bias)
    return out, statistics


def group_gradients(
    program: Program,
    gradient: np.ndarray,
    x: np.ndarray,
    groups: int,
    statistics: np.ndarray,
    wants_input: bool,
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The gradient of `x` if it is wanted, and each example's gradients of weight and bias."""
    require(gradient.shape == x.shape and contiguous(gradient, x), "group_norm", gradient, x)
    out = program.buffer(*x.shape) if wants_input else None
    of_weight, of_bias = program.buffer(2, len(x), x.shape[2])
    for piece in _pieces(x):
        own, (mean, scale, gain) = x[piece], statistics[:, piece]
        parts, (slope, offset) = _block_buffers(program, own), program.buffer(2, *mean.shape)
        _for_blocks(program, _block_gradients, own.shape, *parts, gradient[piece], own, mean)
        results = of_weight[piece], of_bias[piece], slope, offset
        _for_groups(program, _group_gradients, own.shape, groups, *results, *parts, scale, gain)
        if out is not None:
            given = gradient[piece], own, mean, gain, slope, offset
            _for_blocks(program, _input_gradient, own.shape, out[piece], *given)
    return out, of_weight, of_bias
