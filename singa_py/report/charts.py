"""Charts of logged metrics. Positions are percentages of an axis, so a chart takes any size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from singa_py.job.spec.schema import SPLITS
from singa_py.report.runs import FinalResult, RunLog

Point = tuple[float, float]

_MOST_INTERVALS = 5
_LOG_FROM_RATIO = 100
_COLUMNS = 250


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def place(self, value: float) -> float:
        scaled = math.log10(value) if self.is_log else value
        return round(100 * (scaled - self.low) / (self.high - self.low), 2)


def linear_axis(low: float, high: float, whole: bool = False) -> Axis:
    """An axis that covers the range and ends at round numbers, which are integers if `whole`."""
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) / 10 or 1.0
        low, high = low - margin, high + margin
    least = max((high - low) / _MOST_INTERVALS, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    # The tolerance stops a rounding error from adding a tick.
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    values = [i * gap for i in range(first, last + 1)]
    return Axis(values[0], values[-1], list(zip(values, _labels(values), strict=True)))


def value_axis(low: float, high: float) -> Axis:
    """Logarithmic if the values span so much that a linear axis would flatten the small ones."""
    if low <= 0 or high < _LOG_FROM_RATIO * low:
        return linear_axis(low, high)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    gap = math.ceil((last - first) / _MOST_INTERVALS)
    values = [10.0**power for power in range(first, last + 1, gap)]
    return Axis(first, last, [(value, f"{value:g}") for value in values], is_log=True)


def _labels(values: Sequence[float]) -> list[str]:
    """Short tick labels that share one suffix, such as k."""
    largest = max(map(abs, values))
    unit, suffix = (1e6, "M") if 2e6 <= largest < 1e10 else (1.0, "")
    if 1e4 <= largest < 2e6:
        unit, suffix = 1e3, "k"
    return [f"{value / unit:.11g}{suffix}" if value else "0" for value in values]


def downsample(points: Sequence[Point]) -> list[Point]:
    """Keep the ends, and each column's lowest and highest point, so that spikes remain."""
    if len(points) <= 2 * _COLUMNS:
        return list(points)
    kept = {points[0], points[-1]}
    for _, group in groupby(enumerate(points), lambda item: item[0] * _COLUMNS // len(points)):
        by_value = sorted((point for _, point in group), key=lambda point: point[1])
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    style: str
    """CSS classes."""
    points: Sequence[Point]
    is_joined: bool = True
    has_dots: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    series: list[Series]
    marked_x: float | None = None
    """Where to draw an upright line."""

    def places(self, points: Iterable[Point]) -> list[str]:
        """SVG coordinates, in which y points down."""
        return [f"{self.x.place(x):g},{100 - self.y.place(y):g}" for x, y in points]


_OF_THE_UPDATER = {"lr": "learning rate", "gradient_norm": "gradient norm"}
_MOST_DOTS = 20


def curve_charts(runs: Sequence[RunLog]) -> list[Chart]:
    """A chart for each logged metric, with all runs on it."""
    metrics = dict.fromkeys(metric for run in runs for metric in run.curves)
    steps = linear_axis(0, max((line.step for run in runs for line in run.lines), default=1), True)
    charts = []
    for metric in sorted(metrics, key=lambda name: (name in _OF_THE_UPDATER, name != "loss")):
        series = [
            Series(
                f"{run.name}: {split}",
                # Colours distinguish the runs, or the splits if there is one run.
                number if len(runs) > 1 else SPLITS.index(split),
                split,
                downsample(points),
                has_dots=len(points) <= _MOST_DOTS,
            )
            for number, run in enumerate(runs)
            for split, points in run.curves.get(metric, {}).items()
        ]
        result = runs[0].result if len(runs) == 1 else None
        if (guessed := _guessed(result, metric)) is not None:
            series.append(Series("guessing", 0, "guide", [(x, guessed) for x in (0, steps.high)]))
        values = [value for each in series for _, value in each.points]
        low, high = min(values), max(values)
        # A learning-rate schedule is easiest to recognise on a linear axis.
        y = linear_axis(0, high) if metric == "lr" else value_axis(low, high)
        kept = result.best_step if result and metric not in _OF_THE_UPDATER else None
        charts.append(Chart(_OF_THE_UPDATER.get(metric, metric), "step", steps, y, series, kept))
    return charts


def _guessed(result: FinalResult | None, metric: str) -> float | None:
    """What guessing scores on the validation set, or else on the test set."""
    baseline = result.baseline if result else {}
    return baseline.get("validation", baseline.get("test", {})).get(metric)


def splits_drawn(runs: Sequence[RunLog]) -> dict[str, int]:
    """The splits that have curves, each with its colour in a report on a single run."""
    found = {split for run in runs for splits in run.curves.values() for split in splits}
    return {split: colour for colour, split in enumerate(SPLITS) if split in found}
