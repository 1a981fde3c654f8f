"""Assigns open work to workers, and assigns it again when a worker is late, lost or too slow.

Any worker can compute any leaf, and shards keep the first answer, so assigning twice is safe.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from singa_py.comm import Peer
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
    tokens: float | None
    """The size of the task in mean grains, if grains differ."""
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
    costs: Costs
    """The tokens of each of the work's grains, in units of their mean."""
    assignments: list[Assignment] = field(default_factory=list)
    repeats: int = 0
    round_trips: list[float] = field(default_factory=list)
    """The seconds that each answered task took, quickest first."""
    by_peer: dict[Peer, list[Assignment]] = field(default_factory=lambda: defaultdict(list))
    """The assignments that need each process, as their worker or their relay."""

    def costs_of(self, span: Span) -> Costs:
        return None if self.costs is None else self.costs[span.start : span.stop]


def _busy_seconds(stats: TaskStats) -> float:
    return stats.seconds["compute"] + stats.seconds["input"]


class Scheduler:
    def __init__(self, training: TrainingSpec, roster: Roster, timeouts: Timeouts) -> None:
        self._training, self._roster, self._timeouts = training, roster, timeouts
        self._numbers = itertools.count()
        self._open: dict[int, _OpenWork] = {}
        self._incomplete: dict[int, _OpenWork] = {}
        """The open work that has unassigned leaves."""
        self._ids = {node: shard for shard, node in enumerate(roster.shards)}
        """For `Task.worker_id`. Other workers get theirs with their first task."""
        self._unfinished: dict[NodeInfo, dict[int, Assignment]] = {}
        self._by_number: dict[int, Assignment] = {}
        self._state_holders: dict[int, tuple[NodeInfo, int]] = {}
        """For each group, the worker that has its updater state, and the step that this is for."""
        self._last_costs: tuple[tuple[int, str | None] | None, Costs] = None, None
        self._retried_at = 0.0

    def open(
        self, work: Work, now: float, span: Span | None = None, avoid: Collection[NodeInfo] = ()
    ) -> None:
        span = span or Span(0, work.leaves)
        opened = _OpenWork(work, span, avoid, [span], now, self._costs(work))
        self._open[work.number] = self._incomplete[work.number] = opened

    def close(self, work: Work, now: float) -> None:
        done = self._open.pop(work.number, None)
        self._incomplete.pop(work.number, None)
        if done is not None and done.assignments and work.audit != "compared":
            computing = max(assignment.seconds for assignment in done.assignments)
            self._timeouts.record(work.evaluate, now - done.assignments[0].at, computing)

    def assign(self, now: float) -> list[Assignment]:
        """Hand out the unassigned leaves, as far as there are workers for them."""
        assignments: list[Assignment] = []
        checkers = self._checkers()
        for number, opened in sorted(self._incomplete.items()):
            if workers := self._checker_for(opened, checkers) or self._workers_for(opened):
                del self._incomplete[number]
                spans, opened.unassigned, opened.since = opened.unassigned, [], now
                # Each span goes to workers of its own, as far as there are enough.
                teams = split_evenly(len(workers), min(len(workers), len(spans)))
                for span, (start, stop) in zip(spans, itertools.cycle(teams)):
                    assignments += self._split(opened, span, workers[start:stop], now)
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
                size = assignment.grains if assignment.tokens is None else assignment.tokens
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
        for number, opened in self._open.items():
            for assignment in opened.by_peer.pop(worker.peer, ()):
                if not assignment.is_replaced:
                    opened.unassigned.append(assignment.task.span)
                    self._incomplete[number] = opened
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
        idle: list[NodeInfo] | None = None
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
                self._incomplete[opened.work.number] = opened
            due = now - self._timeouts.overdue_after(kind, opened.round_trips)
            if overdue := [x for x in owed if x.at < due and not x.is_replaced]:
                if idle is None:
                    idle = [x for x in self._available(()) if x not in self._unfinished]
                backups += self._back_up(opened, overdue, idle, now)
                idle = [worker for worker in idle if worker not in self._unfinished]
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
        live = [worker for worker in self._roster.workers if worker.is_live and worker not in avoid]
        return [worker for worker in live if not self._is_behind(worker)] or live

    def _is_behind(self, worker: NodeInfo) -> bool:
        tasks = self._unfinished.get(worker)
        return bool(tasks and next(iter(tasks.values())).task.work.number not in self._open)

    def _checkers(self) -> deque[NodeInfo]:
        """As many workers as there are repeats to assign for audits: the least busy and fastest."""
        repeats = sum(x.work.audit == "compared" for x in self._incomplete.values())
        if not repeats:
            return deque()
        workers = self._available(())
        slow = dict(zip(workers, slowness([worker.speed for worker in workers]), strict=True))
        workers.sort(key=lambda x: (len(self._unfinished.get(x, ())), slow[x], self._id_of(x)))
        return deque(workers[:repeats])

    def _checker_for(self, opened: _OpenWork, checkers: deque[NodeInfo]) -> list[NodeInfo]:
        """They take turns, so that usually each repeats the task of the worker before it."""
        if opened.work.audit == "compared":
            for _ in range(len(checkers)):
                checkers.rotate(-1)
                if checkers[-1] not in opened.avoid:
                    return [checkers[-1]]
        return []

    def _workers_for(self, opened: _OpenWork) -> list[NodeInfo]:
        """In mode "async" each group has its own workers. Any other work may use them all."""
        train, work, everyone = self._training.job.train, opened.work, self._roster.workers
        if train.mode != "async" or work.evaluate or work.audit == "compared":
            return self._available(opened.avoid)
        groups = train.groups or 1
        if len(everyone) >= groups:
            start, stop = (
                len(everyone) * group // groups for group in (work.group, work.group + 1)
            )
            if own := [x for x in everyone[start:stop] if x.is_live and not self._is_behind(x)]:
                return own
        workers = self._available(())
        return [min(workers, key=lambda x: len(self._unfinished.get(x, ())))] if workers else []

    def _back_up(
        self, opened: _OpenWork, overdue: list[Assignment], idle: list[NodeInfo], now: float
    ) -> Iterable[Assignment]:
        idle = [worker for worker in idle if worker not in opened.avoid]
        for late, (start, stop) in zip(overdue, split_evenly(len(idle), len(overdue)), strict=True):
            if start < stop:
                late.is_replaced = True
                yield from self._split(opened, late.task.span, idle[start:stop], now)

    def _costs(self, work: Work) -> Costs:
        if is_round(self._training.job, work):
            return None
        # The repeats of an audit are opened together, and all have the same grains.
        if self._last_costs[0] != (grains := (work.step, work.evaluate)):
            costs = grain_costs(self._training, *grains)
            self._last_costs = grains, None if costs is None else costs / costs.mean()
        return self._last_costs[1]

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
        if (costs := opened.costs_of(span)) is None:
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
        shares.sort(key=lambda share: self._id_of(share[0]))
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
            # Every worker's first group, then every worker's second, and so on.
            turns = sorted(
                (turn, self._id_of(worker), worker, Span(group, group + 1))
                for worker, span in shares
                for turn, group in enumerate(range(*span))
            )
            return [self._give(opened, worker, span, now) for *_, worker, span in turns]
        teams = []
        for group, places in enumerate(split_evenly(len(workers), work.leaves)):
            fastest_first = sorted(range(*places), key=slownesses.__getitem__)
            leader, *helpers = (workers[place] for place in fastest_first)
            teams.append((self._id_of(leader), leader, Span(group, group + 1), helpers))
        return [
            self._give(opened, leader, span, now, None, helpers)
            for _, leader, span, helpers in sorted(teams)
        ]

    def _id_of(self, worker: NodeInfo) -> int:
        """Tasks are given in the order of these, so that few `TaskRange`s describe them."""
        return self._ids.setdefault(worker, len(self._ids))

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
        number, worker_id = next(self._numbers), self._id_of(worker)
        task = Task(number, work, worker.peer, worker_id, span, relay, has_state, peers)
        tokens = None if (costs := opened.costs_of(span)) is None else float(costs.sum())
        assignment = Assignment(
            task, worker, now, set(subtrees(span, Span(0, work.leaves))), tokens
        )
        opened.assignments.append(assignment)
        opened.by_peer[worker.peer].append(assignment)
        if relay is not None:
            opened.by_peer[relay.worker].append(assignment)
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
