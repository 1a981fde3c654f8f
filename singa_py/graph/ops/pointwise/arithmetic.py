"""Element-wise arithmetic. Operands broadcast, and all but one may be numbers."""

import math

from singa_py.graph.computation import Expression
from singa_py.graph.ops.pointwise.activations import sqrt
from singa_py.graph.ops.pointwise.broadcast import Operand, Pointwise
from singa_py.graph.ops.pointwise.comparisons import where
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.elementwise import (
    divide,
    divisor_gradient,
    multiply,
    power_gradient,
)

# In a rule, p is the program and g the gradient of the result y.
ADD = Pointwise("add", elementwise.add, (lambda p, g, y, a, b: g, lambda p, g, y, a, b: g))
_SUB = Pointwise(
    "sub",
    elementwise.subtract,
    (lambda p, g, y, a, b: g, lambda p, g, y, a, b: multiply(p, g, -1.0)),
)
MUL = Pointwise(
    "mul",
    multiply,
    (lambda p, g, y, a, b: multiply(p, g, b), lambda p, g, y, a, b: multiply(p, g, a)),
)
_DIV = Pointwise(
    "div",
    divide,
    (lambda p, g, y, a, b: divide(p, g, b), lambda p, g, y, a, b: divisor_gradient(p, g, y, b)),
)
_POWER = Pointwise(
    "power", elementwise.power, (lambda p, g, y, x, n: power_gradient(p, g, x, n), None)
)


def add(a: Operand, b: Operand) -> Expression:
    """a + b."""
    return ADD(a, b)


def sub(a: Operand, b: Operand) -> Expression:
    """a - b."""
    return _SUB(a, b)


def mul(a: Operand, b: Operand) -> Expression:
    """a * b, element by element."""
    return MUL(a, b)


def div(a: Operand, b: Operand) -> Expression:
    """a / b, element by element."""
    return _DIV(a, b)


def square(x: Expression) -> Expression:
    """x * x."""
    return mul(x, x)


def power(x: Expression, exponent: float) -> Expression:
    """`x ** exponent`. A whole power is made of products, so it also takes negative elements."""
    if isinstance(exponent, Expression):
        raise TypeError(f"power of {x.dim}: the exponent must be a number")
    if not math.isfinite(exponent):
        raise ValueError(f"power of {x.dim}: the exponent must be finite, not {exponent}")
    if exponent != int(exponent):
        return sqrt(x) if exponent == 0.5 else _POWER(x, exponent)
    if exponent == 0:
        return where(x, 1.0, 1.0)
    # The reciprocal comes first, as the positive power could overflow where the result does not.
    result = base = x if exponent > 0 else div(1.0, x)
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = square(result) * base if bit == "1" else square(result)
    return result
