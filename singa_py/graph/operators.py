"""Gives `Expression` its operators. The ops import that class, so it cannot import them."""

from singa_py.graph.computation import Expression
from singa_py.graph.ops import ragged  # noqa: F401 (registers the rules for ragged operands)
from singa_py.graph.ops.linalg.matmul import matmul
from singa_py.graph.ops.pointwise import activations, arithmetic, comparisons
from singa_py.graph.ops.shape.indexing import view
from singa_py.graph.ops.shape.shapes import transpose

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
Expression._transposed = transpose
Expression.__pow__ = arithmetic.power
Expression.__neg__ = lambda self: arithmetic.mul(self, -1.0)
Expression.__abs__ = activations.abs

# == stays identity, so that an expression can be a dictionary key or be found in a list.
Expression.__lt__ = comparisons.less
Expression.__le__ = comparisons.less_equal
Expression.__gt__ = comparisons.greater
Expression.__ge__ = comparisons.greater_equal
