"""Standard normal float32 values for a graph's noise, by Box and Muller's cosine half."""

import math

import numpy as np

from singa_py.kernels.lang import Floats
from singa_py.kernels.lang.functions import log
from singa_py.kernels.lang.simd import BUNDLE, load_bundle, splat_bundle, sqrt, store
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_COST = 8  # in floats touched, for sizing tasks


@Kernel
def _transform(task: int, share: int, size: int, out: Floats, angles: Floats) -> None:
    # Each division waits for the one before it, so this takes several registers at a time.
    stop = min(size, (task + 1) * share)
    for i in range(task * share, stop, BUNDLE):
        angle, series = (0.5 - load_bundle(angles + i, stop - i)) * math.pi, splat_bundle(1.0)
        for n in range(12, 0, -2):
            series = 1.0 - series * angle * angle / (n * (n + 1))
        radius = sqrt(log(1.0 - load_bundle(out + i, stop - i)) * -2.0)
        store(out + i, radius * (angle * series), stop - i)


def make_gaussian(program: Program, out: np.ndarray, angles: np.ndarray) -> None:
    """Replace the values of `out` by normal ones. Both arrays hold uniform values of [0, 1)."""
    require(out.shape == angles.shape and contiguous(out, angles), "gaussian", out, angles)
    program.call(_transform, *split(out.size, _COST, multiple=BUNDLE), out.size, out, angles)
