"""Chains of steps that prepare a table's entry for a model."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from singa_py.kernels.pointwise import doubles
from singa_py.tensor.arrays import as_array
from singa_py.tensor.strided import Tensor
from singa_py.tensor.table import transformed


def _sigmoid(x: np.ndarray) -> np.ndarray:
    small = doubles.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1.0) / (small + 1.0))


def _compute(
    function: Callable[..., Any], x: np.ndarray, operands: list[np.ndarray], keeps_whole: bool
) -> np.ndarray:
    is_float = x.dtype.kind == "f"
    working: np.dtype
    result: np.dtype
    if keeps_whole and not is_float and all(y.dtype.kind != "f" for y in operands):
        working = result = np.dtype(np.int64)
    else:
        # Rounding twice, through float64, leaves + - * / and sqrt correctly rounded.
        working, result = np.dtype(np.float64), x.dtype if is_float else np.dtype(np.float32)
    with np.errstate(all="ignore"):  # as in the kernels, NaN and infinity are just values
        if is_float:
            operands = [y.astype(x.dtype) for y in operands]
        values = function(*(y.astype(working) for y in (x, *operands)))
        return np.asarray(values).astype(result, order="C", copy=False)


@dataclass(frozen=True)
class Transformer:
    """A function from tensor to tensor, built left to right: `Transformer().sub(1).abs()`.

    Each method gives a longer chain and leaves this one as it is. A step on floats rounds to
    their dtype. A step on integers or bool gives int64 if its results are always whole, and
    float32 otherwise. An operand is a number, or a tensor that broadcasts to the input's shape.
    """

    _steps: tuple[Callable[[Tensor], Any], ...] = ()

    def __call__(self, t: Any) -> Tensor:
        """The result, in memory of its own."""
        result = Tensor(as_array(t).copy())
        for step in self._steps:
            result = transformed(result, step)
        return result

    def apply(self, function: Callable[[Tensor], Any]) -> "Transformer":
        """Your own step, or another chain. It may change its argument, and returns the result."""
        return Transformer((*self._steps, function))

    def _map(
        self, name: str, function: Callable[..., Any], *others: Any, keeps_whole: bool = False
    ) -> "Transformer":
        operands = [
            np.array(y, np.int64 if isinstance(y, Integral) else np.float64)
            if isinstance(y, Real)
            else as_array(y).copy()
            for y in others
        ]

        def step(t: Tensor) -> np.ndarray:
            x = np.asarray(t)
            if x.dtype.kind == "U":
                raise TypeError(f"cannot compute {name} of a string")
            for y in operands:
                if y.ndim > x.ndim or any(
                    n not in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False)
                ):
                    raise ValueError(f"{name}: shape {y.shape} does not fit {x.shape}")
            return _compute(function, x, operands, keeps_whole)

        return self.apply(step)

    def t(self) -> "Transformer":
        """The transpose of a matrix."""
        return self.apply(lambda t: t.T.copy())

    def add(self, other: Any) -> "Transformer":
        """x + other."""
        return self._map("add", np.add, other, keeps_whole=True)

    def sub(self, other: Any) -> "Transformer":
        """x - other."""
        return self._map("sub", np.subtract, other, keeps_whole=True)

    def mul(self, other: Any) -> "Transformer":
        """x * other."""
        return self._map("mul", np.multiply, other, keeps_whole=True)

    def div(self, other: Any) -> "Transformer":
        """x / other."""
        return self._map("div", np.divide, other)

    def pow(self, other: Any) -> "Transformer":
        """x ** other."""
        return self._map("pow", doubles.power, other)

    def ge(self, other: Any) -> "Transformer":
        """1 where x >= other, else 0."""
        return self._map("ge", np.greater_equal, other, keeps_whole=True)

    def eq(self, other: Any) -> "Transformer":
        """1 where x == other, else 0."""
        return self._map("eq", np.equal, other, keeps_whole=True)

    def sqrt(self) -> "Transformer":
        """The square root."""
        return self._map("sqrt", np.sqrt)

    def square(self) -> "Transformer":
        """x * x."""
        return self._map("square", np.square, keeps_whole=True)

    def log(self) -> "Transformer":
        """The natural logarithm."""
        return self._map("log", doubles.log)

    def log1p(self) -> "Transformer":
        """log(1 + x)."""
        return self._map("log1p", doubles.log1p)

    def exp(self) -> "Transformer":
        """e ** x."""
        return self._map("exp", doubles.exp)

    def floor(self) -> "Transformer":
        """Rounded down."""
        return self._map("floor", np.floor, keeps_whole=True)

    def ceil(self) -> "Transformer":
        """Rounded up."""
        return self._map("ceil", np.ceil, keeps_whole=True)

    def inv(self) -> "Transformer":
        """1 / x."""
        return self._map("inv", np.reciprocal)

    def negative(self) -> "Transformer":
        """-x."""
        return self._map("negative", np.negative, keeps_whole=True)

    def abs(self) -> "Transformer":
        """The magnitude."""
        return self._map("abs", np.abs, keeps_whole=True)

    def tanh(self) -> "Transformer":
        """The hyperbolic tangent."""
        return self._map("tanh", doubles.tanh)

    def sign(self) -> "Transformer":
        """-1, 0 or 1."""
        return self._map("sign", np.sign, keeps_whole=True)

    def sigmoid(self) -> "Transformer":
        """1 / (1 + exp(-x))."""
        return self._map("sigmoid", _sigmoid)
