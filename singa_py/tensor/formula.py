"""Element-wise arithmetic that is recorded, and computed in one pass when it is assigned."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from singa_py.kernels.pointwise import postfix
from singa_py.tensor.arrays import as_array

_NAMES = {
    postfix.ADD: "add",
    postfix.SUBTRACT: "subtract",
    postfix.MULTIPLY: "multiply",
    postfix.DIVIDE: "divide",
}


def _operator(operation: int, *, reflected: bool = False) -> Callable[[Any, Any], "Formula"]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Operand | np.ndarray | Real):
            return NotImplemented
        return combine(operation, other, self) if reflected else combine(operation, self, other)

    return method


class Operand(ABC):
    """The operators that tensors and formulas share."""

    # Above NumPy's scalars, so that `np.float32(2) * t` is a formula; below its arrays, so that
    # `array += t` stays in place.
    __array_priority__ = -1.0

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...

    __add__ = _operator(postfix.ADD)
    __sub__ = _operator(postfix.SUBTRACT)
    __mul__ = _operator(postfix.MULTIPLY)
    __truediv__ = _operator(postfix.DIVIDE)
    __radd__ = _operator(postfix.ADD, reflected=True)
    __rsub__ = _operator(postfix.SUBTRACT, reflected=True)
    __rmul__ = _operator(postfix.MULTIPLY, reflected=True)
    __rtruediv__ = _operator(postfix.DIVIDE, reflected=True)

    def __neg__(self) -> "Formula":
        return combine(postfix.MULTIPLY, self, -1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Formula(Operand):
    """What `+ - * /` on float32 tensors give. It reads its operands each time it is evaluated.

    `target[...] = formula` evaluates it in place, and `Tensor(formula)` into a new tensor.
    """

    shape: tuple[int, ...]
    _steps: tuple[postfix.Step, ...]
    _depth: int = 1

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a formula has no memory to share")
        out = np.empty(self.shape, np.float32)
        postfix.evaluate(out, self._steps)
        return np.asarray(out, dtype)

    def __repr__(self) -> str:
        return f"Formula(shape={self.shape})"


def _require_float32(array: np.ndarray) -> None:
    if array.dtype != np.float32:
        raise TypeError(
            f"formulas work on float32, not {array.dtype}; convert with Tensor(t, dtype='float32')"
        )


def _as_formula(value: Any) -> Formula:
    if isinstance(value, Formula):
        return value
    array = np.array(value, np.float32) if isinstance(value, Real) else as_array(value)
    _require_float32(array)
    return Formula(array.shape, (array,))


def combine(operation: int, left: Any, right: Any) -> Formula:
    a, b = _as_formula(left), _as_formula(right)
    if a.shape and b.shape and a.shape != b.shape:
        raise ValueError(f"cannot {_NAMES[operation]} shapes {a.shape} and {b.shape}")
    # With the deeper side first, n operands need a stack of only log2(n) + 1 values.
    if b._depth > a._depth:
        a, b, operation = b, a, operation + postfix.SWAPPED
    steps = (*a._steps, *b._steps, operation)
    return Formula(a.shape or b.shape, steps, max(a._depth, b._depth + 1))


def assign(target: np.ndarray, value: Any) -> None:
    """Write a number, or a formula, tensor or nested table of the target's shape."""
    if not isinstance(value, Formula):
        value = np.asarray(value) if hasattr(value, "__array__") else as_array(value, target.dtype)
    if value.shape not in (target.shape, ()):
        raise ValueError(f"cannot assign shape {value.shape} to shape {target.shape}")
    if not target.flags.writeable:
        raise ValueError("cannot assign to a tensor over read-only memory")
    if isinstance(value, Formula):
        _require_float32(target)
        postfix.evaluate(target, value._steps)
    else:
        target[...] = value
