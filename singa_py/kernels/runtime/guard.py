"""Stops a program of fused steps at the first step that is not routine, for Python to handle."""

import numpy as np

from singa_py.kernels.lang import Doubles, Ints, inline
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.strides import contiguous, require

_PASSED, _HAS_FAILED = range(2)


@inline
def _are_finite(x: Doubles, count: int) -> bool:
    zero = 0.0
    for i in range(count):
        zero += x[i] - x[i]
    return zero == 0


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
def _check(
    _: int, state: Ints, squares: Doubles, blocks: int,
    losses: Doubles, weights: Doubles, spare: Doubles, grains: int, usual: float,
) -> None:  # fmt: skip
    is_sound = _are_finite(squares, blocks) and _are_finite(losses, grains)
    is_sound = is_sound and _tree_sum(weights, grains, spare) == usual
    state[_PASSED if is_sound else _HAS_FAILED] += 1


class Guard:
    def __init__(self, usual_weight: float) -> None:
        self._usual, self._state = usual_weight, np.zeros(2, np.int64)

    def append(
        self, program: Program, squares: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> None:
        """Append a check that stops the run on a non-finite square or loss, or an unusual weight.

        `losses` and `weights` are each grain's.
        """
        by_grain = losses, weights, np.empty_like(weights)
        fits = losses.shape == weights.shape and contiguous(squares, *by_grain)
        require(fits, "guard", squares, *by_grain)
        checked = squares, squares.size, *by_grain, losses.size, self._usual
        program.call(_check, 1, self._state, *checked)
        program.stop_if(self._state[_HAS_FAILED:])

    def take_passed(self) -> int:
        """The number of checks that have passed since the last call."""
        passed, self._state[:] = int(self._state[_PASSED]), 0
        return passed
