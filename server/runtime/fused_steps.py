"""Many steps in one compiled call, which spares a small model most of Python's time.

A stride decides nothing. It stops before the update of a step that is not finite, or whose grains
weigh otherwise than usual, and leaves that step to be taken on its own.
"""

from typing import NamedTuple

import numpy as np

from singa_py.job import Training
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.guard import Guard
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.step.executor import Executor
from singa_py.step.passes import Plan
from singa_py.step.update import OptimizerStep
from singa_py.tree import Span, tree_sum

_MOST_STEPS = 50  # half of the usual steps between two lines of metrics
_MOST_FLOATS_BY_THREAD = 1 << 18  # of dense parameters and of the values of a batch


class Taken(NamedTuple):
    """The steps of a stride, each a whole batch. The squares last until the next stride."""

    rates: list[float]
    metric_layout: np.ndarray
    squares: np.ndarray


def may_stride(training: Training) -> bool:
    """Not if Python has a part in every update."""
    job, size = training.job, training.model.declarations.size
    return not (size("sparse", "running") or job.updater.clip_norm or job.cluster.profile)


def _copy(program: Program, out: np.ndarray, x: np.ndarray) -> None:
    """Of any type, as the kernel that copies floats keeps their bits."""
    copy(program, out.view(np.float32), x.view(np.float32))


def _nodes_by_thread(training: Training, leaves: int) -> list[Span]:
    """A node for each thread, or none if the threads should share every call instead.

    A small model's calls are shorter than the time that their data takes to change cores.
    """
    model, count = training.model, threads.pool.threads
    floats = model.declarations.size("dense") + training.batches.batch * model.floats_per_example
    size, rest = divmod(leaves, count)
    if count == 1 or floats > _MOST_FLOATS_BY_THREAD or rest or size.bit_count() != 1:
        return []
    return [Span(start, start + size) for start in range(0, leaves, size)]


class FusedSteps:
    def __init__(
        self,
        training: Training,
        executor: Executor,
        whole: Plan,
        gradient: np.ndarray,
        optimizer: OptimizerStep,
    ) -> None:
        """`whole` needs no Python, and has just left the `gradient` of a whole batch."""
        self._training, self._gradient, self._optimizer = training, gradient, optimizer
        metric_layout, leaves = training.model.metric_layout, whole.sums.shape[1]
        self._weight = metric_layout.weight(tree_sum(list(whole.sums.T)))
        self._weights_row = metric_layout.names.index("weight")
        spans = _nodes_by_thread(training, leaves)
        self._parts = aligned((len(spans), gradient.size))
        self._plans = {
            span: executor.lone_plan(0, span, part)
            for span, part in zip(spans, self._parts, strict=True)
        } or {Span(0, leaves): whole}
        self._chosen = np.empty((_MOST_STEPS, whole.feed.rows), np.int64)
        self._steps = np.empty((_MOST_STEPS, 1), np.int64)
        self._numbers = np.empty((_MOST_STEPS, *optimizer.scales.shape))
        self._sums = np.empty((_MOST_STEPS, *whole.sums.shape))
        self._squares = np.empty((_MOST_STEPS, optimizer.blocks))
        self._rates: list[float] = []
        self._program, self._ends = Program(), list[int]()
        self._guard = Guard(self._program, whole.sums[self._weights_row])

    def load(self, first: int, stop: int) -> int:
        """Prepare as many of these steps as it can take, and return their number."""
        training, batches = self._training, self._training.batches
        steps = range(first, min(stop, first + _MOST_STEPS))
        epoch_end = first + (-1 - first) % batches.per_epoch
        if batches.size(epoch_end) < batches.batch:
            steps = steps[: epoch_end - first]
        self._rates = list(map(training.rate, steps))
        if count := len(steps):
            self._chosen[:count] = [batches.ids(step, 0, batches.batch) for step in steps]
            self._steps[:count, 0] = steps
            updates, numbers_for = enumerate(self._rates, first + 1), training.job.updater.numbers
            numbers = [numbers_for(1.0, rate, update) for update, rate in updates]
            np.multiply(self._optimizer.scales, np.array(numbers)[:, None], self._numbers[:count])
        while len(self._ends) < count:
            self._append_step(len(self._ends))
        return count

    def run(self, count: int) -> Taken:
        taken = self._guard.run_until(self._ends[count - 1])
        with np.errstate(invalid="ignore"):  # a metric may be infinite
            metric_layout = tree_sum(list(self._sums[:taken].transpose(2, 0, 1))).copy()
        return Taken(self._rates[:taken], metric_layout, self._squares[:taken])

    def _append_step(self, i: int) -> None:
        program, gradient, sums = self._program, [self._gradient], self._sums[i]
        passes = [self._pass(i, node, plan) for node, plan in self._plans.items()]
        if len(passes) == 1:
            program.extend(*passes)
        else:
            program.side_by_side(passes)
            add_by_tree(program, self._gradient, self._parts)
        self._optimizer.append_average(program, gradient, self._weight, self._squares[i])
        self._guard.append(self._squares[i], sums[0], sums[self._weights_row])
        self._optimizer.append_update(program, gradient, self._numbers[i])
        self._ends.append(program.position)

    def _pass(self, i: int, node: Span, plan: Plan) -> Program:
        program, grain = Program(), self._training.grain
        assert plan.address is not None
        _copy(program, plan.feed.chosen, self._chosen[i, node.start * grain : node.stop * grain])
        _copy(program, plan.address[:1], self._steps[i])
        program.extend(plan.feed.program)
        program.extend(plan.program)
        _copy(program, self._sums[i, :, node.start : node.stop], plan.sums)
        return program
