"""Synchronous steps in a process that is the whole run, which need no dealing and no messages.

The plan, the tree, the updater and the decisions are those of any other layout.
"""

import time
from collections.abc import Callable

import numpy as np

from singa_py.kernels.program import ceil_div
from singa_py.server.protocol import Commit, Effort
from singa_py.server.store import Store
from singa_py.server.sums import slab_of
from singa_py.tree import Span
from singa_py.workers.bench import Bench

SPELL_SECONDS = 0.05
"""A spell is the steps between two looks at messages and signals. It has at least one."""

Count = Callable[[int, list[tuple[np.ndarray, ...]]], Commit]
"""The coordinator's verdict on a step, from the arrays of each shard's Report."""


class Shortcut:
    def __init__(self, bench: Bench, store: Store) -> None:
        """The store's model is the bench's weights."""
        self._bench, self._store = bench, store

    def run(self, first: int, stop: int, count: Count) -> Effort:
        """One spell, which ends before step `stop`."""
        until, grains = time.monotonic() + SPELL_SECONDS, 0
        for step in range(first, stop):
            grains += self._step(step, count)
            if time.monotonic() > until:
                break
        return self._bench.effort(0, None, grains)

    def _step(self, step: int, count: Count) -> int:
        bench, store, training = self._bench, self._store, self._bench.training
        if bench.weights.running.size:
            bench.weights.running[:] = store.running
        leaves = ceil_div(training.batches.size(step), training.grain)
        mean = slab_of(bench.nodes.train(step, Span(0, leaves)))
        bench.stopwatch.enter("update")
        weight = training.model.tallies.weight(mean.beside)
        squares = store.stepper.average([mean.dense], mean.tables, weight)
        store.commit(count(step, [(mean.beside, *squares)]), [mean.dense], mean)
        return leaves
