"""Whether predictions can be taken at their word: of those given 70%, are 70% true?"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.report.charts import Chart, Series, linear_axis
from singa_py.report.outcomes import Outcomes, visible

_BINS = 10


class CalibrationBin(NamedTuple):
    claimed: float
    happened: float
    examples: int


@dataclass(frozen=True)
class Calibration:
    bins: list[CalibrationBin]
    """The weighted means in each bin that has examples."""
    gap: float
    """The weighted mean distance between the two: the expected calibration error."""
    chart: Chart
    headings: tuple[str, str]


def calibrate(outcomes: Outcomes, colour: int) -> Calibration | str:
    """Probabilities fall into bins of equal width, and quantities into bins of equal counts."""
    counts, has_values = outcomes.weights > 0, outcomes.readout.kind == "values"
    claimed, happened = outcomes.claimed[counts].ravel(), outcomes.happened[counts].ravel()
    weights = outcomes.weights[counts].repeat(outcomes.claimed.shape[1])
    if not (np.isfinite(claimed).all() and np.isfinite(happened).all()):
        return "Left out, as some values are not finite."
    edges = np.linspace(0, 1, _BINS + 1)[1:-1]
    numbers = (np.quantile(claimed, edges) if has_values else edges).searchsorted(claimed)
    used, numbers, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
    totals = np.bincount(numbers, weights, len(used))
    x, y = (np.bincount(numbers, weights * own) / totals for own in (claimed, happened))
    bins = list(map(CalibrationBin, x.tolist(), y.tolist(), sizes.tolist()))
    low, high = (min(*x, *y), max(*x, *y)) if has_values else (0, 1)
    axis, (x_title, y_title) = linear_axis(float(low), float(high)), _headings(outcomes)
    diagonal = Series("calibrated", colour, "guide", [(axis.low,) * 2, (axis.high,) * 2])
    curve = Series("bins", colour, "bins", [each[:2] for each in bins], has_dots=True)
    chart = Chart(y_title, x_title, axis, axis, [diagonal, curve])
    return Calibration(
        bins, float(np.average(abs(x - y), weights=totals)), chart, (x_title, y_title)
    )


def _headings(outcomes: Outcomes) -> tuple[str, str]:
    readout = outcomes.readout
    if readout.kind == "values":
        return "mean prediction", "mean true value"
    if readout.classes is None:
        return "probability of a flag", "share that is set"
    if len(readout.classes) > 2:
        return "probability of the predicted class", "share that is right"
    label = visible(readout.classes[-1])
    return f"probability of {label if len(label) < 20 else 'the second class'}", f"share of {label}"
