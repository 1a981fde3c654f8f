"""What the trials scored, and which settings are the better ones. Only validation decides that."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from singa_py.errors import JobError
from singa_py.job import Job
from singa_py.launch.sweep.trials import Setting
from singa_py.optim.stopping import GOALS
from singa_py.report.runs import FinalResult, LoggedStep, Scores
from singa_py.run.files import METRICS, RESULT, read_json, read_lines

_MOST_HALVINGS = 5  # so the first cut comes after 1/32 of the steps at the earliest


def scores_at(folder: Path, step: int) -> dict[str, Scores]:
    """By split. Before the run's end these are validation's, at the first chance from `step` on."""
    result = read_json(folder / RESULT, FinalResult)
    if result and result.steps <= step:  # early stopping may have ended it
        return result.held_out()
    for line, _ in read_lines(folder / METRICS, LoggedStep):
        if line.step >= step and line.validation:
            return {"validation": line.validation}
    return {}


@dataclass(eq=False)
class SettingResult:
    setting: Setting
    share: float = 0.0
    """Of its steps, how far it was trained."""
    scores: dict[str, dict[str, Scores]] = field(default_factory=dict)
    """By trial, and then by split."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason of each trial that failed, in one line."""

    def values(self, split: str, metric: str) -> list[float]:
        """One for each trial that has it, in the trials' order. NaN stands for what is infinite."""
        found = [self.scores.get(trial.name, {}).get(split, {}) for trial in self.setting.trials]
        values = [own[metric] for own in found if metric in own]
        return [math.nan if value is None else value for value in values]


class Criterion(NamedTuple):
    metric: str
    goal: str

    @staticmethod
    def of(job: Job, metric: str | None) -> "Criterion":
        """By default, what the job's early stopping watches, or else the loss."""
        rule = job.train.early_stopping
        metric = metric or (rule.metric if rule else "loss")
        stated = rule.goal if rule and rule.metric == metric else None
        if not (goal := stated or GOALS.get(metric.partition("/")[0])):
            raise JobError(
                f"--metric {metric}: should it fall or rise? Name one of {', '.join(GOALS)}, or "
                "the metric of train.early_stopping, which can state its goal."
            )
        return Criterion(metric, goal)

    def ranked(self, results: Sequence[SettingResult]) -> list[SettingResult]:
        """The best first, and equals in the given order. Every trial of these has a score."""
        means = {}
        for result in results:
            values = result.values("validation", self.metric)
            if len(values) == len(result.setting.trials) and all(map(math.isfinite, values)):
                means[result] = statistics.fmean(values)
        return sorted(means, key=means.__getitem__, reverse=self.goal == "max")


def halving_shares(settings: int) -> list[float]:
    """The share of its steps that a trial has taken after each round. About two reach the end."""
    halvings = min(_MOST_HALVINGS, max(1, math.ceil(math.log2(settings)) - 1))
    return [2.0**-left for left in range(halvings, -1, -1)] if settings > 1 else [1.0]
