"""Sparse tensors in coordinate form."""

import math
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from singa_py.tensor.arrays import Sizes, as_array, as_dtype, as_shape, as_target
from singa_py.tensor.strided import Tensor


class SparseTensor:
    """One array of `indices` for each axis, and `values`, in row-major order with no repeats.

    Arrays that are already in order are shared. Others are copied and sorted.
    """

    def __init__(
        self,
        indices: Any,
        values: Any,
        shape: Sizes,
        dimension: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.shape, self.values = as_shape(shape), as_array(values, dtype)
        if len(indices) != self.ndim or dimension not in (None, self.ndim):
            raise ValueError(
                f"shape {self.shape} has {self.ndim} axes, but there are {len(indices)} lists of "
                f"indices" + ("" if dimension is None else f" and dimension is {dimension}")
            )
        if self.values.ndim != 1:
            raise ValueError(f"the values are a flat list, not of shape {self.values.shape}")
        self.indices = tuple(
            _checked(positions, size, self.n_element)
            for positions, size in zip(indices, self.shape, strict=True)
        )
        order, is_repeat = _row_major(self.indices, self.n_element)
        if is_repeat.any():
            place = tuple(int(axis[order[is_repeat][0]]) for axis in self.indices)
            raise ValueError(f"position {place} is given twice")
        if (order[1:] < order[:-1]).any():
            self.indices = tuple(axis[order] for axis in self.indices)
            self.values = self.values[order]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def n_element(self) -> int:
        """The number of stored entries."""
        return len(self.values)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.coo_array`."""
        from scipy.sparse import coo_array

        return coo_array((self.values, self.indices), shape=self.shape, copy=True)

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, n_element={self.n_element}, dtype={self.dtype})"


def _checked(positions: Any, size: int, count: int) -> np.ndarray:
    array = np.asarray(positions)
    if array.shape != (count,):
        raise ValueError(f"{count} values need {count} indices on each axis, not {array.shape}")
    if count == 0:
        return array.astype(np.int64, copy=False)
    if array.dtype.kind not in "iu":
        raise TypeError(f"indices are integers, not {array.dtype}")
    if array.min() < 0 or array.max() >= size:
        raise IndexError(f"indices from {array.min()} to {array.max()} on an axis of {size}")
    return array


def _row_major(indices: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of the entries, and which of them, in that order, repeat the one before."""
    order = np.lexsort(indices[::-1]) if indices else np.arange(count)
    is_repeat = np.arange(count) > 0
    for axis in indices:
        is_repeat[1:] &= axis[order[1:]] == axis[order[:-1]]
    return order, is_repeat


def _reserved(shape: Sizes, n_element: int = 1, *, dtype: DTypeLike | None = None) -> SparseTensor:
    shape = as_shape(shape)
    if not 0 <= operator.index(n_element) <= math.prod(shape):
        raise ValueError(f"shape {shape} has no room for {n_element} entries")
    rest, indices = np.arange(n_element), []
    for size in reversed(shape):
        rest, positions = np.divmod(rest, size)
        indices.append(positions)
    return SparseTensor(indices[::-1], np.zeros(n_element, as_dtype(dtype)), shape)


def _non_zeros(dense: Any, *, dtype: DTypeLike | None = None) -> SparseTensor:
    array = as_array(dense, dtype)[None]  # NumPy cannot search rank 0
    places = np.nonzero(array)
    return SparseTensor(places[1:], array[places], array.shape[1:])


def sparse(*source: Any, **options: Any) -> SparseTensor:
    """A sparse tensor, from one of three sources. Each also takes `dtype`.

    | `sparse(indices, values, shape, dimension=len(shape))` | Those entries. |
    | `sparse(shape, n_element=1)` | Zeros at the first `n_element` positions. |
    | `sparse(dense)` | A copy of the non-zeros of a tensor or array. |
    """
    if "values" in options or (len(source) > 1 and not isinstance(source[1], Integral)):
        return SparseTensor(*source, **options)
    if "dense" in options or (source and hasattr(source[0], "__array__")):
        return _non_zeros(*source, **options)
    return _reserved(*source, **options)


def dense(s: SparseTensor | Tensor, out: Tensor | None = None) -> Tensor:
    """A dense copy of a sparse or dense tensor: a new one, or `out` with every cell written."""
    if out is not None and as_target(out).shape != s.shape:
        raise ValueError(f"dense cannot put shape {s.shape} into shape {out.shape}")
    if not isinstance(s, SparseTensor):
        if out is None:
            return Tensor(s.copy())
        out[...] = s
        return out
    # The arrays are shared, so their owner may have changed them, and they may lie inside `out`.
    s = SparseTensor(s.indices, s.values.copy(), s.shape)
    out = Tensor(s.shape, dtype=s.dtype) if out is None else out
    target = as_target(out)[None]
    target.fill(0)
    target[np.zeros(s.n_element, np.int64), *s.indices] = s.values
    return out


def from_scipy(matrix: Any) -> SparseTensor:
    """A copy of a SciPy sparse array or matrix. Repeated entries add, in their stored order."""
    entries = matrix.tocoo()
    order, is_repeat = _row_major(entries.coords, entries.nnz)
    values = entries.data[order[~is_repeat]]
    np.add.at(values, np.cumsum(~is_repeat)[is_repeat] - 1, entries.data[order[is_repeat]])
    return SparseTensor([axis[order[~is_repeat]] for axis in entries.coords], values, entries.shape)
