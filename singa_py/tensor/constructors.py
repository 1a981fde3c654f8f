"""Ways to make a dense tensor. In this file `range` is ours, not Python's."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from singa_py.kernels.pointwise import doubles
from singa_py.kernels.random import philox
from singa_py.kernels.runtime.program import Program
from singa_py.tensor.arrays import Sizes, as_array, as_dtype, as_shape, as_target
from singa_py.tensor.context import Context
from singa_py.tensor.strided import Tensor, view_of


class _HasKey(Protocol):
    """A `singa_py.random.Stream`. That package imports this one, so it cannot be imported here."""

    @property
    def key(self) -> philox.Key: ...


def scalar(v: float | str, *, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of rank 0 that holds one number or string."""
    if np.ndim(v) != 0:
        raise ValueError(f"scalar takes one value, not shape {np.shape(v)}")
    value = np.array(v) if isinstance(v, str) and dtype is None else as_array(v, dtype)
    return Tensor(value.copy())


def zeros(
    *sizes: Sizes, dtype: DTypeLike | None = None, ctx: Context | str | None = None
) -> Tensor:
    """Contiguous zeros. The sizes come separately or in one list."""
    return Tensor(as_shape(*sizes), dtype=dtype, ctx=ctx)


def ones(*sizes: Sizes, dtype: DTypeLike | None = None, ctx: Context | str | None = None) -> Tensor:
    """Contiguous ones. The sizes come separately or in one list."""
    return Tensor(np.ones(as_shape(*sizes), as_dtype(dtype)), ctx=ctx)


def _flat(data: Any, dtype: DTypeLike | None) -> np.ndarray:
    array = as_array(data, dtype)
    if array.ndim != 1 or not array.flags.c_contiguous:
        raise ValueError(f"storage is flat and contiguous, not {array.shape} by {array.strides}")
    return array


def from_data(data: Any, shape: Sizes, *, dtype: DTypeLike | None = None) -> Tensor:
    """Flat data in a shape; an array is shared. A single value fills any shape, with strides 0."""
    storage, shape = _flat(data, dtype), as_shape(shape)
    if storage.size == math.prod(shape):
        return from_storage(storage, 0, shape)
    if storage.size == 1:
        return from_storage(storage, 0, shape, (0,) * len(shape))
    raise ValueError(f"{storage.size} values cannot fill shape {shape}")


