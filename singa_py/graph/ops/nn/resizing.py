"""Upsampling and adaptive pooling, which bring the axes after the channels to a given size."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.graph.ops.nn.images import (
    Sizes,
    channels_first,
    channels_last,
    largest,
    largest_gradient,
    lengths_of,
    pair,
    per_axis,
    pool,
)
from singa_py.kernels.nn.pooling import adaptive_spans
from singa_py.kernels.nn.resampling import Blend, resample

_LINEAR_MODES = {1: "linear", 2: "bilinear"}


class Resizing(NamedTuple):
    """How one axis goes from `length` to `size`."""

    kind: str
    """One of "nearest", "linear", "aligned" (linear, with aligned corners) or "adaptive"."""
    length: int
    size: int
    ratio: float = 1.0
    """In upsampling, the distance between neighbouring results, counted in pixels of the input."""

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """For each position of the result, a row of its sources and a row of their weights."""
        kind, length, size, ratio = self
        positions = np.arange(size)[:, None]
        if size == length:
            return positions, np.ones((size, 1))
        if kind == "nearest":
            # PyTorch finds the source in float32, and ignores the ratio if the size doubles.
            ratio = 0.5 if size == 2 * length else ratio
            sources = (positions.astype(np.float32) * np.float32(ratio)).astype(np.int64)
            return sources.clip(max=length - 1), np.ones((size, 1))
        if kind in ("linear", "aligned"):
            places = positions * ratio if kind == "aligned" else (positions + 0.5) * ratio - 0.5
            lower, share = np.divmod(places.clip(0, length - 1), 1)
            sources = np.hstack([lower, lower + 1]).astype(np.int64)
            return sources.clip(max=length - 1), np.hstack([1 - share, share])
        starts, stops = np.hsplit(adaptive_spans(length, size), 2)
        taps = starts + np.arange((stops - starts).max())
        # A short window repeats its last pixel, with a weight of 0.
        return np.minimum(taps, stops - 1), (taps < stops) / (stops - starts)


@functools.lru_cache(maxsize=256)
def _blends(axis: Resizing) -> tuple[Blend, Blend]:
    """For the value, and for the gradient."""
    blend = Blend.of(*axis.entries(), axis.length)
    return blend, blend.transposed()


@dataclass(frozen=True)
class _Resize(Op):
    name: str
    axes: tuple[Resizing, ...]

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((inputs[0].shape[0], *(axis.size for axis in self.axes)), inputs[0].batch)


class _Resample(_Resize):
    def _resampled(self, program: Program, x: np.ndarray, backward: bool) -> np.ndarray:
        down, across = (Resizing("nearest", 1, 1), *self.axes)[-2:]
        blends = _blends(down)[backward], _blends(across)[backward]
        return channels_first(resample(program, channels_last(program, x), *blends), x)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self._resampled(program, inputs[0], backward=False))

    def backward(self, back: Backward) -> Gradients:
        return [self._resampled(back.program, back.gradient, backward=True)]


class _AdaptiveMaxPool(_Resize):
    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return largest(program, inputs[0], pair([axis.size for axis in self.axes]), None)

    def backward(self, back: Backward) -> Gradients:
        return [largest_gradient(back, None)]


def upsample(
    x: Expression,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Expression:
    """Resize examples of (channels, length) or (channels, height, width), up or down.

    Give the new `size`, or a `scale_factor` whose product with the old one is rounded down.
    The mode "linear", which for two axes is "bilinear", takes pixels as squares whose outer edges
    stay in place, or with `align_corners` as points of which the first and the last stay.
    """
    dim = dim_of(x)
    lengths, axes = dim.shape[1:], len(dim.shape) - 1
    if axes not in (1, 2):
        shapes = "(channels, length) or (channels, height, width)"
        raise ValueError(f"upsample of {dim}: it needs examples of {shapes}")
    if mode not in ("nearest", linear := _LINEAR_MODES[axes]):
        raise ValueError(
            f"upsample of {dim}: the mode must be 'nearest' or {linear!r}, not {mode!r}"
        )
    if align_corners and mode == "nearest":
        raise ValueError(f"upsample of {dim}: align_corners needs the mode {linear!r}")
    if size is not None and scale_factor is None:
        sizes = per_axis("upsample", "size", size, axes)
        ratios = [length / n for length, n in zip(lengths, sizes, strict=True)]
    elif scale_factor is not None and size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * axes
        scaled = [length * factor for length, factor in zip(lengths, factors, strict=False)]
        if len(factors) != axes or not all(1 <= n < 2**31 for n in scaled):
            raise ValueError(
                f"upsample of {dim}: the scale_factor must be one number or {axes}, and give "
                f"sizes from 1 to 2^31, not {scale_factor}"
            )
        sizes, ratios = tuple(map(math.floor, scaled)), [1 / factor for factor in factors]
    else:
        raise ValueError("upsample needs either a size or a scale_factor")
    kind = mode if mode == "nearest" else "linear"
    if align_corners:
        kind = "aligned"
        ratios = [(length - 1) / max(1, n - 1) for length, n in zip(lengths, sizes, strict=True)]
    resizings = tuple(map(Resizing, [kind] * axes, lengths, sizes, ratios))
    return apply(_Resample("upsample", resizings), x)


def adaptive_pool(kind: str, axes: int, x: Expression, size: Sizes) -> Expression:
    """`kind` is "max" or "avg"."""
    name = f"adaptive_{kind}_pool{axes}d"
    lengths, sizes = lengths_of(name, x, axes), per_axis(name, "size", size, axes)
    if any(length % n for length, n in zip(lengths, sizes, strict=True)):
        op = _Resample if kind == "avg" else _AdaptiveMaxPool
        return apply(op(name, tuple(map(Resizing, ["adaptive"] * axes, lengths, sizes))), x)
    kernel = [length // n for length, n in zip(lengths, sizes, strict=True)]
    return pool(kind, axes, x, kernel, kernel, 0)


def adaptive_avg_pool1d(x: Expression, size: Sizes) -> Expression:
    """`adaptive_avg_pool2d` for examples of (channels, length)."""
    return adaptive_pool("avg", 1, x, size)


def adaptive_avg_pool2d(x: Expression, size: Sizes) -> Expression:
    """The means of `size` windows along each axis. Of n pixels, window i has those from
    floor(i n / size) up to ceil((i + 1) n / size)."""
    return adaptive_pool("avg", 2, x, size)


def adaptive_max_pool1d(x: Expression, size: Sizes) -> Expression:
    """`adaptive_max_pool2d` for examples of (channels, length)."""
    return adaptive_pool("max", 1, x, size)


def adaptive_max_pool2d(x: Expression, size: Sizes) -> Expression:
    """The largest value in each window of `adaptive_avg_pool2d`."""
    return adaptive_pool("max", 2, x, size)
