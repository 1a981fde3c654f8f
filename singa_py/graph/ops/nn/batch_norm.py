"""Batch normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.nn.norms import Norm, as_rows, with_channels_like
from singa_py.kernels.nn import batch_norm as columns
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.elementwise import multiply


@dataclass(frozen=True)
class _BatchMoments(Op):
    name = "batch_moments"
    crosses_examples = True
    is_differentiable = False

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((2, inputs[0].shape[0]))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(columns.column_moments(program, as_rows(program, inputs[0], 1))[None])


@dataclass(frozen=True)
class BatchNorm(Norm):
    """Batch norm with constant moments, such as running statistics."""

    activation: str | None = None
    """The name of a relu or relu6 that it also applies, backward too. Only a plan sets it."""
    name = "batch_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight, bias, moments = inputs
        self.check(inputs, (weight, bias), x.shape[0])
        if moments != Dim((2, x.shape[0])):
            raise self.misfit(inputs, f"the moments must be one matrix of {(2, x.shape[0])}")
        return x

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = as_rows(program, inputs[0], 1)
        weight, bias, (mean, variance) = (row_major(program, array[0]) for array in inputs[1:])
        scale = columns.inverse_deviation(program, variance, self.eps)
        gain = multiply(program, weight, scale)
        saved = x, mean, scale, gain, bias
        out = columns.normalise_columns(program, columns.Normalisation(*saved, self.activation))
        return Result(with_channels_like(inputs[0], out), saved)

    def backward(self, back: Backward) -> Gradients:
        program, (x, mean, scale, gain, bias) = back.program, back.saved
        norm = columns.Normalisation(x, mean, scale, gain, bias, self.activation)
        gradient = as_rows(program, back.gradient, 1)
        of_x, of_weight, of_bias = None, back.buffer(1), back.buffer(2)
        if self.crosses_examples or any(back.wanted[1:3]):
            grain = back.grain * len(x) // len(back.value)
            columns.parameter_gradients(program, of_weight, of_bias, gradient, norm, grain)
        if back.wanted[0]:
            sums = (of_weight, of_bias) if self.crosses_examples else None
            rows = columns.column_gradient(program, gradient, norm, sums)
            of_x = with_channels_like(back.value, rows)
        return [of_x, of_weight, of_bias, None]


class _BatchNormFromBatch(BatchNorm):
    crosses_examples = True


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
    op = _BatchNormFromBatch if from_batch else BatchNorm
    return apply(op(float(eps)), x, weight, bias, moments)
