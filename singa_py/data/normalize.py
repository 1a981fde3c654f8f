"""The scaling of inputs, fitted on the training set: x becomes (x - shift) / scale."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from singa_py.data.sample import Sample, common_features, sampled
from singa_py.data.sparse import SparseRows
from singa_py.kernels.indexing.rows import power_sums
from singa_py.mapped import chunks

SATURATED = 2.0**20
"""Past this many times its bound, a soft clip gives the bound. Stopping there avoids overflow."""
_QUANTILE_CELLS = 1 << 22

Numbers = Callable[[np.ndarray], np.ndarray]
"""Gives rows of x with NaN in place of whatever is not a number from the data."""


class Scaling(NamedTuple):
    """Values for each column, channel or element, or one for all. Float32, unless x is float64."""

    shift: np.ndarray
    scale: np.ndarray
    by_last_axis: bool = False
    crop_to: int | None = None
    """The side of the square that is cut from an image after scaling."""
    soft_clip: float | None = None
    """The bound that scaled values approach."""

    def spread(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The shift and scale of every element of an example."""
        spread = np.tile if self.by_last_axis else np.repeat
        times = math.prod(shape) // len(self.shift)
        return spread(self.shift, times), spread(self.scale, times)

    def only_for(self, chosen: list[bool]) -> "Scaling":
        """A scaling of vectors that does not shift or scale the values that are not `chosen`."""
        shift, scale = self.spread((len(chosen),))
        return self._replace(
            shift=np.where(chosen, shift, np.float32(0)),
            scale=np.where(chosen, scale, np.float32(1)),
            by_last_axis=False,
        )

    def clipped(self, z: np.ndarray) -> np.ndarray:
        """Scaled values after the soft clip, as float32. Each step rounds alike on any CPU."""
        if bound := self.soft_clip:
            z = np.clip(z, -bound * SATURATED, bound * SATURATED)
            z = z / np.sqrt(1 + (z / bound) * (z / bound))
        return z.astype(np.float32, copy=False)


def by_channel(x: np.ndarray, by_last_axis: bool) -> np.ndarray:
    """A view whose second axis has the channels. A 2-D example counts as one channel."""
    if by_last_axis:
        return x.reshape(-1, x.shape[-1])
    return x[:, None] if x.ndim in (1, 3) else x


def channel_extremes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    others = (0, *range(2, x.ndim))
    low, high = x[:1].min(others), x[:1].max(others)
    for part in chunks(x):
        low, high = np.minimum(low, part.min(others)), np.maximum(high, part.max(others))
    return low, high


def largest_magnitudes(x: SparseRows) -> np.ndarray:
    """For each feature, with 1 for one that is always 0."""
    largest = np.zeros(x.width, np.float32)
    np.maximum.at(largest, x.features, abs(x.values))
    largest[largest == 0] = 1
    return largest


def fit(
    kind: Literal["standard", "robust", "unit", "none"],
    x: np.ndarray | SparseRows,
    by_last_axis: bool,
    numbers: Numbers = np.asarray,
) -> Scaling:
    """Fits along an example's first axis, or its last."""
    if kind in ("unit", "none"):
        return Scaling(
            np.zeros(1, np.float32), np.full(1, 255 if kind == "unit" else 1, np.float32)
        )
    if isinstance(x, SparseRows):
        return _uncentred(x, kind == "robust")
    x = by_channel(x, by_last_axis)
    shift, scale = _standard(x)
    if kind == "robust":
        rows = numbers(sampled(x, _QUANTILE_CELLS))
        medians, spreads = _robust(np.moveaxis(rows, 1, -1).reshape(-1, x.shape[1]))
        # A column that is constant in the sample may still vary in other rows.
        shift, scale = np.where(spreads > 0, (medians, spreads), (shift, scale))
    dtype = np.promote_types(x.dtype, np.float32)
    scale = np.minimum(scale, np.finfo(dtype).max).astype(dtype)
    # A constant column is only centred.
    return Scaling(shift.astype(dtype), np.where(scale > 0, scale, dtype.type(1)), by_last_axis)


def _standard(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation."""
    if x.dtype != np.float64:
        return _moments(x, lambda centres, square: power_sums(x, centres, square))
    # The kernel takes float32, which serves once a channel's range is moved to -1 to 1.
    low, high = channel_extremes(x)
    middle, half = low / 2 + high / 2, np.where(high > low, high - low, 2) / 2
    along = (-1, *[1] * (x.ndim - 2))

    def sums(centres: np.ndarray, square: bool) -> np.ndarray:
        parts = ((part - middle.reshape(along)) / half.reshape(along) for part in chunks(x))
        return np.vstack([power_sums(part.astype(np.float32), centres, square) for part in parts])

    means, deviations = _moments(x, sums)
    return middle + half * means, half * deviations


def _moments(
    x: np.ndarray, sums: Callable[[np.ndarray, bool], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    channels = x.shape[1]

    def mean(centres: np.ndarray, square: bool) -> np.ndarray:
        parts = sums(np.repeat(centres, x[0].size // channels), square)
        parts = parts.reshape(len(parts), channels, -1).swapaxes(0, 1)
        # fsum is exact, so the order of the terms does not matter.
        return np.array([math.fsum(own.ravel().tolist()) / (x.size // channels) for own in parts])

    means = mean(np.zeros(channels), square=False)
    return means, np.sqrt(mean(means, square=True))


def _robust(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median and interquartile range. NaN for a column with no two values."""
    sample = Sample(rows)
    medians, spreads = sample.quantile(0.5), sample.quantile(0.75) - sample.quantile(0.25)
    # Where most values are equal, the median distance of the others stands in.
    distances = abs(sample.values.T - medians)
    others = Sample(np.where(distances > 0, distances, np.nan)).quantile(0.5)
    return medians, np.where(spreads > 0, spreads, others)


def _uncentred(x: SparseRows, is_robust: bool) -> Scaling:
    """Divides each feature by its largest magnitude, or a common one by its upper quartile.

    Centring would fill in the zeros, and dividing by a rare feature's deviation would inflate it.
    """
    scale = largest_magnitudes(x)
    if is_robust:
        features, rows = common_features(x)
        scale[features] = Sample(abs(rows)).quantile(0.75)
    # Features that are only ever 0 or 1 can number millions, and need no scale of their own.
    scale = scale if (scale != 1).any() else np.ones(1, np.float32)
    return Scaling(np.zeros_like(scale), scale)
