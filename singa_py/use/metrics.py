"""The metrics that only `evaluate` computes, accumulated batch by batch."""

import math
from typing import Any

import numpy as np

from singa_py.kernels.runtime.program import ceil_div
from singa_py.use.readout import Readout

_MOST_PAIRS = 2000
_MOST_CONFUSED_CLASSES = 1000


def _total(values: np.ndarray) -> float:
    """An exact sum, which is therefore the same on any machine."""
    return math.fsum(values.ravel().tolist())


def auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative; a tie counts half. None with one class."""
    _, level = np.unique(scores, return_inverse=True)
    positive = np.bincount(level, weights * is_positive)
    negative = np.bincount(level, weights * ~is_positive)
    pairs = _total(positive) * _total(negative)
    return _total(positive * (np.cumsum(negative) - negative / 2)) / pairs if pairs else None


class ValueMetrics:
    """The mean absolute error, and evenly spaced (target, prediction) pairs."""

    def __init__(self, readout: Readout, values: int) -> None:
        self._readout, self._stride = readout, ceil_div(values, _MOST_PAIRS)
        self._seen, self._errors, self._weight = 0, 0.0, 0.0
        self._pairs: list[list[float]] = []

    def add(self, outputs: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> None:
        output = outputs[0]
        weights = np.repeat(weights, output.shape[-1])
        pairs = np.column_stack([targets.ravel(), output.ravel()]).astype(np.float64)
        pairs = self._readout.in_units(pairs)
        self._errors += _total(np.abs(pairs[:, 0] - pairs[:, 1]) * weights)
        self._weight += _total(weights)
        kept = slice(-self._seen % self._stride, None, self._stride)
        self._pairs += pairs[kept][weights[kept] > 0].tolist()
        self._seen += len(pairs)

    def result(self) -> dict[str, Any]:
        return {"mae": self._errors / (self._weight or 1.0), "pairs": self._pairs}


class ClassMetrics:
    """Top-k accuracy, AUC and the confusion matrix, each where it has a meaning."""

    def __init__(self, readout: Readout, shape: tuple[int, ...], top_k: int) -> None:
        self._readout, self._top_k, self._hits, self._weight = readout, top_k, 0.0, 0.0
        self._has_top_k = readout.kind == "classes" and top_k < shape[-1]
        count = len(readout.classes or ())
        is_small = 0 < count <= _MOST_CONFUSED_CLASSES
        self._confusion = np.zeros((count, count), np.int64) if is_small else None
        # AUC needs every score at once, which is too much for each position of sequences.
        self._kept: list[tuple[np.ndarray, ...]] | None = [] if len(shape) == 1 else None

    def add(self, outputs: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> None:
        scores, chances = (x.reshape(len(weights), -1) for x in outputs)
        kind = self._readout.kind
        labels = targets.reshape(len(weights), -1) if kind == "flags" else targets.ravel()
        labels = (labels if kind == "classes" else labels > 0.5).astype(np.int64)
        counted = (weights > 0) & (kind == "flags" or labels >= 0)
        scores, chances, labels, weights = (x[counted] for x in (scores, chances, labels, weights))
        if self._has_top_k:
            own = np.take_along_axis(scores, labels[:, None], 1)
            numbers = np.arange(scores.shape[1])
            ahead = (scores > own) | ((scores == own) & (numbers < labels[:, None]))
            self._hits += _total(weights[ahead.sum(1) < self._top_k])
            self._weight += _total(weights)
        if self._confusion is not None:
            np.add.at(self._confusion, (labels, self._readout.choices(scores)), 1)
        if self._kept is not None:
            self._kept.append((chances, labels, weights))

    def result(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._has_top_k:
            found[f"top_{self._top_k}_accuracy"] = self._hits / (self._weight or 1.0)
        if areas := self._areas():
            found["auc"] = math.fsum(areas) / len(areas)
        if self._confusion is not None:
            found["confusion"] = self._confusion.tolist()
        return found

    def _areas(self) -> list[float]:
        """The one-against-the-rest AUC of each class that the data has."""
        if self._kept is None:
            return []
        chances, labels, weights = map(np.concatenate, zip(*self._kept, strict=True))
        is_flags, width = self._readout.kind == "flags", chances.shape[1]
        areas = [
            auc(chances[:, i], labels[:, i] == 1 if is_flags else labels == i, weights)
            for i in ([1] if width == 2 and not is_flags else range(width))
        ]
        return [area for area in areas if area is not None]
