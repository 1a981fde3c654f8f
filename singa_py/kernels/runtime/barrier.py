"""A barrier for processes that share memory. Writes made before it are visible to all after it.

It is a call in a program, and spins only briefly. If a process is still missing then, the program
stops, so that Python can see to messages and signals before it resumes at the same barrier.
"""

import ctypes
import time
from typing import Any

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang import Ints, inline
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I32, I64
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.runtime.atomics import APART, atomic_read, atomic_write, spin_wait
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program

_MOST_SPINS = 4000  # a millisecond or so
# The words of a process's own state. The last two are a C timespec.
_ARRIVALS, _STOPPED_AT, _WAITED, _CLOCK, _CLOCK_ID, _SECONDS, _NANOSECONDS = range(7)


@intrinsic(lambda address, clock_id, out: types.void(types.int64, types.int64, out))
def _clock_gettime(builder: Any, address: Any, clock_id: Any, out: Any) -> None:
    function = ir.FunctionType(I32, [I32, I64.as_pointer()])
    arguments = [builder.trunc(clock_id, I32), out]
    builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@inline
def _nanoseconds(state: Ints) -> int:
    _clock_gettime(state[_CLOCK], state[_CLOCK_ID], state + _SECONDS)
    return int(state[_SECONDS] * 1_000_000_000 + state[_NANOSECONDS])


@Kernel
def _arrive(_: int, count: Ints, state: Ints) -> None:
    state[_ARRIVALS] += 1
    atomic_write(count, state[_ARRIVALS])


@Kernel
def _wait(_: int, counts: Ints, awaited: int, state: Ints, most_spins: int, position: int) -> None:
    other, spins, began = 0, 0, _nanoseconds(state)
    while other < awaited and spins < most_spins:
        if atomic_read(counts + other * APART) >= state[_ARRIVALS]:
            other += 1
        else:
            spins += 1
            spin_wait(spins)
    state[_WAITED] += _nanoseconds(state) - began
    state[_STOPPED_AT] = position if other < awaited else 0


class Barrier:
    def __init__(self, counts: np.ndarray, me: int) -> None:
        """`counts` (processes, APART) is shared and starts as zeros. `me` is this process's row."""
        self._counts, self._me, self._state = counts, me, np.zeros(_NANOSECONDS + 1, np.int64)
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        assert clock is not None
        self._state[_CLOCK], self._state[_CLOCK_ID] = clock, time.CLOCK_MONOTONIC
        self._words = self._state.data  # quicker than the array for a single word

    def append(self, program: Program, awaited: int) -> None:
        """Arrive, and wait for the first `awaited` processes. `program` must be run by itself."""
        program.call(_arrive, 1, self._counts[self._me], self._state)
        program.call(_wait, 1, self._counts, awaited, self._state, _MOST_SPINS, program.position)
        program.stop_if(self._state[_STOPPED_AT:])

    @property
    def stopped_at(self) -> int:
        """The position from which to resume the program, or 0 if the last wait is over."""
        return self._words[_STOPPED_AT]

    def take_seconds(self) -> float:
        """The time spent spinning since the last call."""
        waited, self._words[_WAITED] = self._words[_WAITED], 0
        return waited / 1e9
