"""Gives open work to workers, and gives it again when one is late, lost or too slow.

Any worker can compute any leaf, and shards keep the first answer, so dealing twice is always safe.
"""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from singa_py.job import Training
from singa_py.server.roster import Entry, Roster
from singa_py.server.scheduler.timeouts import Patience
from singa_py.step.modes import is_round, steps_of
from singa_py.step.protocol import Effort, Relay, Task, Work
from singa_py.step.shares import even_runs, runs_by_speed, slowness
from singa_py.tree import Span, subtrees

_LATE = 2.0  # times the round trip of the median task of the same work
_TRIAL_SECONDS, _TRIAL_STEPS = 2.0, 100  # between the chances that a slow worker gets


@dataclass(eq=False)
class _Open:
    work: Work
    run: Span
    avoid: Collection[Entry]
    waiting: list[Span]
    since: float
    dealt: list["Dealt"] = field(default_factory=list)
    repeats: int = 0
    round_trips: list[float] = field(default_factory=list)
    """Of the tasks that are answered, quickest first."""


@dataclass(eq=False)
class Dealt:
    task: Task
    worker: Entry
    at: float
    nodes_left: set[Span]
    seconds: float = 0.0
    grains: int = 0
    is_replaced: bool = False


def _busy_seconds(effort: Effort) -> float:
    return effort.seconds["compute"] + effort.seconds["input"]


