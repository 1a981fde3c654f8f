"""Local response normalisation, across the channels of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.graph.ops.nn.images import channels_first, channels_last
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.elementwise import add, divide, multiply, multiply_add, power
from singa_py.kernels.runtime.program import Program


@dataclass(frozen=True)
class _LocalResponseNorm(Op):
    size: int
    alpha: float
    beta: float
    k: float
    name = "local_response_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if len(inputs[0].shape) != 3:
            raise self.misfit(inputs, "it needs examples of (channels, height, width)")
        if self.size % 2 == 0:
            raise self.misfit(inputs, f"a centred window needs an odd size, not {self.size}")
        return inputs[0]

    def _window_sums(self, program: Program, out: np.ndarray, x: np.ndarray) -> None:
        copy(program, out, x)
        for shift in range(1, min(self.size // 2 + 1, x.shape[3])):
            lower, upper = np.s_[..., :-shift], np.s_[..., shift:]
            add.into(program, out[upper], out[upper], x[lower])
            add.into(program, out[lower], out[lower], x[upper])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = channels_last(program, inputs[0])
        base, factor, out = (program.buffer(*x.shape) for _ in range(3))
        multiply.into(program, out, x, x)
        self._window_sums(program, base, out)
        multiply_add.into(program, base, base, self.alpha / self.size, self.k)
        power.into(program, factor, base, -self.beta)
        multiply.into(program, out, x, factor)
        return Result(channels_first(out), (x, base, factor))

    def backward(self, back: Backward) -> Gradients:
        program, (x, base, factor) = back.program, back.saved
        out = program.buffer(*x.shape)
        with program.temporaries():
            direct = multiply(program, channels_last(program, back.gradient), factor)
            shares = multiply(program, direct, x)
            divide.into(program, shares, shares, base)
            self._window_sums(program, out, shares)
            multiply.into(program, out, out, x)
            multiply_add.into(program, out, out, -2 * self.alpha * self.beta / self.size, direct)
        return [channels_first(out)]


def local_response_norm(
    x: Expression, size: int, alpha: float, beta: float, k: float
) -> Expression:
    """x * fma(sum(x * x), alpha / size, k) ** -beta, over a centred window of `size` channels.

    The sum starts at the channel itself and works outwards, the lower neighbour first.
    """
    return apply(_LocalResponseNorm(size, alpha, beta, k), x)
