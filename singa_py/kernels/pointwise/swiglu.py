"""silu(gate) * x in one pass each way. Backward computes silu again, so nothing is saved for it."""

import numpy as np

from singa_py.kernels.lang import Floats
from singa_py.kernels.lang.functions import silu, silu_slope
from singa_py.kernels.lang.simd import BUNDLE, load_bundle, store
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Kernel, Program, require, split
from singa_py.kernels.runtime.strides import memory_order


@Kernel
def _forward(task: int, share: int, size: int, out: Floats, gate: Floats, x: Floats) -> None:
    stop = min(size, (task + 1) * share)
    for i in range(task * share, stop, BUNDLE):
        count = stop - i
        store(out + i, silu(load_bundle(gate + i, count)) * load_bundle(x + i, count), count)


@Kernel
def _backward(
    task: int, share: int, size: int, of_gate: Floats, of_x: Floats,
    gate: Floats, x: Floats, gradient: Floats,
) -> None:  # fmt: skip
    stop = min(size, (task + 1) * share)
    for i in range(task * share, stop, BUNDLE):
        count = stop - i
        argument, given = load_bundle(gate + i, count), load_bundle(gradient + i, count)
        value, slope = silu(argument), silu_slope(argument)
        store(of_gate + i, given * load_bundle(x + i, count) * slope, count)
        store(of_x + i, given * value, count)


def _append(program: Program, kernel: Kernel, results: int, *given: np.ndarray) -> list[np.ndarray]:
    """Returns the results, which are laid out like the first of the operands."""
    first, order = given[0], memory_order(given[0])
    require(all(x.shape == first.shape for x in given), "swiglu", *given)
    operands = [row_major(program, x.transpose(order)) for x in given]
    outs = [program.buffer_like(first) for _ in range(results)]
    program.call(kernel, *split(first.size, 1, multiple=BUNDLE), first.size, *outs, *operands)
    return outs


def swiglu(program: Program, gate: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _append(program, _forward, 1, gate, x)[0]


def swiglu_gradients(
    program: Program, gradient: np.ndarray, gate: np.ndarray, x: np.ndarray
) -> list[np.ndarray]:
    """Those of `gate` and of `x`."""
    return _append(program, _backward, 2, gate, x, gradient)
