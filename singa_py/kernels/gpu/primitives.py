"""A GPU thread's primitives. These bodies run in the simulator; `compiler.py` has their PTX.

Arithmetic on a float32 and another number first rounds that number to float32, as on the CPU.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np

Single = Any

shared_memory: dict[tuple[int, int], Any] = {}
"""The shared memory of a simulated launch, by block and size."""

_this_thread = cast(Callable[[], Any], threading.current_thread)  # a thread of the simulator


class SimulatedPointer:
    """A pointer in the simulator, which checks the bounds of its allocation."""

    def __init__(self, memory: np.ndarray, start: int = 0) -> None:
        self._memory, self._start = memory, start
        self._read = memory.__getitem__ if memory.dtype == np.float32 else memory.item

    def __add__(self, offset: int) -> "SimulatedPointer":
        return SimulatedPointer(self._memory, self._start + offset)

    def _place(self, index: int) -> int:
        if self._start + index < 0:
            raise IndexError("a kernel reached before the start of an allocation")
        return self._start + index

    def __getitem__(self, index: int) -> Any:
        return self._read(self._place(index))

    def __setitem__(self, index: int, value: Any) -> None:
        self._memory[self._place(index)] = value


def single(x: Any) -> Single:
    return np.float32(x)


def double(x: Any) -> float:
    return float(x)


def fma(a: Any, b: Any, c: Any) -> Single:
    """a * b + c, rounded once."""
    product, term = float(np.float32(a)) * float(np.float32(b)), float(np.float32(c))
    total = product + term
    # The product is exact. An inexact sum is rounded to odd, so that rounding twice does no harm.
    lost = math.isfinite(total) and math.fsum((product, term, -total))
    if lost and total / math.ulp(total) % 2 == 0:
        total = math.nextafter(total, math.copysign(math.inf, lost))
    return np.float32(total)


def select(condition: Any, if_true: Any, if_false: Any) -> Single:
    return np.float32(if_true if condition else if_false)


def sqrt(x: Single) -> Single:
    return np.sqrt(np.float32(x))


def double_sqrt(x: float) -> float:
    return float(np.sqrt(x))


def magnitude(x: Single) -> Single:
    return abs(np.float32(x))


def bits_of(x: Single) -> int:
    return int(np.float32(x).view(np.uint32))


def from_bits(bits: int) -> Single:
    return np.uint32(bits & 0xFFFFFFFF).view(np.float32)


def whole(x: Single) -> int:
    return int(x)


def block() -> int:
    return int(_this_thread().blockIdx.x)


def thread() -> int:
    """The thread's index in its block."""
    return int(_this_thread().threadIdx.x)


def barrier() -> None:
    """Wait for the block's other threads, and see what they wrote."""
    _this_thread().syncthreads()


def sync_lanes() -> None:
    """A `barrier` for the thread's half of a warp."""
    barrier()


def other_lane(x: Single, gap: int) -> Single:
    """The `x` of the thread whose number differs in the bit `gap`, in the same half of a warp."""
    own = vars(_this_thread())
    # Two buffers alternate, so that no thread writes where another may still be reading.
    own["turn"] = turn = 1 - own.get("turn", 0)
    buffer = shared_memory.setdefault((block(), -turn), {})
    buffer[thread()] = x
    barrier()
    return buffer[thread() ^ gap]


def stack_floats(count: int) -> Any:
    """A constant number of thread-local floats. They become registers if loops are unrolled."""
    return SimulatedPointer(np.full(count, np.nan, np.float32))


def shared_floats(count: int) -> Any:
    """A constant number of floats in the block's shared memory. A kernel may call this once."""
    if (block(), count) not in shared_memory:
        shared_memory.setdefault((block(), count), stack_floats(count))
    return shared_memory[block(), count]
