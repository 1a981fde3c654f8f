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
from singa_py.step.partition import NOTHING, Part, Slab
from singa_py.step.protocol import Contribution, Effort, Send, Share, Task
from singa_py.tree import PartialSums, Span, subtrees


class Outbox:
    def __init__(
        self, job: Job, parts: list[Part], cuts: list[int], shards: list[Peer], send: Send
    ) -> None:
        self._job, self._parts, self._shards, self._send = job, parts, shards, send
        self._starts = [0, *cuts]
        self._relayed: dict[tuple[int, Span, int, int], tuple[PartialSums[Slab], list[Effort]]] = {}
        """By work, node, shard and section."""

    def send_section(self, task: Task, node: Span, section: int, values: np.ndarray) -> None:
        first = self._starts[section]
        for part in self._parts:
            if section in part.sections:
                own = part.sections[section].elements
                slab = Slab(values[own.start - first : own.stop - first], NOTHING, [])
                header = Contribution(task.number, task.work, node, part.shard, section, [])
                self._route(task, header, [slab])

    def send_rest(
        self,
        task: Task,
        node: Span,
        total: Slab,
        efforts: list[Effort],
        states: Sequence[Slab] = (),
    ) -> None:
        """Section 0. Shard 0 comes last, as it tells the coordinator that the node is done."""
        for part in self._parts[:1] if task.work.evaluate else reversed(self._parts):
            dense = total.dense[part.sections[0].elements]
            slabs = [Slab(dense, total.beside, part.rows_of(total.tables))]
            slabs += map(part.share_of, states)
            told = [] if part.shard else efforts
            self._route(
                task, Contribution(task.number, task.work, node, part.shard, 0, told), slabs
            )

    def relay(self, share: Share, arrays: Sequence[np.ndarray]) -> None:
        """Add a mate's node, or our own. Each largest node of the machine's run goes on whole."""
        header, node = share.contribution, share.contribution.node
        whole = next(x for x in subtrees(share.run, Span(0, header.work.leaves)) if x.holds(node))
        key = header.work.number, whole, header.shard, header.section
        sums, efforts = self._relayed.setdefault(key, (PartialSums(whole.size, add_slabs), []))
        efforts += header.efforts
        (slab,) = slabs_of(self._parts[header.shard], header, arrays)
        sums.offer(Span(node.start - whole.start, node.stop - whole.start), slab)
        if (total := sums.total) is not None:
            del self._relayed[key]
            self._deliver(replace(header, node=whole, efforts=efforts), [total])

    def forget_before(self, oldest: int) -> None:
        for key in [key for key in self._relayed if key[0] < oldest]:
            del self._relayed[key]

    def _route(self, task: Task, header: Contribution, slabs: list[Slab]) -> None:
        if task.relay is None:
            self._deliver(header, slabs)
        else:
            share = Share(task.relay.run, header)
            self._send(task.relay.worker, Message(share, arrays_of(header.section, slabs)))

    def _deliver(self, header: Contribution, slabs: list[Slab]) -> None:
        job, work = self._job, header.work
        if job.train.compression and (is_round(job, work) or header.node.size == work.leaves):
            slabs[0] = bfloat16.narrow(slabs[0])
        self._send(self._shards[header.shard], Message(header, arrays_of(header.section, slabs)))
