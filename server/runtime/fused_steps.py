"""Many steps in one compiled call, which spares a small model Python's time.

Several workers each make such a call, and meet at barriers within it. Fused steps take no decision.
They stop before the update of a step that is not finite, or whose batch has another weight than
usual, and leave that step to be taken on its own. All workers see the same sums, so all stop there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from singa_py.job import Training, TrainingSpec
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.guard import Guard
from singa_py.kernels.runtime.program import Program, aligned, ceil_div
from singa_py.server.runtime.fused_tables import FusedTable
from singa_py.server.shard.store import Store
from singa_py.step.executor import Executor, from_batch
from singa_py.step.planned_passes import Plan
from singa_py.step.update import Steps, judge
from singa_py.step.waiting import Waiting
from singa_py.tree import Span, tree_sum

_MOST_STEPS = 50  # half of the usual steps between two lines of metrics
_SMALL_MODEL_FLOATS = 1 << 18  # the dense parameters and a batch's values together


def can_fuse(training: Training, is_alone: bool) -> bool:
    """False if every update needs Python."""
    job, size = training.job, training.declarations.size
    wanted = job.updater.clip_norm or job.train.is_averaged or job.cluster.profile
    return not (size("running") or wanted or (size("sparse") and not is_alone))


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


class StepSums(NamedTuple):
    """What all participants together write of the fused steps, with a row for each step."""

    metrics: np.ndarray
    """(step, term, grain)"""
    squares: np.ndarray
    """(step, block)"""

    @classmethod
    def allocate(
        cls, training: TrainingSpec, blocks: int, empty: Callable[[tuple[int, ...]], np.ndarray]
    ) -> "StepSums":
        """`empty` gives float64 memory of a shape."""
        terms = len(training.metric_layout.names)
        leaves = ceil_div(training.batches.batch, training.grain)
        return cls(empty((_MOST_STEPS, terms, leaves)), empty((_MOST_STEPS, blocks)))


class Participant(NamedTuple):
    """One process's part in the step of a whole batch, and how it meets the others."""

    subtrees: dict[Span, np.ndarray]
    """Those that it computes, each with the buffer for its gradient."""
    add_subtrees: Program
    gradient: np.ndarray
    """Where `add_subtrees` leaves its shard of the whole tree's sum."""
    sums: StepSums
    blocks: slice
    """Its shard's, among the squares."""
    append_barrier: Callable[[Program], None]
    run: Callable[[Program, int], Waiting[None]]
    """Runs a program with barriers up to a position."""


def compiled_plans(
    training: Training, executor: Executor, step: int, subtrees: dict[Span, np.ndarray]
) -> dict[Span, Plan] | None:
    """The plan of each subtree, unless one of them needs Python or several passes."""
    plans = {}
    for span, buffer in subtrees.items():
        if not (plan := executor.compiled_plan(from_batch(training, step, span), buffer)):
            return None
        plans[span] = plan
    return plans


class FusedSteps:
    def __init__(
        self,
        training: Training,
        executor: Executor,
        store: Store,
        participant: Participant,
        plans: dict[Span, Plan],
        usual: np.ndarray,
    ) -> None:
        """`plans` are the participant's `compiled_plans`, and `usual` a whole batch's metrics."""
        self._training, self._participant, self._optimizer = training, participant, store.optimizer
        layout, leaves = training.metric_layout, participant.sums.metrics.shape[2]
        self._divisor, self._guard = layout.weight(usual), Guard(float(usual[layout.weight_index]))
        whole = plans.get(Span(0, leaves))
        self._tables = [
            FusedTable(store, number, table.sums, _MOST_STEPS)
            for number, table in enumerate(whole.tables if whole else [])
        ]
        spans = _subtrees_by_thread(training, leaves) if whole and not self._tables else []
        self._by_thread = aligned((len(spans), training.declarations.size("dense")))
        self._plans = {
            span: executor.single_thread_plan(from_batch(training, 0, span), buffer)
            for span, buffer in zip(spans, self._by_thread, strict=True)
        } or plans
        self.grains = sum(subtree.size for subtree in plans)
        """Those that this process computes in each step."""
        # The program reads these three, which have a row for each step.
        self._chosen = np.empty((_MOST_STEPS, training.batches.batch), np.int64)
        self._steps = np.empty((_MOST_STEPS, 1), np.int64)
        self._numbers = self._optimizer.new_numbers(_MOST_STEPS)
        self._rates: list[float] = []
        self._program, self._ends = Program(), list[int]()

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

    def run(self, first: int, count: int) -> Waiting[Steps | None]:
        """The loaded steps that could be taken, if any. Their squares last until the next call."""
        yield from self._participant.run(self._program, self._ends[count - 1])
        if not (taken := self._guard.take_passed()):
            return None
        by_grain, squares = (rows[:taken] for rows in self._participant.sums)
        with np.errstate(invalid="ignore"):  # a metric may be infinite
            metrics = tree_sum(list(by_grain.transpose(2, 0, 1))).copy()
        of_last = [squares[-1], *(table.touched_squares(taken - 1) for table in self._tables)]
        last = judge(self._training, first + taken - 1, metrics[-1], of_last)
        last = replace(last, rate=self._rates[taken - 1])
        of_all = [squares, *(table.squares[:taken] for table in self._tables)]
        return Steps(self._rates[:taken], metrics, of_all, last)

    def _append_step(self, i: int) -> None:
        program, own, optimizer = self._program, self._participant, self._optimizer
        metrics, squares = (rows[i] for rows in own.sums)
        passes = [self._pass(i, subtree, plan) for subtree, plan in self._plans.items()]
        own.append_barrier(program)  # all have updated their shards
        if len(self._by_thread):
            (whole,) = own.subtrees.values()
            program.side_by_side(passes)
            add_by_tree(program, whole, self._by_thread)
        else:
            for calls in passes:
                program.extend(calls)
        own.append_barrier(program)  # all have computed their subtrees
        program.extend(own.add_subtrees)
        optimizer.append_average(program, [own.gradient], self._divisor, squares[own.blocks])
        for table in self._tables:
            table.append_average(program, i, self._divisor)
        own.append_barrier(program)  # all have written their squares
        losses, weights = metrics[0], metrics[self._training.metric_layout.weight_index]
        all_squares = [squares, *(table.squares[i] for table in self._tables)]
        self._guard.append(program, all_squares, losses, weights)
        optimizer.append_update(program, [own.gradient], self._numbers[i])
        for table in self._tables:
            table.append_update(program, self._numbers[i])
        self._ends.append(program.position)

    def _pass(self, i: int, subtree: Span, plan: Plan) -> Program:
        program, grain, (start, stop) = Program(), self._training.grain, subtree
        assert plan.counter is not None
        _copy(program, plan.feed.chosen, self._chosen[i, start * grain : stop * grain])
        _copy(program, plan.counter[:1], self._steps[i])
        # Subtrees of one size share a counter, so each sets its own place in the batch.
        _copy(program, plan.counter[1:], np.array([start * grain], np.int64))
        program.extend(plan.feed.program)
        program.extend(plan.program)
        _copy(program, self._participant.sums.metrics[i, :, start:stop], plan.sums)
        return program
