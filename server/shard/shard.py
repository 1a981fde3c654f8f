"""A shard's messages: it hands out parameters, adds the gradients pushed to it, and updates."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.job import Job
from singa_py.kernels.indexing.sparse import Rows
from singa_py.server.shard.answers import AnswerLog
from singa_py.server.shard.store import Store
from singa_py.step.gradient import Gradient, Parameters, add_gradients, compress, decompress, pack
from singa_py.step.modes import group_states
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import (
    Body,
    Commit,
    CopyBest,
    Dispatch,
    FetchState,
    FromShard,
    Introduction,
    LoadState,
    Pull,
    Push,
    Reduced,
    SaveState,
    Send,
    ShardState,
    SwapAverage,
    TableRows,
    Task,
    TaskParameters,
    TasksDone,
    Work,
)
from singa_py.step.task_ranges import TaskOutline, outlines
from singa_py.tree import PartialSums


class _Reduction:
    """The sums of one piece of work, by bucket, from its first task until it is committed."""

    def __init__(self, work: Work, buckets: list[int]) -> None:
        self.sums = {number: PartialSums(work.leaves, add_gradients) for number in buckets}
        self.totals: dict[int, Gradient] = {}
        self.group_states: dict[int, list[Parameters[Rows]]] = {}

    @property
    def later_buckets(self) -> list[np.ndarray]:
        return [self.totals[number].dense for number in self.sums if number]


class _EarlyPull(NamedTuple):
    """A Pull for a version yet to come. It was answered at once, and is owed a patch."""

    worker: Peer
    pull: Pull
    ids: tuple[np.ndarray, ...]
    sent_at: int
    changed: list[np.ndarray]
    """For each of the ids, whether its row has changed since it was sent."""


class Shard:
    def __init__(
        self,
        spec: ShardSpec,
        store: Store,
        job: Job,
        shards: list[Peer],
        send: Send,
        tell_coordinator: Callable[[FromShard, tuple[np.ndarray, ...]], None],
    ) -> None:
        self._spec, self._store, self._job = spec, store, job
        self._send, self._tell = send, tell_coordinator
        self._open: dict[int, _Reduction] = {}
        self._early: list[_EarlyPull] = []
        self._audited: dict[int, AnswerLog] = {}
        self._oldest = 0
        self._workers = dict(enumerate(shards))
        """By id. Any other worker introduces itself once it has a task."""
        self._unsent = defaultdict[int, list[tuple[Work, TaskOutline]]](list)
        """The tasks of workers that have not done so yet."""

    def handle(self, sender: Peer, body: Body, arrays: tuple[np.ndarray, ...]) -> None:
        store = self._store
        match body:
            case Push():
                self._add(body, arrays)
            case Dispatch():
                self._dispatch(body)
            case Introduction(worker_id=worker_id):
                self._workers[worker_id] = sender
                for work, outline in self._unsent.pop(worker_id, ()):
                    if work.number >= self._oldest and store.has(work.version):
                        self._send_parameters(work, outline, None)
            case Pull():
                self._serve(sender, body, arrays)
            case LoadState(version=version, names=names, is_saved=is_saved, start=start):
                store.version = version
                for name, state in zip(names, self._spec.unpack(arrays), strict=True):
                    store.load(name, state, is_saved, start)
                self._tell(ShardState([]), ())
            case SaveState(is_outline=is_outline):
                states = store.outline() if is_outline else store.changes()
                self._tell(ShardState(list(states)), pack(*states.values()))
            case FetchState(name=name, start=start, stop=stop):
                self._tell(ShardState([name]), pack(store.piece(name, start, stop, arrays)))
            case CopyBest(restore=restore):
                store.copy_best(restore)
                self._tell(ShardState([]), ())
            case SwapAverage():
                store.swap_average()
                self._tell(ShardState([]), ())

    def report_stalled_audits(self) -> None:
        for log in self._audited.values():
            log.report_if_stalled()

    def _dispatch(self, dispatch: Dispatch) -> None:
        if dispatch.commit is not None:
            self._commit(dispatch.commit)
        if (oldest := dispatch.oldest) > self._oldest:
            self._oldest = oldest
            self._open = {number: x for number, x in self._open.items() if number >= oldest}
            self._audited = {number: x for number, x in self._audited.items() if number >= oldest}
        tasks = {task.number: task for task in dispatch.tasks}
        self._workers.update((task.worker_id, task.worker) for task in dispatch.tasks)
        for each in dispatch.ranges:
            self._begin(each.work)
            for outline in outlines(each):
                if outline.worker_id in self._workers:
                    self._send_parameters(each.work, outline, tasks.get(outline.number))
                else:
                    self._unsent[outline.worker_id].append((each.work, outline))

    def _begin(self, work: Work) -> None:
        spec = self._spec
        is_added_here = work.audit != "compared" and (work.evaluate is None or spec.shard == 0)
        if is_added_here and work.number not in self._open:
            buckets = [0] if work.evaluate else [*spec.buckets]
            self._open[work.number] = _Reduction(work, buckets)
            if work.audit:
                log = AnswerLog(work.number, len(buckets), lambda answers: self._tell(answers, ()))
                self._audited[work.number] = log

    def _send_parameters(self, work: Work, outline: TaskOutline, task: Task | None) -> None:
        states = self._store.parameters(work.version, outline.group, bool(work.evaluate))
        header = TaskParameters(outline.number, work.number, self._spec.shard, self._oldest, task)
        self._send(self._workers[outline.worker_id], Message(header, pack(*states)))

    def _add(self, push: Push, arrays: tuple[np.ndarray, ...]) -> None:
        work, bucket = push.work, push.bucket
        if push.stats:  # first, or the worker would seem busy when the next work is assigned
            self._tell(TasksDone(push.stats), ())
        if log := self._audited.get(work.number if work.repeats is None else work.repeats):
            log.add(push, arrays)
        reduction = self._open.get(work.number)
        if reduction is None or bucket in reduction.totals:
            return
        gradient, states = self._spec.unpack_push(bucket, arrays)
        if states:
            reduction.group_states.setdefault(push.subtree.start, states)
        sums = reduction.sums[bucket]
        sums.offer(push.subtree, gradient)
        if (total := sums.total) is not None:
            if self._job.train.compression and self._job.train.mode == "async":
                # A worker that finishes the sum itself compresses it, and the bits must agree.
                total = decompress(compress(total))
            reduction.totals[bucket] = total
            if len(reduction.totals) == len(reduction.sums):
                self._report(work, reduction)

    def _report(self, work: Work, reduction: _Reduction) -> None:
        total, optimizer = reduction.totals[0], self._store.optimizer
        if work.audit:
            self._audited[work.number].report_reduced()
        if work.evaluate:
            self._tell(Reduced(work.number), (total.metrics,))
        else:
            squares = optimizer.average(total, reduction.later_buckets, work.leaves)
            self._tell(Reduced(work.number), (total.metrics, *squares))

    def _commit(self, commit: Commit) -> None:
        reduction, store = self._open.pop(commit.work), self._store
        mean = reduction.totals[0]
        store.keep_versions(commit.keep_from, mean)
        store.update(commit.version, mean, commit.verdict, reduction.later_buckets)
        # The groups' states are taken even if the merge is skipped, as their workers keep them too.
        for group, states in reduction.group_states.items():
            for name, state in zip(group_states(self._job, group), states, strict=True):
                store.load(name, state)
        self._patch_early_pulls(mean.tables)

    def _patch_early_pulls(self, updated: list[Rows]) -> None:
        version = self._store.version
        for early in self._early:
            for changed, ids, rows in zip(early.changed, early.ids, updated, strict=True):
                if len(rows.ids):
                    changed |= rows.ids.take(rows.ids.searchsorted(ids), mode="clip") == ids
            if early.pull.version == version:
                patch = [ids[mask] for ids, mask in zip(early.ids, early.changed, strict=True)]
                self._send_rows(early.worker, early.pull, patch, patch_for=early.sent_at)
        self._early = [early for early in self._early if early.pull.version > version]

    def _serve(self, worker: Peer, pull: Pull, ids: tuple[np.ndarray, ...]) -> None:
        if pull.version > (version := self._store.version):
            unchanged = [np.zeros(len(own), bool) for own in ids]
            self._early.append(_EarlyPull(worker, pull, ids, version, unchanged))
        elif not self._store.has(pull.version):
            return  # the work that needed this version is over
        self._send_rows(worker, pull, ids)

    def _send_rows(
        self, worker: Peer, pull: Pull, ids: Sequence[np.ndarray], patch_for: int | None = None
    ) -> None:
        version, is_patch = min(pull.version, self._store.version), patch_for is not None
        named = version if patch_for is None else patch_for
        header = TableRows(pull.number, self._spec.shard, named, is_patch)
        states = self._store.rows(ids, version, pull.group, pull.evaluates)
        self._send(worker, Message(header, pack(*states)))
