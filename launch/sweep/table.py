"""A sweep's table: a row for each setting, with the mean and the spread over its trials."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from fractions import Fraction

from singa_py.columns import figure
from singa_py.launch.sweep.scores import SettingResult
from singa_py.use.output import as_text


def shown_rows(results: Sequence[SettingResult], winner: SettingResult | None) -> list[list[str]]:
    """The headings and the rows, rounded for reading."""
    columns = _scored(results)
    rows = [[*results[0].setting.values, "trials", *map(" ".join, columns), ""]]
    for result in results:
        cells = []
        for split, metric in columns:
            both = _mean_and_spread(result.values(split, metric))
            cells.append(" ± ".join(figure(metric, value) for value in both))
        rows.append([*_first_cells(result), *cells, _remark(result, winner)])
    return rows


def csv_text(results: Sequence[SettingResult], winner: SettingResult | None) -> str:
    columns, text = _scored(results), io.StringIO()
    headings = [f"{split}_{metric}_{part}" for split, metric in columns for part in ("mean", "std")]
    rows = [[*results[0].setting.values, "trials", *headings, "remark", "first_run"]]
    for result in results:
        cells = []
        for split, metric in columns:
            both = _mean_and_spread(result.values(split, metric))
            cells += [*map(repr, both), "", ""][:2]
        folder = result.setting.trials[0].name
        rows.append([*_first_cells(result), *cells, _remark(result, winner), folder])
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def _scored(results: Sequence[SettingResult]) -> list[tuple[str, str]]:
    """Each split and metric that some trial has, in an order that timing does not affect."""
    trials = [own.scores.get(trial.name, {}) for own in results for trial in own.setting.trials]
    found = [
        (split, metric)
        for split in ("validation", "test")
        for scores in trials
        for metric in scores.get(split, {})
        if metric != "count"
    ]
    return list(dict.fromkeys(found))


def _mean_and_spread(values: list[float]) -> list[float]:
    """The spread is the sample's standard deviation, which a single value does not have."""
    if not all(map(math.isfinite, values)):
        return [math.nan]
    return [statistics.fmean(values), statistics.stdev(values)] if len(values) > 1 else values


def _first_cells(result: SettingResult) -> list[str]:
    return [*result.setting.values.values(), str(len(result.scores))]


def _remark(result: SettingResult, winner: SettingResult | None) -> str:
    if result.failures:
        return f"{len(result.failures)} failed"
    if result.share < 1:
        return f"dropped after {Fraction(result.share)} of its steps"
    return "best" if result is winner else ""
