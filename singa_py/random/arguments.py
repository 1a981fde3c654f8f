"""Argument checks. Each returns the value converted to the type that the draws use."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Shape: TypeAlias = int | Sequence[int]

LARGEST_INT = 2**63 - 1


def whole(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, int | np.integer) or not least <= int(value) <= most:
        raise ValueError(f"{name} is a whole number from {least} to {most}, not {value!r}")
    return int(value)


def wholes(name: str, values: ArrayLike, most: int) -> np.ndarray:
    """A whole number from 0 to `most`, or an array of them."""
    array = np.asarray(values)
    if array.size and not (array.dtype.kind in "iu" and 0 <= array.min() <= array.max() <= most):
        raise ValueError(f"{name} takes whole numbers from 0 to {most}, not {values!r}")
    return array.astype(np.int64)


def real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ValueError(f"{name} is a number, not {value!r}")
    return float(value)


def finite(name: str, value: object, dtype: np.dtype) -> float:
    number = real(name, value)
    if abs(number) > float(np.finfo(dtype).max):
        raise ValueError(f"{name} is {number}, which is not a finite {dtype}")
    return number


def sizes(shape: Shape) -> tuple[int, ...]:
    listed = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(whole("each size of a shape", size, 0, LARGEST_INT) for size in listed)


def float_dtype(dtype: DTypeLike) -> np.dtype:
    for known in (np.float16, np.float32, np.float64):
        # Comparing, unlike converting, takes a name that NumPy does not know.
        if dtype is not None and np.dtype(known) == dtype:
            return np.dtype(known)
    raise ValueError(f"dtype is float16, float32 or float64, not {dtype!r}")
