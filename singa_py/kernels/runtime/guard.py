"""Stops a program of fused steps at the first step that is not routine, for Python to handle."""

from collections.abc import Sequence

import numpy as np

from singa_py.kernels.lang import Doubles, Ints, inline
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.strides import contiguous, require

_PASSED, _HAS_FAILED = range(2)


@inline
def _tree_sum(x: Doubles, count: int, spare: Doubles) -> float:
    for i in range(count):
        spare[i] = x[i]
    gap = 1
    while gap < count:
        for pair in range((count + gap - 1) // (2 * gap)):
            spare[2 * gap * pair] += spare[2 * gap * pair + gap]
        gap *= 2
    return float(spare[0])


@Kernel
def _check_finite(_: int, state: Ints, x: Doubles, count: int) -> None:
    zero = 0.0
    for i in range(count):
        zero += x[i] - x[i]
    state[_HAS_FAILED] += zero != 0


@Kernel
def _check_weight(
    _: int, state: Ints, weights: Doubles, spare: Doubles, grains: int, usual: float
) -> None:
    is_sound = not state[_HAS_FAILED] and _tree_sum(weights, grains, spare) == usual
    state[_PASSED if is_sound else _HAS_FAILED] += 1


class Guard:
    def __init__(self, usual_weight: float) -> None:
        self._usual, self._state = usual_weight, np.zeros(2, np.int64)

    def append(
        self, program: Program, squares: Sequence[np.ndarray], losses: np.ndarray,
        weights: np.ndarray,
    ) -> None:  # fmt: skip
        """Append a check that stops the run on a non-finite square or loss, or an unusual weight.

        `losses` and `weights` are each grain's.
        """
        require(contiguous(*squares, losses, weights), "guard", *squares, losses, weights)
        for values in (*squares, losses):
            program.call(_check_finite, 1, self._state, values, values.size)
        spare = np.empty_like(weights)
        program.call(_check_weight, 1, self._state, weights, spare, weights.size, self._usual)
        program.stop_if(self._state[_HAS_FAILED:])

    def take_passed(self) -> int:
        """The number of checks that have passed since the last call."""
        passed, self._state[:] = int(self._state[_PASSED]), 0
        return passed
