"""Sums within an example and over a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.copies import row_major
from singa_py.kernels.program import Program
from singa_py.kernels.sums import sum_each_row, sum_grains


@dataclass(frozen=True)
class _Sum(Op):
    name = "sum"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((1,), inputs[0].batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = program.buffer(len(inputs[0]), 1)
        sum_each_row(program, out, row_major(program, inputs[0]))
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        (x,) = back.inputs
        return [np.broadcast_to(back.gradient.reshape(-1, *[1] * (x.ndim - 1)), x.shape)]


@dataclass(frozen=True)
class _SumBatch(Op):
    name = "sum_batch"
    crosses_examples = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(inputs[0].shape)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        (x,) = inputs
        out = program.buffer(1, *x.shape[1:])
        sum_grains(program, out, row_major(program, x), len(x))
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        return [np.broadcast_to(back.gradient, back.inputs[0].shape)]


def sum(x: Expression) -> Expression:
    """The sum of each example's elements, with shape (1,)."""
    return apply(_Sum(), x)


def sum_batch(x: Expression) -> Expression:
    """The sum of the examples, in order."""
    return apply(_SumBatch(), x)
