"""Gaussian values straight from Philox, by Box and Muller's cosine half."""

from typing import Any

import numpy as np

from singa_py.kernels.lang import Doubles, Ints, inline, scalars
from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import call_llvm
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.pointwise.doubles import log_as_pair
from singa_py.kernels.random.philox import Key, block_words
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_COST = 32  # in floats touched, for sizing tasks
_cos_pi = inline(scalars.cos_pi)


@intrinsic(lambda x: types.float64(types.float64))
def _sqrt(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "llvm.sqrt.f64", x.type, x)


@inline
def _fraction(upper: int, lower: int) -> float:
    return (upper << 21 | lower >> 11) * (1 / 2**53)


@Kernel
def _draw(
    task: int, share: int, size: int, count: int, out: Doubles, angles: Doubles, counters: Ints,
    k0: int, k1: int, mean: float, std: float,
) -> None:  # fmt: skip
    start, stop = task * share, min(size, (task + 1) * share)
    for row in range(start // count, (stop - 1) // count + 1):
        step, example, first = counters[3 * row], counters[3 * row + 1], counters[3 * row + 2]
        for i in range(max(start, row * count), min(stop, (row + 1) * count)):
            block = first + i - row * count
            a, b, c, d = block_words(block & 0xFFFFFFFF, block >> 32, example, step, k0, k1)
            out[i], angles[i] = 1 - _fraction(a, b), _fraction(c, d)
    # Short loops let the CPU work on several values' chains at once.
    for i in range(start, stop):
        out[i] = _sqrt(-2 * log_as_pair((out[i], 0.0))[0])
    for i in range(start, stop):
        out[i] = out[i] * _cos_pi(angles[i]) * std + mean


def normal(
    program: Program, out: np.ndarray, key: Key, counters: np.ndarray, mean: float, std: float
) -> None:
    """Row r starts at counters[r]: a step, an example and a block. Each value takes a block."""
    fits = out.ndim == 2 and counters.shape == (len(out), 3)
    require(fits and contiguous(out, counters), "normal", out, counters)
    tasks, share = split(out.size, _COST)
    arrays = out, np.empty_like(out), counters
    program.call(_draw, tasks, share, out.size, out.shape[1], *arrays, *key, mean, std)
