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


@Kernel
def _check(
    _: int, state: Ints, squares: Doubles, blocks: int,
    losses: Doubles, weights: Doubles, usual: Doubles, grains: int,
) -> None:  # fmt: skip
    is_sound = _are_finite(squares, blocks) and _are_finite(losses, grains)
    for grain in range(grains):
        is_sound = is_sound and weights[grain] == usual[grain]
    state[_PASSED if is_sound else _HAS_FAILED] += 1


class Guard:
    def __init__(self, program: Program, usual_weights: np.ndarray) -> None:
        self._program, self._usual = program, usual_weights.copy()
        self._state = np.zeros(2, np.int64)

    def append(self, squares: np.ndarray, losses: np.ndarray, weights: np.ndarray) -> None:
        """Append a check that stops the run on a non-finite square or loss, or unusual weights."""
        by_grain = losses, weights, self._usual
        fits = losses.shape == weights.shape == self._usual.shape
        require(fits and contiguous(squares, *by_grain), "guard", squares, *by_grain)
        self._program.call(_check, 1, self._state, squares, squares.size, *by_grain, losses.size)
        self._program.stop_if(self._state[_HAS_FAILED:])

    def run_until(self, position: int) -> int:
        """Run the program up to `position`, and return the number of checks that passed."""
        self._state[:] = 0
        self._program.run_until(position)
        return int(self._state[_PASSED])
