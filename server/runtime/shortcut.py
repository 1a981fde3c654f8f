"""Synchronous steps in a process that is the whole run, which need no dealing and no messages.

The plan, the tree, the updater and the decisions are those of any other layout.
"""

import time
from collections.abc import Callable

import numpy as np

from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import aligned
from singa_py.server.runtime.fused_steps import FusedSteps, Taken, may_stride
from singa_py.server.shard.store import Store
from singa_py.step.protocol import Commit, TaskStats
from singa_py.tree import Span
from singa_py.workers.context import WorkerContext

BURST_SECONDS = 0.05
"""A spell is the steps between two looks at messages and signals. It has at least one."""

Count = Callable[[int, list[tuple[np.ndarray, ...]]], Commit]
"""The coordinator's verdict on a step, from the arrays of each shard's Report."""
CountStride = Callable[[Taken], None]


class Shortcut:
    def __init__(self, context: WorkerContext, store: Store) -> None:
        """The store's model is the bench's weights."""
        self._context, self._store, self._training = context, store, context.training
        self._gradient = aligned(context.weights.dense.shape)
        devices.make_resident(self._gradient)
        self._may_stride = may_stride(context.training)
        self._stride: FusedSteps | None = None
        self._step_seconds = BURST_SECONDS

    def run(self, step: int, stop: int, count: Count, count_stride: CountStride) -> TaskStats:
        """One spell, which ends before step `stop`."""
        first, began = step, time.monotonic()
        stop = min(stop, first + max(1, round(BURST_SECONDS / self._step_seconds)))
        while step < stop and (step == first or time.monotonic() < began + BURST_SECONDS):
            step += self._take_stride(step, stop, count_stride) or self._take_step(step, count)
        self._step_seconds = max(time.monotonic() - began, 1e-6) / (step - first)
        return self._context.stats(0, None, sum(map(self._training.grains, range(first, step))))

    def _take_step(self, step: int, count: Count) -> int:
        context, store, batches = self._context, self._store, self._training.batches
        if context.weights.running.size:
            context.weights.running[:] = store.running
        root = Span(0, self._training.grains(step))
        mean = context.executor.train(step, root, into=self._gradient)
        context.stopwatch.enter("update")
        weight = self._training.model.metric_layout.weight(mean.beside)
        squares = store.optimizer.average([mean.dense], mean.tables, weight)
        store.commit(count(step, [(mean.beside, *squares)]), [mean.dense], mean)
        if self._may_stride and batches.size(step) == batches.batch:
            self._may_stride = False
            if plan := context.executor.compiled_plan(step, root, self._gradient):
                self._stride = FusedSteps(
                    self._training, context.executor, plan, self._gradient, store.optimizer
                )
        return 1

    def _take_stride(self, first: int, stop: int, count_stride: CountStride) -> int:
        """Returns the number of steps. After one that stopped early there are no more strides."""
        enter = self._context.stopwatch.enter
        enter("input")
        if self._stride is None or not (loaded := self._stride.load(first, stop)):
            return 0
        enter("compute")
        taken = self._stride.run(loaded)
        enter("update")
        if (steps := len(taken.rates)) < loaded:
            self._stride = None
        if steps:
            count_stride(taken)
            self._store.advance_to(first + steps)
        return steps
