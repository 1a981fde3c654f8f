"""Assigns open work to workers, and assigns it again when a worker is late, lost or too slow.

Any worker can compute any leaf, and shards keep the first answer, so assigning twice is safe.
"""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from singa_py.job import TrainingSpec
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.scheduler.timeouts import Timeouts
from singa_py.step.modes import is_round, steps_of
from singa_py.step.protocol import Relay, Task, TaskStats, Work
from singa_py.step.shares import (
    Costs,
    grain_costs,
    slowness,
    split_by_cost,
    split_by_speed,
    split_evenly,
)
from singa_py.tree import Span, subtrees

_LATE = 2.0  # times the round trip of the median task of the same work
_RETRY_SECONDS, _RETRY_STEPS = 2.0, 100  # between the chances that a slow worker gets

_Shares = list[tuple[NodeInfo, Span]]


@dataclass(eq=False)
class Assignment:
    task: Task
    worker: NodeInfo
    at: float
    subtrees_left: set[Span]
    seconds: float = 0.0
    grains: int = 0
    is_replaced: bool = False


@dataclass(eq=False)
class _OpenWork:
    work: Work
    span: Span
    avoid: Collection[NodeInfo]
    unassigned: list[Span]
    since: float
    assignments: list[Assignment] = field(default_factory=list)
    repeats: int = 0
    round_trips: list[float] = field(default_factory=list)
    """The seconds that each answered task took, quickest first."""


def _busy_seconds(stats: TaskStats) -> float:
    return stats.seconds["compute"] + stats.seconds["input"]


