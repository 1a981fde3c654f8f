"""Ops whose operands are all constants, such as masks and position tables, are run at import."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from singa_py.pytorch.importer.values.tensors import LazyTensor

_EXACT = ("add", "sub", "rsub", "mul", "div")
"""IEEE 754 fixes the results of these, and PyTorch first rounds their numbers to float32."""


def is_constant(x: Any) -> bool:
    """Whether `x` is known now, and has no batch."""
    is_plain = isinstance(x, LazyTensor) and x.batch_axis is None and x.divisor is None
    return is_plain and x.source.array is not None


def values_of(x: LazyTensor) -> np.ndarray:
    """A constant's elements, in their own type."""
    array = x.source.array
    assert array is not None and x.batch_axis is None
    sizes, strides = [f.size for f in x.factors], [f.stride * array.itemsize for f in x.factors]
    return np.lib.stride_tricks.as_strided(array, sizes, strides, writeable=False).reshape(x.shape)


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def fold(op: Any, args: Any, kwargs: Any, gives_floats: bool) -> Any:
    """Run an op on real tensors. The caller rounds the result to the type that it should have.

    PyTorch's float32 exp, sin and sums differ from CPU to CPU in their last bit. In float64 those
    differences lie 29 bits further down, and rounding removes them.
    """
    if not gives_floats or (op.overloadpacket.__name__ in _EXACT and "alpha" not in kwargs):
        return op(*args, **kwargs)

    def widened(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float64 if x == torch.float32 else x
        return x.double() if x.dtype == torch.float32 else x

    args, kwargs = tree_map_only((torch.Tensor, torch.dtype), widened, (args, kwargs))
    with _float64_by_default():
        return op(*args, **kwargs)
