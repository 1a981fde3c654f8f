"""The training loop of one generation: from a checkpoint to the end, or to the loss of a shard.

Only the session decides to commit, evaluate, save or stop.
"""

import itertools
from collections.abc import Callable
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Peer
from singa_py.job import TrainingSpec
from singa_py.kernels.runtime.program import ceil_div
from singa_py.optim.schedules import Plateau, PlateauState
from singa_py.server.checkpoint.checkpointer import Checkpointer
from singa_py.server.checkpoint.state import StartState
from singa_py.server.coordinator.audit import Auditor, UnauditedWork
from singa_py.server.reporting.recorder import Recorder, crosses_multiple
from singa_py.server.roster import Roster
from singa_py.server.scheduler.scheduler import Assignment, Scheduler
from singa_py.server.scheduler.timeouts import Timeouts
from singa_py.step.modes import FixedOrder, is_round, steps_of
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import (
    Answers,
    Burst,
    Commit,
    Dispatch,
    FromShard,
    Reduced,
    ShardState,
    TasksDone,
    TaskStats,
    Work,
)
from singa_py.step.task_ranges import to_ranges
from singa_py.step.update import Steps, join_squares, judge, require_finite
from singa_py.step.waiting import NOTHING_AWAITED, Waiting

_Scores = dict[str, np.ndarray]
"""The metric sums of each split that was evaluated."""


class BurstLeader(Protocol):
    def lead(
        self, burst: Burst, stop: int, count: Callable[[Steps], None]
    ) -> Waiting[list[TaskStats]]:
        """Take steps without messages, up to version `stop` at most, and pass each to `count`."""


class _NoWorkerLeft(Exception):
    """The run is to stop, and no worker is left to finish an evaluation."""


