"""Gives `Expression` its operators and methods. The ops import that class, and not it them."""

from typing import Any

from singa_py.graph.computation import Expression
from singa_py.graph.ops import ragged  # noqa: F401 (registers the rules for ragged operands)
from singa_py.graph.ops.linalg.matmul import matmul
from singa_py.graph.ops.nn.softmax import log_softmax, softmax
from singa_py.graph.ops.pointwise import activations, arithmetic, comparisons
from singa_py.graph.ops.shape import reductions
from singa_py.graph.ops.shape.indexing import view
from singa_py.graph.ops.shape.running_sums import cumsum
from singa_py.graph.ops.shape.shapes import reshape, transpose


def _sequence(given: tuple[Any, ...]) -> Any:
    """As in NumPy, `x.reshape(2, 3)` is `x.reshape((2, 3))`."""
    return given[0] if len(given) == 1 and not hasattr(given[0], "__index__") else given


def _transpose(x: Expression, *axes: Any) -> Expression:
    if axes == (0, 1):
        raise ValueError(
            "transpose takes the new order of an example's axes, so (0, 1) would change nothing. "
            "Use x.T, or x.transpose(1, 0)"
        )
    return transpose(x, _sequence(axes) if axes else None)


Expression.__getitem__ = view
Expression.__add__ = arithmetic.add
Expression.__sub__ = arithmetic.sub
Expression.__mul__ = arithmetic.mul
Expression.__truediv__ = arithmetic.div
Expression.__radd__ = lambda self, other: arithmetic.add(other, self)
Expression.__rsub__ = lambda self, other: arithmetic.sub(other, self)
Expression.__rmul__ = lambda self, other: arithmetic.mul(other, self)
Expression.__rtruediv__ = lambda self, other: arithmetic.div(other, self)
Expression.__matmul__ = matmul
Expression.__pow__ = arithmetic.power
Expression.__neg__ = lambda self: arithmetic.mul(self, -1.0)
Expression.__abs__ = activations.abs

# == stays identity, so that an expression can be a dictionary key or be found in a list.
Expression.__lt__ = comparisons.less
Expression.__le__ = comparisons.less_equal
Expression.__gt__ = comparisons.greater
Expression.__ge__ = comparisons.greater_equal

# Axes count within an example, as they do for the functions.
Expression.sum = reductions.sum
Expression.mean = reductions.mean
Expression.max = reductions.max
Expression.min = reductions.min
Expression.cumsum = cumsum
Expression.softmax = softmax
Expression.log_softmax = log_softmax
Expression.reshape = lambda self, *shape: reshape(self, _sequence(shape))
Expression.transpose = _transpose
Expression.flatten = lambda self: reshape(self, (-1,))
Expression.clamp = Expression.clip = comparisons.clamp
Expression.pow = arithmetic.power
Expression.square = arithmetic.square
Expression.abs = activations.abs
Expression.sqrt = activations.sqrt
Expression.exp = activations.exp
Expression.log = activations.log
Expression.sin = activations.sin
Expression.cos = activations.cos
Expression.tanh = activations.tanh
Expression.sigmoid = activations.sigmoid
Expression.relu = activations.relu
