"""Element-wise formulas that compare and select."""

from singa_py.kernels.lang.simd import Vector, select
from singa_py.kernels.pointwise.elementwise import Elementwise


@Elementwise
def less(a: Vector, b: Vector) -> Vector:
    return select(a < b, 1.0, 0.0)


@Elementwise
def less_equal(a: Vector, b: Vector) -> Vector:
    return select(a <= b, 1.0, 0.0)


@Elementwise
def equal(a: Vector, b: Vector) -> Vector:
    return select(a == b, 1.0, 0.0)


@Elementwise
def not_equal(a: Vector, b: Vector) -> Vector:
    return select(a != b, 1.0, 0.0)


@Elementwise
def where(condition: Vector, a: Vector, b: Vector) -> Vector:
    return select(condition != 0.0, a, b)


# These pass NaN on, and keep the first of equals.


@Elementwise
def maximum(a: Vector, b: Vector) -> Vector:
    return select((a >= b) | (a != a), a, b)


@Elementwise
def minimum(a: Vector, b: Vector) -> Vector:
    return select((a <= b) | (a != a), a, b)


# The gradient of y, the maximum or minimum of a and b, goes to the one that was chosen.


@Elementwise
def first_gradient(gradient: Vector, y: Vector, a: Vector) -> Vector:
    return select((y == a) | (a != a), gradient, 0.0)


@Elementwise
def second_gradient(gradient: Vector, y: Vector, a: Vector) -> Vector:
    return select((y == a) | (a != a), 0.0, gradient)