class Dealer:
    def __init__(self, training: Training, roster: Roster, patience: Patience) -> None:
        self._training, self._roster, self._patience = training, roster, patience
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._unfinished: dict[Entry, dict[int, Dealt]] = {}
        self._by_number: dict[int, Dealt] = {}
        self._state_holders: dict[int, tuple[Entry, int]] = {}
        """For each group, who has its updater state, and for which step."""
        self._tried_at = 0.0

    def open(
        self, work: Work, now: float, run: Span | None = None, avoid: Collection[Entry] = ()
    ) -> None:
        run = run or Span(0, work.leaves)
        self._open[work.number] = _Open(work, run, avoid, [run], now)

    def close(self, work: Work, now: float) -> None:
        done = self._open.pop(work.number, None)
        if done is not None and done.dealt and work.audit != "compared":
            computing = max(dealt.seconds for dealt in done.dealt)
            self._patience.record(work.evaluate, now - done.dealt[0].at, computing)

    def deal(self, now: float) -> list[Dealt]:
        """What waits, as far as there are workers for it."""
        dealt: list[Dealt] = []
        for opened in self._open.values():
            if opened.waiting and (workers := self._workers_for(opened)):
                runs, opened.waiting, opened.since = opened.waiting, [], now
                for run in runs:
                    dealt += self._share(opened, run, workers, now)
        return dealt

    def finish(self, effort: Effort, now: float) -> bool:
        """Take note of a worker's answer. False for a repeat, or one that was given up."""
        dealt = self._by_number.get(effort.task)
        if dealt is None or effort.node not in dealt.nodes_left:
            return False
        dealt.nodes_left.remove(effort.node)
        dealt.seconds += _busy_seconds(effort)
        dealt.grains += effort.grains
        if not dealt.nodes_left:
            self._release(dealt)
            work = dealt.task.work
            seconds = self._seconds_for(dealt, now)
            if dealt.grains:
                if dealt.is_replaced:
                    dealt.worker.pace.stall(dealt.at, now)
                dealt.worker.pace.measure(seconds / dealt.grains)
            # A late answer may come of parameters that were changed as they were read.
            if is_round(self._training.job, work) and work.number in self._open:
                next_step = steps_of(self._training, work).stop
                self._state_holders[dealt.task.run.start] = dealt.worker, next_step
        return True

    def measure_spell(self, efforts: list[Effort], steps: int) -> None:
        """Of steps that were not dealt one by one: an effort from each shard's worker."""
        for worker, effort in zip(self._roster.shards, efforts, strict=True):
            if effort.grains:
                worker.pace.measure(_busy_seconds(effort) / effort.grains)
        seconds, computing = sum(efforts[0].seconds.values()), max(map(_busy_seconds, efforts))
        self._patience.record(None, seconds / steps, computing / steps)

    def lose(self, worker: Entry) -> None:
        """Even a task that shard 0 has heard of may not have reached the other shards."""
        for opened in self._open.values():
            for dealt in opened.dealt:
                relay = dealt.task.relay
                if dealt.worker is worker or (relay and relay.worker == worker.peer):
                    if not dealt.is_replaced:
                        opened.waiting.append(dealt.task.run)
                    dealt.is_replaced = True
                    self._release(dealt)
        for dealt in list(self._unfinished.get(worker, {}).values()):
            self._release(dealt)

    def rests(self, worker: Entry) -> None:
        """It has stopped computing, so it will not answer tasks of work that is over."""
        for dealt in list(self._unfinished.get(worker, {}).values()):
            if dealt.task.work.number not in self._open:
                self._release(dealt)

    def watch(self, now: float) -> list[Dealt]:
        """Give what is overdue to idle workers too, and begin again what has got lost."""
        backups: list[Dealt] = []
        for opened in self._open.values():
            kind = opened.work.evaluate
            owed = [dealt for dealt in opened.dealt if dealt.nodes_left]
            lost_after = self._patience.lost_after(kind) * 2**opened.repeats
            is_computed = any(x.worker.has_computed and not x.worker.is_silent for x in owed)
            if now - opened.since > lost_after and not opened.waiting and not is_computed:
                for dealt in opened.dealt:
                    dealt.is_replaced = True
                    self._release(dealt)
                opened.waiting, opened.repeats = [opened.run], opened.repeats + 1
            due = now - self._patience.overdue_after(kind, opened.round_trips)
            if overdue := [dealt for dealt in owed if dealt.at < due and not dealt.is_replaced]:
                backups += self._back_up(opened, overdue, now)
        self._retry_slow_workers(now)
        return backups

    def _seconds_for(self, dealt: Dealt, now: float) -> float:
        """Lateness that the worker did not see, such as waiting for a core, counts if it is rare.

        What all suffer, such as a busy server, says nothing about who should get the work.
        """
        opened, round_trip = self._open.get(dealt.task.work.number), now - dealt.at
        if opened is None or dealt.is_replaced:
            return round_trip
        middle, trips = (len(opened.dealt) - 1) // 2, opened.round_trips
        is_late = len(trips) > middle and round_trip - dealt.seconds > _LATE * trips[middle]
        trips.append(round_trip)
        return round_trip if is_late else dealt.seconds

    def _retry_slow_workers(self, now: float) -> None:
        """A worker with few grains or none could never show that it has recovered."""
        if now - self._tried_at > max(
            _TRIAL_SECONDS, _TRIAL_STEPS * (self._patience.usual(None) or 0)
        ):
            self._tried_at, paces = now, [worker.pace for worker in self._roster.workers]
            for pace, slow in zip(paces, slowness(paces), strict=True):
                if slow > 1:
                    pace.retry()

    def _available(self, avoid: Collection[Entry]) -> list[Entry]:
        """Without those still at work that others have finished, unless no other is left."""
        live = [
            x for x in self._roster.workers if x.is_ready and not x.is_silent and x not in avoid
        ]
        return [worker for worker in live if not self._is_behind(worker)] or live

    def _is_behind(self, worker: Entry) -> bool:
        tasks = self._unfinished.get(worker)
        return bool(tasks and next(iter(tasks.values())).task.work.number not in self._open)

    def _workers_for(self, opened: _Open) -> list[Entry]:
        workers, train, work = self._available(opened.avoid), self._training.job.train, opened.work
        if train.mode != "async" or work.evaluate or work.audit == "compared" or not workers:
            return workers
        groups = train.groups or 1
        if len(workers) < groups:
            return [min(workers, key=lambda worker: len(self._unfinished.get(worker, ())))]
        start, stop = even_runs(len(workers), groups)[work.group]
        return workers[start:stop]

    def _back_up(self, opened: _Open, overdue: list[Dealt], now: float) -> Iterable[Dealt]:
        idle = [x for x in self._available(opened.avoid) if x not in self._unfinished]
        for dealt, (start, stop) in zip(overdue, even_runs(len(idle), len(overdue)), strict=True):
            if start < stop:
                dealt.is_replaced = True
                yield from self._share(opened, dealt.task.run, idle[start:stop], now)

    def _share(self, opened: _Open, run: Span, workers: list[Entry], now: float) -> list[Dealt]:
        work, slownesses = opened.work, self.slownesses(workers, run)
        if work.audit == "compared":
            # Answers compare only if they are cut alike.
            fastest = min(
                workers, key=lambda x: (len(self._unfinished.get(x, ())), x.pace.seconds or 0)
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
        is_plain = not (opened.dealt or work.audit or work.evaluate)
        relays = self._relays(work, shares) if is_plain and len(shares) > 1 else {}
        return [self._give(opened, x, own, now, relays.get(x.hello.node)) for x, own in shares]

    def slownesses(self, workers: list[Entry], run: Span) -> list[float]:
        """Uneven runs are more nodes to send, which on a slow link costs more than they save."""
        paces = [worker.pace for worker in workers]
        known = [pace.seconds for pace in paces if pace.seconds] or [0.0]
        saved = (max(known) - min(known)) * run.size / len(workers)
        is_worth_it = (
            self._training.job.train.mode == "local" or saved > self._patience.least_transfer / 2
        )
        return slowness(paces) if is_worth_it else [1.0] * len(workers)

    def _share_groups(
        self,
        opened: _Open,
        shares: list[tuple[Entry, Span]],
        workers: list[Entry],
        slownesses: list[float],
        now: float,
    ) -> list[Dealt]:
        """With more workers than groups, each group has a team, which its fastest member leads.

        An audit could not tell who in a team is wrong, so under it the others stand by.
        """
        work = opened.work
        if opened.dealt or len(workers) <= work.leaves or self._training.job.cluster.audit:
            return [
                self._give(opened, worker, Span(group, group + 1), now)
                for worker, run in shares
                for group in range(*run)
            ]
        dealt = []
        for group, places in enumerate(even_runs(len(workers), work.leaves)):
            leader, *team = (workers[i] for i in sorted(range(*places), key=slownesses.__getitem__))
            dealt.append(self._give(opened, leader, Span(group, group + 1), now, team=team))
        return dealt

    def _relays(self, work: Work, shares: list[tuple[Entry, Span]]) -> dict[str, Relay]:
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
        worker: Entry,
        run: Span,
        now: float,
        relay: Relay | None = None,
        team: Iterable[Entry] = (),
    ) -> Dealt:
        work, has_state = opened.work, False
        if is_round(self._training.job, work):
            has_state = self._state_holders.pop(run.start, None) == (worker, work.step)
        mates = tuple(mate.peer for mate in team)
        task = Task(next(self._numbers), work, worker.peer, run, relay, has_state, mates)
        dealt = Dealt(task, worker, now, set(subtrees(run, Span(0, work.leaves))))
        opened.dealt.append(dealt)
        self._unfinished.setdefault(worker, {})[task.number] = self._by_number[task.number] = dealt
        return dealt

    def _release(self, dealt: Dealt) -> None:
        dealt.nodes_left = set()
        if self._by_number.pop(dealt.task.number, None) is not None:
            del (own := self._unfinished[dealt.worker])[dealt.task.number]
            if not own:
                del self._unfinished[dealt.worker]
