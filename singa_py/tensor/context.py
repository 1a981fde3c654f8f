"""Contexts: the device on which a tensor's memory lives."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from singa_py.kernels import backends
from singa_py.kernels.runtime import devices

if TYPE_CHECKING:
    from singa_py.kernels.gpu.program import Gpu

_DEVICE_TYPES = ("cpu", "cpu_pinned", "gpu")


@dataclass(frozen=True)
class Context:
    """A device, written as in `cpu(0)`. Every `cpu(n)` is the same memory."""

    device_type: str
    device_id: int = 0

    def __post_init__(self) -> None:
        if self.device_type not in _DEVICE_TYPES:
            raise ValueError(f"a device is cpu, cpu_pinned or gpu, not {self.device_type!r}")
        if not isinstance(self.device_id, int | np.integer) or not 0 <= self.device_id < 2**31:
            raise ValueError(f"a device's number is a whole number from 0, not {self.device_id!r}")

    def __str__(self) -> str:
        return f"{self.device_type}({self.device_id})"


def cpu(device_id: int = 0) -> Context:
    """Main memory."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """Main memory that is pinned for that GPU, or ordinary memory if there is no such GPU."""
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """A GPU. If it cannot be used, the call that is given this context raises ValueError."""
    return Context("gpu", device_id)


def as_context(ctx: Context | str | None) -> Context:
    if ctx is None or isinstance(ctx, Context):
        return ctx or cpu()
    parts = re.fullmatch(r"(\w+)\(([0-9]+)\)", ctx) if isinstance(ctx, str) else None
    if not parts:
        raise ValueError(f"ctx is cpu(n), cpu_pinned(n) or gpu(n), not {ctx!r}")
    return Context(parts[1], int(parts[2]))


def gpu_of(ctx: Context) -> "Gpu | None":
    try:
        return backends.open_gpu(ctx.device_id) if ctx.device_type == "gpu" else None
    except devices.Unavailable as error:
        raise ValueError(f"{ctx} is not available: {error}") from None


def context_of(array: np.ndarray) -> Context:
    if found := devices.home(array):
        return gpu(found.number)
    return cpu_pinned(found.number) if (found := devices.pinned_for(array)) else cpu()


def _device_bytes(size: int, ctx: Context) -> np.ndarray | None:
    """GPU or pinned memory for `ctx`, or None if ordinary memory will do."""
    if (found := gpu_of(ctx)) and size:
        return found.managed_bytes(size)
    if ctx.device_type == "cpu_pinned" and size:
        with contextlib.suppress(devices.Unavailable):
            return backends.open_gpu(ctx.device_id).pinned_bytes(size)
    return None


def empty(shape: tuple[int, ...], dtype: DTypeLike, ctx: Context) -> np.ndarray:
    memory = _device_bytes(math.prod(shape) * np.dtype(dtype).itemsize, ctx)
    return np.empty(shape, dtype) if memory is None else memory.view(dtype).reshape(shape)


def moved(array: np.ndarray, ctx: Context) -> np.ndarray:
    """The array itself if it lies there already, and otherwise a contiguous copy."""
    if context_of(array) == (cpu() if ctx.device_type == "cpu" else ctx):
        return array
    out = empty(array.shape, array.dtype, ctx)
    out[...] = array
    return out
