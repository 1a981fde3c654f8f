"""Pushes a worker's gradients to the shards: directly, or through a relay on its machine."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Message, Peer
from singa_py.job import Job
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.gradient import (
    NOTHING,
    Gradient,
    Parameters,
    add_gradients,
    compress,
    pack,
    without_zeros,
)
from singa_py.step.modes import is_round
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import Push, RelayedPush, Send, Task, TaskStats
from singa_py.tree import PartialSums, Span, subtrees

_States = Sequence[Parameters[Rows]]


class Outbox:
    def __init__(
        self,
        job: Job,
        specs: list[ShardSpec],
        cuts: list[int],
        shards: list[Peer],
        me: Peer,
        send: Send,
    ) -> None:
        self._job, self._specs, self._shards, self._send = job, specs, shards, send
        self._starts, self._me = [0, *cuts], me
        self._relayed: dict[
            tuple[int, Span, int, int], tuple[PartialSums[Gradient], list[TaskStats]]
        ] = {}
        """The sums that this worker is adding as a relay, by work, subtree, shard and bucket."""

    def push_bucket(self, task: Task, subtree: Span, bucket: int, values: np.ndarray) -> None:
        """Any bucket but 0."""
        first = self._starts[bucket]
        for spec in self._specs:
            if bucket in spec.buckets:
                own = spec.buckets[bucket].elements
                gradient = Gradient(values[own.start - first : own.stop - first], NOTHING, [])
                self._route(
                    task,
                    Push(task.number, task.work, task.span, subtree, spec.shard, bucket, []),
                    gradient,
                )

    def push_last(
        self,
        task: Task,
        subtree: Span,
        total: Gradient,
        stats: list[TaskStats],
        states: _States = (),
    ) -> None:
        """Bucket 0. Shard 0 gets it last, as it tells the coordinator that the subtree is done."""
        for spec in self._specs[:1] if task.work.evaluate else reversed(self._specs):
            dense = total.dense[spec.buckets[0].elements]
            gradient = Gradient(dense, total.metrics, spec.rows_of(total.tables))
            own_stats = [] if spec.shard else stats
            push = Push(task.number, task.work, task.span, subtree, spec.shard, 0, own_stats)
            self._route(task, push, gradient, [spec.share_of(state) for state in states])

    def relay(self, relayed: RelayedPush, arrays: Sequence[np.ndarray]) -> None:
        """Add a push from this machine, and send on each largest subtree once it is complete."""
        push, part = relayed.push, relayed.push.subtree
        whole = next(x for x in subtrees(relayed.span, Span(0, push.work.leaves)) if x.holds(part))
        key = push.work.number, whole, push.shard, push.bucket
        sums, stats = self._relayed.setdefault(key, (PartialSums(whole.size, add_gradients), []))
        stats += push.stats
        gradient, _ = self._specs[push.shard].unpack_push(push.bucket, arrays)
        sums.offer(Span(part.start - whole.start, part.stop - whole.start), gradient)
        if (total := sums.total) is not None:
            del self._relayed[key]
            self._deliver(replace(push, subtree=whole, stats=stats), total)

    def forget_before(self, oldest: int) -> None:
        for key in [key for key in self._relayed if key[0] < oldest]:
            del self._relayed[key]

    def _route(self, task: Task, push: Push, gradient: Gradient, states: _States = ()) -> None:
        if task.relay is None:
            self._deliver(push, gradient, states)
        else:
            arrays = self._arrays(task.relay.worker, push, gradient, states)
            self._send(task.relay.worker, Message(RelayedPush(task.relay.span, push), arrays))

    def _deliver(self, push: Push, gradient: Gradient, states: _States = ()) -> None:
        # Only a group's finished sum is compressed, so that the bits do not depend on the layout.
        is_finished = is_round(self._job, push.work) or push.subtree.size == push.work.leaves
        if self._job.train.compression and is_finished:
            gradient = compress(gradient)
        shard = self._shards[push.shard]
        self._send(shard, Message(push, self._arrays(shard, push, gradient, states)))

    def _arrays(
        self, to: Peer, push: Push, gradient: Gradient, states: _States
    ) -> tuple[np.ndarray, ...]:
        """`ShardSpec.unpack_push` reverses this."""
        arrays = (gradient.dense,) if push.bucket else pack(gradient, *states)
        # An audit compares the digests of arrays, whose form must not depend on who sent them.
        return arrays if to == self._me or push.work.audit else without_zeros(arrays)
