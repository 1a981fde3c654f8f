"""Formulas applied to every element, with NumPy's broadcasting."""

import inspect
from collections.abc import Callable

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, Vector, functions, inline, simd, trigonometry
from singa_py.kernels.lang.simd import fma, load, select, splat, store
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Kernel, Program, split
from singa_py.kernels.runtime.program import ByLayout
from singa_py.kernels.runtime.strides import broadcast, merge_axes, offsets, step

Operand = np.ndarray | float

_MOST_OPERANDS = 3


@inline
def _read(row: Floats, stride: int, column: int, count: int) -> Vector:
    return load(row + column, count) if stride else splat(row[0])


class Elementwise:
    """A kernel made from a formula of up to three vectors. A lambda needs a unique `name`."""

    def __init__(self, formula: Callable[..., Vector], name: str | None = None) -> None:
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
        self.kernel = Kernel(body, f"elementwise.{name or formula.__name__}")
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


@inline
def _floor(x: Vector) -> Vector:
    # Adding 2 ** 23 leaves no bits for a fraction. Larger numbers have none to begin with.
    rounder = select(x < 0.0, -8388608.0, 8388608.0)
    nearest = (x + rounder) - rounder
    return select(simd.magnitude(x) < 8388608.0, select(nearest > x, nearest - 1.0, nearest), x)


@inline
def _hardsigmoid(x: Vector) -> Vector:
    return select(x <= -3.0, 0.0, select(x >= 3.0, 1.0, fma(x, 1 / 6, 0.5)))


add = Elementwise(lambda a, b: a + b, "add")
subtract = Elementwise(lambda a, b: a - b, "subtract")
multiply = Elementwise(lambda a, b: a * b, "multiply")
divide = Elementwise(lambda a, b: a / b, "divide")
multiply_add = Elementwise(lambda a, b, c: fma(a, b, c), "multiply_add")
move_towards = Elementwise(lambda a, b, share: fma(-share, a - b, a), "move_towards")
value_if_below = Elementwise(
    lambda x, bound, value: select(x < bound, value, 0.0), "value_if_below"
)
sqrt = Elementwise(lambda x: simd.sqrt(x), "sqrt")
magnitude = Elementwise(lambda x: simd.magnitude(x), "magnitude")
power = Elementwise(functions.power)
exp = Elementwise(functions.exp)
log = Elementwise(functions.log)
relu = Elementwise(functions.relu)
relu6 = Elementwise(lambda x: select(x >= 6.0, 6.0, functions.relu(x)), "relu6")
tanh = Elementwise(functions.tanh)
sigmoid = Elementwise(functions.sigmoid)
gelu = Elementwise(functions.gelu)
tanh_gelu = Elementwise(functions.tanh_gelu)
silu = Elementwise(functions.silu)
softplus = Elementwise(functions.softplus)
elu = Elementwise(functions.elu)
leaky_relu = Elementwise(lambda x, slope: select(x > 0.0, x, x * slope), "leaky_relu")
erf = Elementwise(functions.erf)
sin = Elementwise(trigonometry.sin)
cos = Elementwise(trigonometry.cos)
floor = Elementwise(_floor, "floor")
hardsigmoid = Elementwise(_hardsigmoid, "hardsigmoid")
hardswish = Elementwise(lambda x: x * _hardsigmoid(x), "hardswish")

# Each of these takes the gradient g of a function's result y, and y itself.
relu_gradient = Elementwise(lambda g, y: select(y <= 0.0, 0.0, g), "relu_gradient")
relu6_gradient = Elementwise(lambda g, y: select((y <= 0.0) | (y >= 6.0), 0.0, g), "relu6_gradient")
tanh_gradient = Elementwise(lambda g, y: g * fma(-y, y, 1.0), "tanh_gradient")
sigmoid_gradient = Elementwise(lambda g, y: g * (y * (1.0 - y)), "sigmoid_gradient")
sqrt_gradient = Elementwise(lambda g, y: g / (y + y), "sqrt_gradient")
divisor_gradient = Elementwise(lambda g, y, divisor: -(g / divisor) * y, "divisor_gradient")

# Each of these takes the gradient g of a function's result, and its argument x.
magnitude_gradient = Elementwise(
    lambda g, x: select(x > 0.0, g, select(x < 0.0, -g, 0.0)), "magnitude_gradient"
)
power_gradient = Elementwise(
    lambda g, x, p: g * (p * functions.power(x, p - 1.0)), "power_gradient"
)
softplus_gradient = Elementwise(lambda g, x: g * functions.sigmoid(x), "softplus_gradient")
elu_gradient = Elementwise(
    lambda g, x, alpha: select(x > 0.0, g, g * alpha * functions.exp(x)), "elu_gradient"
)
leaky_relu_gradient = Elementwise(
    lambda g, x, slope: select(x > 0.0, g, g * slope), "leaky_relu_gradient"
)
hardsigmoid_gradient = Elementwise(
    lambda g, x: select(simd.magnitude(x) < 3.0, g * (1 / 6), 0.0), "hardsigmoid_gradient"
)
hardswish_gradient = Elementwise(
    lambda g, x: select(x <= -3.0, 0.0, select(x >= 3.0, g, g * fma(x, 1 / 3, 0.5))),
    "hardswish_gradient",
)
sin_gradient = Elementwise(lambda g, x: g * trigonometry.cos(x), "sin_gradient")
cos_gradient = Elementwise(lambda g, x: -g * trigonometry.sin(x), "cos_gradient")

less = Elementwise(lambda a, b: select(a < b, 1.0, 0.0), "less")
less_equal = Elementwise(lambda a, b: select(a <= b, 1.0, 0.0), "less_equal")
equal = Elementwise(lambda a, b: select(a == b, 1.0, 0.0), "equal")
not_equal = Elementwise(lambda a, b: select(a != b, 1.0, 0.0), "not_equal")
where = Elementwise(lambda condition, a, b: select(condition != 0.0, a, b), "where")

# These pass NaN on, and keep the first of equals.
maximum = Elementwise(lambda a, b: select((a >= b) | (a != a), a, b), "maximum")
minimum = Elementwise(lambda a, b: select((a <= b) | (a != a), a, b), "minimum")

# The gradient g of y, the maximum or minimum of a and b, goes to the one that was chosen.
first_gradient = Elementwise(lambda g, y, a: select((y == a) | (a != a), g, 0.0), "first_gradient")
second_gradient = Elementwise(
    lambda g, y, a: select((y == a) | (a != a), 0.0, g), "second_gradient"
)
