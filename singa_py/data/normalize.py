"""The scaling of inputs, fitted on the training set: x becomes (x - shift) / scale."""

import math
from typing import Literal, NamedTuple

import numpy as np

from singa_py.data.sparse import SparseRows
from singa_py.kernels.indexing.rows import power_sums


class Scaling(NamedTuple):
    """Float32 values for each column, channel or element, or one for all."""

    shift: np.ndarray
    scale: np.ndarray
    by_last_axis: bool = False
    crop_to: int | None = None
    """The side of the square that is cut from an image after scaling."""

    def spread(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The shift and scale of every element of an example."""
        spread = np.tile if self.by_last_axis else np.repeat
        times = math.prod(shape) // len(self.shift)
        return spread(self.shift, times), spread(self.scale, times)

    def only_for(self, chosen: list[bool]) -> "Scaling":
        """A scaling of vectors that leaves the values that are not `chosen` unchanged."""
        shift, scale = self.spread((len(chosen),))
        return Scaling(
            np.where(chosen, shift, np.float32(0)), np.where(chosen, scale, np.float32(1))
        )


def _channel_means(x: np.ndarray, centres: list[float], square: bool) -> list[float]:
    channels = len(centres)
    sums = power_sums(x, np.repeat(centres, x[0].size // channels), square)
    by_channel = sums.reshape(len(sums), channels, -1).swapaxes(0, 1)
    # fsum is exact, so the order of the terms does not matter.
    return [math.fsum(parts.ravel().tolist()) / (x.size // channels) for parts in by_channel]


def _by_largest(x: SparseRows) -> Scaling:
    """Divides each feature by its largest magnitude.

    Centring would fill in the zeros, and dividing by a rare feature's deviation would inflate it.
    """
    largest = np.zeros(x.width, np.float32)
    np.maximum.at(largest, x.features, abs(x.values))
    largest[largest == 0] = 1
    # Features that are only ever 0 or 1 can number millions, and need no scale of their own.
    scale = largest if (largest != 1).any() else np.ones(1, np.float32)
    return Scaling(np.zeros_like(scale), scale)


def fit(
    kind: Literal["standard", "unit", "none"], x: np.ndarray | SparseRows, by_last_axis: bool
) -> Scaling:
    """Fits along an example's first axis, or its last. A 2-D example counts as one channel."""
    if kind != "standard":
        return Scaling(
            np.zeros(1, np.float32), np.full(1, 255 if kind == "unit" else 1, np.float32)
        )
    if isinstance(x, SparseRows):
        return _by_largest(x)
    if by_last_axis or x.ndim in (1, 3):
        x = x.reshape(-1, x.shape[-1]) if by_last_axis else x[:, None]
    means = _channel_means(x, [0.0] * x.shape[1], square=False)
    deviations = np.sqrt(_channel_means(x, means, square=True)).astype(np.float32)
    # A constant column is only centred.
    return Scaling(
        np.array(means, np.float32),
        np.where(deviations > 0, deviations, np.float32(1)),
        by_last_axis,
    )
