"""Layers that apply a fixed function, and have no tensors."""

from typing import Literal

from singa_py import graph
from singa_py.graph import Expression
from singa_py.nn.layer import Layer, Positive
from singa_py.nn.scope import Scope


class Relu(Layer, tag="relu", frozen=True):
    """max(0, x)"""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.relu(x)


class Relu6(Layer, tag="relu6", frozen=True):
    """min(max(0, x), 6)"""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.relu6(x)


class LeakyRelu(Layer, tag="leaky_relu", frozen=True):
    """x, times `negative_slope` where it is negative."""

    negative_slope: float = 0.01
    """The slope below 0."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.leaky_relu(x, self.negative_slope)


class Elu(Layer, tag="elu", frozen=True):
    """x, or alpha * (exp(x) - 1) where it is negative."""

    alpha: float = 1.0
    """Far below 0, the result approaches -alpha."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.elu(x, self.alpha)


class Softplus(Layer, tag="softplus", frozen=True):
    """log(1 + exp(beta * x)) / beta"""

    beta: Positive = 1.0
    """The larger it is, the closer the result is to `relu`."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.softplus(x, self.beta)


class Silu(Layer, tag="silu", frozen=True):
    """x * sigmoid(x)"""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.silu(x)


class Gelu(Layer, tag="gelu", frozen=True):
    """x times the normal distribution function of x."""

    approximate: Literal["none", "tanh"] = "none"
    """`"tanh"` uses the tanh approximation."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.gelu(x, self.approximate)


class Tanh(Layer, tag="tanh", frozen=True):
    """scale * tanh(slope * x)"""

    scale: Positive = 1.0
    """Multiplies the result."""
    slope: Positive = 1.0
    """Multiplies the argument."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        result = graph.tanh(x if self.slope == 1 else x * self.slope)
        return result if self.scale == 1 else result * self.scale


class Sigmoid(Layer, tag="sigmoid", frozen=True):
    """1 / (1 + exp(-x))"""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.sigmoid(x)


class Sin(Layer, tag="sin", frozen=True):
    """The sine of x, in radians."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.sin(x)


class Cos(Layer, tag="cos", frozen=True):
    """The cosine of x, in radians."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.cos(x)


class Erf(Layer, tag="erf", frozen=True):
    """The error function of x."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.erf(x)


class Softmax(Layer, tag="softmax", frozen=True):
    """Probabilities along the last axis. `cross_entropy` applies its own softmax."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.softmax(x)


class Cumsum(Layer, tag="cumsum", frozen=True):
    """The sum of each element and those before it along an axis."""

    axis: int = -1
    """An example's axis, counted from 0, or back from -1."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.cumsum(x, self.axis)


class StopGradient(Layer, tag="stop_gradient", frozen=True):
    """Passes its input on, but no gradient back."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.stop_gradient(x)