class Session:
    def __init__(
        self,
        training: TrainingSpec,
        start: StartState,
        order: FixedOrder,
        specs: list[ShardSpec],
        roster: Roster,
        recorder: Recorder,
        unaudited: UnauditedWork,
        timeouts: Timeouts,
        stop_at: int,
    ) -> None:
        self._training, self._order, self._roster = training, order, roster
        self._recorder, self._unaudited, self._stop_at = recorder, unaudited, stop_at
        self.version, self._loop, self.now = start.step, start.loop, 0.0
        self._shards = {node.peer: shard for shard, node in enumerate(roster.shards)}
        self._links = [node.link for node in roster.shards]
        self.checkpointer = Checkpointer(training, specs, self._links, recorder.folder)
        self.scheduler, self._numbers = Scheduler(training, roster, timeouts), itertools.count()
        share = training.job.cluster.audit
        self._auditor = Auditor(share, roster, self.scheduler, unaudited, self._numbers)
        self._in_flight: list[Work] = []
        self._reduced: dict[int, tuple[Work, dict[int, tuple[np.ndarray, ...]]]] = {}
        """For each open piece of work, oldest first, the arrays of each shard's Reduced."""
        self._complete: list[Work] = []
        self._commit: Commit | None = None  # decided, and to be sent with the next Dispatch
        self._shows_average = False

    def handle(self, sender: Peer, body: FromShard, arrays: tuple[np.ndarray, ...]) -> bool:
        """Returns whether `run` may be able to go on."""
        shard = self._shards[sender]
        match body:
            case TasksDone():
                # The stats of helpers follow their leader's, and count only if those do.
                counts = False
                for stats in body.stats:
                    if stats.subtree:
                        counts = self.scheduler.finish(stats, self.now)
                    if counts:
                        self._recorder.count_stats(stats)
            case Reduced(work=number):
                work, by_shard = self._reduced[number]
                by_shard[shard] = arrays
                if work.evaluate or len(by_shard) == len(self._shards):
                    self.scheduler.close(work, self.now)
                    self._complete.append(work)
                    if work.audit:
                        self._auditor.begin(work)
                    return True
            case Answers():
                return self._auditor.take(shard, body)
            case ShardState():
                self.checkpointer.take(shard, body, arrays)
                return not self.checkpointer.is_busy
        return False

    def watch(self) -> None:
        self._dispatch(self.scheduler.watch(self.now))

    def stop(self) -> None:
        self._stop_at = -1

    def run(self, bursts: BurstLeader | None) -> Waiting[bool]:
        """Returns True if the run is finished, and False if it was stopped."""
        recorder, scores = self._recorder, _Scores()
        try:
            while not self._is_over and not self._must_stop:
                before = self.version
                self._show_average(False)
                yield from self._train_burst(bursts) if bursts else self._train()
                if self.version == before:
                    break
                scores = yield from self._evaluate_each(recorder.splits_due(before, self.version))
                self._check_plateau(before, scores)
                yield from self._check_early_stopping(before, scores)
                recorder.log_if_due(before, self.version, self._loop, scores)
                if recorder.snapshot_due(before, self.version) and not self._is_over:
                    yield from self._snapshot()
                if recorder.checkpoint_due(before, self.version, self.checkpointer.is_busy):
                    yield from self._save()
            yield from self._save()
            yield from self.checkpointer.wait()
            if not self._is_over:
                return False
            yield from self._finish(scores)
        except _NoWorkerLeft:
            return False
        return True

    @property
    def _must_stop(self) -> bool:
        return self.version >= self._stop_at or self._recorder.is_asked_to_stop

    @property
    def _is_over(self) -> bool:
        rule = self._training.job.train.early_stopping
        is_stalled = rule is not None and self._loop.standing.failures >= rule.patience
        return is_stalled or self.version == self._training.steps

    def _show_average(self, wanted: bool) -> None:
        """An average of the weights takes their place while it is scored or copied."""
        if self._training.job.train.is_averaged and wanted != self._shows_average:
            self._dispatch([])  # the last step's update comes first
            self.checkpointer.swap_average()
            self._shows_average = wanted

    def _train(self) -> Waiting[None]:
        """Commit one piece of work by messages, unless the run must stop first."""
        training, order, in_flight = self._training, self._order, self._in_flight
        for step, group, version in order.starts(self.version, in_flight):
            in_flight.append(self._open(step, group, version, order.leaves(step), None))
        while not (work := order.choose(self.version, in_flight, self._progress())):
            yield "gradients from the workers"
            if self._must_stop:
                return
        in_flight.remove(work)
        by_shard = self._close(work)
        metrics, squares = by_shard[0][0], join_squares([arrays[1:] for arrays in by_shard])
        last_step = self.version + len(steps_of(training, work)) - 1
        merges = is_round(training.job, work)
        verdict = judge(training, last_step, metrics, squares, self._loop.lr, merges)
        self._count(work, Steps.one(metrics, squares, verdict))
        keep_from = order.keep_from(self.version, in_flight)
        self._commit = Commit(work.number, self.version, verdict, keep_from)

    def _train_burst(self, bursts: BurstLeader) -> Waiting[None]:
        """Take some steps without messages, but none past a step at which something is due."""
        yield from self.checkpointer.wait()  # a burst would overtake the shards' messages
        yield NOTHING_AWAITED
        if self._must_stop:
            return
        first, workers = self.version, self._roster.shards
        for worker in workers:
            self._unaudited.add(worker, first)
        slownesses = self.scheduler.slownesses(workers, self._order.leaves(first))
        burst = Burst(tuple(slownesses), self._loop.lr)
        for link in self._links[1:]:
            link.send_numbered(burst)

        def count(steps: Steps) -> None:
            step = self.version
            self._count(Work(0, step, 0, step, self._order.leaves(step)), steps)

        stop = min(self._recorder.next_due(first), self._stop_at)
        by_shard = yield from bursts.lead(burst, stop, count)
        for stats in by_shard:
            self._recorder.count_stats(stats)
        self.scheduler.measure_burst(by_shard, self.version - first)

    def _count(self, first: Work, steps: Steps) -> None:
        """Count a piece of work, and those after it if `steps` has several."""
        before, loop = self.version, self._loop
        self.version += len(steps.rates) * len(steps_of(self._training, first))
        if steps.last.is_skipped:
            self._recorder.tell_skipped(self.version - 1)
            steps = steps._replace(metrics=np.zeros_like(steps.metrics))
        for metrics in steps.metrics:
            loop.unlogged = metrics if loop.unlogged is None else loop.unlogged + metrics
        self._recorder.count_steps(before, first, steps)

    def _open(self, step: int, group: int, version: int, leaves: int, split: str | None) -> Work:
        work = Work(next(self._numbers), step, group, version, leaves, split, lr=self._loop.lr)
        is_last = not split and steps_of(self._training, work).stop == self._training.steps
        if self._auditor.wants_next(is_last):
            work = replace(work, audit="counted")
        self._reduced[work.number] = work, {}
        self.scheduler.open(work, self.now)
        return work

    def _dispatch(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            self._auditor.note(assignment)
        if assignments or self._commit:
            oldest, tasks = next(iter(self._reduced), 0), [each.task for each in assignments]
            ranges = to_ranges(self._training.job, tasks)
            for shard, link in enumerate(self._links):
                link.send_numbered(Dispatch(self._commit, oldest, ranges, [] if shard else tasks))
            self._commit = None

    def _progress(self) -> list[Work]:
        """Assign what can be assigned. Returns the work that is complete and past its audit."""
        self._auditor.proceed(self.now)
        self._dispatch(self.scheduler.assign(self.now))
        return [work for work in self._complete if not self._auditor.is_open(work)]

    def _close(self, work: Work) -> list[tuple[np.ndarray, ...]]:
        self._complete.remove(work)
        _, by_shard = self._reduced.pop(work.number)
        return [by_shard[shard] for shard in sorted(by_shard)]

    def _evaluate_each(self, splits: list[str], kept: int | None = None) -> Waiting[_Scores]:
        scores = {}
        for split in splits:
            scores[split] = yield from self._evaluate(split, kept)
        return scores

    def _evaluate(self, split: str, kept: int | None = None) -> Waiting[np.ndarray]:
        """Steps that are in flight go on meanwhile, but none of them is committed.

        `kept` is the step of the model, if early stopping has gone back to an earlier one.
        """
        self._show_average(True)
        leaves = ceil_div(self._training.summary.sizes[split], self._training.grain)
        work = self._open(kept or self.version, 0, self.version, leaves, split)
        while work not in self._progress():
            yield f"the workers to evaluate the {split} set"
            if self._stop_at < 0 and all(worker.is_silent for worker in self._roster.workers):
                raise _NoWorkerLeft
        ((metrics,),) = self._close(work)
        require_finite(self.version, f"the loss on the {split} set", metrics[0])
        return metrics

    def _check_plateau(self, before: int, scores: _Scores) -> None:
        updater, loop = self._training.job.updater, self._loop
        rule = updater.schedule
        if isinstance(rule, Plateau) and self._recorder.plateau_due(before, self.version):
            score = self._training.metric_layout.metrics(scores["validation"])[rule.metric]
            earlier = loop.lr
            loop.plateau = rule.judge(loop.plateau or PlateauState(), updater.lr, score)
            if loop.lr != earlier and self.version < self._training.steps:
                self._recorder.say(f"step {self.version}: the rate falls to {loop.lr:.3g}")

    def _check_early_stopping(self, before: int, scores: _Scores) -> Waiting[None]:
        """It has an interval of its own, and also checks after the last step."""
        training, loop, step = self._training, self._loop, self.version
        if (rule := training.job.train.early_stopping) is None:
            return
        every = rule.every or training.batches.per_epoch
        if (is_usual := crosses_multiple(before, step, every)) or step == training.steps:
            if "validation" not in scores:
                scores["validation"] = yield from self._evaluate("validation")
            score = training.metric_layout.metrics(scores["validation"])[rule.metric]
            if not is_usual:  # a longer run makes no such check, and needs the best model so far
                loop.usual["early_stopping"] = loop.stored()["early_stopping"]
            loop.standing = rule.judge(loop.standing, step, score)
            if loop.standing.step == step and is_usual:
                self.checkpointer.copy_best(restore=False)

    def _snapshot(self) -> Waiting[None]:
        self._show_average(True)
        self._dispatch([])
        self._recorder.snapshot(self.version, (yield from self.checkpointer.model(self.version)))

    def _save(self) -> Waiting[None]:
        self._show_average(False)
        self._dispatch([])
        if self._recorder.begin_save(self.version):
            self._loop.owed = self._order.owed(self._in_flight)
            self._loop.unaudited = dict(self._unaudited.by_host)
            yield from self.checkpointer.save(self.version, self._loop.stored())
            self._recorder.end_save()

    def _finish(self, scores: _Scores) -> Waiting[None]:
        for work in self._in_flight:  # after an early stop
            self.scheduler.close(work, self.now)
        self._show_average(True)
        kept = self._loop.standing.step or self.version
        if kept != self.version:
            self.checkpointer.copy_best(restore=True)
            scores = {}
        unscored = [split for split in self._recorder.held_out if split not in scores]
        scores = scores | (yield from self._evaluate_each(unscored, kept))
        model = yield from self.checkpointer.model(kept)
        self._recorder.finish(model, kept, self.version, scores)
