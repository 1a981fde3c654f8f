"""Finds and opens GPUs. It imports the CUDA back end only when one is asked for."""

import importlib.util
import os
from typing import TYPE_CHECKING, cast

from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.devices import Unavailable

if TYPE_CHECKING:
    from singa_py.kernels.gpu.program import Gpu

_SIMULATED = "SINGA_PY_SIMULATED_GPUS"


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
    if (number := (number + later) % count) not in devices.opened:
        from singa_py.kernels.gpu.program import Gpu

        if os.environ.get(_SIMULATED):
            from singa_py.kernels.gpu.simulator import Simulator

            devices.opened[number] = Gpu(number, Simulator())
        else:
            from singa_py.kernels.gpu.driver import Driver

            devices.opened[number] = Gpu(number, Driver(number))
    return cast("Gpu", devices.opened[number])
