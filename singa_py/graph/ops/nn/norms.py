"""Layer normalisation and batch normalisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.nn import batch_norm as columns
from singa_py.kernels.nn.layer_norm import normalise_rows, row_gradient
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.elementwise import multiply
from singa_py.kernels.pointwise.sums import sum_grains


def _as_rows(program: Program, x: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with `axis` along its rows: a view, if that axis is already innermost in memory."""
    return row_major(program, np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])


def _with_channels_like(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.moveaxis(rows.reshape(len(x), *x.shape[2:], -1), -1, 1)


@dataclass(frozen=True)
class _Norm(Op):
    eps: float

    def check(self, inputs: Sequence[Dim], vectors: Sequence[Dim], size: int) -> None:
        if any(vector != Dim((size,)) for vector in vectors):
            raise self.misfit(inputs, f"the weight and the bias must each be one vector of {size}")
        if not 0 <= self.eps < math.inf:
            raise self.misfit(inputs, f"eps must be finite and not negative, not {self.eps}")


@dataclass(frozen=True)
class _LayerNorm(_Norm):
    has_weight: bool
    has_bias: bool
    name = "layer_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        self.check(inputs, inputs[1:], inputs[0].shape[-1])
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, *given = (_as_rows(program, array, -1) for array in inputs)
        weight = given[0][0] if self.has_weight else np.ones(x.shape[1], np.float32)
        bias = given[-1][0] if self.has_bias else np.zeros(x.shape[1], np.float32)
        out, standard, scales = normalise_rows(program, x, weight, bias, self.eps)
        return Result(out.reshape(inputs[0].shape), (standard, scales, weight))

    def backward(self, back: Backward) -> Gradients:
        program, (standard, scales, weight) = back.program, back.saved
        gradient = _as_rows(program, back.gradient, -1)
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


@dataclass(frozen=True)
class _BatchMoments(Op):
    name = "batch_moments"
    crosses_examples = True
    is_differentiable = False

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((2, inputs[0].shape[0]))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(columns.column_moments(program, _as_rows(program, inputs[0], 1))[None])


class _BatchNorm(_Norm):
    """Batch norm with constant moments, such as running statistics."""

    name = "batch_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight, bias, moments = inputs
        self.check(inputs, (weight, bias), x.shape[0])
        if moments != Dim((2, x.shape[0])):
            raise self.misfit(inputs, f"the moments must be one matrix of {(2, x.shape[0])}")
        return x

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = _as_rows(program, inputs[0], 1)
        weight, bias, (mean, variance) = (row_major(program, array[0]) for array in inputs[1:])
        scale = columns.inverse_deviation(program, variance, self.eps)
        gain = multiply(program, weight, scale)
        out = columns.normalise_columns(program, x, mean, gain, bias)
        return Result(_with_channels_like(inputs[0], out), (x, mean, scale, gain))

    def backward(self, back: Backward) -> Gradients:
        program, (x, mean, scale, gain) = back.program, back.saved
        gradient = _as_rows(program, back.gradient, 1)
        of_x, of_weight, of_bias = None, back.buffer(1), back.buffer(2)
        arrays = of_weight, of_bias, gradient, x, mean, scale
        if self.crosses_examples or any(back.wanted[1:3]):
            columns.parameter_gradients(program, *arrays, back.grain * len(x) // len(back.value))
        if back.wanted[0]:
            if self.crosses_examples:
                rows = columns.column_gradient(program, *arrays, gain)
            else:
                rows = multiply(program, gradient, gain)
            of_x = _with_channels_like(back.value, rows)
        return [of_x, of_weight, of_bias, None]


class _BatchNormFromBatch(_BatchNorm):
    crosses_examples = True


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


def batch_moments(x: Expression) -> Expression:
    """The mean and biased variance (2, channels) of a batch of (channels, ...). No gradient.

    A channel's values are taken by example and then by position, and added in blocks of 64. The
    sums are of deviations from a first estimate of the mean, so a large mean does no harm.
    """
    return apply(_BatchMoments(), x)


def batch_norm(
    x: Expression,
    weight: Expression,
    bias: Expression,
    moments: Expression,
    eps: float = 1e-5,
    from_batch: bool = True,
) -> Expression:
    """fma(x - mean, weight * (1 / sqrt(variance + eps)), bias) for each channel of (channels, ...).

    `moments` (2, channels) holds the means and variances, and gets no gradient. With `from_batch`
    they must be those of this batch of `x`, whose gradient accounts for that. Otherwise they are
    constants, such as running statistics. A gradient's sum over a channel takes a grain's values
    by example and then by position, and adds them in blocks of 64.
    """
    op = _BatchNormFromBatch if from_batch else _BatchNorm
    return apply(op(float(eps)), x, weight, bias, moments)
