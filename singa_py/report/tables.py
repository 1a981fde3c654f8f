"""A report's tables: results and job keys with a column for each run, and each worker's time."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from singa_py.job.building.baselines import verdict
from singa_py.job.spec.identity import leaves
from singa_py.report.analysis import Analysis, Evaluation
from singa_py.report.runs import LoggedStep, RunLog, Scores
from singa_py.step.stopwatch import PHASES

Comparison = dict[str, list[str | None]]
"""By heading, a cell for each run; None where a run has no such thing."""

OF_GUESSING = " of guessing"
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
    scores = _side_by_side(list(map(_scores, runs, analyses)))
    return scores | _side_by_side(list(map(_summary, runs)))


def job_keys(runs: Sequence[RunLog]) -> tuple[Comparison, Comparison]:
    """The keys on which the jobs differ, and the keys on which they agree."""
    show = json.JSONEncoder(ensure_ascii=False, default=str).encode
    rows = _side_by_side([{key: show(value) for key, value in leaves(run.job)} for run in runs])
    differing = {key: cells for key, cells in rows.items() if len(set(cells)) > 1}
    return differing, {key: cells[:1] for key, cells in rows.items() if key not in differing}


def _held_out(run: RunLog, analysis: Analysis) -> Iterator[tuple[str, Scores, Scores]]:
    """Each held-out set, with the model's scores and those of guessing."""
    if run.result is None:
        return
    found = analysis.evaluation
    for split, scores in run.result.held_out().items():
        baseline = run.result.baseline.get(split, {})
        if isinstance(found, Evaluation) and found.split == split:
            scores, baseline = {**found.scores, **scores}, {**found.baseline, **baseline}
        yield split, scores, baseline


def _scores(run: RunLog, analysis: Analysis) -> dict[str, str]:
    cells = {}
    for split, scores, baseline in _held_out(run, analysis):
        for metric in (metric for metric in scores if metric != "count"):
            cells[f"{split} {metric}"] = figure(scores[metric])
            if metric in baseline:
                cells[f"{split} {metric}{OF_GUESSING}"] = figure(baseline[metric])
        cells[f"{split} examples"] = f"{scores.get('count') or 0:,.0f}"
    return cells


def verdicts(run: RunLog, analysis: Analysis) -> list[str]:
    """A remark for each held-out set on which the model hardly beats guessing."""
    remarks = []
    for split, *both in _held_out(run, analysis):
        scores, baseline = ({k: math.nan if x is None else x for k, x in s.items()} for s in both)
        if remark := verdict({"count": 0} | scores, baseline):
            remarks.append(f"On the {split} set: {remark}")
    return remarks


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
    if run.ancestry:
        cells["branch of"] = ", a branch of ".join(os.path.basename(x) for x in run.ancestry)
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


@dataclass(frozen=True)
class WorkerTime:
    name: str
    grains: int
    seconds: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True)
class StepRange:
    """Consecutive steps with the same number of workers. A resized run has several ranges."""

    first_step: int
    last_step: int
    workers: list[WorkerTime]


def step_ranges(lines: Sequence[LoggedStep]) -> list[StepRange]:
    found: list[StepRange] = []
    for (_, has_each), group in groupby(lines, lambda x: (len(x.grains), bool(x.worker_seconds))):
        own = list(group)
        grains = [sum(each) for each in zip(*(line.grains for line in own), strict=True)]
        if has_each:
            seconds = zip(*(line.worker_seconds for line in own), strict=True)
            workers = [
                WorkerTime(f"worker {number}", grains[number], _sum(each))
                for number, each in enumerate(seconds)
            ]
        else:  # logged by a release that kept only the mean
            mean = _sum([line.seconds for line in own])
            workers = [WorkerTime(f"mean of {len(grains)}", sum(grains) // len(grains), mean)]
        found.append(StepRange(found[-1].last_step + 1 if found else 1, own[-1].step, workers))
    return found


def _sum(seconds: Sequence[dict[str, float]]) -> dict[str, float]:
    return {phase: sum(each.get(phase, 0.0) for each in seconds) for phase in PHASES}
