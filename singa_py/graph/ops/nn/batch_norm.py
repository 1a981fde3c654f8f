"""Batch normalisation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.nodes import Nodes
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.nn.norms import Norm, as_rows, with_channels_like
from singa_py.kernels.nn import batch_norm as columns
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.elementwise import multiply
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime.program import ceil_div


def _rows_of_grains(rows: int, examples: int, grain: int | None) -> list[slice]:
    """The rows of each grain's values. With no `grain`, the batch is one."""
    size = (grain or examples) * (rows // examples)
    return [slice(start, start + size) for start in range(0, rows, size)]


@dataclass(frozen=True)
class _BatchMoments(Op):
    grain: int | None = None
    """If set, each `grain` of examples has moments of its own, along the batch axis."""
    name = "batch_moments"
    crosses_examples = True
    is_differentiable = False

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (channels, *_), batch = inputs[0].shape, inputs[0].batch
        return Dim((2, channels), ceil_div(batch, self.grain or batch))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = as_rows(program, inputs[0], 1)
        grains = _rows_of_grains(len(x), len(inputs[0]), self.grain)
        out = program.buffer(len(grains), 2, x.shape[1])
        for moments, rows in zip(out, grains, strict=True):
            columns.column_moments(program, moments, x[rows])
        return Result(out)


@dataclass(frozen=True)
class BatchNorm(Norm):
    """Batch norm with constant moments, such as running statistics."""

    activation: str | None = None
    """The name of a relu or relu6 that it also applies, backward too. Only a plan sets it."""
    grain: int | None = None
    """That of the moments, if each grain has its own."""
    name = "batch_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight, bias, moments = inputs
        self.check(inputs, (weight, bias), x.shape[0])
        if moments != Dim((2, x.shape[0]), ceil_div(x.batch, self.grain or x.batch)):
            raise self.misfit(inputs, f"the moments must be one matrix of {(2, x.shape[0])}")
        return x

    def _parts(
        self, saved: Sequence[np.ndarray], examples: int
    ) -> Iterator[tuple[slice, columns.Normalisation]]:
        """The rows that each set of moments normalises."""
        x, means, scales, gains, bias = saved
        grains = _rows_of_grains(len(x), examples, self.grain)
        for rows, mean, scale, gain in zip(grains, means, scales, gains, strict=True):
            yield rows, columns.Normalisation(x[rows], mean, scale, gain, bias, self.activation)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = as_rows(program, inputs[0], 1)
        weight, bias, moments = (row_major(program, array) for array in inputs[1:])
        scales = columns.inverse_deviation(program, moments[:, 1], self.eps)
        saved = x, moments[:, 0], scales, multiply(program, weight, scales), bias[0]
        out = program.buffer(*x.shape)
        for rows, norm in self._parts(saved, len(inputs[0])):
            columns.normalise_columns(program, out[rows], norm)
        return Result(with_channels_like(inputs[0], out), saved)

    def backward(self, back: Backward) -> Gradients:
        program, parts = back.program, [*self._parts(back.saved, len(back.value))]
        gradient = as_rows(program, back.gradient, 1)
        grain = back.grain * len(gradient) // len(back.value)
        of_x = program.buffer(*gradient.shape) if back.wanted[0] else None
        out = [back.buffer(1), back.buffer(2)]
        # Each grain's gradient of x needs that grain's own sums, even if only their total is kept.
        sums = [x if len(x) >= len(parts) else program.buffer(len(parts), x[0].size) for x in out]
        for number, (rows, norm) in enumerate(parts):
            of_weight, of_bias = (x if len(parts) == 1 else x[number, None] for x in sums)
            if self.crosses_examples or any(back.wanted[1:3]):
                columns.parameter_gradients(
                    program, of_weight, of_bias, gradient[rows], norm, grain
                )
            if of_x is not None:
                own = (of_weight, of_bias) if self.crosses_examples else None
                columns.column_gradient(program, of_x[rows], gradient[rows], norm, own)
        for total, each in zip(out, sums, strict=True):
            if each is not total:
                add_by_tree(program, total, each)
        return [None if of_x is None else with_channels_like(back.value, of_x), *out, None]


class _BatchNormFromBatch(BatchNorm):
    crosses_examples = True


def normalised_by_grain(
    x: Expression, weight: Expression, bias: Expression, eps: float, grain: int | None
) -> tuple[Expression, Expression]:
    """`batch_norm` from the batch, and its moments. Each `grain` of examples is a batch alone."""
    moments = apply(_BatchMoments(grain), x)
    return apply(_BatchNormFromBatch(float(eps), grain=grain), x, weight, bias, moments), moments


def keeps_grains_apart(nodes: Nodes, number: int) -> bool:
    """Whether a node is of `normalised_by_grain`, or is a part or a multiple of its moments."""
    op, inputs, _, _ = nodes[number]
    if op.name in ("index", "mul") and len(inputs) == 1:
        return keeps_grains_apart(nodes, inputs[0])
    return isinstance(op, _BatchMoments | _BatchNormFromBatch) and op.grain is not None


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
