"""Synchronous steps in a process that is the whole run, which need no dealing and no messages.

The plan, the tree, the updater and the decisions are those of any other layout.
"""

import time
from collections.abc import Iterator

import numpy as np

from singa_py.server.protocol import Commit, Effort, Work
from singa_py.server.store import Store
from singa_py.server.sums import slab_of
from singa_py.tree import Span
from singa_py.workers.bench import Bench

_SPELL_SECONDS = 0.05  # for which signals wait


class Shortcut:
    def __init__(self, bench: Bench, store: Store) -> None:
        """The store's model is the bench's weights."""
        self._bench, self._store = bench, store
        self._tallies = bench.training.model.tallies
        self._grains = 0

    def spell(self, first: int, stop: int) -> Iterator[int]:
        """As many of these steps as fit a moment, and at least one."""
        until = time.monotonic() + _SPELL_SECONDS
        for step in range(first, stop):
            yield step
            if time.monotonic() > until:
                return

    def report(self, work: Work) -> tuple[np.ndarray, ...]:
        """Compute a step's gradient. Returns the arrays of a shard's Report."""
        bench, store = self._bench, self._store
        if bench.weights.running.size:
            bench.weights.running[:] = store.running
        self._mean = mean = slab_of(bench.nodes.train(work.step, Span(0, work.leaves)))
        self._grains += work.leaves
        bench.stopwatch.enter("update")
        weight = self._tallies.weight(mean.beside)
        return mean.beside, *store.stepper.average([mean.dense], mean.tables, weight)

    def commit(self, commit: Commit) -> None:
        self._store.commit(commit, [self._mean.dense], self._mean)
        del self._mean  # so that the next step can have its buffer

    def effort(self) -> Effort:
        grains, self._grains = self._grains, 0
        return self._bench.effort(0, None, grains)
