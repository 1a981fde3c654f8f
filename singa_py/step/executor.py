"""Computes nodes of the tree: the summed gradient and tally of some grains."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from singa_py.errors import RunError
from singa_py.graph.partial_table import RowsMissing as RowsMissing
from singa_py.job import Training
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import Arena, ceil_div
from singa_py.kernels.runtime.threads import as_one_thread
from singa_py.step.buffers import BufferLease, BufferPool
from singa_py.step.gradient import add_slabs, add_to
from singa_py.step.partition import Slab
from singa_py.step.passes import EagerPasses, Outcome, Plan, PlannedPasses, Task, Watch
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import Span

OnFinal = Callable[[int, np.ndarray], None]


def _ignore(number: int, bucket: np.ndarray) -> None:
    pass


class Executor:
    """`train` and `evaluate` raise RowsMissing if rows are not held: add them, and ask again."""

    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        model = training.model
        self._training, self._weights, self._stopwatch = training, weights, stopwatch
        self._passes = (PlannedPasses if model.is_static else EagerPasses)(
            training, weights, stopwatch
        )
        self._size = model.declarations.size("dense")
        # Resident weights are updated where they are, so their gradient need not leave either.
        self._pool = BufferPool(self._size, is_resident=devices.home(weights.dense) is not None)
        self._most_grains = model.grains_per_pass(training.grain)
        # A pass wider than a step's would set the peak of memory.
        step_grains = ceil_div(training.batches.batch, training.grain)
        self._most_evaluated = min(self._most_grains, step_grains)
        self._has_tables = bool(model.declarations.of_kind("sparse"))

    def rows_needed(self, split: str, step: int | None, run: Span) -> list[np.ndarray]:
        """The sorted ids that these grains look up in each table; with no `step`, in evaluation.

        A model that evaluates part of its graph while it builds may turn out to need more.
        """
        if not self._has_tables:
            return []
        phase = self._stopwatch.enter("input")
        ids = self._passes.rows_needed(self._task(split, step, run))
        self._stopwatch.enter(phase)
        return ids

    def train(
        self,
        step: int,
        node: Span,
        cuts: Sequence[int] = (),
        on_final: OnFinal | None = None,
        into: np.ndarray | None = None,
    ) -> Slab:
        """The dense gradient goes `into` a lasting array, or one that is lent while it has views.

        `cuts` part it into sections. `on_final` gets the number and a view of each but the first,
        as soon as the node's sum of it is final, and may read the view but not write to it.
        """
        edges = [0, *cuts, self._size] if on_final else [0, self._size]
        buckets = [slice(*pair) for pair in itertools.pairwise(edges)]
        try:
            return self._train(step, node, buckets, on_final or _ignore, into)
        except RowsMissing as missing:
            raise self._all_missing(missing, "train", step, node) from None

    def compiled_plan(self, step: int, node: Span, into: np.ndarray) -> Plan | None:
        """What `train` runs, if that is a single plan that needs no Python."""
        if not isinstance(self._passes, PlannedPasses) or node.size > self._most_grains:
            return None
        plan = self._passes.plan(self._task("train", step, node)._replace(dense=into))
        return None if plan.program.needs_python or plan.feed.program.needs_python else plan

    def lone_plan(self, step: int, node: Span, into: np.ndarray) -> Plan:
        """For a single thread, and with buffers of its own, so that it can run beside others."""
        task = self._task("train", step, node)._replace(dense=into)
        with as_one_thread():
            return Plan(self._training, self._weights, task, Arena())

    def evaluate(self, split: str, node: Span) -> np.ndarray:
        """The tally of a node over the split's grains, in file order."""
        try:
            return self._evaluate(split, node)
        except RowsMissing as missing:
            raise self._all_missing(missing, split, None, node) from None

    def _train(
        self,
        step: int,
        node: Span,
        buckets: list[slice],
        on_final: OnFinal,
        into: np.ndarray | None = None,
    ) -> Slab:
        if node.size > self._most_grains:
            return self._train_halves(step, node, buckets, on_final, into)
        self._stopwatch.enter("input")
        loan = self._pool.lend() if into is None else BufferLease(into, into)

        def finish(number: int) -> None:
            loan.settle(buckets[number])
            on_final(number, loan.array[buckets[number]])

        watches = [(buckets[i], functools.partial(finish, i)) for i in range(1, len(buckets))]
        task = self._task("train", step, node)._replace(dense=loan.place)
        outcome = self._run(task, f"step {step + 1}", watches)
        loan.settle(buckets[0])
        return Slab(loan.array, *outcome)

    def _train_halves(
        self,
        step: int,
        node: Span,
        buckets: list[slice],
        on_final: OnFinal,
        into: np.ndarray | None,
    ) -> Slab:
        """The left half is finished first. The right half's sections are added as they come."""
        first, second = node.halves()
        left = self._train(step, first, [slice(0, self._size)], _ignore, into)

        def add_bucket(number: int, right: np.ndarray) -> None:
            total = left.dense[buckets[number]]
            add_to(total, right)
            on_final(number, total)

        right = self._train(step, second, buckets, add_bucket)
        heads = (x._replace(dense=x.dense[buckets[0]]) for x in (left, right))
        return add_slabs(*heads)._replace(dense=left.dense)

    def _evaluate(self, split: str, node: Span) -> np.ndarray:
        if node.size > self._most_evaluated:
            left, right = (self._evaluate(split, half) for half in node.halves())
            left += right
            return left
        self._stopwatch.enter("input")
        return self._run(self._task(split, None, node), f"evaluating on the {split} set").metrics

    def _task(self, split: str, step: int | None, run: Span) -> Task:
        batches, grain = self._training.batches, self._training.grain
        count = len(self._training.data[split]) if step is None else batches.size(step)
        start, stop = min(count, run.start * grain), min(count, run.stop * grain)
        if step is None:
            return Task(split, np.arange(start, stop))
        return Task(split, batches.ids(step, start, stop), (step, start))

    def _all_missing(
        self, first: RowsMissing, split: str, step: int | None, node: Span
    ) -> RowsMissing:
        """With what the node's other grains and tables lack, which saves a round for each."""
        tables = zip(
            first.ids, self.rows_needed(split, step, node), self._weights.held, strict=True
        )
        return RowsMissing([np.setdiff1d(np.append(a, b), held.ids) for a, b, held in tables])

    def _run(self, task: Task, when: str, watches: Sequence[Watch] = ()) -> Outcome:
        try:
            return self._passes.run(task, watches)
        except Exception as error:
            if self._training.code is None or isinstance(error, MemoryError | RowsMissing):
                raise
            raise RunError(f"{when}: {self._training.code.describe(error)}") from error
