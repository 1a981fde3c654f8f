"""One epoch of a run: from a checkpoint, with one set of shards, to the end or the next setback.

It alone decides to commit, evaluate, save or stop. It is one generator, so it reads from top to
bottom and still has no socket or clock.
"""

import itertools

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Peer
from singa_py.job import Training
from singa_py.kernels.runtime.program import ceil_div
from singa_py.server.checkpoint.checkpointer import Checkpointer, Waiting
from singa_py.server.checkpoint.state import StartState
from singa_py.server.coordinator.audit import Auditor, UnauditedWork
from singa_py.server.reporting.recorder import Recorder, passes
from singa_py.server.roster import Roster
from singa_py.server.runtime.bursts import Lockstep
from singa_py.server.runtime.fused_steps import Taken
from singa_py.server.runtime.shortcut import Shortcut
from singa_py.server.scheduler.scheduler import Assignment, Scheduler
from singa_py.server.scheduler.timeouts import Timeouts
from singa_py.step.modes import FixedOrder, is_round, server_updater, steps_of
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import (
    Burst,
    Commit,
    Dispatch,
    FromShard,
    PushDigest,
    Reduced,
    ShardState,
    TasksDone,
    Work,
)
from singa_py.step.update import must_skip, norm_of, require_finite
from singa_py.tree import Span

_Scores = dict[str, np.ndarray]


class _Deserted(Exception):
    """The run is to stop, and no worker is left to finish an evaluation."""


