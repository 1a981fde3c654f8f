"""The dense tensor: a NumPy view that remembers the storage it was cut from."""

import math
import operator
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from singa_py.kernels.pointwise import postfix
from singa_py.tensor.arrays import as_array, as_dtype, as_shape
from singa_py.tensor.context import Context, as_context, context_of, moved
from singa_py.tensor.formula import Operand, assign, combine


class Tensor(Operand):
    """`t[i, j]` is `storage[offset + i * strides[0] + j * strides[1]]`.

    | `Tensor()` | Empty: rank 0 and no elements. |
    | `Tensor(2, 3)`, `Tensor((2, 3))` | Zeros. |
    | `Tensor([[1, 2], [3, 4]])` | A copy of nested lists or tables. |
    | `Tensor(array)`, `Tensor(tensor)` | The same memory, unless `dtype` asks for another type. |
    | `Tensor(formula)` | Its value. |

    New memory is float32 unless `dtype` says otherwise. `np.asarray(t)` shares the memory.
    With `ctx`, values that lie elsewhere are copied there.
    """

    def __init__(
        self, *source: Any, dtype: DTypeLike | None = None, ctx: Context | str | None = None
    ) -> None:
        self._array: np.ndarray
        self._storage: np.ndarray | None = None
        self._is_empty = False
        match source:
            case ():
                self._array, self._is_empty = np.zeros(0, as_dtype(dtype)), True
            case (Tensor() as other,):
                self._array, self._is_empty = as_array(other, dtype), other._is_empty
                if self._array is other._array:
                    self._storage = other.storage
            case (data,) if not _is_sizes(data):
                self._array = as_array(data, dtype)
            case _:
                self._array = np.zeros(as_shape(*source), as_dtype(dtype))
        if ctx is not None and (array := moved(self._array, as_context(ctx))) is not self._array:
            self._array, self._storage = array, None

    @property
    def ctx(self) -> Context:
        """Where the memory lies."""
        return context_of(self._array)

    @property
    def dev_cpu(self) -> bool:
        """Whether the memory is the CPU's."""
        return self.ctx.device_type != "gpu"

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self._is_empty else self._array.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        return tuple(step // self._array.itemsize for step in self._array.strides[: self.ndim])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def subdim(self) -> int:
        """The rank of `t[i]`."""
        return self.ndim - 1

    @property
    def n_element(self) -> int:
        return self._array.size

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def is_scalar(self) -> bool:
        """Whether it has rank 0 and one element."""
        return self._array.ndim == 0

    @property
    def storage(self) -> np.ndarray:
        """The flat memory that views share. For a NumPy array, from its first to last element."""
        if self._storage is None:
            last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
            length = last + 1 if self.n_element else 0
            self._storage = as_strided(self._array, (length,), (self._array.itemsize,))
        return self._storage

    @property
    def offset(self) -> int:
        """Where the first element lies in `storage`; 0 if there is none."""
        distance = self._array.ctypes.data - self.storage.ctypes.data
        return distance // self._array.itemsize if self.n_element else 0

    @property
    def T(self) -> "Tensor":
        """The transpose of a matrix, as a view."""
        if self.ndim != 2:
            raise ValueError(f"only a matrix has a transpose, not shape {self.shape}")
        return view_of(self.storage, self._array.T)

    def slice(self, begin: int, end: int) -> "Tensor":
        """A view of `[begin, end)` along the first axis."""
        if not 0 <= operator.index(begin) <= operator.index(end) <= len(self):
            raise IndexError(f"slice [{begin}, {end}) is outside an axis of {len(self)}")
        return view_of(self.storage, self._array[begin:end])

    def flat_to_2d(self) -> "Tensor":
        """A view of shape (product of the leading axes, last axis)."""
        *leading, columns = self._array.shape or (1,)
        matrix = self._array.reshape(math.prod(leading), columns)
        if matrix.size and not np.may_share_memory(matrix, self._array):
            raise ValueError(f"the rows of {self.shape} by {self.strides} are not evenly spaced")
        return view_of(self.storage, matrix)

    def copy(self) -> "Tensor":
        """A contiguous tensor with memory of its own, in the same context."""
        if self._is_empty:
            return Tensor(dtype=self.dtype)
        return Tensor(self._array.copy(), ctx=self.ctx)

    def item(self) -> Any:
        """The only element, as a Python number or string."""
        return self._array.item()

    def tolist(self) -> Any:
        """The elements as nested lists."""
        return self._array.tolist()

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        return bool(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """A view; a Python number if every axis is given a position."""
        part = self._part(index)
        if part.ndim == 0 and index is not ...:
            return part.item()
        return view_of(self.storage, part)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.dtype.kind == "U":
            raise TypeError("a string scalar cannot be changed")
        assign(self._part(index), value)

    def _part(self, index: Any) -> np.ndarray:
        places = index if isinstance(index, tuple) else (index,)
        for place in places:
            if isinstance(place, bool) or not (place is ... or isinstance(place, Integral | slice)):
                raise TypeError(f"an index is a position, a slice or ..., not {place!r}")
        # With an ellipsis, NumPy gives a view even of a single element.
        return as_array(self._array[places if ... in places else (*places, ...)])

    def _update(self, operation: int, other: Any) -> Self:
        assign(self._array, combine(operation, self, other))
        return self

    def __iadd__(self, other: Any) -> Self:  # type: ignore[override]
        return self._update(postfix.ADD, other)

    def __isub__(self, other: Any) -> Self:  # type: ignore[override]
        return self._update(postfix.SUBTRACT, other)

    def __imul__(self, other: Any) -> Self:  # type: ignore[override]
        return self._update(postfix.MULTIPLY, other)

    def __itruediv__(self, other: Any) -> Self:  # type: ignore[override]
        return self._update(postfix.DIVIDE, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        name = type(self).__name__
        values = np.array2string(self._array, separator=", ", prefix=f"{name}(")
        return f"{name}({values}, dtype={self.dtype})"


def _is_sizes(data: Any) -> bool:
    sizes = data if isinstance(data, tuple) else (data,)
    return all(isinstance(size, Integral) for size in sizes)


def view_of(storage: np.ndarray, array: np.ndarray) -> Tensor:
    """A tensor over `array`, which lies within the flat `storage`."""
    tensor = Tensor(array)
    tensor._storage = storage
    return tensor
