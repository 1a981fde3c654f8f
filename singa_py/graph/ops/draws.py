"""Random values, addressed so that any worker can draw any example's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Dim, Op, Result
from singa_py.graph.ops.arithmetic import mul
from singa_py.kernels import elementwise, philox
from singa_py.kernels.program import Program
from singa_py.random import Stream


@dataclass
class _DropoutMask(Op):
    keep: float
    stream: Stream
    address: np.ndarray
    name = "dropout_mask"
    is_differentiable = False
    draws_by_place = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        mask, scale = program.buffer(*inputs[0].shape), 1 / self.keep if self.keep else 0.0
        philox.uniform(program, mask, self.stream.key, self.address)
        elementwise.value_if_below.into(program, mask, mask, self.keep, scale)
        return Result(mask)


def dropout(x: Expression, p: float, stream: Stream, address: np.ndarray) -> Expression:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    `address` holds the step, and the place in the global batch of the first example of `x`.
    """
    return mul(x, apply(_DropoutMask(1 - p, stream, address), x))
