"""Sends a worker's sums to the shards, by way of one worker on its machine if the task says so."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Message, Peer
from singa_py.job import Job
from singa_py.step import bfloat16
from singa_py.step.contributions import arrays_of, slabs_of
from singa_py.step.gradient import add_slabs
from singa_py.step.modes import is_round
from singa_py.step.partition import NOTHING, ShardSpec, Slab
from singa_py.step.protocol import Push, RelayedPush, Send, Task, TaskStats
from singa_py.tree import PartialSums, Span, subtrees


class Outbox:
    def __init__(
        self, job: Job, specs: list[ShardSpec], cuts: list[int], shards: list[Peer], send: Send
    ) -> None:
        self._job, self._specs, self._shards, self._send = job, specs, shards, send
        self._starts = [0, *cuts]
        self._relayed: dict[
            tuple[int, Span, int, int], tuple[PartialSums[Slab], list[TaskStats]]
        ] = {}
        """By work, node, shard and section."""

    def send_bucket(self, task: Task, node: Span, bucket: int, values: np.ndarray) -> None:
        first = self._starts[bucket]
        for spec in self._specs:
            if bucket in spec.buckets:
                own = spec.buckets[bucket].elements
                slab = Slab(values[own.start - first : own.stop - first], NOTHING, [])
                header = Push(task.number, task.work, node, spec.shard, bucket, [])
                self._route(task, header, [slab])

    def send_rest(
        self,
        task: Task,
        node: Span,
        total: Slab,
        stats_list: list[TaskStats],
        states: Sequence[Slab] = (),
    ) -> None:
        """Section 0. Shard 0 comes last, as it tells the coordinator that the node is done."""
        for spec in self._specs[:1] if task.work.evaluate else reversed(self._specs):
            dense = total.dense[spec.buckets[0].elements]
            slabs = [Slab(dense, total.beside, spec.rows_of(total.tables))]
            slabs += map(spec.share_of, states)
            told = [] if spec.shard else stats_list
            self._route(task, Push(task.number, task.work, node, spec.shard, 0, told), slabs)

    def relay(self, share: RelayedPush, arrays: Sequence[np.ndarray]) -> None:
        """Add a mate's node, or our own. Each largest node of the machine's run goes on whole."""
        header, node = share.contribution, share.contribution.node
        whole = next(x for x in subtrees(share.run, Span(0, header.work.leaves)) if x.holds(node))
        key = header.work.number, whole, header.shard, header.bucket
        sums, stats_list = self._relayed.setdefault(key, (PartialSums(whole.size, add_slabs), []))
        stats_list += header.stats_list
        (slab,) = slabs_of(self._specs[header.shard], header, arrays)
        sums.offer(Span(node.start - whole.start, node.stop - whole.start), slab)
        if (total := sums.total) is not None:
            del self._relayed[key]
            self._deliver(replace(header, node=whole, stats_list=stats_list), [total])

    def forget_before(self, oldest: int) -> None:
        for key in [key for key in self._relayed if key[0] < oldest]:
            del self._relayed[key]

    def _route(self, task: Task, header: Push, slabs: list[Slab]) -> None:
        if task.relay is None:
            self._deliver(header, slabs)
        else:
            share = RelayedPush(task.relay.run, header)
            self._send(task.relay.worker, Message(share, arrays_of(header.bucket, slabs)))

    def _deliver(self, header: Push, slabs: list[Slab]) -> None:
        job, work = self._job, header.work
        if job.train.compression and (is_round(job, work) or header.node.size == work.leaves):
            slabs[0] = bfloat16.narrow(slabs[0])
        self._send(self._shards[header.shard], Message(header, arrays_of(header.bucket, slabs)))
