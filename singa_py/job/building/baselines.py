"""What guessing would score, and whether a model does better.

To guess is to give every example of a set the same answer, the one that suits that set best: its
classes' shares, or its mean. No model that ignores its inputs scores better.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_py.column_names import MASK, TARGET
from singa_py.columns import by_target, metric_of
from singa_py.data.encoding import Classes, Encoding, Quantity, Targets
from singa_py.data.feed import Dataset
from singa_py.data.ragged import flat
from singa_py.job.building.targets import with_heads
from singa_py.kernels.pointwise import doubles
from singa_py.kernels.runtime.program import ceil_div
from singa_py.nn.losses import (
    L1,
    BinaryCrossEntropy,
    CrossEntropy,
    HeadLosses,
    Huber,
    Loss,
    Mse,
    Regression,
)
from singa_py.nn.model import Model

_VALUES_AT_A_TIME = 1 << 16
_VALUES_FOR_MEDIANS = 1 << 18
_FEWEST_TO_JUDGE = 10
# A model is no better, or little better, if it avoids at most this share of guessing's error.
_NO_GAIN = 0.01
_LITTLE_GAIN = {"loss": 0.05, "rmse": 0.05, "accuracy": 0.2}


@dataclass(frozen=True)
class _Targets:
    """A set's targets as rows of `width` values: a row for each example, position or token."""

    y: np.ndarray
    mask: np.ndarray | None
    width: int

    def parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows at a time, with their weights."""
        step = max(1, _VALUES_AT_A_TIME // self.y[0].size)
        for start in range(0, len(self.y), step):
            rows = self.y[start : start + step].reshape(-1, self.width).astype(np.float64)
            weights = np.ones(len(rows))
            if self.mask is not None:
                weights *= self.mask[start : start + step].ravel()
            yield rows, weights

    def means(self, of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each column's weighted mean. `bincount` adds in one order on any machine."""
        sums, total = np.zeros(self.width), 0.0
        for rows, weights in self.parts():
            columns = np.tile(np.arange(self.width), len(rows))
            sums += np.bincount(columns, (of(rows) * weights[:, None]).ravel())
            total += float(weights.cumsum()[-1])
        return sums / (total or 1.0)

    def mean(self, of: Callable[[np.ndarray], np.ndarray]) -> float:
        return math.fsum(self.means(of)) / self.width

    def shares(self, classes: int, label_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each class's share of the weight. A negative label does not count."""
        totals = np.zeros(classes)
        for rows, weights in self.parts():
            labels = label_of(rows).astype(np.int64)
            totals += np.bincount(labels.clip(0), weights * (labels >= 0), classes)
        return totals / (math.fsum(totals) or 1.0)

    def medians(self) -> np.ndarray:
        """Each column's weighted median, of evenly spaced rows if there are very many."""
        stride = ceil_div(self.y.size, _VALUES_FOR_MEDIANS)
        kept = [(rows[::stride].copy(), weights[::stride].copy()) for rows, weights in self.parts()]
        rows, weights = map(np.concatenate, zip(*kept, strict=True))
        order, columns = rows.argsort(axis=0, kind="stable"), np.arange(self.width)
        below = weights[order].cumsum(axis=0)
        return np.asarray(rows[order[(2 * below >= below[-1]).argmax(axis=0), columns], columns])


def baselines(
    loss: Loss | None, encoding: Encoding, model: Model, data: Mapping[str, Dataset]
) -> dict[str, dict[str, float]]:
    """For each held-out set, what guessing scores in the metrics that training reports."""
    found = {}
    for split, dataset in data.items():
        scores = {} if split == "train" else guessing_scores(loss, encoding, model, dataset)
        if own := {name: scores[name] for name in model.metric_layout.names if name in scores}:
            found[split] = own
    return found


def guessing_scores(
    loss: Loss | None, encoding: Encoding, model: Model, dataset: Dataset
) -> dict[str, float]:
    """`loss` and `accuracy`, or `loss`, `rmse` and `mae`. Nothing for a model without targets.

    A model in Python has no `loss` that is known here, so only the data says what to guess.
    """
    y, mask = flat(dataset.columns.get(TARGET)), flat(dataset.columns.get(MASK))
    if not isinstance(y, np.ndarray) or (loss is not None and not loss.reads_y):
        return {}
    if loss is not None and model.output_shape is None:
        return {}  # a pretrained model that generates, for which guessing is no yardstick
    if isinstance(encoding.target, Targets):
        return _of_several(loss and with_heads(loss, encoding), encoding.target, y, mask)
    shape, assumed = model.output_shape or (1,), loss
    if loss is None and isinstance(encoding.target, Classes):
        shape, assumed = (len(encoding.target.labels),), CrossEntropy()
    elif loss is None and isinstance(encoding.target, Quantity):
        shape, assumed = y.shape[1:] or (1,), Mse()
    has_labels = isinstance(assumed, CrossEntropy) and not assumed.soft_labels
    width = 1 if has_labels else shape[-1]
    is_weighted = isinstance(mask, np.ndarray) and mask.size * width == y.size
    targets = _Targets(y, np.asarray(mask) if is_weighted else None, width)
    scores = _under(assumed, targets, shape, model.metric_layout.rmse_unit)
    return {name: x for name, x in scores.items() if loss is not None or name != "loss"}


def _under(
    loss: Loss | None, targets: _Targets, shape: tuple[int, ...], unit: float
) -> dict[str, float]:
    if isinstance(loss, CrossEntropy):
        return _of_classes(loss, targets, shape[-1])
    if isinstance(loss, BinaryCrossEntropy):
        return _of_flags(loss, targets)
    if isinstance(loss, Regression):
        return _of_quantities(loss, targets, math.prod(shape), unit)
    return {}


def _of_several(loss: Loss | None, targets: Targets, y: np.ndarray, mask: Any) -> dict[str, float]:
    if not isinstance(loss, HeadLosses):
        return {}
    scores: dict[str, float] = {}
    for at, (head, target) in enumerate(zip(loss.heads, targets.each, strict=True)):
        unit = target.meaning.scale if isinstance(target.meaning, Quantity) else 1.0
        own = _under(head.loss, _Targets(y[:, at], mask, 1), (head.outputs,), unit)
        scores |= {metric_of(name, head.name): score for name, score in own.items()}
    losses = [scores[metric_of("loss", head.name)] for head in loss.heads]
    return {"loss": math.fsum(losses) / len(losses), **scores}


def _least_cross_entropy(masses: np.ndarray, totals: np.ndarray | float) -> float:
    """The least that any probabilities p make of the sum of -mass * log(p)."""
    shares = np.divide(masses, totals, out=np.ones(masses.shape), where=masses > 0)
    return abs(math.fsum((masses * doubles.log(shares)).ravel()))


def _of_classes(loss: CrossEntropy, targets: _Targets, classes: int) -> dict[str, float]:
    weights = np.array(loss.class_weights or [1.0] * classes)
    if loss.soft_labels:
        shares = targets.shares(classes, lambda rows: rows.argmax(1))
        masses, divisor = targets.means(np.asarray), 1.0
    else:
        masses = shares = targets.shares(classes, np.ravel)
        divisor = math.fsum(weights * shares) or 1.0
    masses = weights * ((1 - loss.label_smoothing) * masses + loss.label_smoothing / classes)
    return {
        "loss": _least_cross_entropy(masses, math.fsum(masses)) / divisor * loss.scale,
        "accuracy": math.fsum(np.sort(shares)[-loss.top_k :]) * loss.accuracy_scale,
    }


def _of_flags(loss: BinaryCrossEntropy, targets: _Targets) -> dict[str, float]:
    means, are_set = targets.means(np.asarray), targets.means(lambda rows: rows > 0.5)
    masses = np.array([loss.pos_weight * means, 1 - means])
    return {
        "loss": _least_cross_entropy(masses, masses[0] + masses[1]) / targets.width,
        "accuracy": math.fsum(np.maximum(are_set, 1 - are_set)) / targets.width,
    }


def _of_quantities(loss: Regression, targets: _Targets, size: int, unit: float) -> dict[str, float]:
    means, medians = targets.means(np.asarray), targets.medians()
    squared = targets.mean(lambda rows: np.square(rows - means))
    absolute = targets.mean(lambda rows: abs(rows - medians))
    least = absolute if isinstance(loss, L1) else squared
    if isinstance(loss, Huber):
        least = min(_huber(targets, guess, loss.delta) for guess in (means, medians))
    return {
        "loss": least * (size if loss.reduction == "sum" else 1),
        "rmse": math.sqrt(squared) * unit,
        "mae": absolute * unit,
    }


def _huber(targets: _Targets, guess: np.ndarray, delta: float) -> float:
    def losses(rows: np.ndarray) -> np.ndarray:
        errors = abs(rows - guess)
        near = np.minimum(errors, delta)
        return np.asarray(near * (errors - near / 2))

    return targets.mean(losses)


def verdict(scores: Mapping[str, float], baseline: Mapping[str, float]) -> str:
    """A sentence if the model is no better than guessing, or little better. Otherwise ""."""
    if scores["count"] < _FEWEST_TO_JUDGE:
        return ""
    if guessed_each := by_target(baseline):
        each = by_target(scores)
        found = {
            target: verdict(each[target] | {"count": scores["count"]}, own)
            for target, own in guessed_each.items()
        }
        return " ".join(f"For {name!r}, t{text[1:]}" for name, text in found.items() if text)
    grades = {}
    for metric, little in _LITTLE_GAIN.items():
        if metric in scores and metric in baseline:
            own, guessed = (_error(metric, each[metric]) for each in (scores, baseline))
            if guessed > 0:  # a set with one class or value has nothing to tell apart
                gain = 1 - own / guessed
                grades[metric] = "" if gain > little else "little " if gain > _NO_GAIN else "no "
    worst_first = sorted(grades, key=lambda metric: ["no ", "little ", ""].index(grades[metric]))
    if not grades or not (grade := grades[worst_first[0]]):
        return ""
    sentence = f"The model is {grade}better than guessing"
    if (other := grades[worst_first[-1]]) == grade:
        return f"{sentence}."
    link = "and" if other else "though"
    return f"{sentence} in {worst_first[0]}, {link} {other}better in {worst_first[-1]}."


def _error(metric: str, score: float) -> float:
    """With rmse squared, a gain in it is the R² of statistics."""
    return 1 - score if metric == "accuracy" else score * score if metric == "rmse" else score
