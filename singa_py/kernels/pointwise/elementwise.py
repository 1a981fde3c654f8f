"""Formulas applied to every element, with NumPy's broadcasting."""

import inspect
import math
from collections.abc import Callable

import numpy as np

from singa_py.kernels.lang import functions, simd
from singa_py.kernels.lang.simd import Floats, Ints, Vector, fma, inline, load, select, splat, store
from singa_py.kernels.lang.target import WIDTH
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import ByLayout, Program, split
from singa_py.kernels.runtime.strides import broadcast, merge_axes, offsets, step

Operand = np.ndarray | float

_MOST_OPERANDS = 3


@inline
def _read(row: Floats, stride: int, column: int, count: int) -> Vector:
    return load(row + column, count) if stride else splat(row[0])


class Elementwise:
    """A kernel made from a formula of up to three vectors."""

    def __init__(self, formula: Callable[..., Vector]) -> None:
        formula = inspect.unwrap(formula)  # it may be an inline function already
        arity, apply = formula.__code__.co_argcount, inline(formula)

        def body(
            task: int, share: int, size: int, columns: int, out: Floats, out_rows: Ints,
            a: Floats, a_rows: Ints, a_stride: int,
            b: Floats, b_rows: Ints, b_stride: int,
            c: Floats, c_rows: Ints, c_stride: int,
        ) -> None:  # fmt: skip
            start, stop = task * share, min(size, (task + 1) * share)
            for row in range(start // columns, (stop - 1) // columns + 1):
                target = out + out_rows[row]
                a_row, b_row, c_row = a + a_rows[row], b + b_rows[row], c + c_rows[row]
                end = min(columns, stop - row * columns)
                for i in range(max(0, start - row * columns), end, WIDTH):
                    operands = (
                        _read(a_row, a_stride, i, end - i),
                        _read(b_row, b_stride, i, end - i),
                        _read(c_row, c_stride, i, end - i),
                    )
                    store(target + i, apply(*operands[:arity]), end - i)

        self._arity = arity
        self.kernel = Kernel(body, f"elementwise.{formula.__name__}")
        self.into = ByLayout(self._into)

    def __call__(self, program: Program, *operands: Operand) -> np.ndarray:
        """The result in a new buffer, laid out like the first operand of its shape."""
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        shapes = {x.shape for x in arrays}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        whole = [x for x in arrays if x.shape == shape and 0 not in x.strides]
        out = program.buffer_like(whole[0]) if whole else program.buffer(*shape)
        self.into(program, out, *operands)
        return out

    def _into(self, program: Program, out: np.ndarray, *operands: Operand) -> None:
        """`out` may be one of the operands."""
        if len(operands) != self._arity:
            raise TypeError(f"{self.kernel.name} takes {self._arity} operands")
        out, *arrays = merge_axes(out, *(broadcast(x, out.shape) for x in operands))
        if step(out, -1) != 1:
            out, *arrays = (array[..., None] for array in (out, *arrays))
        arrays = [x if step(x, -1) in (0, 1) else row_major(program, x) for x in arrays]
        arrays += arrays[-1:] * (_MOST_OPERANDS - len(arrays))
        rows = slice(-1)
        tasks, share = split(out.size, 1, multiple=WIDTH)
        sources = [part for x in arrays for part in (x, offsets(x, rows), step(x, -1))]
        program.call(
            self.kernel, tasks, share, out.size, out.shape[-1], out, offsets(out, rows), *sources
        )


@Elementwise
def add(a: Vector, b: Vector) -> Vector:
    return a + b


@Elementwise
def subtract(a: Vector, b: Vector) -> Vector:
    return a - b


@Elementwise
def multiply(a: Vector, b: Vector) -> Vector:
    return a * b


@Elementwise
def divide(a: Vector, b: Vector) -> Vector:
    return a / b


@Elementwise
def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    return fma(a, b, c)


@Elementwise
def value_if_below(x: Vector, bound: Vector, value: Vector) -> Vector:
    return select(x < bound, value, 0.0)


@Elementwise
def gaussian(u: Vector, v: Vector) -> Vector:
    """A standard normal value from two uniform ones of [0, 1), by Box and Muller's cosine half."""
    angle = (0.5 - v) * math.pi
    series = splat(1.0)
    for n in range(12, 0, -2):
        series = 1.0 - series * angle * angle / (n * (n + 1))
    return simd.sqrt(functions.log(1.0 - u) * -2.0) * (angle * series)


@Elementwise
def sqrt(x: Vector) -> Vector:
    return simd.sqrt(x)


@Elementwise
def magnitude(x: Vector) -> Vector:
    return simd.magnitude(x)


power = Elementwise(functions.power)
exp = Elementwise(functions.exp)
log = Elementwise(functions.log)
relu = Elementwise(functions.relu)
tanh = Elementwise(functions.tanh)
sigmoid = Elementwise(functions.sigmoid)
gelu = Elementwise(functions.gelu)
tanh_gelu = Elementwise(functions.tanh_gelu)


# Each of these takes the gradient of a function's result y, and y itself.


@Elementwise
def relu_gradient(gradient: Vector, y: Vector) -> Vector:
    return select(y <= 0.0, 0.0, gradient)


@Elementwise
def tanh_gradient(gradient: Vector, y: Vector) -> Vector:
    return gradient * fma(-y, y, 1.0)


@Elementwise
def sigmoid_gradient(gradient: Vector, y: Vector) -> Vector:
    return gradient * (y * (1.0 - y))


@Elementwise
def sqrt_gradient(gradient: Vector, y: Vector) -> Vector:
    return gradient / (y + y)


@Elementwise
def divisor_gradient(gradient: Vector, y: Vector, divisor: Vector) -> Vector:
    return -(gradient / divisor) * y


# Each of these takes the gradient of a function's result, and its argument x.


@Elementwise
def magnitude_gradient(gradient: Vector, x: Vector) -> Vector:
    return select(x > 0.0, gradient, select(x < 0.0, -gradient, 0.0))


@Elementwise
def power_gradient(gradient: Vector, x: Vector, p: Vector) -> Vector:
    return gradient * (p * functions.power(x, p - 1.0))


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
