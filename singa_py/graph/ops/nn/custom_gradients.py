"""Ops that return their input unchanged, but define their own gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

from singa_py.graph.op import Identity
from singa_py.graph.ops import Backward, Expression, Gradients, apply
from singa_py.kernels.matmul.product import grain_product
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.elementwise import multiply, subtract
from singa_py.kernels.pointwise.sums import sum_grains


@dataclass(frozen=True)
class StopGradient(Identity):
    name = "stop_gradient"
    is_differentiable = False


@dataclass(frozen=True)
class ScaleGradient(Identity):
    factor: float
    name = "scale_gradient"

    def backward(self, back: Backward) -> Gradients:
        return [multiply(back.program, back.gradient, self.factor)]


@dataclass(frozen=True)
class _Contrast(Identity):
    name = "contrast"

    def backward(self, back: Backward) -> Gradients:
        program, (v0, h0, v, h), each = back.program, back.inputs[1:5], back.gradient
        out = back.buffers()
        of_weight, *of_biases = out[5:]
        if of_weight is not None:
            visible, hidden = (program.buffer(len(x), 2, x.shape[1]) for x in (v, h))
            for row, (units, means, sign) in enumerate([(v0, h0, -1.0), (v, h, 1.0)]):
                copy(program, visible[:, row], units)
                multiply.into(program, hidden[:, row], means, multiply(program, each, sign))
            hidden, visible = (x.reshape(2 * len(x), -1) for x in (hidden, visible))
            grain_product(program, of_weight, hidden.T, visible, 2 * back.grain)
        for of_bias, first, last in zip(of_biases, (v0, h0), (v, h), strict=True):
            if of_bias is not None:
                rows = program.buffer(*last.shape)
                multiply.into(program, rows, subtract(program, last, first), each)
                sum_grains(program, of_bias, rows, back.grain)
        return out


def stop_gradient(x: Expression) -> Expression:
    """The value of `x`, through which no gradient passes."""
    return apply(StopGradient(), x)


def scale_gradient(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else apply(ScaleGradient(factor), x)


def contrast(
    shown: Expression, ends: Sequence[Expression], tensors: Sequence[Expression]
) -> Expression:
    """Has the value of `shown`, one number an example, but contrastive divergence's gradient.

    `ends` are the vectors v0, h0, v and h at the two ends of a Gibbs chain. `tensors` are the
    weight, the visible bias and the hidden bias, which get outer(h, v) - outer(h0, v0), v - v0 and
    h - h0. The weight's is one chain over a grain's examples, with h0 before h in each.
    """
    return apply(_Contrast(), *map(stop_gradient, (shown, *ends)), *tensors)
