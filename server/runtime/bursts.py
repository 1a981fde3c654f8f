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
from singa_py.server.runtime.shared_memory import Commons, Slot
from singa_py.server.runtime.shortcut import SPELL_SECONDS, Count
from singa_py.server.shard.store import Store
from singa_py.step.partition import Part, Slab
from singa_py.step.protocol import Commit, Effort, Spell
from singa_py.step.shares import runs_by_speed
from singa_py.step.stopwatch import PHASES
from singa_py.tree import PartialSums, Span, subtrees
from singa_py.workers.context import Bench

_MOST_DEALS = 16
_LONGEST_NAP_SECONDS = 0.005


class _Deal(NamedTuple):
    """How the leaves of a step are shared out, and how a shard adds the nodes that come of it."""

    own: list[tuple[Span, Slot]]
    slots: list[Slot]
    pairs: list[tuple[int, int]]
    """In order, a slot and the sibling to add to it. The first slot ends as the root."""
    adding: Program
    total: np.ndarray
    """Where `adding` leaves the shard's dense part."""


class Lockstep:
    def __init__(self, bench: Bench, store: Store, part: Part, commons: Commons) -> None:
        """The store's model is its part of the bench's weights, which lie in the commons."""
        self._bench, self._store, self._part, self._commons = bench, store, part, commons
        self._desk, self._everyone = commons.desks[part.shard], len(commons.desks)
        self._barrier = Barrier(commons.arrivals, part.shard)
        self._total = aligned((part.dense.stop - part.dense.start,))
        self._deal = functools.lru_cache(_MOST_DEALS)(self._make_deal)

    @property
    def version(self) -> int:
        return self._store.version

    def lead(self, spell: Spell, stop: int, count: Count) -> Waiting[list[Effort]]:
        until, desks = time.monotonic() + SPELL_SECONDS, self._commons.desks

        def judge(step: int, tally: np.ndarray) -> None:
            commit = count(step, [(tally, *desk.squares()) for desk in desks])
            is_last = step + 1 == stop or time.monotonic() > until
            self._commons.verdict[:] = commit.clip, commit.rate, commit.is_skipped, is_last

        yield from self.follow(spell, judge)
        return [
            Effort(number, 0, None, desk.grains.item(), dict(zip(PHASES, seconds, strict=True)))
            for number, desk in enumerate(desks)
            for seconds in [desk.seconds.tolist()]
        ]

    def follow(
        self, spell: Spell, judge: Callable[[int, np.ndarray], None] | None = None
    ) -> Waiting[None]:
        """Yields only when others keep it waiting, and is to be resumed soon."""
        bench, store, commons, grains = self._bench, self._store, self._commons, 0
        training, everyone, running = bench.training, self._everyone, bench.weights.running
        # Only the first waits for what is told to it alone. So the others have done with a spell
        # by the time that the coordinator can send them anything else.
        if_first = everyone if judge else 0
        for step in itertools.count(spell.first):
            if judge and running.size:
                commons.running[:] = store.running
            yield from self._meet(everyone, "input")
            if running.size:
                running[:] = commons.running
            deal = self._deal(training.grains(step), spell.slowness)
            for node, slot in deal.own:
                sums = bench.nodes.train(step, node, into=slot.dense)
                slot.put(sums.beside, sums.tables)
                grains += node.size
            yield from self._meet(everyone, "update")
            mean = self._add_up(deal)
            weight = training.model.tallies.weight(mean.beside)
            self._desk.put(*store.stepper.average([mean.dense], mean.tables, weight))
            yield from self._meet(if_first, "update")
            if judge:
                judge(step, mean.beside)
            yield from self._meet(1, "update")
            clip, rate, is_skipped, is_last = commons.verdict.tolist()
            commit = Commit(0, step + 1, clip, rate, step + 1, bool(is_skipped))
            store.commit(commit, [mean.dense], mean)
            if is_last:
                break
        self._desk.seconds[:], self._desk.grains[:] = [*bench.stopwatch.collect().values()], grains
        yield from self._meet(if_first, "update")

    def _meet(self, awaited: int, next_phase: str) -> Waiting[None]:
        stopwatch = self._bench.stopwatch
        stopwatch.enter("waiting")
        if not self._barrier.arrive(awaited):
            since = time.monotonic()
            while not self._barrier.have_come():
                # Spinning for long would starve whoever is short of a core.
                time.sleep(min((time.monotonic() - since) / 100, _LONGEST_NAP_SECONDS))
                yield
                stopwatch.enter("waiting")
        stopwatch.enter(next_phase)

    def _add_up(self, deal: _Deal) -> Slab:
        deal.adding.run()
        tallies = [slot.tally for slot in deal.slots]
        tables = [self._part.rows_of(slot.tables()) for slot in deal.slots if self._part.tables]
        for left, right in deal.pairs:
            tallies[left] = tallies[left] + tallies[right]
            if tables:
                tables[left] = list(map(sum_rows, zip(tables[left], tables[right], strict=True)))
        return Slab(deal.total, tallies[0].copy(), tables[0] if tables else [])

    def _make_deal(self, leaves: int, slowness: tuple[float, ...]) -> _Deal:
        own, pairs, slots = [], list[tuple[int, int]](), list[Slot]()

        def pair(left: int, right: int) -> int:
            pairs.append((left, right))
            return left

        tree = PartialSums(leaves, pair)
        for worker, run in enumerate(runs_by_speed(leaves, slowness)):
            for node in subtrees(run, Span(0, leaves)):
                tree.offer(node, len(slots))
                slots.append(self._commons.slots[len(slots)])
                if worker == self._part.shard:
                    own.append((node, slots[-1]))
        sums, adding = [slot.dense[self._part.dense] for slot in slots], Program()
        for left, right in pairs if self._total.size else ():
            # The root is written to private memory, which no other core has to give up.
            out = sums[left] if left else self._total
            elementwise.add.into(adding, out, sums[left], sums[right])
            sums[left] = out
        return _Deal(own, slots, pairs, adding, sums[0])
