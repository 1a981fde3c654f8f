"""Functions that share most of their arithmetic with their derivative, so one pass gives both."""

from collections.abc import Callable

import numpy as np

from singa_py.kernels.lang import Floats, Vector, functions
from singa_py.kernels.lang.simd import BUNDLE, load_bundle, store
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Kernel, Program, split
from singa_py.kernels.runtime.strides import memory_order

_Formula = Callable[[Vector], Vector]


class WithSlope:
    def __init__(self, name: str, function: _Formula, slope: _Formula) -> None:
        def body(task: int, share: int, size: int, out: Floats, slopes: Floats, x: Floats) -> None:
            # A formula is one long chain of dependent steps, so several vectors go side by side.
            stop = min(size, (task + 1) * share)
            for i in range(task * share, stop, BUNDLE):
                argument = load_bundle(x + i, stop - i)
                value, its_slope = function(argument), slope(argument)
                store(out + i, value, stop - i)
                store(slopes + i, its_slope, stop - i)

        self.kernel = Kernel(body, f"slopes.{name}")

    def __call__(self, program: Program, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the slopes, in new buffers that are laid out like `x`."""
        out, slopes = program.buffer_like(x), program.buffer_like(x)
        dense = row_major(program, x.transpose(memory_order(x)))
        program.call(self.kernel, *split(x.size, 1, multiple=BUNDLE), x.size, out, slopes, dense)
        return out, slopes


gelu = WithSlope("gelu", functions.gelu, functions.gelu_slope)
tanh_gelu = WithSlope("tanh_gelu", functions.tanh_gelu, functions.tanh_gelu_slope)
silu = WithSlope("silu", functions.silu, functions.silu_slope)
erf = WithSlope("erf", functions.erf, functions.erf_slope)
