"""Gives open work to workers, and gives it again when one is late, lost or too slow.

Any worker can compute any leaf, and shards keep the first answer, so dealing twice is always safe.
"""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from singa_py.job import Training
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.scheduler.timeouts import Timeouts
from singa_py.step.modes import is_round, steps_of
from singa_py.step.protocol import Relay, Task, TaskStats, Work
from singa_py.step.shares import even_runs, runs_by_speed, slowness
from singa_py.tree import Span, subtrees

_LATE = 2.0  # times the round trip of the median task of the same work
_TRIAL_SECONDS, _TRIAL_STEPS = 2.0, 100  # between the chances that a slow worker gets


@dataclass(eq=False)
class _Open:
    work: Work
    run: Span
    avoid: Collection[NodeInfo]
    waiting: list[Span]
    since: float
    assignment: list["Assignment"] = field(default_factory=list)
    repeats: int = 0
    round_trips: list[float] = field(default_factory=list)
    """Of the tasks that are answered, quickest first."""


@dataclass(eq=False)
class Assignment:
    task: Task
    worker: NodeInfo
    at: float
    nodes_left: set[Span]
    seconds: float = 0.0
    grains: int = 0
    is_replaced: bool = False


def _busy_seconds(stats: TaskStats) -> float:
    return stats.seconds["compute"] + stats.seconds["input"]


