"""Functions of one element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from singa_py.graph.op import Identity, SameDim
from singa_py.graph.ops import Backward, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.pointwise.broadcast import Pointwise
from singa_py.kernels.pointwise import elementwise, slopes
from singa_py.kernels.pointwise.elementwise import Elementwise


@dataclass(eq=False)
class Activation(SameDim):
    name: str
    function: Elementwise
    gradient: Elementwise
    """Takes the result's gradient, and the result if `from_result` or else the argument."""
    from_result: bool = True

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.function(program, inputs[0]))

    def backward(self, back: Backward) -> Gradients:
        gradient = back.program.buffer_like(back.value)
        known = back.value if self.from_result else back.inputs[0]
        self.gradient.into(back.program, gradient, back.gradient, known)
        return [gradient]


RELU = Activation("relu", elementwise.relu, elementwise.relu_gradient)
RELU6 = Activation("relu6", elementwise.relu6, elementwise.relu6_gradient)
_TANH = Activation("tanh", elementwise.tanh, elementwise.tanh_gradient)
_SIGMOID = Activation("sigmoid", elementwise.sigmoid, elementwise.sigmoid_gradient)
_EXP = Activation("exp", elementwise.exp, elementwise.multiply)
_SQRT = Activation("sqrt", elementwise.sqrt, elementwise.sqrt_gradient)
_LOG = Activation("log", elementwise.log, elementwise.divide, from_result=False)
_ABS = Activation("abs", elementwise.magnitude, elementwise.magnitude_gradient, from_result=False)
_SIN = Activation("sin", elementwise.sin, elementwise.sin_gradient, from_result=False)
_COS = Activation("cos", elementwise.cos, elementwise.cos_gradient, from_result=False)
_SOFTPLUS = Activation(
    "softplus", elementwise.softplus, elementwise.softplus_gradient, from_result=False
)
_HARDSIGMOID = Activation(
    "hardsigmoid", elementwise.hardsigmoid, elementwise.hardsigmoid_gradient, from_result=False
)
_HARDSWISH = Activation(
    "hardswish", elementwise.hardswish, elementwise.hardswish_gradient, from_result=False
)
_FLOOR = Pointwise("floor", elementwise.floor, is_differentiable=False)

# The second operand of these is a number. In a rule, p is the program and g the gradient of y.
_LEAKY_RELU = Pointwise(
    "leaky_relu",
    elementwise.leaky_relu,
    (lambda p, g, y, x, slope: elementwise.leaky_relu_gradient(p, g, x, slope), None),
)
_ELU = Pointwise(
    "elu",
    elementwise.elu,
    (lambda p, g, y, x, alpha: elementwise.elu_gradient(p, g, x, alpha), None),
)


@dataclass(eq=False)
class SavesSlopes(SameDim):
    name: str
    function: Elementwise
    with_slope: slopes.WithSlope | None

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        if self.with_slope is None:
            return Result(self.function(program, inputs[0]))
        value, slope = self.with_slope(program, inputs[0])
        return Result(value, (slope,))

    def backward(self, back: Backward) -> Gradients:
        gradient = back.program.buffer_like(back.value)
        elementwise.multiply.into(back.program, gradient, back.gradient, *back.saved)
        return [gradient]

    def without_backward(self) -> Op:
        return replace(self, with_slope=None)


_SILU = SavesSlopes("silu", elementwise.silu, slopes.silu)
_ERF = SavesSlopes("erf", elementwise.erf, slopes.erf)
_GELUS = {
    "none": SavesSlopes("gelu", elementwise.gelu, slopes.gelu),
    "tanh": SavesSlopes("tanh_gelu", elementwise.tanh_gelu, slopes.tanh_gelu),
}


@dataclass(frozen=True)
class FusedRelu(Identity):
    """The placeholder in a plan for a relu that a neighbouring op computes."""

    in_backward_too: bool
    name = "relu"

    def backward(self, back: Backward) -> Gradients:
        return [back.gradient] if self.in_backward_too else RELU.backward(back)


def relu(x: Expression) -> Expression:
    """Each element, or 0 where it is negative. The gradient at 0 is 0."""
    return apply(RELU, x)


def relu6(x: Expression) -> Expression:
    """Each element, limited to the range from 0 to 6. The gradient at either end is 0."""
    return apply(RELU6, x)


def tanh(x: Expression) -> Expression:
    """The hyperbolic tangent of each element."""
    return apply(_TANH, x)


def sigmoid(x: Expression) -> Expression:
    """1 / (1 + exp(-x)) of each element."""
    return apply(_SIGMOID, x)


def exp(x: Expression) -> Expression:
    """e to the power of each element."""
    return apply(_EXP, x)


def log(x: Expression) -> Expression:
    """The natural logarithm of each element."""
    return apply(_LOG, x)


def sqrt(x: Expression) -> Expression:
    """The square root of each element."""
    return apply(_SQRT, x)


def abs(x: Expression) -> Expression:
    """The magnitude of each element. The gradient at 0 is 0."""
    return apply(_ABS, x)


def gelu(x: Expression, approximate: str = "none") -> Expression:
    """x times the standard normal CDF of x, or with "tanh" the usual approximation."""
    if approximate not in _GELUS:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return apply(_GELUS[approximate], x)


def silu(x: Expression) -> Expression:
    """x * sigmoid(x) of each element."""
    return apply(_SILU, x)


def leaky_relu(x: Expression, negative_slope: float = 0.01) -> Expression:
    """Each element, times `negative_slope` where it is not positive."""
    return _LEAKY_RELU(x, _finite("leaky_relu", "negative_slope", negative_slope))


def elu(x: Expression, alpha: float = 1.0) -> Expression:
    """Each element, or alpha * (exp(x) - 1) where it is not positive."""
    return _ELU(x, _finite("elu", "alpha", alpha))


def softplus(x: Expression, beta: float = 1.0) -> Expression:
    """log(1 + exp(beta * x)) / beta of each element. It cannot overflow, so has no threshold."""
    if not _finite("softplus", "beta", beta):
        raise ValueError("softplus: beta must not be 0")
    return apply(_SOFTPLUS, x) if beta == 1 else apply(_SOFTPLUS, x * beta) / beta


def sin(x: Expression) -> Expression:
    """The sine of each element, in radians."""
    return apply(_SIN, x)


def cos(x: Expression) -> Expression:
    """The cosine of each element, in radians."""
    return apply(_COS, x)


def erf(x: Expression) -> Expression:
    """The error function of each element."""
    return apply(_ERF, x)


def hardsigmoid(x: Expression) -> Expression:
    """x / 6 + 1 / 2 of each element, limited to the range from 0 to 1."""
    return apply(_HARDSIGMOID, x)


def hardswish(x: Expression) -> Expression:
    """x * hardsigmoid(x) of each element."""
    return apply(_HARDSWISH, x)


def floor(x: Expression) -> Expression:
    """Each element rounded down to a whole number. It has no gradient."""
    return _FLOOR(x)


def _finite(op: str, name: str, number: float) -> float:
    if isinstance(number, Expression):
        raise TypeError(f"{op}: {name} must be a number. To learn it, write the formula out")
    if not math.isfinite(number):
        raise ValueError(f"{op}: {name} must be finite, not {number}")
    return float(number)
