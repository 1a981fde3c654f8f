"""Many steps in one compiled call, which spares a small model most of Python's time.

A stride decides nothing. It stops before the update of a step that is not finite, or whose grains
weigh otherwise than usual, and leaves that step to be taken on its own.
"""

from typing import NamedTuple

import numpy as np

from singa_py.job import Training
from singa_py.kernels.copies import copy
from singa_py.kernels.guard import Guard
from singa_py.kernels.program import Program
from singa_py.server.stepper import Stepper
from singa_py.tree import tree_sum
from singa_py.workers.passes import Plan

_MOST_STEPS = 50  # half of the usual steps between two lines of metrics


class Taken(NamedTuple):
    """The steps of a stride, each a whole batch. The squares last until the next stride."""

    rates: list[float]
    tallies: np.ndarray
    squares: np.ndarray


def may_stride(training: Training) -> bool:
    """Not if Python has a part in every update."""
    job, size = training.job, training.model.declarations.size
    return not (size("sparse", "running") or job.updater.clip_norm or job.cluster.profile)


def _words(array: np.ndarray) -> np.ndarray:
    """For the kernel that copies floats, which keeps their bits."""
    return array.reshape(-1).view(np.float32)


class Stride:
    def __init__(
        self, training: Training, plan: Plan, gradient: np.ndarray, stepper: Stepper, weight: float
    ) -> None:
        """`plan` needs no Python, and has just left the `gradient` of a whole batch of `weight`."""
        self._training, self._plan, self._gradient = training, plan, gradient
        self._stepper, self._weight = stepper, weight
        self._chosen = np.empty((_MOST_STEPS, plan.feed.rows), np.int64)
        self._addresses = np.zeros((_MOST_STEPS, 2), np.int64)
        self._numbers = np.empty((_MOST_STEPS, *stepper.scales.shape))
        self._sums = np.empty((_MOST_STEPS, *plan.sums.shape))
        self._squares = np.empty((_MOST_STEPS, stepper.blocks))
        self._weights = plan.sums[training.model.tallies.names.index("weight")]
        self._rates: list[float] = []
        self._program, self._ends = Program(), list[int]()
        self._guard = Guard(self._program, self._weights)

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
            self._addresses[:count, 0] = steps
            updates, numbers_for = enumerate(self._rates, first + 1), training.job.updater.numbers
            numbers = [numbers_for(1.0, rate, update) for update, rate in updates]
            np.multiply(self._stepper.scales, np.array(numbers)[:, None], self._numbers[:count])
        while len(self._ends) < count:
            self._append_step(len(self._ends))
        return count

    def run(self, count: int) -> Taken:
        taken = self._guard.run_until(self._ends[count - 1])
        with np.errstate(invalid="ignore"):  # a metric may be infinite
            tallies = tree_sum(list(self._sums[:taken].transpose(2, 0, 1))).copy()
        return Taken(self._rates[:taken], tallies, self._squares[:taken])

    def _append_step(self, i: int) -> None:
        program, plan, gradient = self._program, self._plan, [self._gradient]
        assert plan.address is not None
        copy(program, _words(plan.feed.chosen), _words(self._chosen[i]))
        copy(program, _words(plan.address), _words(self._addresses[i]))
        program.extend(plan.feed.program)
        program.extend(plan.program)
        copy(program, _words(self._sums[i]), _words(plan.sums))
        self._stepper.append_average(program, gradient, self._weight, self._squares[i])
        self._guard.append(self._squares[i], plan.sums[0], self._weights)
        self._stepper.append_update(program, gradient, self._numbers[i])
        self._ends.append(program.position)
