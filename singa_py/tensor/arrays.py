"""Checks that turn what a caller gives into a shape, a dtype or a NumPy array."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Sizes = int | Sequence[int]

NUMERIC = frozenset(np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efd")


def as_shape(*sizes: Any) -> tuple[int, ...]:
    """Sizes given separately or in one list."""
    is_one_list = len(sizes) == 1 and np.ndim(sizes[0]) == 1
    shape = tuple(operator.index(size) for size in (sizes[0] if is_one_list else sizes))
    if min(shape, default=0) < 0:
        raise ValueError(f"sizes cannot be negative, as in {shape}")
    return shape


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    chosen = np.dtype(np.float32 if dtype is None else dtype)
    if chosen not in NUMERIC:
        raise TypeError(f"a tensor holds float16, float32, float64, integers or bool, not {chosen}")
    return chosen


def as_array(data: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """An array or tensor itself, unless `dtype` differs; a copy of a number or a nested table."""
    if not hasattr(data, "__array__"):
        return _from_nested(data, as_dtype(dtype))
    array = np.asarray(data, None if dtype is None else as_dtype(dtype))
    if array.dtype not in NUMERIC and not (array.dtype.kind == "U" and array.ndim == 0):
        as_dtype(array.dtype)
    if not array.flags.aligned or min(array.strides, default=0) < 0:
        raise ValueError(
            f"a tensor cannot share an array that is unaligned or has a negative stride "
            f"(its byte strides are {array.strides}); pass a copy"
        )
    return array


def as_target(out: Any) -> np.ndarray:
    """The memory of an `out` argument."""
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out is a tensor or an array, not {type(out).__name__}")
    return as_array(out)


def _as_lists(data: Any) -> Any:
    if isinstance(data, Mapping):
        if any(position not in data for position in range(len(data))):
            raise ValueError(f"a table of {len(data)} values needs the keys 0 to {len(data) - 1}")
        data = [data[position] for position in range(len(data))]
    return [_as_lists(item) for item in data] if isinstance(data, list | tuple) else data


def _from_nested(data: Any, dtype: np.dtype) -> np.ndarray:
    data = _as_lists(data)
    try:
        # Asked for floats at once, NumPy would read None as NaN and parse strings.
        if np.array(data).dtype not in NUMERIC:
            raise TypeError("a tensor is made of numbers, each of at most 64 bits")
        return np.array(data, dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"the data is ragged or does not fit {dtype}: {error}") from error
