"""The current device, and which arrays are on a GPU. With no GPU open, these are nearly no-ops.

A GPU's program takes any array, and copies it in and out on each run. A *resident* array keeps a
copy on the GPU instead. Call `to_host` on it before NumPy, a message or a CPU's program touches it.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds

from singa_py.errors import RunError
from singa_py.kernels.runtime.program import Arena, Program

if TYPE_CHECKING:
    from singa_py.kernels.gpu.memory import Gpu

_SIMULATED = "SINGA_PY_SIMULATED_GPUS"
_SHARE_FOR_DATA = 4  # a data column is made resident if it takes at most 1/4 of the free memory

_current = ContextVar["Gpu | None"]("current", default=None)
_opened: dict[int, "Gpu"] = {}


class Unavailable(ValueError):
    """No usable GPU. The message gives the cause and the cure, and has no final full stop."""


class NoRoom(RunError, MemoryError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the GPU is out of memory in {what}. Free some, choose another GPU, or make the model "
            "or train.batch smaller."
        )


def _count_gpus() -> int:
    if not importlib.util.find_spec("numba_cuda"):
        raise Unavailable("the extra `cuda` is missing. Run pip install 'singa-py[cuda]'")
    if simulated := os.environ.get(_SIMULATED):
        if not simulated.isdecimal():
            raise Unavailable(f"{_SIMULATED} is {simulated!r}. Set it to a number, or unset it")
        return int(simulated)
    from singa_py.kernels.gpu import driver

    return driver.count_gpus()


def require_some_gpu() -> int:
    """Return the number of GPUs, or raise Unavailable. A later fork can use no GPU."""
    if not (count := _count_gpus()):
        raise Unavailable("the driver finds no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES")
    return count


def open_gpu(number: int, later: int = 0) -> "Gpu":
    """Open GPU `number + later`, modulo the number of GPUs. Raises Unavailable."""
    if number >= (count := require_some_gpu()):
        choices = f"gpu(0) to gpu({count - 1})" if count > 1 else "gpu(0)"
        raise Unavailable(f"this machine has {count} GPU(s). Choose {choices}")
    if (number := (number + later) % count) not in _opened:
        from singa_py.kernels.gpu.memory import Gpu

        if os.environ.get(_SIMULATED):
            from singa_py.kernels.gpu.simulator import Simulator

            _opened[number] = Gpu(number, Simulator())
        else:
            from singa_py.kernels.gpu.driver import Driver

            _opened[number] = Gpu(number, Driver(number))
    return _opened[number]


@contextlib.contextmanager
def using(gpu: "Gpu | None") -> Iterator[None]:
    """Make `gpu` this thread's current device inside the block. None changes nothing."""
    before = _current.set(gpu or _current.get())
    try:
        yield
    finally:
        _current.reset(before)


def _arena_on(gpu: "Gpu") -> Arena:
    from singa_py.kernels.gpu.program import GpuArena

    return GpuArena(gpu)


def arena() -> Arena:
    """A new arena on the current device. A GPU arena's buffers are resident."""
    return _arena_on(gpu) if (gpu := _current.get()) else Arena()


def program() -> Program:
    """A new program on the current device."""
    return _arena_on(gpu).program() if (gpu := _current.get()) else Program()


def home(array: np.ndarray) -> "Gpu | None":
    """The GPU on which `array` is resident, if any."""
    for gpu in _opened.values():
        if array.size and gpu.region(*byte_bounds(array)):
            return gpu
    return None


def pinned_for(array: np.ndarray) -> "Gpu | None":
    return next((gpu for gpu in _opened.values() if gpu.has_pinned(array)), None)


def program_on(*arrays: np.ndarray) -> Program:
    """A new program, on the GPU where one of `arrays` is resident, or else on the CPU."""
    for array in arrays if _opened else ():
        if gpu := home(array):
            return _arena_on(gpu).program()
    return Program()


def make_resident(*arrays: np.ndarray) -> None:
    """Make `arrays` resident on the current device, if that is a GPU."""
    if gpu := _current.get():
        for array in arrays:
            gpu.place(array, "host")


def make_resident_if_small(array: np.ndarray) -> bool:
    if (gpu := _current.get()) and _SHARE_FOR_DATA * array.nbytes <= gpu.driver.free_bytes():
        gpu.place(array, "host")
    return home(array) is not None


def to_host(array: np.ndarray, to_write: bool = False) -> np.ndarray:
    """Bring `array` up to date and return it. `to_write` also marks the GPU's copy as stale."""
    for gpu in _opened.values():
        if array.size and (region := gpu.region(*byte_bounds(array))):
            gpu.refresh(region, "host")
            if to_write:
                region.newest = "host"
    return array
