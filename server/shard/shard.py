"""A shard owns a part of the parameters with its updater state, and adds its gradients."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.job import Training
from singa_py.server.shard.store import Store
from singa_py.step import bfloat16
from singa_py.step.contributions import slabs_of
from singa_py.step.gradient import add_slabs
from singa_py.step.modes import MODEL, group_planes, is_round
from singa_py.step.partition import ShardSpec, Slab, pack
from singa_py.step.protocol import (
    Body,
    Commit,
    CopyBest,
    Dispatch,
    FetchModel,
    FromShard,
    LoadState,
    Pull,
    Push,
    PushDigest,
    Reduced,
    SaveState,
    Send,
    ShardState,
    TableRows,
    Task,
    TaskParameters,
    TasksDone,
    Work,
)
from singa_py.tree import PartialSums


class _Gathering:
    """A piece of work, from its first task until it is committed."""

    def __init__(self, work: Work, buckets: list[int]) -> None:
        self.sums = {number: PartialSums(work.leaves, add_slabs) for number in buckets}
        self.totals: dict[int, Slab] = {}
        self.group_states: dict[int, list[Slab]] = {}

    @property
    def buckets(self) -> list[np.ndarray]:
        return [self.totals[number].dense for number in self.sums]


class _EarlyPull(NamedTuple):
    worker: Peer
    pull: Pull
    ids: tuple[np.ndarray, ...]
    sent_at: int
    changed: list[np.ndarray]
    """For each of those ids, whether its row has changed since it was sent."""


class Shard:
    def __init__(
        self,
        spec: ShardSpec,
        store: Store,
        training: Training,
        send: Send,
        tell: Callable[[FromShard, tuple[np.ndarray, ...]], None],
    ) -> None:
        """`tell` sends to the coordinator."""
        self._spec, self._store, self._training = spec, store, training
        self._send, self._tell = send, tell
        self._open: dict[int, _Gathering] = {}
        self._early: list[_EarlyPull] = []

    def handle(self, sender: Peer, body: Body, arrays: tuple[np.ndarray, ...]) -> None:
        store = self._store
        match body:
            case Push():
                self._take(body, arrays)
            case Dispatch(commit=commit, oldest=oldest, tasks=tasks):
                if commit is not None:
                    self._commit(commit)
                for number in [number for number in self._open if number < oldest]:
                    del self._open[number]
                for task in tasks:
                    self._begin(task, oldest)
            case Pull():
                self._serve(sender, body, arrays)
            case LoadState(version=version, planes=planes, is_saved=is_saved):
                store.version = version
                for name, slab in zip(planes, self._spec.unpack(arrays), strict=True):
                    store.load(name, slab, is_saved)
                self._tell(ShardState([]), ())
            case SaveState():
                slabs = store.changes()
                self._tell(ShardState(list(slabs)), pack(*slabs.values()))
            case FetchModel(chunk=chunk):
                self._tell(ShardState([MODEL]), pack(store.chunk(chunk)))
            case CopyBest(restore=restore):
                store.copy_best(restore)
                self._tell(ShardState([]), ())

    def _begin(self, task: Task, oldest: int) -> None:
        work, spec = task.work, self._spec
        is_added_here = work.audit != "compared" and (work.evaluate is None or spec.shard == 0)
        if is_added_here and work.number not in self._open:
            self._open[work.number] = _Gathering(work, [0] if work.evaluate else [*spec.buckets])
        needs_state = is_round(self._training.job, work) and not task.has_state
        slabs = self._store.parameters(work.version, task.run.start if needs_state else None)
        self._send(task.worker, Message(TaskParameters(task, spec.shard, oldest), pack(*slabs)))

    def _take(self, contribution: Push, arrays: tuple[np.ndarray, ...]) -> None:
        work, node, bucket = contribution.work, contribution.node, contribution.bucket
        if work.audit:
            digest = hashlib.sha256()
            for array in arrays:
                digest.update(array.data)
            self._tell(PushDigest(contribution.task, node, bucket, digest.digest()), ())
        if contribution.stats_list:
            self._tell(TasksDone(contribution.stats_list), ())
        gathering = self._open.get(work.number)
        if gathering is None or bucket in gathering.totals:
            return
        slab, *states = slabs_of(self._spec, contribution, arrays)
        if states:
            gathering.group_states.setdefault(node.start, states)
        sums = gathering.sums[bucket]
        sums.offer(node, slab)
        if (total := sums.total) is not None:
            train = self._training.job.train
            if train.compression and train.mode == "async":
                # The group's sum may have been finished here, and must not differ for that.
                total = bfloat16.widen(bfloat16.narrow(total))
            gathering.totals[bucket] = total
            if len(gathering.totals) == len(gathering.sums):
                self._report(work, gathering)

    def _report(self, work: Work, gathering: _Gathering) -> None:
        job, (_, metrics, tables) = self._training.job, gathering.totals[0]
        if work.evaluate is not None:
            self._tell(Reduced(work.number), (metrics,))
            return
        if is_round(job, work):
            weight = 1.0 if job.train.merge == "sum" else float(work.leaves)
        else:
            weight = self._training.model.metric_layout.weight(metrics)
        squares = self._store.optimizer.average(gathering.buckets, tables, weight)
        self._tell(Reduced(work.number), (metrics, *squares))

    def _commit(self, commit: Commit) -> None:
        gathering, store = self._open.pop(commit.work), self._store
        mean = gathering.totals[0]
        store.commit(commit, gathering.buckets, mean)
        # Even if the merge is skipped, as the workers keep the states that they sent.
        for group, states in gathering.group_states.items():
            for name, slab in zip(group_planes(self._training.job, group), states, strict=True):
                store.load(name, slab)
        for early in self._early:
            for changed, ids, rows in zip(early.changed, early.ids, mean.tables, strict=True):
                if len(rows.ids):
                    changed |= rows.ids.take(rows.ids.searchsorted(ids), mode="clip") == ids
            if early.pull.version == store.version:
                patch = [
                    ids[changed] for ids, changed in zip(early.ids, early.changed, strict=True)
                ]
                self._send_rows(early.worker, early.pull, patch, patch_for=early.sent_at)
        self._early = [early for early in self._early if early.pull.version > store.version]

    def _serve(self, worker: Peer, pull: Pull, ids: tuple[np.ndarray, ...]) -> None:
        """A version that is gone was wanted for work that is over, and gets no answer."""
        if pull.version > (version := self._store.version):
            unchanged = [np.zeros(len(own), bool) for own in ids]
            self._early.append(_EarlyPull(worker, pull, ids, version, unchanged))
        elif not self._store.has(pull.version):
            return
        self._send_rows(worker, pull, ids)

    def _send_rows(
        self, worker: Peer, pull: Pull, ids: Sequence[np.ndarray], patch_for: int | None = None
    ) -> None:
        version, is_patch = min(pull.version, self._store.version), patch_for is not None
        named = version if patch_for is None else patch_for
        header = TableRows(pull.number, self._spec.shard, named, is_patch)
        self._send(worker, Message(header, pack(*self._store.rows(ids, version, pull.group))))
