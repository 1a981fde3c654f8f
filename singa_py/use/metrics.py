"""The metrics that only `evaluate` computes, accumulated batch by batch."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from singa_py.columns import metric_of
from singa_py.kernels.runtime.program import ceil_div
from singa_py.use.readout import Batch, Part, Readout

_MOST_PAIRS = 2000
_MOST_CONFUSED_CLASSES = 1000
_MOST_KEPT_CELLS = 1 << 22  # past so many probabilities, AUC has the model compute them again


Again = Callable[[], Iterable[Batch]]


def _total(values: np.ndarray) -> float:
    """An exact sum, which is therefore the same on any machine."""
    return math.fsum(values.ravel().tolist())


def _keys(classes: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Integers that sort by class and then by probability, whose bits ascend as it does."""
    return np.asarray(classes << 32 | chances.astype(np.float32).view(np.int32))


class _Areas:
    """Each class's AUC against the rest: the chance that a positive outscores a negative.

    It holds only the positives' probabilities. The negatives are ranked among them as they pass.
    """

    def __init__(self, width: int, keys: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys, self._below = keys[order], np.cumsum(np.append(0.0, weights[order]))
        self._starts = self._keys.searchsorted(np.arange(width + 1) << 32)
        self._positives = np.diff(self._below[self._starts])
        firsts = np.append(self._keys, 0)[self._starts[:-1]].astype(np.int32).view(np.float32)
        self._lowest = np.where(self._positives > 0, firsts, np.inf)
        self._negatives, self._lost = np.zeros(width), np.zeros(width)

    def add(self, chances: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> None:
        width = len(self._lost)
        rows, classes = np.nonzero(is_positive)
        # A class that has every row must get no negatives from rounding.
        has_negatives = np.bincount(classes, minlength=width) < len(weights)
        positives = np.bincount(classes, weights[rows], width)
        self._negatives += has_negatives * (_total(weights) - positives)
        # A negative below all of a class's positives, as most are, costs it nothing.
        classes, rows = np.nonzero(((chances >= self._lowest) & ~is_positive).T)
        keys = _keys(classes, chances[rows, classes])
        below = self._below[self._keys.searchsorted(keys, "left")]
        up_to = self._below[self._keys.searchsorted(keys, "right")]
        beaten = (below + up_to) / 2 - self._below[self._starts[classes]]  # a tie counts half
        self._lost += np.bincount(classes, beaten * weights[rows], width)

    def result(self) -> np.ndarray:
        """NaN for a class that lacks positives or negatives."""
        pairs = self._positives * self._negatives
        return np.asarray((pairs - self._lost) / np.where(pairs > 0, pairs, np.nan))


def split_baseline(found: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """The scores in a result of `Run.evaluate`, and under the same names those of guessing."""
    scores = {name: x for name, x in found.items() if isinstance(x, float)}
    baseline = {x: scores.pop(f"baseline_{x}") for x in list(scores) if f"baseline_{x}" in scores}
    return scores, baseline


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

    def result(self, again: Again = tuple) -> dict[str, Any]:
        return {"mae": self._errors / (self._weight or 1.0), "pairs": self._pairs}


class ClassMetrics:
    """Precision, recall, top-k accuracy, AUC and the confusion matrix, where each has a meaning."""

    def __init__(self, readout: Readout, shape: tuple[int, ...], top_k: int) -> None:
        self._readout, self._top_k, self._hits, self._weight = readout, top_k, 0.0, 0.0
        self._has_top_k = readout.kind == "classes" and top_k < shape[-1]
        self._classes = readout.classes or list(range(shape[-1]))
        count = len(self._classes)
        is_small = readout.kind != "flags" and count <= _MOST_CONFUSED_CLASSES
        self._confusion = np.zeros((count, count), np.int64) if is_small else None
        self._actual, self._predicted, self._right = np.zeros((3, count))
        # AUC needs every positive at once, which is too much for each position of sequences.
        self._positives: list[tuple[np.ndarray, np.ndarray]] | None = None
        if len(shape) == 1:
            self._positives = []
        self._kept: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._cells = 0

    def _counted(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The scores, probabilities, labels and weights of the positions that count."""
        outputs, targets, weights = batch
        scores, chances = (x.reshape(len(weights), -1) for x in outputs)
        kind = self._readout.kind
        if kind == "classes" and targets.size > len(weights):  # soft labels
            targets = targets.reshape(scores.shape).argmax(1)
        labels = targets.reshape(len(weights), -1) if kind == "flags" else targets.ravel()
        labels = (labels if kind == "classes" else labels > 0.5).astype(np.int64)
        counted = (weights > 0) & (kind == "flags" or labels >= 0)
        return scores[counted], chances[counted], labels[counted], weights[counted]

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        if self._readout.kind == "flags":
            return np.asarray(labels == 1)
        return np.asarray(labels[:, None] == np.arange(len(self._classes)))

    def _cells_of(self, labels: np.ndarray) -> tuple[np.ndarray, ...]:
        """The row and the class of each label, or of each flag that is set."""
        if self._readout.kind == "flags":
            return labels.nonzero()
        return np.arange(len(labels)), labels

    def add(self, outputs: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> None:
        scores, chances, labels, weights = self._counted((outputs, targets, weights))
        choices, count = self._readout.choices(scores), len(self._classes)
        self._weight += _total(weights)
        if self._has_top_k:
            own = np.take_along_axis(scores, labels[:, None], 1)
            numbers = np.arange(scores.shape[1])
            ahead = (scores > own) | ((scores == own) & (numbers < labels[:, None]))
            self._hits += _total(weights[ahead.sum(1) < self._top_k])
        if self._confusion is not None:
            np.add.at(self._confusion, (labels, choices), 1)
        rows, classes = self._cells_of(choices)
        self._predicted += np.bincount(classes, weights[rows], count)
        rows, classes = self._cells_of(labels)
        self._actual += np.bincount(classes, weights[rows], count)
        is_right = (choices == labels)[(rows, classes)[: labels.ndim]]
        self._right += np.bincount(classes, weights[rows] * is_right, count)
        if self._positives is not None:
            self._positives.append((_keys(classes, chances[rows, classes]), weights[rows]))
            self._cells += chances.size
            self._kept.append((chances, labels, weights))
            if self._cells > _MOST_KEPT_CELLS:
                self._kept.clear()

    def result(self, again: Again = tuple) -> dict[str, Any]:
        """`again` gives the same batches once more. It is used if they were too large to keep."""
        found: dict[str, Any] = {}
        if self._has_top_k:
            found[f"top_{self._top_k}_accuracy"] = self._hits / (self._weight or 1.0)
            commonest = _total(np.sort(self._actual)[-self._top_k :])
            found[f"baseline_top_{self._top_k}_accuracy"] = commonest / (self._weight or 1.0)
        if areas := self._areas(again):
            found["auc"] = math.fsum(areas) / len(areas)
            found["baseline_auc"] = 0.5
        guessed = self._actual.max()
        if self._readout.kind == "flags":
            guessed = _total(np.maximum(self._actual, self._weight - self._actual))
            guessed /= len(self._classes)
        found["baseline_accuracy"] = float(guessed) / (self._weight or 1.0)
        sums = (x.tolist() for x in (self._actual, self._predicted, self._right))
        found["by_class"] = [
            {
                "class": label,
                "precision": right / predicted if predicted else None,
                "recall": right / actual if actual else None,
                "support": actual,
            }
            for label, actual, predicted, right in zip(self._classes, *sums, strict=True)
        ]
        if self._confusion is not None:
            found["confusion"] = self._confusion.tolist()
        return found

    def _areas(self, again: Again) -> list[float]:
        """The one-against-the-rest AUC of each class that the data has."""
        if self._positives is None:
            return []
        count = len(self._classes)
        areas = _Areas(count, *map(np.concatenate, zip(*self._positives, strict=True)))
        for chances, labels, weights in self._kept or (self._counted(x)[1:] for x in again()):
            areas.add(chances, self._one_hot(labels), weights)
        first = int(count == 2 and self._readout.kind != "flags")  # two classes have one curve
        return [area for area in areas.result()[first:].tolist() if not math.isnan(area)]


class TargetMetrics:
    """The metrics of each of several targets."""

    def __init__(self, readout: Readout, count: int, top_k: int) -> None:
        self._each: list[tuple[Part, ClassMetrics | ValueMetrics]] = []
        for part in readout.parts:
            shape = (part.outputs.stop - part.outputs.start,)
            if part.readout.kind == "values":
                self._each.append((part, ValueMetrics(part.readout, count)))
            else:
                self._each.append((part, ClassMetrics(part.readout, shape, top_k)))

    def add(self, outputs: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> None:
        for part, metrics in self._each:
            metrics.add(*part.of((outputs, targets, weights)))

    def result(self, again: Again = tuple) -> dict[str, Any]:
        def batches(part: Part) -> Iterable[Batch]:
            return map(part.of, again())

        return {
            metric_of(name, part.name): value
            for part, metrics in self._each
            for name, value in metrics.result(functools.partial(batches, part)).items()
        }
