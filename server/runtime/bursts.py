"""Synchronous steps without messages, for workers that are the whole run and share its memory.

A burst is the steps between two looks at messages and signals. Every worker runs the same loop:
compute its grains, then average and update its own shard. Worker 0, which is in the coordinator's
process, judges each step. A single process is the same loop with one participant.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from singa_py.errors import RunError
from singa_py.job import TrainingSpec
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.server.runtime.fused_steps import (
    FusedSteps,
    Participant,
    StepSums,
    can_fuse,
    compiled_plans,
)
from singa_py.server.shard.store import Store
from singa_py.step.executor import from_batch
from singa_py.step.gradient import Gradient
from singa_py.step.protocol import Burst, TaskStats, Verdict
from singa_py.step.shares import Costs, grain_costs
from singa_py.step.update import Squares, Steps, judge
from singa_py.step.waiting import Waiting
from singa_py.tree import Span
from singa_py.workers.context import WorkerContext

BURST_SECONDS = 0.05


class Decision(NamedTuple):
    verdict: Verdict
    ends_burst: bool


Compute = Callable[[Span, np.ndarray], Gradient]
"""Computes a subtree of the step, with its dense gradient in the given buffer."""
Decide = Callable[[np.ndarray, Squares], Decision]
"""Judges a step by its metric sums and the squares of all shards."""


class Collective(Protocol):
    """Where the participants meet. All must make the same calls, in the same order."""

    def least(self, number: int) -> Waiting[int]:
        """The least of all participants' numbers."""

    def participant(self, leaves: int) -> Participant:
        """This process's part in fused steps, whose leaves are split evenly."""

    def reduce(
        self, leaves: int, costs: Costs, burst: Burst, compute: Compute
    ) -> Waiting[Gradient]:
        """Compute this participant's subtrees. Returns its shard of the whole tree's sum."""

    def agree(
        self, metrics: np.ndarray, squares: Squares, decide: Decide | None
    ) -> Waiting[Decision]:
        """Give worker 0 this shard's squares, and get its decision. Only worker 0 has `decide`."""

    def gather(self, stats: TaskStats) -> Waiting[list[TaskStats]]:
        """At the end of a burst: every participant's stats, for worker 0."""


class SingleProcess:
    """The collective of one participant, which never waits."""

    def __init__(self, training: TrainingSpec, blocks: int) -> None:
        self._buffer = aligned((training.declarations.size("dense"),))
        self._sums = StepSums.allocate(training, blocks, np.empty)
        devices.make_resident(self._buffer)

    def least(self, number: int) -> Waiting[int]:
        yield from ()
        return number

    def participant(self, leaves: int) -> Participant:
        def run(program: Program, position: int) -> Waiting[None]:
            yield from ()
            program.run_until(position)

        whole = {Span(0, leaves): self._buffer}
        return Participant(
            whole, Program(), self._buffer, self._sums, slice(None), lambda _: None, run
        )

    def reduce(
        self, leaves: int, costs: Costs, burst: Burst, compute: Compute
    ) -> Waiting[Gradient]:
        yield from ()
        return compute(Span(0, leaves), self._buffer)

    def agree(
        self, metrics: np.ndarray, squares: Squares, decide: Decide | None
    ) -> Waiting[Decision]:
        yield from ()
        assert decide is not None
        return decide(metrics, squares)

    def gather(self, stats: TaskStats) -> Waiting[list[TaskStats]]:
        yield from ()
        return [stats]


def _is_even(burst: Burst) -> bool:
    """Only the even split is fused. Any other follows the speeds, and changes too often."""
    return len(set(burst.slowness)) == 1


