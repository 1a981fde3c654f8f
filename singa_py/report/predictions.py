"""How a model's predictions miss: a confusion matrix, or charts of residuals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.report.charts import Axis, Chart, Point, Series, linear_axis

_MOST_CLASSES = 20
_WORST_CLASSES = 10
_MISTAKES = 10
_BINS = 30


@dataclass(frozen=True)
class TrueClass:
    label: str
    counts: list[int]
    """For each class shown, and then for the hidden ones together if there are any."""
    total: int


@dataclass(frozen=True)
class ConfusionMatrix:
    rows: list[TrueClass]
    hidden: int
    mistakes: list[tuple[str, str, int]]
    """The most frequent: true class, predicted class, count."""

    @property
    def has_long_names(self) -> bool:
        return any(len(row.label) > 3 for row in self.rows) and len(self.rows) > 2


def confusion_matrix(labels: Sequence[str], counts: np.ndarray) -> ConfusionMatrix:
    """`counts` is indexed [true, predicted]. Of many classes, those with most errors are shown."""
    totals = counts.sum(1)
    shown = np.arange(len(labels))
    if len(labels) > _MOST_CLASSES:
        shown = np.argsort(counts.diagonal() - totals, kind="stable")[:_WORST_CLASSES]
    hidden, rows = len(labels) - len(shown), []
    for true in shown.tolist():
        cells, total = counts[true, shown].tolist(), int(totals[true])
        rows.append(TrueClass(labels[true], cells + [total - sum(cells)] * bool(hidden), total))
    pairs = zip(*counts.nonzero(), strict=True)
    errors = [(labels[i], labels[j], int(counts[i, j])) for i, j in pairs if i != j]
    return ConfusionMatrix(rows, hidden, sorted(errors, key=lambda error: -error[2])[:_MISTAKES])


def residual_charts(pairs: np.ndarray, colour: int) -> list[Chart]:
    """Residuals by prediction, and their histogram, from finite rows of (actual, predicted)."""
    actual, predicted = pairs.T
    residuals = actual - predicted
    x = linear_axis(float(predicted.min()), float(predicted.max()))
    reach = float(np.abs(residuals).max())
    y = linear_axis(-reach, reach)
    points = list(zip(predicted.tolist(), residuals.tolist(), strict=True))
    zero = Series("no error", colour, "guide", [(x.low, 0), (x.high, 0)])
    cloud = Series("examples", colour, "cloud", points, is_joined=False, has_dots=True)
    return [
        Chart("residual (actual - predicted)", "predicted", x, y, [zero, cloud]),
        _histogram(residuals, y, colour),
    ]


def _histogram(residuals: np.ndarray, x: Axis, colour: int) -> Chart:
    counts, edges = np.histogram(residuals.clip(x.low, x.high), _BINS, (x.low, x.high))
    outline: list[Point] = [(x.low, 0)]
    for count, left, right in zip(counts.tolist(), edges[:-1], edges[1:], strict=True):
        outline += [(left, count), (right, count)]
    y = linear_axis(0, int(counts.max()), whole=True)
    each = Series("examples", colour, "area", [*outline, (x.high, 0)])
    return Chart("examples with each residual", "residual", x, y, [each])