def from_storage(
    storage: Any,
    offset: int = 0,
    size: Sizes | None = None,
    stride: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A view of a flat array. Strides count elements, and may overlap or be 0.

    No `size` means the rest of the storage, and no `stride` means contiguous.
    """
    storage, offset = _flat(storage, dtype), operator.index(offset)
    if not 0 <= offset <= storage.size:
        raise ValueError(f"offset {offset} is outside a storage of {storage.size}")
    shape = as_shape(storage.size - offset if size is None else size)
    if stride is None:
        stride = [math.prod(shape[axis + 1 :]) for axis, _ in enumerate(shape)]
    steps = [operator.index(step) for step in stride]
    if len(steps) != len(shape) or not all(0 <= step * storage.itemsize < 2**63 for step in steps):
        raise ValueError(f"size {shape} needs one stride of 0 or more for each axis, not {steps}")
    last = offset + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    if 0 not in shape and last >= storage.size:
        raise ValueError(
            f"size {shape} by {steps} from offset {offset} overruns a storage of {storage.size}"
        )
    array = as_strided(storage[offset:], shape, [step * storage.itemsize for step in steps])
    return view_of(storage, array)


def from_dlpack(source: Any) -> Tensor:
    """A tensor over the CPU memory of another library's array."""
    return Tensor(np.from_dlpack(source))


def range(xmin: float, xmax: float, step: int = 1, *, dtype: DTypeLike | None = None) -> Tensor:
    """`xmin + i * step`, up to and including `xmax`. `step` is a positive whole number."""
    if not (step >= 1 and step % 1 == 0):
        raise ValueError(f"range needs a positive whole step, not {step}")
    if not (math.isfinite(xmin) and math.isfinite(xmax) and xmin <= xmax):
        raise ValueError(f"range needs finite bounds with xmin <= xmax, not {xmin} and {xmax}")
    values = np.arange(math.floor((xmax - xmin) / step + 1)) * int(step) + xmin
    return Tensor(_fitted(values, dtype))


def _fitted(values: np.ndarray, dtype: DTypeLike | None) -> np.ndarray:
    """`values` converted to `dtype`. Raises ValueError if they would overflow it."""
    as_array([values.min().item(), values.max().item()], dtype)
    return values.astype(as_dtype(dtype), copy=False)


def randperm(n: int, seed: int | _HasKey = 0, *, dtype: DTypeLike = np.int64) -> Tensor:
    """A uniform shuffle of 0 to n - 1, decided by `n` and `seed`, a number or a `Stream`.

    There is no hidden state, so every call with the default seed gives the same order.
    """
    if operator.index(n) < 1:
        raise ValueError(f"randperm needs n >= 1, not {n}")
    if hasattr(seed, "key"):
        key = seed.key
    elif 0 <= (number := operator.index(seed)) < 2**64:
        key = (number & 0xFFFFFFFF, number >> 32)
    else:
        raise ValueError(f"a seed is a whole number from 0 to 2**64 - 1, not {seed}")
    order, program = np.empty(n, np.int64), Program()
    philox.shuffle(program, order, n, key, 0, 0)
    program.run()
    return Tensor(_fitted(order, dtype))


def gaussian1d(
    size: int = 3,
    sigma: float = 0.25,
    amplitude: float = 1,
    normalize: bool = False,
    mean: float = 0.5,
    out: Tensor | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`amplitude * exp(-0.5 * ((i + 0.5 - mean * n) / (sigma * n)) ** 2)` for i below n = `size`.

    `normalize` divides by the sum. A given `out` replaces `size` and `dtype`, and is returned.
    """
    out = zeros(size, dtype=dtype) if out is None else out
    target = as_target(out)
    if target.ndim != 1 or target.size == 0:
        raise ValueError(f"gaussian1d fills a non-empty vector, not shape {target.shape}")
    if not sigma > 0:
        raise ValueError(f"gaussian1d needs sigma > 0, not {sigma}")
    n = target.size
    distance = (np.arange(n) + 0.5 - float(mean) * n) / (float(sigma) * n)
    values = amplitude * doubles.exp(-0.5 * (distance * distance))
    if normalize:
        total = math.fsum(values)  # rounded once, so the order of terms does not matter
        if total == 0:
            raise ValueError("gaussian1d cannot normalize values that are all 0")
        values /= total
    target[...] = values
    return out


def expand(t: Any, *sizes: Sizes) -> Tensor:
    """A view of `t` in which axes of size 1 have the given sizes, with stride 0."""
    t = t if isinstance(t, Tensor) else Tensor(as_array(t))
    old, shape = t.shape, as_shape(*sizes)
    if len(shape) != len(old) or any(n not in (1, new) for n, new in zip(old, shape, strict=True)):
        raise ValueError(f"cannot expand shape {t.shape} to {shape}: only axes of size 1 grow")
    stride = [0 if n == 1 else step for n, step in zip(old, t.strides, strict=True)]
    return from_storage(t.storage, t.offset, shape, stride)


def expand_as(t: Any, template: Any) -> Tensor:
    """`expand` to the shape of `template`."""
    return expand(t, np.shape(template))


def repeat_tensor(t: Any, *sizes: Sizes) -> Tensor:
    """A contiguous copy, tiled `sizes` times along each axis. Extra sizes add leading axes."""
    array, counts = as_array(t), as_shape(*sizes)
    if len(counts) < array.ndim or 0 in counts:
        raise ValueError(f"cannot repeat {array.shape} by {counts}: each axis needs a count over 0")
    return Tensor(np.asarray(np.tile(array, counts), order="C"))
