"""Running sums along an axis of an example."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import SameDim
from singa_py.graph.ops import Backward, Expression, Gradients, Program, Result, apply
from singa_py.graph.ops.axes import checked_axis, dim_of
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.running_sums import running_sums


@dataclass(frozen=True)
class Cumsum(SameDim):
    axis: int
    name = "cumsum"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = row_major(program, inputs[0])
        return Result(running_sums(program, x, self.axis + 1, backwards=False))

    def backward(self, back: Backward) -> Gradients:
        gradient = row_major(back.program, back.gradient)
        return [running_sums(back.program, gradient, self.axis + 1, backwards=True)]


def cumsum(x: Expression, axis: int = -1) -> Expression:
    """The sum of each element and those before it along `axis`, added in order in float64."""
    return apply(Cumsum(checked_axis("cumsum", dim_of(x), axis)), x)