class Session:
    def __init__(
        self,
        training: Training,
        start: StartState,
        mode: FixedOrder,
        specs: list[ShardSpec],
        roster: Roster,
        recorder: Recorder,
        trust: UnauditedWork,
        timeouts: Timeouts,
        stop_at: int,
    ) -> None:
        self._training, self._mode, self._roster, self._trust = training, mode, roster, trust
        self._recorder, self._stop_at, self._updater = (
            recorder,
            stop_at,
            server_updater(training.job),
        )
        self.can_go_on = False
        """Whether it waits for nothing but to be resumed."""
        self.version, self._history, self.now = start.step, start.history, 0.0
        self._shards = {entry.peer: shard for shard, entry in enumerate(roster.shards)}
        self.checkpointer = Checkpointer(
            training, specs, [x.link for x in roster.shards], recorder, start.frozen
        )
        self.scheduler, self._numbers = Scheduler(training, roster, timeouts), itertools.count()
        pieces, share = sum(len(spec.buckets) for spec in specs), training.job.cluster.audit
        self._auditor = Auditor(
            share, roster, self.scheduler, trust, pieces, self._numbers.__next__
        )
        self._under_way: list[Work] = []
        self._reports: dict[int, tuple[Work, dict[int, tuple[np.ndarray, ...]]]] = {}
        """For each open piece of work, oldest first, the reports by shard."""
        self._complete: list[Work] = []
        self._commit: Commit | None = None  # decided, and to ride on the next order

    def handle(self, sender: Peer, body: FromShard, arrays: tuple[np.ndarray, ...]) -> None:
        shard = self._shards[sender]
        match body:
            case TasksDone(stats_list=stats_list):
                # Team mates' efforts follow their leader's, and count if that does.
                counts = False
                for stats in stats_list:
                    counts = self.scheduler.finish(stats, self.now) if stats.node else counts
                    if counts:
                        self._recorder.count_effort(stats)
            case Reduced(work=number):
                work, reports = self._reports[number]
                reports[shard] = arrays
                if work.evaluate or len(reports) == len(self._shards):
                    self.scheduler.close(work, self.now)
                    self._complete.append(work)
                    if work.audit:
                        self._auditor.begin(work)
            case PushDigest():
                self._auditor.see(shard, body)
            case ShardState():
                self.checkpointer.take(shard, body, arrays)

    def watch(self) -> None:
        self._order(self.scheduler.watch(self.now))

    def stop(self) -> None:
        self._stop_at = -1

    def run(self, shortcut: Shortcut | Lockstep | None) -> Waiting[bool]:
        """Returns whether the run is finished, and not just stopped."""
        recorder, scores = self._recorder, _Scores()
        try:
            while not self._is_over and not self._must_stop:
                before = self.version
                yield from self._train_burst(shortcut) if shortcut else self._train()
                if self.version == before:
                    break
                scores = yield from self._evaluate_each(recorder.splits_due(before, self.version))
                yield from self._judge(before, scores)
                recorder.log_if_due(before, self.version, self._history, scores)
                if recorder.snapshot_due(before, self.version) and not self._is_over:
                    self._order([])
                    recorder.snapshot(self.version, (yield from self.checkpointer.model()))
                if recorder.checkpoint_due(before, self.version, self.checkpointer.is_busy):
                    self._save()
            self._save()
            while self.checkpointer.is_busy:
                yield
            if not self._is_over:
                return False
            yield from self._finish(scores)
        except _Deserted:
            return False
        return True

    @property
    def _must_stop(self) -> bool:
        return self.version >= self._stop_at

    @property
    def _is_over(self) -> bool:
        rule = self._training.job.train.early_stopping
        is_stalled = rule is not None and self._history.standing.failures >= rule.patience
        return is_stalled or self.version == self._training.steps

    def _open(self, step: int, group: int, version: int, leaves: int, split: str | None) -> Work:
        work = Work(next(self._numbers), step, group, version, leaves, split)
        is_last = not split and steps_of(self._training, work).stop == self._training.steps
        if self._auditor.wants_next(is_last):
            work = replace(work, audit="counted")
        self._reports[work.number] = work, {}
        self.scheduler.open(work, self.now)
        return work

    def _order(self, assignment: list[Assignment]) -> None:
        for each in assignment:
            self._auditor.note(each)
        if assignment or self._commit:
            oldest = next(iter(self._reports), 0)
            self.checkpointer.tell_all(
                Dispatch(self._commit, oldest, [each.task for each in assignment])
            )
            self._commit = None

    def _proceed(self) -> list[Work]:
        """Deal what can be dealt. Returns the work that could count now."""
        self._auditor.proceed(self.now)
        self._order(self.scheduler.assign(self.now))
        return [work for work in self._complete if not self._auditor.is_open(work)]

    def _close(self, work: Work) -> list[tuple[np.ndarray, ...]]:
        self._complete.remove(work)
        return [arrays for _, arrays in sorted(self._reports.pop(work.number)[1].items())]

    def _train(self) -> Waiting[None]:
        """Commit one piece of work, unless the run must stop first."""
        mode, under_way = self._mode, self._under_way
        for step, group, version in mode.openings(self.version, under_way):
            under_way.append(self._open(step, group, version, mode.leaves(step), None))
        while not (work := mode.choose(self.version, under_way, self._proceed())):
            yield
            if self._must_stop:
                return
        under_way.remove(work)
        self._commit = self._count(work, self._close(work))

    def _train_burst(self, shortcut: Shortcut | Lockstep) -> Waiting[None]:
        """Steps up to the next that has something due, after the shards have done as told."""
        while self.checkpointer.is_busy:
            yield
        self.can_go_on = True
        yield
        if not self._must_stop:
            yield from self._burst(
                shortcut, min(self._recorder.next_due(self.version), self._stop_at)
            )
        self.can_go_on = False

    def _burst(self, shortcut: Shortcut | Lockstep, stop: int) -> Waiting[None]:
        first, workers = self.version, self._roster.shards
        for worker in workers:
            self._trust.doubt(worker, first)

        def count(step: int, reports: list[tuple[np.ndarray, ...]]) -> Commit:
            return self._count(Work(0, step, 0, step, self._mode.leaves(step)), reports)

        if isinstance(shortcut, Shortcut):
            stats_list = [shortcut.run(first, stop, count, self._count_stride)]
        else:
            slowness = self.scheduler.slownesses(workers, Span(0, self._mode.leaves(first)))
            burst = Burst(first, tuple(slowness))
            for worker in workers[1:]:
                worker.link.send_numbered(burst)
            stats_list = yield from shortcut.lead(burst, stop, count)
        for stats in stats_list:
            self._recorder.count_effort(stats)
        self.scheduler.measure_burst(stats_list, self.version - first)

    def _count_stride(self, taken: Taken) -> None:
        """Steps that needed no verdict."""
        first, self.version = self.version, self.version + len(taken.rates)
        earlier = [] if self._history.unlogged is None else [self._history.unlogged]
        # Unlike a sum, this adds in order.
        self._history.unlogged = np.add.accumulate(np.vstack([*earlier, taken.metric_layout]))[-1]
        self._recorder.count_stride(first, taken)

    def _count(self, work: Work, reports: list[tuple[np.ndarray, ...]]) -> Commit:
        training, job, history = self._training, self._training.job, self._history
        version = self.version = self.version + len(steps_of(training, work))
        metrics, *regions = reports[0]
        if len(reports) > 1:
            regions = [np.concatenate(each) for each in list(zip(*reports, strict=True))[1:]]
        norm = norm_of(regions)
        if is_skipped := must_skip(job, version, metrics[0], norm):
            self._recorder.tell_skipped(version - 1)
            metrics = np.zeros_like(metrics)
        rate = training.rate(version - 1)
        history.unlogged = metrics if history.unlogged is None else history.unlogged + metrics
        self._recorder.count_step(work, version, rate, metrics, norm, regions)
        return Commit(
            work.number,
            version,
            self._updater.clip_factor(norm),
            self._updater.lr if is_round(job, work) else rate,
            self._mode.keep_from(version, self._under_way),
            is_skipped,
        )

    def _evaluate_each(self, splits: list[str]) -> Waiting[_Scores]:
        scores = {}
        for split in splits:
            scores[split] = yield from self._evaluate(split)
        return scores

    def _evaluate(self, split: str) -> Waiting[np.ndarray]:
        """Steps that are under way go on meanwhile, but none counts."""
        leaves = ceil_div(len(self._training.data[split]), self._training.grain)
        work = self._open(self.version, 0, self.version, leaves, split)
        while work not in self._proceed():
            yield
            if self._stop_at < 0 and all(x.is_silent for x in self._roster.workers):
                raise _Deserted
        ((metrics,),) = self._close(work)
        require_finite(self.version, f"the loss on the {split} set", metrics[0])
        return metrics

    def _judge(self, before: int, scores: _Scores) -> Waiting[None]:
        """Early stopping checks on an interval of its own, and after the last step."""
        training, history, step = self._training, self._history, self.version
        rule = training.job.train.early_stopping
        if rule is None:
            return
        if passes(before, step, rule.every or training.batches.per_epoch) or step == training.steps:
            if "validation" not in scores:
                scores["validation"] = yield from self._evaluate("validation")
            score = training.model.metric_layout.metrics(scores["validation"])[rule.metric]
            history.standing = rule.judge(history.standing, step, score)
            if history.standing.step == step:
                self.checkpointer.copy_best(restore=False)

    def _save(self) -> None:
        self._order([])
        if self._recorder.begin_save(self.version):
            self._history.owed = self._mode.owed(self._under_way)
            self._history.unaudited = dict(self._trust.by_host)
            self.checkpointer.save(self.version, self._history.progress())

    def _finish(self, scores: _Scores) -> Waiting[None]:
        for work in self._under_way:  # early stopping has made them needless
            self.scheduler.close(work, self.now)
        kept = self._history.standing.step or self.version
        if kept != self.version:
            self.checkpointer.copy_best(restore=True)
            scores = {}
        unscored = [split for split in self._training.data if split not in ("train", *scores)]
        scores = scores | (yield from self._evaluate_each(unscored))
        self._recorder.finish((yield from self.checkpointer.model()), kept, self.version, scores)
