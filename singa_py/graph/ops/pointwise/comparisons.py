"""Comparing and selecting. Operands broadcast, and all but one may be numbers."""

from singa_py.graph.computation import Expression
from singa_py.graph.ops.pointwise.broadcast import Operand, Pointwise, Rule
from singa_py.kernels.pointwise import elementwise

_LESS = Pointwise("less", elementwise.less, is_differentiable=False)
_LESS_EQUAL = Pointwise("less_equal", elementwise.less_equal, is_differentiable=False)
_EQUAL = Pointwise("equal", elementwise.equal, is_differentiable=False)
_NOT_EQUAL = Pointwise("not_equal", elementwise.not_equal, is_differentiable=False)

# In a rule, p is the program and g the gradient of the result y.
_TO_THE_CHOSEN: tuple[Rule, Rule] = (
    lambda p, g, y, a, b: elementwise.first_gradient(p, g, y, a),
    lambda p, g, y, a, b: elementwise.second_gradient(p, g, y, a),
)
_MAXIMUM = Pointwise("maximum", elementwise.maximum, _TO_THE_CHOSEN)
_MINIMUM = Pointwise("minimum", elementwise.minimum, _TO_THE_CHOSEN)
_WHERE = Pointwise(
    "where",
    elementwise.where,
    (
        None,
        lambda p, g, y, condition, a, b: elementwise.where(p, condition, g, 0.0),
        lambda p, g, y, condition, a, b: elementwise.where(p, condition, 0.0, g),
    ),
)


def less(a: Operand, b: Operand) -> Expression:
    """1 where a < b, else 0."""
    return _LESS(a, b)


def less_equal(a: Operand, b: Operand) -> Expression:
    """1 where a <= b, else 0."""
    return _LESS_EQUAL(a, b)


def greater(a: Operand, b: Operand) -> Expression:
    """1 where a > b, else 0."""
    return _LESS(b, a)


def greater_equal(a: Operand, b: Operand) -> Expression:
    """1 where a >= b, else 0."""
    return _LESS_EQUAL(b, a)


def equal(a: Operand, b: Operand) -> Expression:
    """1 where a == b, else 0."""
    return _EQUAL(a, b)


def not_equal(a: Operand, b: Operand) -> Expression:
    """1 where a != b, else 0."""
    return _NOT_EQUAL(a, b)


def where(condition: Expression, a: Operand, b: Operand) -> Expression:
    """`a` where the condition is not 0, else `b`."""
    return _WHERE(condition, a, b)


def maximum(a: Operand, b: Operand) -> Expression:
    """The larger at each element. NaN propagates, and in a tie `a` gets the gradient."""
    return _MAXIMUM(a, b)


def minimum(a: Operand, b: Operand) -> Expression:
    """The smaller at each element. NaN propagates, and in a tie `a` gets the gradient."""
    return _MINIMUM(a, b)


def clamp(x: Expression, low: Operand | None = None, high: Operand | None = None) -> Expression:
    """`minimum(maximum(x, low), high)`. One of the bounds may be left out."""
    if low is None and high is None:
        raise ValueError(f"clamp of {x.dim}: it needs a low or a high bound")
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)
