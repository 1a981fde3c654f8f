"""Reads run folders, finished or not. It takes no lock, so a run may be training meanwhile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from singa_py.errors import JobError
from singa_py.run import stored_job
from singa_py.run.files import JOB, METRICS, RESULT
from singa_py.run.history.parent import ancestry

Scores = dict[str, float | None]
"""By the name of the metric. None stands for NaN or infinity."""


class _Scored(msgspec.Struct, kw_only=True):
    validation: Scores = {}
    test: Scores = {}

    def held_out(self) -> dict[str, Scores]:
        splits = {"validation": self.validation, "test": self.test}
        return {split: scores for split, scores in splits.items() if scores}


class FinalResult(_Scored):
    steps: int
    digest: str
    best_step: int | None = None
    baseline: dict[str, Scores] = {}
    """What guessing scores on each held-out set. Older runs do not say."""


class LoggedStep(_Scored):
    step: int
    grains: list[int]
    seconds: dict[str, float]
    worker_seconds: list[dict[str, float]] = []

    def __post_init__(self) -> None:
        if not self.grains or len(self.worker_seconds) not in (0, len(self.grains)):
            raise ValueError("the grains and the seconds are not of the same workers")


@dataclass
class RunLog:
    name: str
    path: Path
    job: dict[str, Any]
    result: FinalResult | None = None
    lines: list[LoggedStep] = field(default_factory=list)
    curves: dict[str, dict[str, list[tuple[int, float]]]] = field(default_factory=dict)
    """The (step, value) pairs of each metric, and within it of each split."""
    notes: list[str] = field(default_factory=list)
    """What is missing, and why."""
    ancestry: list[str] = field(default_factory=list)
    """For a branch: the RUN@STEP of its parent, and of each earlier ancestor."""


def read_runs(paths: Sequence[Path]) -> list[RunLog]:
    """Each run is named by its path, relative to the runs' common parent."""
    distinct = {Path(os.path.abspath(path)): path for path in paths}
    parent = os.path.commonpath([absolute.parent for absolute in distinct])
    return [_read(str(absolute.relative_to(parent)), path) for absolute, path in distinct.items()]


def _read(name: str, path: Path) -> RunLog:
    job = stored_job.read(path / JOB)
    if job is None:
        problem = "is not the folder of a run" if path.exists() else "does not exist"
        raise JobError(f"{path} {problem}. Name a folder that `singa-py train --out` wrote.")
    run = RunLog(name, path, job, ancestry=ancestry(path))
    _read_result(run)
    _read_metrics(run)
    return run


def _read_result(run: RunLog) -> None:
    try:
        run.result = msgspec.json.decode((run.path / RESULT).read_bytes(), type=FinalResult)
    except FileNotFoundError:
        run.notes.append("Training has not finished, so there are no final results.")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        run.notes.append(f"{RESULT} is damaged ({error}). Training again writes it anew.")


def _read_metrics(run: RunLog) -> None:
    if not (run.path / METRICS).exists():
        run.notes.append(f"{METRICS} is missing, so there are no curves or times.")
        return
    damaged = []
    with (run.path / METRICS).open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                _add_line(run, msgspec.json.decode(text))
            except (msgspec.DecodeError, UnicodeDecodeError):
                if text.endswith(b"\n"):  # a line without its end is still being written
                    damaged.append(number)
    if damaged:
        run.notes.append(
            f"{METRICS} has {len(damaged):,} damaged line(s), from line {damaged[0]:,}, left out."
        )
    if not run.lines:
        run.notes.append("No step has been logged, so there are no curves or times.")


def _add_line(run: RunLog, record: Any) -> None:
    line = msgspec.convert(record, LoggedStep)
    run.lines.append(line)
    for split, scores in {"train": record, **line.held_out()}.items():
        for metric, value in scores.items():
            if metric not in ("step", "count") and isinstance(value, int | float):
                run.curves.setdefault(metric, {}).setdefault(split, []).append((line.step, value))