class Scheduler:
    def __init__(self, training: TrainingSpec, roster: Roster, timeouts: Timeouts) -> None:
        self._training, self._roster, self._timeouts = training, roster, timeouts
        self._numbers = itertools.count()
        self._open: dict[int, _OpenWork] = {}
        self._unfinished: dict[NodeInfo, dict[int, Assignment]] = {}
        self._by_number: dict[int, Assignment] = {}
        self._state_holders: dict[int, tuple[NodeInfo, int]] = {}
        """For each group, the worker that has its updater state, and the step that this is for."""
        self._retried_at = 0.0

    def open(
        self, work: Work, now: float, span: Span | None = None, avoid: Collection[NodeInfo] = ()
    ) -> None:
        span = span or Span(0, work.leaves)
        self._open[work.number] = _OpenWork(work, span, avoid, [span], now)

    def close(self, work: Work, now: float) -> None:
        done = self._open.pop(work.number, None)
        if done is not None and done.assignments and work.audit != "compared":
            computing = max(assignment.seconds for assignment in done.assignments)
            self._timeouts.record(work.evaluate, now - done.assignments[0].at, computing)

    def assign(self, now: float) -> list[Assignment]:
        """Hand out the unassigned leaves, as far as there are workers for them."""
        assignments: list[Assignment] = []
        for opened in self._open.values():
            if opened.unassigned and (workers := self._workers_for(opened)):
                spans, opened.unassigned, opened.since = opened.unassigned, [], now
                for span in spans:
                    assignments += self._split(opened, span, workers, now)
        return assignments

    def finish(self, stats: TaskStats, now: float) -> bool:
        """Note a worker's answer. False for a repeated answer, or one whose task was given up."""
        assignment = self._by_number.get(stats.task)
        if assignment is None or stats.subtree not in assignment.subtrees_left:
            return False
        assignment.subtrees_left.remove(stats.subtree)
        assignment.seconds += _busy_seconds(stats)
        assignment.grains += stats.grains
        if not assignment.subtrees_left:
            self._release(assignment)
            task, worker = assignment.task, assignment.worker
            seconds = self._seconds_for(assignment, now)
            if assignment.grains:
                if assignment.is_replaced:
                    worker.speed.stall(assignment.at, now)
                costs = self._costs(task.work, task.span)
                size = assignment.grains if costs is None else float(costs.sum())
                worker.speed.measure(seconds / size)
            # A late worker may have read parameters while they changed, so its state is not used.
            if is_round(self._training.job, task.work) and task.work.number in self._open:
                next_step = steps_of(self._training, task.work).stop
                self._state_holders[task.span.start] = worker, next_step
        return True

    def measure_burst(self, by_shard: list[TaskStats], steps: int) -> None:
        """Learn speeds and durations from a burst, whose steps were not assigned one by one."""
        for worker, stats in zip(self._roster.shards, by_shard, strict=True):
            if stats.grains:
                worker.speed.measure(_busy_seconds(stats) / stats.grains)
        seconds, computing = sum(by_shard[0].seconds.values()), max(map(_busy_seconds, by_shard))
        self._timeouts.record(None, seconds / steps, computing / steps)

    def lose(self, worker: NodeInfo) -> None:
        """Its answered tasks are assigned again too, as they may not have reached every shard."""
        for opened in self._open.values():
            for assignment in opened.assignments:
                relay = assignment.task.relay
                if assignment.worker is worker or (relay and relay.worker == worker.peer):
                    if not assignment.is_replaced:
                        opened.unassigned.append(assignment.task.span)
                    assignment.is_replaced = True
                    self._release(assignment)
        for assignment in list(self._unfinished.get(worker, {}).values()):
            self._release(assignment)

    def note_idle(self, worker: NodeInfo) -> None:
        """An idle worker has dropped its tasks of work that is over, and will not answer them."""
        for assignment in list(self._unfinished.get(worker, {}).values()):
            if assignment.task.work.number not in self._open:
                self._release(assignment)

    def watch(self, now: float) -> list[Assignment]:
        """Give overdue tasks to idle workers too, and begin again any work that has got lost."""
        backups: list[Assignment] = []
        for opened in self._open.values():
            kind = opened.work.evaluate
            owed = [assignment for assignment in opened.assignments if assignment.subtrees_left]
            lost_after = self._timeouts.lost_after(kind) * 2**opened.repeats
            is_computed = any(x.worker.has_computed and not x.worker.is_silent for x in owed)
            if now - opened.since > lost_after and not opened.unassigned and not is_computed:
                for assignment in opened.assignments:
                    assignment.is_replaced = True
                    self._release(assignment)
                opened.unassigned, opened.repeats = [opened.span], opened.repeats + 1
            due = now - self._timeouts.overdue_after(kind, opened.round_trips)
            if overdue := [x for x in owed if x.at < due and not x.is_replaced]:
                backups += self._back_up(opened, overdue, now)
        self._retry_slow_workers(now)
        return backups

    def slownesses(self, workers: list[NodeInfo], leaves: int) -> list[float]:
        """All 1 on a slow link, where uneven spans cost more in messages than they save."""
        if self._training.fit.splits_evenly:
            return [1.0] * len(workers)
        speeds = [worker.speed for worker in workers]
        known = [speed.seconds for speed in speeds if speed.seconds] or [0.0]
        saved = (max(known) - min(known)) * leaves / len(workers)
        if self._training.job.train.mode == "local" or saved > self._timeouts.least_transfer / 2:
            return slowness(speeds)
        return [1.0] * len(workers)

    def _seconds_for(self, assignment: Assignment, now: float) -> float:
        """The time by which a worker's speed is judged.

        That is its own measure, unless it answered much later than the others, as when it waited
        for a core. A delay that all suffer, such as a busy server, is not held against it.
        """
        opened, round_trip = self._open.get(assignment.task.work.number), now - assignment.at
        if opened is None or assignment.is_replaced:
            return round_trip
        middle, trips = (len(opened.assignments) - 1) // 2, opened.round_trips
        is_late = len(trips) > middle and round_trip - assignment.seconds > _LATE * trips[middle]
        trips.append(round_trip)
        return round_trip if is_late else assignment.seconds

    def _retry_slow_workers(self, now: float) -> None:
        """A worker with few grains or none could never show that it has recovered."""
        interval = max(_RETRY_SECONDS, _RETRY_STEPS * (self._timeouts.usual(None) or 0))
        if now - self._retried_at > interval:
            self._retried_at, speeds = now, [worker.speed for worker in self._roster.workers]
            for speed, slow in zip(speeds, slowness(speeds), strict=True):
                if slow > 1:
                    speed.retry()

    def _available(self, avoid: Collection[NodeInfo]) -> list[NodeInfo]:
        """Workers still busy with work that others have finished are used only as a last resort."""
        live = [
            x for x in self._roster.workers if x.is_ready and not x.is_silent and x not in avoid
        ]
        return [worker for worker in live if not self._is_behind(worker)] or live

    def _is_behind(self, worker: NodeInfo) -> bool:
        tasks = self._unfinished.get(worker)
        return bool(tasks and next(iter(tasks.values())).task.work.number not in self._open)

    def _workers_for(self, opened: _OpenWork) -> list[NodeInfo]:
        """In mode "async" each group has its own workers. Any other work may use them all."""
        workers, train, work = self._available(opened.avoid), self._training.job.train, opened.work
        if train.mode != "async" or work.evaluate or work.audit == "compared" or not workers:
            return workers
        groups = train.groups or 1
        if len(workers) < groups:
            return [min(workers, key=lambda worker: len(self._unfinished.get(worker, ())))]
        start, stop = split_evenly(len(workers), groups)[work.group]
        return workers[start:stop]

    def _back_up(
        self, opened: _OpenWork, overdue: list[Assignment], now: float
    ) -> Iterable[Assignment]:
        idle = [x for x in self._available(opened.avoid) if x not in self._unfinished]
        for late, (start, stop) in zip(overdue, split_evenly(len(idle), len(overdue)), strict=True):
            if start < stop:
                late.is_replaced = True
                yield from self._split(opened, late.task.span, idle[start:stop], now)

    def _costs(self, work: Work, span: Span) -> Costs:
        """The tokens of these grains, in units of the work's mean grain."""
        if is_round(self._training.job, work):
            return None
        costs = grain_costs(self._training, work.step, work.evaluate)
        return None if costs is None else costs[span.start : span.stop] / costs.mean()

    def _split(
        self, opened: _OpenWork, span: Span, workers: list[NodeInfo], now: float
    ) -> list[Assignment]:
        work, slownesses = opened.work, self.slownesses(workers, span.size)
        if work.audit == "compared":
            # Two answers can be compared only if they cover the same subtrees.
            fastest = min(
                workers, key=lambda x: (len(self._unfinished.get(x, ())), x.speed.seconds or 0)
            )
            return [self._give(opened, fastest, span, now)]
        if (costs := self._costs(work, span)) is None:
            parts = zip(workers, split_by_speed(span.size, slownesses), strict=True)
        else:
            parts = zip(workers, split_by_cost(costs, slownesses), strict=True)
        shares = [
            (worker, Span(span.start + part.start, span.start + part.stop))
            for worker, part in parts
            if part.size
        ]
        if is_round(self._training.job, work):
            return self._split_groups(opened, shares, workers, slownesses, now)
        is_plain = not (opened.assignments or work.audit or work.evaluate)
        relays = self._relays(work, shares) if is_plain and len(shares) > 1 else {}
        return [self._give(opened, x, own, now, relays.get(x.hello.machine)) for x, own in shares]

    def _split_groups(
        self,
        opened: _OpenWork,
        shares: _Shares,
        workers: list[NodeInfo],
        slownesses: list[float],
        now: float,
    ) -> list[Assignment]:
        """With more workers than groups, a group's fastest worker leads it and the others help.

        An audit could not tell which of them is wrong, so under audit there are no helpers.
        """
        work = opened.work
        if opened.assignments or len(workers) <= work.leaves or self._training.job.cluster.audit:
            return [
                self._give(opened, worker, Span(group, group + 1), now)
                for worker, span in shares
                for group in range(*span)
            ]
        assignments = []
        for group, places in enumerate(split_evenly(len(workers), work.leaves)):
            fastest_first = sorted(range(*places), key=slownesses.__getitem__)
            leader, *helpers = (workers[place] for place in fastest_first)
            assignments.append(
                self._give(opened, leader, Span(group, group + 1), now, None, helpers)
            )
        return assignments

    def _relays(self, work: Work, shares: _Shares) -> dict[str, Relay]:
        """A relay for each machine that would send fewer sums over the network by adding first."""
        relays, root = {}, Span(0, work.leaves)
        shard_machines = {shard.hello.machine for shard in self._roster.shards}
        for machine, own in itertools.groupby(shares, lambda share: share[0].hello.machine):
            if shard_machines != {machine}:
                workers, spans = zip(*own, strict=True)
                whole = Span(spans[0].start, spans[-1].stop)
                if len([*subtrees(whole, root)]) < sum(len([*subtrees(x, root)]) for x in spans):
                    relays[machine] = Relay(workers[-1].peer, whole)
        return relays

    def _give(
        self,
        opened: _OpenWork,
        worker: NodeInfo,
        span: Span,
        now: float,
        relay: Relay | None = None,
        helpers: Iterable[NodeInfo] = (),
    ) -> Assignment:
        work, has_state = opened.work, False
        if is_round(self._training.job, work):
            has_state = self._state_holders.pop(span.start, None) == (worker, work.step)
        peers = tuple(helper.peer for helper in helpers)
        task = Task(next(self._numbers), work, worker.peer, span, relay, has_state, peers)
        assignment = Assignment(task, worker, now, set(subtrees(span, Span(0, work.leaves))))
        opened.assignments.append(assignment)
        self._by_number[task.number] = assignment
        self._unfinished.setdefault(worker, {})[task.number] = assignment
        return assignment

    def _release(self, assignment: Assignment) -> None:
        assignment.subtrees_left = set()
        if self._by_number.pop(assignment.task.number, None) is not None:
            own = self._unfinished[assignment.worker]
            del own[assignment.task.number]
            if not own:
                del self._unfinished[assignment.worker]
