"""Normalisation within an example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.nn.layer_norm import normalise_rows, row_gradient
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.elementwise import multiply
from singa_py.kernels.pointwise.sums import sum_grains


def as_rows(program: Program, x: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with `axis` along its rows: a view, if that axis is already innermost in memory."""
    return row_major(program, np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])


@dataclass(frozen=True)
class Norm(Op):
    eps: float

    def check(self, inputs: Sequence[Dim], vectors: Sequence[Dim], size: int) -> None:
        if any(vector != Dim((size,)) for vector in vectors):
            raise self.misfit(inputs, f"the weight and the bias must each be one vector of {size}")
        if not 0 <= self.eps < math.inf:
            raise self.misfit(inputs, f"eps must be finite and not negative, not {self.eps}")


@dataclass(frozen=True)
class _LayerNorm(Norm):
    has_weight: bool
    has_bias: bool
    name = "layer_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        self.check(inputs, inputs[1:], inputs[0].shape[-1])
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, *given = (as_rows(program, array, -1) for array in inputs)
        weight = given[0][0] if self.has_weight else np.ones(x.shape[1], np.float32)
        bias = given[-1][0] if self.has_bias else np.zeros(x.shape[1], np.float32)
        out, standard, scales = normalise_rows(program, x, weight, bias, self.eps)
        return Result(out.reshape(inputs[0].shape), (standard, scales, weight))

    def backward(self, back: Backward) -> Gradients:
        program, (standard, scales, weight) = back.program, back.saved
        gradient = as_rows(program, back.gradient, -1)
        grain_rows = back.grain * len(gradient) // len(back.value)
        out: list[np.ndarray | None] = [None] * len(back.inputs)
        if back.wanted[0]:
            rows = row_gradient(program, gradient, standard, scales, weight)
            out[0] = rows.reshape(back.value.shape)
        if self.has_weight and back.wanted[1]:
            out[1] = sums = back.buffer(1)
            sum_grains(program, sums, multiply(program, gradient, standard), grain_rows)
        if self.has_bias and back.wanted[-1]:
            out[-1] = sums = back.buffer(-1)
            sum_grains(program, sums, gradient, grain_rows)
        return out


def layer_norm(
    x: Expression,
    weight: Expression | None = None,
    bias: Expression | None = None,
    eps: float = 1e-5,
) -> Expression:
    """Give each row along the last axis mean 0 and variance 1, then scale and shift it:

        d = x - sum(x) / n
        out = fma(d * (1 / sqrt(sum(d * d) / n + eps)), weight, bias)

    The sums are in lanes. The gradients of weight and bias add a grain's rows in order.
    """
    given = [operand for operand in (weight, bias) if operand is not None]
    return apply(_LayerNorm(float(eps), weight is not None, bias is not None), x, *given)
