"""Synchronous steps of workers that share memory and are the whole run, which need no messages.

The weights exist once. Each worker computes its grains, then adds up and updates its own shard.
The first of them is the coordinator's process, which gives the verdict on each step.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.kernels.indexing.sparse import sum_rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.barrier import Barrier
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.server.checkpoint.checkpointer import Waiting
from singa_py.server.runtime.shared_memory import SharedBuffers, SharedGradient
from singa_py.server.runtime.shortcut import BURST_SECONDS, Count
from singa_py.server.shard.store import Store
from singa_py.step.partition import ShardSpec, Slab
from singa_py.step.protocol import Burst, Commit, TaskStats
from singa_py.step.shares import runs_by_speed
from singa_py.step.stopwatch import PHASES
from singa_py.tree import PartialSums, Span, subtrees
from singa_py.workers.context import WorkerContext

_MOST_DEALS = 16
_LONGEST_NAP_SECONDS = 0.005


class _Deal(NamedTuple):
    """How the leaves of a step are shared out, and how a shard adds the nodes that come of it."""

    own: list[tuple[Span, SharedGradient]]
    slots: list[SharedGradient]
    pairs: list[tuple[int, int]]
    """In order, a slot and the sibling to add to it. The first slot ends as the root."""
    adding: Program
    total: np.ndarray
    """Where `adding` leaves the shard's dense part."""


class Lockstep:
    def __init__(
        self, context: WorkerContext, store: Store, spec: ShardSpec, shared: SharedBuffers
    ) -> None:
        """The store's model is its part of the bench's weights, which lie in the commons."""
        self._context, self._store, self._spec, self._shared = context, store, spec, shared
        self._desk, self._everyone = shared.desks[spec.shard], len(shared.desks)
        self._barrier = Barrier(shared.arrivals, spec.shard)
        self._total = aligned((spec.dense.stop - spec.dense.start,))
        self._deal = functools.lru_cache(_MOST_DEALS)(self._make_deal)

    @property
    def version(self) -> int:
        return self._store.version

    def lead(self, burst: Burst, stop: int, count: Count) -> Waiting[list[TaskStats]]:
        until, desks = time.monotonic() + BURST_SECONDS, self._shared.desks

        def judge(step: int, metrics: np.ndarray) -> None:
            commit = count(step, [(metrics, *desk.squares()) for desk in desks])
            is_last = step + 1 == stop or time.monotonic() > until
            self._shared.verdict[:] = commit.clip, commit.rate, commit.is_skipped, is_last

        yield from self.follow(burst, judge)
        return [
            TaskStats(number, 0, None, desk.grains.item(), dict(zip(PHASES, seconds, strict=True)))
            for number, desk in enumerate(desks)
            for seconds in [desk.seconds.tolist()]
        ]

    def follow(
        self, burst: Burst, judge: Callable[[int, np.ndarray], None] | None = None
    ) -> Waiting[None]:
        """Yields only when others keep it waiting, and is to be resumed soon."""
        context, store, shared, grains = self._context, self._store, self._shared, 0
        training, everyone, running = context.training, self._everyone, context.weights.running
        # Only the first waits for what is told to it alone. So the others have done with a spell
        # by the time that the coordinator can send them anything else.
        if_first = everyone if judge else 0
        for step in itertools.count(burst.first):
            if judge and running.size:
                shared.running[:] = store.running
            yield from self._meet(everyone, "input")
            if running.size:
                running[:] = shared.running
            assign = self._deal(training.grains(step), burst.slowness)
            for node, slot in assign.own:
                sums = context.executor.train(step, node, into=slot.dense)
                slot.put(sums.beside, sums.tables)
                grains += node.size
            yield from self._meet(everyone, "update")
            mean = self._add_up(assign)
            weight = training.model.metric_layout.weight(mean.beside)
            self._desk.put(*store.optimizer.average([mean.dense], mean.tables, weight))
            yield from self._meet(if_first, "update")
            if judge:
                judge(step, mean.beside)
            yield from self._meet(1, "update")
            clip, rate, is_skipped, is_last = shared.verdict.tolist()
            commit = Commit(0, step + 1, clip, rate, step + 1, bool(is_skipped))
            store.commit(commit, [mean.dense], mean)
            if is_last:
                break
        self._desk.seconds[:], self._desk.grains[:] = (
            [*context.stopwatch.collect().values()],
            grains,
        )
        yield from self._meet(if_first, "update")

    def _meet(self, awaited: int, next_phase: str) -> Waiting[None]:
        stopwatch = self._context.stopwatch
        stopwatch.enter("waiting")
        if not self._barrier.arrive(awaited):
            since = time.monotonic()
            while not self._barrier.wait_again():
                # Spinning for long would starve whoever is short of a core.
                time.sleep(min((time.monotonic() - since) / 100, _LONGEST_NAP_SECONDS))
                yield
                stopwatch.enter("waiting")
        stopwatch.enter(next_phase)

    def _add_up(self, assign: _Deal) -> Slab:
        assign.adding.run()
        metric_layout = [slot.metrics for slot in assign.slots]
        tables = [self._spec.rows_of(slot.tables()) for slot in assign.slots if self._spec.tables]
        for left, right in assign.pairs:
            metric_layout[left] = metric_layout[left] + metric_layout[right]
            if tables:
                tables[left] = list(map(sum_rows, zip(tables[left], tables[right], strict=True)))
        return Slab(assign.total, metric_layout[0].copy(), tables[0] if tables else [])

    def _make_deal(self, leaves: int, slowness: tuple[float, ...]) -> _Deal:
        own, pairs, slots = [], list[tuple[int, int]](), list[SharedGradient]()

        def pair(left: int, right: int) -> int:
            pairs.append((left, right))
            return left

        tree = PartialSums(leaves, pair)
        for worker, run in enumerate(runs_by_speed(leaves, slowness)):
            for node in subtrees(run, Span(0, leaves)):
                tree.offer(node, len(slots))
                slots.append(self._shared.slots[len(slots)])
                if worker == self._spec.shard:
                    own.append((node, slots[-1]))
        sums, adding = [slot.dense[self._spec.dense] for slot in slots], Program()
        for left, right in pairs if self._total.size else ():
            # The root is written to private memory, which no other core has to give up.
            out = sums[left] if left else self._total
            elementwise.add.into(adding, out, sums[left], sums[right])
            sums[left] = out
        return _Deal(own, slots, pairs, adding, sums[0])
