"""The current device, and which arrays are on a GPU. With no GPU open, these are nearly no-ops.

A GPU's program takes any array, and copies it in and out on each run. A *resident* array keeps a
copy on the GPU instead. Call `to_host` on it before NumPy, a message or a CPU's program touches it.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, Protocol

import numpy as np

from singa_py.errors import RunError
from singa_py.kernels.runtime.arena import Arena
from singa_py.kernels.runtime.program import Program

_SHARE_FOR_DATA = 4  # a data column is made resident if it takes at most 1/4 of the free memory


class Device(Protocol):
    """An open GPU, as `backends.open_gpu` gives it. `gpu/memory.py` describes the methods."""

    number: int

    def arena(self) -> Arena: ...
    def free_bytes(self) -> int: ...
    def place(self, array: np.ndarray, newest: Literal["host"]) -> None: ...
    def is_resident(self, array: np.ndarray) -> bool: ...
    def has_pinned(self, array: np.ndarray) -> bool: ...
    def to_host(self, array: np.ndarray, to_write: bool) -> None: ...


_current = ContextVar[Device | None]("current", default=None)
opened: dict[int, Device] = {}
"""The GPUs that this process has opened, by number."""


class Unavailable(ValueError):
    """No usable GPU. The message gives the cause and the cure, and has no final full stop."""


class NoRoom(RunError, MemoryError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the GPU is out of memory in {what}. Free some, choose another GPU, or make the model "
            "or train.batch smaller."
        )


@contextlib.contextmanager
def using(gpu: Device | None) -> Iterator[None]:
    """Make `gpu` this thread's current device inside the block. None changes nothing."""
    before = _current.set(gpu or _current.get())
    try:
        yield
    finally:
        _current.reset(before)


def arena() -> Arena:
    """A new arena on the current device. A GPU arena's buffers are resident."""
    return gpu.arena() if (gpu := _current.get()) else Arena()


def program() -> Program:
    """A new program on the current device."""
    return gpu.arena().program() if (gpu := _current.get()) else Program()


def home(array: np.ndarray) -> Device | None:
    """The GPU on which `array` is resident, if any."""
    for gpu in opened.values():
        if gpu.is_resident(array):
            return gpu
    return None


def pinned_for(array: np.ndarray) -> Device | None:
    return next((gpu for gpu in opened.values() if gpu.has_pinned(array)), None)


def program_on(*arrays: np.ndarray) -> Program:
    """A new program, on the GPU where one of `arrays` is resident, or else on the CPU."""
    for array in arrays if opened else ():
        if gpu := home(array):
            return gpu.arena().program()
    return Program()


def make_resident(*arrays: np.ndarray) -> None:
    """Make `arrays` resident on the current device, if that is a GPU."""
    if gpu := _current.get():
        for array in arrays:
            gpu.place(array, "host")


def make_resident_if_small(array: np.ndarray) -> bool:
    if (gpu := _current.get()) and _SHARE_FOR_DATA * array.nbytes <= gpu.free_bytes():
        gpu.place(array, "host")
    return home(array) is not None


def to_host(array: np.ndarray, to_write: bool = False) -> np.ndarray:
    """Bring `array` up to date and return it. `to_write` also marks the GPU's copy as stale."""
    for gpu in opened.values():
        gpu.to_host(array, to_write)
    return array