class BurstRunner:
    def __init__(self, context: WorkerContext, store: Store, collective: Collective) -> None:
        """The store's weights must be its shard of the very memory that the worker reads."""
        self._context, self._store, self._collective = context, store, collective
        self._training, self._stopwatch = context.training, context.stopwatch
        self._tries_to_fuse = True
        self._fused: FusedSteps | None = None
        self._step_seconds, self._grains = BURST_SECONDS, 0

    @property
    def version(self) -> int:
        return self._store.version

    def lead(
        self, burst: Burst, stop: int, count: Callable[[Steps], None]
    ) -> Waiting[list[TaskStats]]:
        """Worker 0's part: at least one step, and at most those up to version `stop`."""
        now, first = self._stopwatch.now, self.version
        began = now()
        # Fused steps cannot look at the clock, so the last burst's pace limits them.
        stop = min(stop, first + max(1, round(BURST_SECONDS / self._step_seconds)))

        def decide(metrics: np.ndarray, squares: Squares) -> Decision:
            try:
                verdict = judge(self._training, self.version, metrics, squares, burst.lr)
            except RunError:
                count_taken()
                raise
            taken.append(Steps.one(metrics, squares, verdict))
            return Decision(verdict, self.version + 1 == stop or now() > began + BURST_SECONDS)

        def count_fused(steps: Steps) -> None:
            taken.append(steps)
            count_taken()  # the next fused steps overwrite these

        def count_taken() -> None:
            for steps in Steps.joined(taken):
                count(steps)
            taken.clear()

        # The other workers wait while steps are counted, so they are counted together, which is
        # quicker than one by one.
        taken: list[Steps] = []
        yield from self._take_steps(burst, stop, decide, count_fused)
        count_taken()
        self._step_seconds = max(now() - began, 1e-6) / (self.version - first)
        return (yield from self._end_burst())

    def follow(self, burst: Burst) -> Waiting[None]:
        """The part of any other worker."""
        yield from self._take_steps(burst, self._training.steps, None, lambda _: None)
        yield from self._end_burst()

    def _take_steps(
        self, burst: Burst, stop: int, decide: Decide | None, count_fused: Callable[[Steps], None]
    ) -> Waiting[None]:
        stop, is_over = (yield from self._collective.least(stop)), False
        while not is_over:
            if steps := (yield from self._take_fused_steps(burst, stop)):
                count_fused(steps)
                is_over = self.version == stop
            else:
                is_over = yield from self._take_step(burst, decide)

    def _take_step(self, burst: Burst, decide: Decide | None) -> Waiting[bool]:
        """Returns whether the burst is over."""
        training, store, step = self._training, self._store, self.version
        batches = training.batches

        def compute(subtree: Span, into: np.ndarray) -> Gradient:
            self._stopwatch.enter("input")
            self._grains += subtree.size
            return self._context.executor.train(from_batch(training, step, subtree), into=into)

        leaves, costs = training.grains(step), grain_costs(training, step)
        gradient = yield from self._collective.reduce(leaves, costs, burst, compute)
        self._stopwatch.enter("update")
        squares = store.optimizer.average(gradient)
        decision = yield from self._collective.agree(gradient.metrics, squares, decide)
        store.update(step + 1, gradient, decision.verdict)
        if self._tries_to_fuse and _is_even(burst) and batches.size(step) == batches.batch:
            yield from self._try_to_fuse(step, gradient.metrics)
        return decision.ends_burst

    def _end_burst(self) -> Waiting[list[TaskStats]]:
        grains, self._grains = self._grains, 0
        return self._collective.gather(self._context.stats(0, None, grains))

    def _try_to_fuse(self, step: int, metrics: np.ndarray) -> Waiting[None]:
        """Once, after the first whole batch: its plans show whether steps can be fused.

        A participant that cannot fuse votes too, or the others would be a barrier ahead of it.
        """
        self._tries_to_fuse, training, executor = False, self._training, self._context.executor
        own = self._collective.participant(training.grains(step))
        plans = None
        if can_fuse(training, isinstance(self._collective, SingleProcess)):
            plans = compiled_plans(training, executor, step, own.subtrees)
        can_all_fuse = yield from self._collective.least(plans is not None)
        if can_all_fuse and plans is not None:
            self._fused = FusedSteps(training, executor, self._store, own, plans, metrics)

    def _take_fused_steps(self, burst: Burst, stop: int) -> Waiting[Steps | None]:
        """None if the next step must be taken on its own."""
        first = self.version
        self._stopwatch.enter("input")
        if self._fused is None or not _is_even(burst):
            return None
        if not (loaded := self._fused.load(first, stop, burst.lr)):
            return None
        grains = self._fused.grains
        self._stopwatch.enter("compute")
        steps = yield from self._fused.run(first, loaded)
        self._stopwatch.enter("update")
        taken = len(steps.rates) if steps else 0
        if taken < loaded:
            self._fused = None  # this job has unusual steps, and each would waste a pass
        self._grains += taken * grains
        self._store.advance_to(first + taken)
        return steps
