"""The cores that a benchmark runs on, and the most arithmetic that they can do."""

import os
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import click
from numba import njit

from singa_py.kernels.lang.simd import Vector, add_lanes, fma, inline, splat
from singa_py.kernels.lang.target import WIDTH

_CHAINS = 12  # enough to hide the latency of two multiply-add units, and few enough for registers
_TURNS = 20_000_000
_BURSTS = 5


def take_cores(count: int) -> None:
    """Keep this process, and all that it starts, to the first `count` cores that it is granted."""
    granted = sorted(os.sched_getaffinity(0))
    if len(granted) < count:
        raise click.UsageError(f"--cores is {count}, but only {len(granted)} are granted.")
    os.sched_setaffinity(0, granted[:count])


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    names = "numba", "numpy", "torch", "jax"
    packages = ", ".join(f"{name} {x.version}" for name in names for x in distributions(name=name))
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores with "
        f"vectors of {WIDTH} floats; Python {platform.python_version()}, {packages}"
    )


@inline
def _four(first: float) -> Vector:
    return splat(first), splat(first + 1), splat(first + 2), splat(first + 3)


@inline
def _advance(sums: Vector, x: Vector) -> Vector:
    return fma(x, x, sums[0]), fma(x, x, sums[1]), fma(x, x, sums[2]), fma(x, x, sums[3])


def _multiply_in_registers(turns: int, factor: float) -> float:
    x, a, b, c = splat(factor), _four(0.0), _four(4.0), _four(8.0)
    for _ in range(turns):
        a, b, c = _advance(a, x), _advance(b, x), _advance(c, x)
    for sums in (a, b, c):
        x = x + sums[0] + sums[1] + sums[2] + sums[3]
    return float(add_lanes(x))


_burst = njit(nogil=True)(_multiply_in_registers)


def peak_multiply_adds() -> float:
    """Multiply-adds per second on all cores: the best of a few bursts that touch no memory."""
    cores, seconds = len(os.sched_getaffinity(0)), []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(_BURSTS):
            start = time.perf_counter()
            list(pool.map(_burst, [_TURNS] * cores, [0.001] * cores))
            seconds.append(time.perf_counter() - start)
    return cores * _TURNS * _CHAINS * WIDTH / min(seconds)
