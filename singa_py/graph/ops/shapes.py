"""Operations that move elements and compute nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result, Shape
from singa_py.kernels.copies import row_major
from singa_py.kernels.program import Program


@dataclass
class _Reshape(Op):
    shape: Shape
    name = "reshape"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if min(self.shape, default=0) < 1 or math.prod(self.shape) != inputs[0].size:
            raise self.misfit(inputs, f"its elements do not fill {self.shape}")
        return Dim(self.shape, inputs[0].batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(row_major(program, inputs[0]).reshape(-1, *self.shape))

    def backward(self, back: Backward) -> Gradients:
        return [row_major(back.program, back.gradient).reshape(back.inputs[0].shape)]


def reshape(x: Expression, shape: Sequence[int]) -> Expression:
    """Each example's elements, in row-major order, under another shape."""
    return apply(_Reshape(tuple(shape)), x)
