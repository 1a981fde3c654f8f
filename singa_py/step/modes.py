"""What `train.mode` decides: which steps are in flight, what they read, and which counts next.

A step is one batch in every mode. Mode "local" is the synchronous mode on a larger scale: the
leaves of its tree are groups, a leaf's gradient is minus the group's change over a round of
steps, and the shards' updater is the merge.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from singa_py.errors import RunError
from singa_py.job import Job, TrainingSpec
from singa_py.optim.updaters import Nesterov, Sgd, Updater
from singa_py.step.protocol import Work

MODEL, BEST, AVERAGE, PAST = "model", "best", "average", "past/"
"""Names of the states that shards and checkpoints hold. PAST is followed by a version."""


def is_round(job: Job, work: Work) -> bool:
    return job.train.mode == "local" and work.evaluate is None


def shard_updater(job: Job) -> Updater:
    train = job.train
    if train.mode != "local":
        return job.updater
    if train.merge != "nesterov":
        return Sgd(lr=1.0)
    momentum = 0.9 if train.outer_momentum is None else train.outer_momentum
    return Nesterov(lr=train.outer_lr or 0.7, momentum=momentum)


def updater_states(job: Job) -> list[str]:
    owner = "outer" if job.train.mode == "local" else "updater"
    return [f"{owner}/{state}" for state in shard_updater(job).rule.states]


def group_states(job: Job, group: int) -> list[str]:
    return [f"group{group}/{state}" for state in job.updater.rule.states]


def state_names(job: Job) -> list[str]:
    """The names of all states that a shard holds, except for past versions."""
    names = [MODEL, *updater_states(job)]
    if job.train.mode == "local":
        for group in range(job.train.groups or 0):
            names += group_states(job, group)
    if job.train.is_averaged:
        names.append(AVERAGE)
    return [*names, BEST] if job.train.early_stopping else names


def steps_of(training: TrainingSpec, work: Work) -> range:
    """The batches that a piece of work trains on. In a round, the groups take them in turn."""
    return range(work.step, min(work.step + training.round_steps, training.steps))


class StepStart(NamedTuple):
    step: int
    group: int
    version: int


class FixedOrder:
    """Modes "sync", "stale" and "local", in which the job alone decides the order of updates."""

    def __init__(self, training: TrainingSpec, version: int) -> None:
        train = training.job.train
        self._training, self._staleness = training, train.staleness or 0
        self._steps_per_work = (train.groups or 1) * (train.period or 1)
        self._next = version

    def leaves(self, step: int) -> int:
        training = self._training
        if training.job.train.mode == "local":
            return min(training.job.train.groups or 1, training.steps - step)
        return training.grains(step)

    def starts(self, version: int, in_flight: list[Work]) -> Iterator[StepStart]:
        """The steps to begin, now that the parameters are at `version`."""
        while self._next < self._training.steps and self._next <= version + self._staleness:
            yield StepStart(self._next, 0, max(0, self._next - self._staleness))
            self._next += self._steps_per_work

    def choose(self, version: int, in_flight: list[Work], complete: list[Work]) -> Work | None:
        """The work to commit next, if any. `complete` is in the order of completion."""
        return in_flight[0] if in_flight[0] in complete else None

    def keep_from(self, version: int, in_flight: list[Work]) -> int:
        """The oldest version that may still be read."""
        return max(0, version - self._staleness)

    def owed(self, in_flight: list[Work]) -> list[int]:
        """The batches that a checkpoint must list, as its step does not show that they are due."""
        return []


class ArrivalOrder(FixedOrder):
    """Mode "async". A group that is free takes the next batch and the newest parameters."""

    def __init__(self, training: TrainingSpec, version: int, owed: list[int]) -> None:
        """`owed` are the batches that were begun before `version`, and have not counted."""
        super().__init__(training, version + len(owed))
        self._owed, self._bound = list(owed), training.job.train.staleness
        self._groups = training.job.train.groups or 1
        self._turns = itertools.cycle(range(self._groups))

    def starts(self, version: int, in_flight: list[Work]) -> Iterator[StepStart]:
        busy = {work.group for work in in_flight}
        most = self._groups if self._bound is None else min(self._groups, self._bound + 1)
        while len(busy) < most and (self._owed or self._next < self._training.steps):
            group = next(group for group in self._turns if group not in busy)
            busy.add(group)
            if not self._owed:
                self._owed.append(self._next)
                self._next += 1
            yield StepStart(self._owed.pop(0), group, version)

    def choose(self, version: int, in_flight: list[Work], complete: list[Work]) -> Work | None:
        """A step waits if committing it would make another in flight staler than the bound."""
        for work in complete:
            others = (other for other in in_flight if other is not work)
            if self._bound is None or all(
                place - other.version <= self._bound
                for place, other in enumerate(others, version + 1)
            ):
                return work
        return None

    def keep_from(self, version: int, in_flight: list[Work]) -> int:
        return in_flight[0].version if in_flight else version

    def owed(self, in_flight: list[Work]) -> list[int]:
        return sorted([*self._owed, *(work.step for work in in_flight)])


class RecordedOrder(FixedOrder):
    """Mode "async" in a replay, which follows the order that the run recorded."""

    def __init__(
        self, training: TrainingSpec, version: int, order: Iterable[tuple[int, int, int]]
    ) -> None:
        super().__init__(training, version)
        self._first, self._order = version, [StepStart(*entry) for entry in order]
        reads = [start.version for start in reversed(self._order)]
        self._oldest_reads = list(itertools.accumulate(reads, min))[::-1]

    def starts(self, version: int, in_flight: list[Work]) -> Iterator[StepStart]:
        ahead = version + (self._training.job.train.groups or 1)
        for start in self._order[self._next - self._first : ahead - self._first]:
            if start.version > version:
                break
            yield start
            self._next += 1
        if self._next == version:
            raise RunError(f"the order of updates is not recorded from step {version + 1} on.")

    def keep_from(self, version: int, in_flight: list[Work]) -> int:
        place = version - self._first
        return min([version, *self._oldest_reads[place : place + 1]])
