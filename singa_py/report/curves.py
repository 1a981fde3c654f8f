"""A chart for each logged quantity, with all runs on it."""

from collections.abc import Sequence

from singa_py.job.spec.schema import SPLITS
from singa_py.report.charts import Chart, Series, linear_axis, downsample, value_axis
from singa_py.report.runs import RunLog

_OF_THE_UPDATER = {"lr": "learning rate", "gradient_norm": "gradient norm"}
_MOST_DOTS = 20


def curve_charts(runs: Sequence[RunLog]) -> list[Chart]:
    metrics = dict.fromkeys(metric for run in runs for metric in run.curves)
    steps = linear_axis(0, max((line.step for run in runs for line in run.lines), default=1), True)
    charts = []
    for metric in sorted(metrics, key=lambda name: (name in _OF_THE_UPDATER, name != "loss")):
        series = [
            Series(
                f"{run.name}: {split}",
                # Colours tell runs apart, or the splits of a lone run.
                number if len(runs) > 1 else SPLITS.index(split),
                split,
                downsample(points),
                has_dots=len(points) <= _MOST_DOTS,
            )
            for number, run in enumerate(runs)
            for split, points in run.curves.get(metric, {}).items()
        ]
        values = [value for each in series for _, value in each.points]
        low, high = min(values), max(values)
        # A schedule is known by its shape on a linear axis.
        y = linear_axis(0, high) if metric == "lr" else value_axis(low, high)
        charts.append(Chart(_OF_THE_UPDATER.get(metric, metric), "step", steps, y, series))
    return charts


def splits_drawn(runs: Sequence[RunLog]) -> dict[str, int]:
    """Each with the colour that it has for a lone run."""
    found = {split for run in runs for splits in run.curves.values() for split in splits}
    return {split: colour for colour, split in enumerate(SPLITS) if split in found}