class Scheduler:
    def __init__(self, training: Training, roster: Roster, timeouts: Timeouts) -> None:
        self._training, self._roster, self._timeouts = training, roster, timeouts
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._unfinished: dict[NodeInfo, dict[int, Assignment]] = {}
        self._by_number: dict[int, Assignment] = {}
        self._state_holders: dict[int, tuple[NodeInfo, int]] = {}
        """For each group, who has its updater state, and for which step."""
        self._tried_at = 0.0

    def open(
        self, work: Work, now: float, run: Span | None = None, avoid: Collection[NodeInfo] = ()
    ) -> None:
        run = run or Span(0, work.leaves)
        self._open[work.number] = _Open(work, run, avoid, [run], now)

    def close(self, work: Work, now: float) -> None:
        done = self._open.pop(work.number, None)
        if done is not None and done.assignment and work.audit != "compared":
            computing = max(assignment.seconds for assignment in done.assignment)
            self._timeouts.record(work.evaluate, now - done.assignment[0].at, computing)

    def assign(self, now: float) -> list[Assignment]:
        """What waits, as far as there are workers for it."""
        assignment: list[Assignment] = []
        for opened in self._open.values():
            if opened.waiting and (workers := self._workers_for(opened)):
                runs, opened.waiting, opened.since = opened.waiting, [], now
                for run in runs:
                    assignment += self._share(opened, run, workers, now)
        return assignment

    def finish(self, stats: TaskStats, now: float) -> bool:
        """Take note of a worker's answer. False for a repeat, or one that was given up."""
        assignment = self._by_number.get(stats.task)
        if assignment is None or stats.node not in assignment.nodes_left:
            return False
        assignment.nodes_left.remove(stats.node)
        assignment.seconds += _busy_seconds(stats)
        assignment.grains += stats.grains
        if not assignment.nodes_left:
            self._release(assignment)
            work = assignment.task.work
            seconds = self._seconds_for(assignment, now)
            if assignment.grains:
                if assignment.is_replaced:
                    assignment.worker.speed.stall(assignment.at, now)
                assignment.worker.speed.measure(seconds / assignment.grains)
            # A late answer may come of parameters that were changed as they were read.
            if is_round(self._training.job, work) and work.number in self._open:
                next_step = steps_of(self._training, work).stop
                self._state_holders[assignment.task.run.start] = assignment.worker, next_step
        return True

    def measure_burst(self, stats_list: list[TaskStats], steps: int) -> None:
        """Of steps that were not dealt one by one: an effort from each shard's worker."""
        for worker, stats in zip(self._roster.shards, stats_list, strict=True):
            if stats.grains:
                worker.speed.measure(_busy_seconds(stats) / stats.grains)
        seconds, computing = (
            sum(stats_list[0].seconds.values()),
            max(map(_busy_seconds, stats_list)),
        )
        self._timeouts.record(None, seconds / steps, computing / steps)

    def lose(self, worker: NodeInfo) -> None:
        """Even a task that shard 0 has heard of may not have reached the other shards."""
        for opened in self._open.values():
            for assignment in opened.assignment:
                relay = assignment.task.relay
                if assignment.worker is worker or (relay and relay.worker == worker.peer):
                    if not assignment.is_replaced:
                        opened.waiting.append(assignment.task.run)
                    assignment.is_replaced = True
                    self._release(assignment)
        for assignment in list(self._unfinished.get(worker, {}).values()):
            self._release(assignment)

    def rests(self, worker: NodeInfo) -> None:
        """It has stopped computing, so it will not answer tasks of work that is over."""
        for assignment in list(self._unfinished.get(worker, {}).values()):
            if assignment.task.work.number not in self._open:
                self._release(assignment)

    def watch(self, now: float) -> list[Assignment]:
        """Give what is overdue to idle workers too, and begin again what has got lost."""
        backups: list[Assignment] = []
        for opened in self._open.values():
            kind = opened.work.evaluate
            owed = [assignment for assignment in opened.assignment if assignment.nodes_left]
            lost_after = self._timeouts.lost_after(kind) * 2**opened.repeats
            is_computed = any(x.worker.has_computed and not x.worker.is_silent for x in owed)
            if now - opened.since > lost_after and not opened.waiting and not is_computed:
                for assignment in opened.assignment:
                    assignment.is_replaced = True
                    self._release(assignment)
                opened.waiting, opened.repeats = [opened.run], opened.repeats + 1
            due = now - self._timeouts.overdue_after(kind, opened.round_trips)
            if overdue := [
                assignment
                for assignment in owed
                if assignment.at < due and not assignment.is_replaced
            ]:
                backups += self._back_up(opened, overdue, now)
        self._retry_slow_workers(now)
        return backups

    def _seconds_for(self, assignment: Assignment, now: float) -> float:
        """Lateness that the worker did not see, such as waiting for a core, counts if it is rare.

        What all suffer, such as a busy server, says nothing about who should get the work.
        """
        opened, round_trip = self._open.get(assignment.task.work.number), now - assignment.at
        if opened is None or assignment.is_replaced:
            return round_trip
        middle, trips = (len(opened.assignment) - 1) // 2, opened.round_trips
        is_late = len(trips) > middle and round_trip - assignment.seconds > _LATE * trips[middle]
        trips.append(round_trip)
        return round_trip if is_late else assignment.seconds

    def _retry_slow_workers(self, now: float) -> None:
        """A worker with few grains or none could never show that it has recovered."""
        if now - self._tried_at > max(
            _TRIAL_SECONDS, _TRIAL_STEPS * (self._timeouts.usual(None) or 0)
        ):
            self._tried_at, speeds = now, [worker.speed for worker in self._roster.workers]
            for speed, slow in zip(speeds, slowness(speeds), strict=True):
                if slow > 1:
                    speed.retry()

    def _available(self, avoid: Collection[NodeInfo]) -> list[NodeInfo]:
        """Without those still at work that others have finished, unless no other is left."""
        live = [
            x for x in self._roster.workers if x.is_ready and not x.is_silent and x not in avoid
        ]
        return [worker for worker in live if not self._is_behind(worker)] or live

    def _is_behind(self, worker: NodeInfo) -> bool:
        tasks = self._unfinished.get(worker)
        return bool(tasks and next(iter(tasks.values())).task.work.number not in self._open)

    def _workers_for(self, opened: _Open) -> list[NodeInfo]:
        workers, train, work = self._available(opened.avoid), self._training.job.train, opened.work
        if train.mode != "async" or work.evaluate or work.audit == "compared" or not workers:
            return workers
        groups = train.groups or 1
        if len(workers) < groups:
            return [min(workers, key=lambda worker: len(self._unfinished.get(worker, ())))]
        start, stop = even_runs(len(workers), groups)[work.group]
        return workers[start:stop]

    def _back_up(
        self, opened: _Open, overdue: list[Assignment], now: float
    ) -> Iterable[Assignment]:
        idle = [x for x in self._available(opened.avoid) if x not in self._unfinished]
        for assignment, (start, stop) in zip(
            overdue, even_runs(len(idle), len(overdue)), strict=True
        ):
            if start < stop:
                assignment.is_replaced = True
                yield from self._share(opened, assignment.task.run, idle[start:stop], now)

    def _share(
        self, opened: _Open, run: Span, workers: list[NodeInfo], now: float
    ) -> list[Assignment]:
        work, slownesses = opened.work, self.slownesses(workers, run)
        if work.audit == "compared":
            # Answers compare only if they are cut alike.
            fastest = min(
                workers, key=lambda x: (len(self._unfinished.get(x, ())), x.speed.seconds or 0)
            )
            return [self._give(opened, fastest, run, now)]
        shares = [
            (worker, Span(run.start + start, run.start + stop))
            for worker, (start, stop) in zip(
                workers, runs_by_speed(run.size, slownesses), strict=True
            )
            if start < stop
        ]
        if is_round(self._training.job, work):
            return self._share_groups(opened, shares, workers, slownesses, now)
        is_plain = not (opened.assignment or work.audit or work.evaluate)
        relays = self._relays(work, shares) if is_plain and len(shares) > 1 else {}
        return [self._give(opened, x, own, now, relays.get(x.hello.node)) for x, own in shares]

    def slownesses(self, workers: list[NodeInfo], run: Span) -> list[float]:
        """Uneven runs are more nodes to send, which on a slow link costs more than they save."""
        speeds = [worker.speed for worker in workers]
        known = [speed.seconds for speed in speeds if speed.seconds] or [0.0]
        saved = (max(known) - min(known)) * run.size / len(workers)
        is_worth_it = (
            self._training.job.train.mode == "local" or saved > self._timeouts.least_transfer / 2
        )
        return slowness(speeds) if is_worth_it else [1.0] * len(workers)

    def _share_groups(
        self,
        opened: _Open,
        shares: list[tuple[NodeInfo, Span]],
        workers: list[NodeInfo],
        slownesses: list[float],
        now: float,
    ) -> list[Assignment]:
        """With more workers than groups, each group has a team, which its fastest member leads.

        An audit could not tell who in a team is wrong, so under it the others stand by.
        """
        work = opened.work
        if opened.assignment or len(workers) <= work.leaves or self._training.job.cluster.audit:
            return [
                self._give(opened, worker, Span(group, group + 1), now)
                for worker, run in shares
                for group in range(*run)
            ]
        assignment = []
        for group, places in enumerate(even_runs(len(workers), work.leaves)):
            leader, *team = (workers[i] for i in sorted(range(*places), key=slownesses.__getitem__))
            assignment.append(self._give(opened, leader, Span(group, group + 1), now, team=team))
        return assignment

    def _relays(self, work: Work, shares: list[tuple[NodeInfo, Span]]) -> dict[str, Relay]:
        """For each machine whose sums cross the network, and would be fewer if added first."""
        relays, root = {}, Span(0, work.leaves)
        homes = {shard.hello.node for shard in self._roster.shards}
        for node, mates in itertools.groupby(shares, lambda share: share[0].hello.node):
            if homes != {node}:
                workers, runs = zip(*mates, strict=True)
                whole = Span(runs[0].start, runs[-1].stop)
                if len([*subtrees(whole, root)]) < sum(len([*subtrees(x, root)]) for x in runs):
                    relays[node] = Relay(workers[-1].peer, whole)
        return relays

    def _give(
        self,
        opened: _Open,
        worker: NodeInfo,
        run: Span,
        now: float,
        relay: Relay | None = None,
        team: Iterable[NodeInfo] = (),
    ) -> Assignment:
        work, has_state = opened.work, False
        if is_round(self._training.job, work):
            has_state = self._state_holders.pop(run.start, None) == (worker, work.step)
        mates = tuple(mate.peer for mate in team)
        task = Task(next(self._numbers), work, worker.peer, run, relay, has_state, mates)
        assignment = Assignment(task, worker, now, set(subtrees(run, Span(0, work.leaves))))
        opened.assignment.append(assignment)
        self._unfinished.setdefault(worker, {})[task.number] = self._by_number[task.number] = (
            assignment
        )
        return assignment

    def _release(self, assignment: Assignment) -> None:
        assignment.nodes_left = set()
        if self._by_number.pop(assignment.task.number, None) is not None:
            del (own := self._unfinished[assignment.worker])[assignment.task.number]
            if not own:
                del self._unfinished[assignment.worker]
