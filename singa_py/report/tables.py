"""Tables with a column for each run: the results, and the keys of the jobs."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby

from singa_py.job.spec.identity import leaves
from singa_py.report.analysis import Evaluation, Analysis
from singa_py.report.runs import RunLog

Comparison = dict[str, list[str | None]]
"""By heading, a cell for each run; None where a run has no such thing."""

_HASH_CHARACTERS = 12


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def figure(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.4f}" if 0.001 <= abs(value) < 1e9 else f"{value:.4g}"


def results(runs: Sequence[RunLog], analyses: Sequence[Analysis]) -> Comparison:
    return _side_by_side(list(map(_scores, runs, analyses))) | _side_by_side(
        list(map(_summary, runs))
    )


def job_keys(runs: Sequence[RunLog]) -> tuple[Comparison, Comparison]:
    """The keys in which the jobs differ, and those in which they agree."""
    rows = _side_by_side(
        [
            {k: json.dumps(v, ensure_ascii=False, default=str) for k, v in leaves(run.job)}
            for run in runs
        ]
    )
    differing = {key: cells for key, cells in rows.items() if len(set(cells)) > 1}
    return differing, {key: cells[:1] for key, cells in rows.items() if key not in differing}


def _scores(run: RunLog, analyses: Analysis) -> dict[str, str]:
    cells, again = dict[str, str](), analyses.evaluation
    for split, stored in (run.result.held_out() if run.result else {}).items():
        more = again.scores if isinstance(again, Evaluation) and again.split == split else {}
        scores = more | stored
        count = scores.pop("count", None)
        cells |= {f"{split} {metric}": figure(value) for metric, value in scores.items()}
        cells[f"{split} examples"] = f"{count or 0:,.0f}"
    return cells


def _summary(run: RunLog) -> dict[str, str]:
    cells = {}
    if losses := run.curves.get("loss", {}).get("train"):
        cells["last training loss"] = figure(losses[-1][1])
    if run.result:
        cells["steps"] = f"{run.result.steps:,}"
        if run.result.best_step is not None:
            cells["step of the model kept"] = f"{run.result.best_step:,}"
    else:
        cells["steps"] = f"{run.lines[-1].step if run.lines else 0:,}, unfinished"
    if run.lines:
        sizes = groupby(len(line.grains) for line in run.lines)
        cells["workers"] = ", then ".join(str(size) for size, _ in sizes)
        cells["time"] = duration(sum(line.seconds.get("wall", 0) for line in run.lines))
    if run.result:
        cells["digest"] = run.result.digest[:_HASH_CHARACTERS]
    return cells


def _side_by_side(columns: Sequence[Mapping[str, str]]) -> Comparison:
    headings: list[str] = []
    for column in columns:
        place = len(headings)
        # Going backwards puts a heading that earlier runs lack beside its neighbours.
        for heading in reversed(list(column)):
            if heading in headings:
                place = headings.index(heading)
            else:
                headings.insert(place, heading)
    return {heading: [column.get(heading) for column in columns] for heading in headings}
