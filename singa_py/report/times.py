"""Where each worker's time went."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from singa_py.report.runs import LoggedStep
from singa_py.step.stopwatch import PHASES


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
    """Steps that were trained by one number of workers. A run that was resized has several."""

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
