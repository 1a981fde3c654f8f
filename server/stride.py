"""Many steps of a small model in one compiled call, as Python would take a third of their time.

A stride decides nothing. It guesses that each step is finite, is not clipped and weighs as much as
the one before, and is undone if it guessed wrongly.
"""

from collections.abc import Iterator

import numpy as np

from singa_py.job import Training
from singa_py.kernels.copies import copy
from singa_py.kernels.program import Program, aligned
from singa_py.server.stepper import Stepper
from singa_py.tree import tree_sum
from singa_py.workers.passes import Plan

MOST_STEPS = 32
_MOST_PARAMETERS, _MOST_VALUES = 1 << 17, 1 << 18  # which keep a stride about as short as a spell


def is_worth_it(training: Training) -> bool:
    model, size = training.model, training.model.declarations.size
    values = training.batches.batch * model.floats_per_example
    is_small = size("dense") + size("frozen") <= _MOST_PARAMETERS and values <= _MOST_VALUES
    is_plain = not size("sparse", "running") and training.job.updater.clip_norm is None
    return is_small and is_plain and not training.job.cluster.profile


def _words(array: np.ndarray) -> np.ndarray:
    """For the kernel that copies floats, which keeps their bits."""
    return array.reshape(-1).view(np.float32)


class Stride:
    def __init__(
        self, training: Training, plan: Plan, gradient: np.ndarray, stepper: Stepper, weight: float
    ) -> None:
        """`plan` takes a whole batch, leaves its `gradient`, and needs no Python."""
        self._training, self._stepper, self._weight = training, stepper, weight
        self._chosen = np.empty((MOST_STEPS, plan.feed.rows), np.int64)
        self._addresses = np.zeros((MOST_STEPS, 2), np.int64)
        self._numbers = np.empty((MOST_STEPS, *stepper.scales.shape))
        self._sums = np.empty((MOST_STEPS, *plan.sums.shape))
        self._squares = np.empty((MOST_STEPS, stepper.blocks))
        self._planes = [(plane.dense, aligned(gradient.shape)) for plane in stepper.planes]
        self._program, self._ends = Program(), list[int]()
        assert plan.address is not None
        for i in range(MOST_STEPS):
            copy(self._program, _words(plan.feed.chosen), _words(self._chosen[i]))
            copy(self._program, _words(plan.address), _words(self._addresses[i]))
            self._program.extend(plan.feed.program)
            self._program.extend(plan.program)
            copy(self._program, _words(self._sums[i]), _words(plan.sums))
            stepper.append_average(self._program, [gradient], weight, self._squares[i])
            stepper.append_update(self._program, [gradient], self._numbers[i])
            self._ends.append(self._program.position)

    def load(self, first: int, stop: int) -> range:
        """Prepare as many of these steps as it can take, which may be none."""
        training, batches, updater = (
            self._training,
            self._training.batches,
            self._training.job.updater,
        )
        numbers = []
        for i, step in enumerate(range(first, min(stop, first + MOST_STEPS))):
            if batches.size(step) < batches.batch:
                break
            self._chosen[i] = batches.ids(step, 0, batches.batch)
            numbers.append(updater.numbers(1.0, training.rate(step), step + 1))
        if count := len(numbers):
            self._addresses[:count, 0] = range(first, first + count)
            np.multiply(self._stepper.scales, np.array(numbers)[:, None], self._numbers[:count])
        return range(first, first + count)

    def run(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]] | None:
        """Each step's tally and squares; or None, with nothing changed, for a wrong guess."""
        for values, before in self._planes:
            before[:] = values
        self._program.run_until(self._ends[count - 1])
        with np.errstate(invalid="ignore"):
            tallies = tree_sum(list(self._sums[:count].transpose(2, 0, 1))).copy()
        squares, weights = self._squares[:count], map(self._training.model.tallies.weight, tallies)
        is_finite = np.isfinite(tallies[:, 0]).all() and np.isfinite(squares).all()
        if is_finite and all(weight == self._weight for weight in weights):
            return zip(tallies, squares, strict=True)
        for values, before in self._planes:
            values[:] = before
        return None
