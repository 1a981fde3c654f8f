"""Many steps of one process in one compiled call, which spares a small model Python's time.

Fused steps take no decision. They stop before the update of a step that is not finite, or whose
grains have other weights than usual, and leave that step to be taken on its own.
"""

import numpy as np
from msgspec.structs import replace

from singa_py.job import Training
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.guard import Guard
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.step.executor import Executor, from_batch
from singa_py.step.planned_passes import Plan
from singa_py.step.update import OptimizerStep, Steps, judge
from singa_py.tree import Span, tree_sum

_MOST_STEPS = 50  # half of the usual steps between two lines of metrics
_SMALL_MODEL_FLOATS = 1 << 18  # the dense parameters and a batch's values together


def can_fuse(training: Training) -> bool:
    """False if every update needs Python."""
    job, size = training.job, training.declarations.size
    wanted = job.updater.clip_norm or job.train.is_averaged or job.cluster.profile
    return not (size("sparse", "running") or wanted)


def _copy(program: Program, out: np.ndarray, x: np.ndarray) -> None:
    """Copies arrays of any type, as the kernel for floats keeps their bits."""
    copy(program, out.view(np.float32), x.view(np.float32))


def _subtrees_by_thread(training: Training, leaves: int) -> list[Span]:
    """A subtree for each thread, or none if the threads should share every call instead.

    A small model's calls take less time than moving their data from core to core.
    """
    count, batch_floats = (
        threads.pool.threads,
        training.batches.batch * training.model.floats_per_example,
    )
    is_small = training.declarations.size("dense") + batch_floats <= _SMALL_MODEL_FLOATS
    size, rest = divmod(leaves, count)
    if count == 1 or not is_small or rest or size.bit_count() != 1:
        return []
    return [Span(start, start + size) for start in range(0, leaves, size)]


class FusedSteps:
    def __init__(
        self,
        training: Training,
        executor: Executor,
        optimizer: OptimizerStep,
        whole: Plan,
        gradient: np.ndarray,
    ) -> None:
        """`whole` is the plan of a whole batch. It has just run, and it writes to `gradient`."""
        self._training, self._gradient, self._optimizer = training, gradient, optimizer
        layout, leaves = training.metric_layout, whole.sums.shape[1]
        self._divisor = layout.weight(tree_sum(list(whole.sums.T)))
        spans = _subtrees_by_thread(training, leaves)
        self._by_thread = aligned((len(spans), gradient.size))
        self._plans = {
            span: executor.single_thread_plan(from_batch(training, 0, span), buffer)
            for span, buffer in zip(spans, self._by_thread, strict=True)
        } or {Span(0, leaves): whole}
        # The program reads the first three of these and writes the other two, a row for each step.
        self._chosen = np.empty((_MOST_STEPS, whole.feed.rows), np.int64)
        self._steps = np.empty((_MOST_STEPS, 1), np.int64)
        self._numbers = optimizer.new_numbers(_MOST_STEPS)
        self._sums = np.empty((_MOST_STEPS, *whole.sums.shape))
        self._squares = np.empty((_MOST_STEPS, optimizer.blocks))
        self._rates: list[float] = []
        self._program, self._ends = Program(), list[int]()
        self._guard = Guard(self._program, whole.sums[layout.weight_index])

    def load(self, first: int, stop: int, lr: float | None) -> int:
        """Prepare the steps from `first`, up to `stop` or a short batch. Returns their number."""
        training, batches = self._training, self._training.batches
        steps = range(first, min(stop, first + _MOST_STEPS))
        last_of_epoch = batches.first_of_epoch(batches.place(first).epochs + 1) - 1
        if batches.size(last_of_epoch) < batches.batch:
            steps = steps[: last_of_epoch - first]
        self._rates = [training.rate(step, lr) for step in steps]
        if count := len(steps):
            self._chosen[:count] = [batches.ids(step, 0, batches.batch) for step in steps]
            self._steps[:count, 0] = steps
            updates = [(1.0, rate, number) for number, rate in enumerate(self._rates, first + 1)]
            self._optimizer.fill_numbers(self._numbers[:count], updates)
        while len(self._ends) < count:
            self._append_step(len(self._ends))
        return count

    def run(self, first: int, count: int) -> Steps | None:
        """The loaded steps that could be taken, if any. Their squares last until the next call."""
        if not (taken := self._guard.run_until(self._ends[count - 1])):
            return None
        with np.errstate(invalid="ignore"):  # a metric may be infinite
            metrics = tree_sum(list(self._sums[:taken].transpose(2, 0, 1))).copy()
        squares = self._squares[:taken]
        last = judge(self._training, first + taken - 1, metrics[-1], [squares[-1]])
        last = replace(last, rate=self._rates[taken - 1])
        return Steps(self._rates[:taken], metrics, [squares], last)

    def _append_step(self, i: int) -> None:
        program, gradient, sums = self._program, [self._gradient], self._sums[i]
        passes = [self._pass(i, subtree, plan) for subtree, plan in self._plans.items()]
        if len(passes) == 1:
            program.extend(*passes)
        else:
            program.side_by_side(passes)
            add_by_tree(program, self._gradient, self._by_thread)
        self._optimizer.append_average(program, gradient, self._divisor, self._squares[i])
        losses, weights = sums[0], sums[self._training.metric_layout.weight_index]
        self._guard.append(self._squares[i], losses, weights)
        self._optimizer.append_update(program, gradient, self._numbers[i])
        self._ends.append(program.position)

    def _pass(self, i: int, subtree: Span, plan: Plan) -> Program:
        program, grain, (start, stop) = Program(), self._training.grain, subtree
        assert plan.counter is not None
        _copy(program, plan.feed.chosen, self._chosen[i, start * grain : stop * grain])
        _copy(program, plan.counter[:1], self._steps[i])
        program.extend(plan.feed.program)
        program.extend(plan.program)
        _copy(program, self._sums[i, :, start:stop], plan.sums)
        return program
