"""Normalisation within an example."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.nn.group_norm import group_gradients, normalise_groups
from singa_py.kernels.nn.layer_norm import normalise_rows, row_gradient
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import sum_grains

RMS_EPS = 1 / 2**23
"""PyTorch's default, the gap between 1 and the next float32."""


def as_rows(program: Program, x: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with `axis` along its rows: a view, if that axis is already innermost in memory."""
    return row_major(program, np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])


def with_channels_like(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A view of `rows` in the shape of `x`: the inverse of `as_rows` for axis 1."""
    return np.moveaxis(rows.reshape(len(x), *x.shape[2:], -1), -1, 1)


@dataclass(frozen=True)
class Norm(Op):
    eps: float

    def check(self, inputs: Sequence[Dim], vectors: Sequence[Dim], size: int) -> None:
        if any(vector != Dim((size,)) for vector in vectors):
            raise self.misfit(inputs, f"the weight and the bias must each be one vector of {size}")
        if not 0 <= self.eps < math.inf:
            raise self.misfit(inputs, f"eps must be finite and not negative, not {self.eps}")


@dataclass(frozen=True)
class _OptionallyAffine(Norm):
    has_weight: bool
    has_bias: bool

    def vectors(
        self, program: Program, given: Sequence[np.ndarray], size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weight and the bias, with ones and zeros for those that are not given."""
        weight = row_major(program, given[0][0]) if self.has_weight else np.ones(size, np.float32)
        bias = row_major(program, given[-1][0]) if self.has_bias else np.zeros(size, np.float32)
        return weight, bias


class LayerNorm(_OptionallyAffine):
    name = "layer_norm"
    centres = True
    adds_earlier = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        self.check(inputs, inputs[1:], inputs[0].shape[-1])
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = as_rows(program, inputs[0], -1)
        weight, bias = self.vectors(program, inputs[1:], x.shape[1])
        out, standard, scales = normalise_rows(program, x, weight, bias, self.eps, self.centres)
        return Result(out.reshape(inputs[0].shape), (standard, scales, weight))

    def backward(self, back: Backward) -> Gradients:
        program, (standard, scales, weight) = back.program, back.saved
        gradient = as_rows(program, back.gradient, -1)
        grain_rows = back.grain * len(gradient) // len(back.value)
        out: list[np.ndarray | None] = [None] * len(back.inputs)
        if back.wanted[0]:
            earlier = None if back.earlier is None else as_rows(program, back.earlier, -1)
            rows = row_gradient(program, gradient, standard, scales, weight, self.centres, earlier)
            out[0] = rows.reshape(back.value.shape)
        if self.has_weight and back.wanted[1]:
            out[1] = sums = back.buffer(1)
            sum_grains(program, sums, gradient, grain_rows, factors=standard)
        if self.has_bias and back.wanted[-1]:
            out[-1] = sums = back.buffer(-1)
            sum_grains(program, sums, gradient, grain_rows)
        return out


class _RmsNorm(LayerNorm):
    name = "rms_norm"
    centres = False


@dataclass(frozen=True)
class _GroupNorm(_OptionallyAffine):
    groups: int
    name = "group_norm"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        channels = inputs[0].shape[0]
        self.check(inputs, inputs[1:], channels)
        if operator.index(self.groups) < 1 or channels % self.groups:
            reason = f"its {channels} channels do not divide into {self.groups} groups"
            raise self.misfit(inputs[:1], reason)
        if inputs[0].size == self.groups:
            raise self.misfit(inputs[:1], "a group of one value would always be normalised to 0")
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        examples, channels = inputs[0].shape[:2]
        x = as_rows(program, inputs[0], 1).reshape(examples, -1, channels)
        weight, bias = self.vectors(program, inputs[1:], channels)
        out, statistics = normalise_groups(program, x, self.groups, weight, bias, self.eps)
        return Result(with_channels_like(inputs[0], out), (x, statistics))

    def backward(self, back: Backward) -> Gradients:
        program, (x, statistics) = back.program, back.saved
        gradient = as_rows(program, back.gradient, 1).reshape(x.shape)
        of_x, of_weight, of_bias = group_gradients(
            program, gradient, x, self.groups, statistics, back.wanted[0]
        )
        out = [None if of_x is None else with_channels_like(back.value, of_x)]
        for i, each in enumerate([of_weight] * self.has_weight + [of_bias] * self.has_bias, 1):
            out.append(back.over_batch(i, each) if back.wanted[i] else None)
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
    return apply(LayerNorm(float(eps), weight is not None, bias is not None), x, *given)


def rms_norm(x: Expression, weight: Expression | None = None, eps: float = RMS_EPS) -> Expression:
    """x * (1 / sqrt(sum(x * x) / n + eps)) * weight along the last axis, with sums in lanes."""
    given = [] if weight is None else [weight]
    return apply(_RmsNorm(float(eps), weight is not None, has_bias=False), x, *given)


def group_norm(
    x: Expression,
    groups: int,
    weight: Expression | None = None,
    bias: Expression | None = None,
    eps: float = 1e-5,
) -> Expression:
    """Give each group of neighbouring channels of an example (channels, ...) mean 0 and variance 1.

    Each channel is then scaled and shifted: fma(x - mean, weight / sqrt(variance + eps), bias).
    """
    given = [operand for operand in (weight, bias) if operand is not None]
    op = _GroupNorm(float(eps), weight is not None, bias is not None, groups)
    return apply(op, x, *given)


def instance_norm(
    x: Expression,
    weight: Expression | None = None,
    bias: Expression | None = None,
    eps: float = 1e-5,
) -> Expression:
    """`group_norm` with each channel as a group of its own."""
    return group_norm(x, dim_of(x).shape[0], weight, bias, eps)
