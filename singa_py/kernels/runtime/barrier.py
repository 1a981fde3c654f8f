"""A barrier for processes that share memory. Writes made before it are visible to all after it."""

import numpy as np

from singa_py.kernels.lang import Ints
from singa_py.kernels.runtime.atomics import APART, atomic_read, atomic_write, spin_wait
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program

_MOST_SPINS = 4000  # a millisecond or so
_ARRIVALS, _AWAITED, _ALL_ARRIVED = range(3)


@Kernel
def _wait(_: int, counts: Ints, me: int, state: Ints, most_spins: int) -> None:
    atomic_write(counts + me * APART, state[_ARRIVALS])
    other, spins = 0, 0
    while other < state[_AWAITED] and spins < most_spins:
        if atomic_read(counts + other * APART) >= state[_ARRIVALS]:
            other += 1
        else:
            spins += 1
            spin_wait(spins)
    state[_ALL_ARRIVED] = other == state[_AWAITED]


class Barrier:
    def __init__(self, counts: np.ndarray, me: int) -> None:
        """`counts` (processes, APART) is shared and starts as zeros. `me` is this process's row."""
        state, self._program = np.zeros(3, np.int64), Program()
        self._program.call(_wait, 1, counts, me, state, _MOST_SPINS)
        self._state = state.data

    def arrive(self, awaited: int) -> bool:
        """Arrive, and spin briefly. Returns whether the first `awaited` processes have arrived."""
        self._state[_ARRIVALS] += 1
        self._state[_AWAITED] = awaited
        return self.wait_again()

    def wait_again(self) -> bool:
        """Spin briefly once more. Returns whether the awaited processes have arrived."""
        self._program.run()
        return bool(self._state[_ALL_ARRIVED])
