"""Strided and sparse tensors, tables of them, and resizable containers."""

from singa_py.tensor.constructors import (
    expand,
    expand_as,
    from_data,
    from_dlpack,
    from_storage,
    gaussian1d,
    ones,
    randperm,
    range,
    repeat_tensor,
    scalar,
    zeros,
)
from singa_py.tensor.container import TensorContainer
from singa_py.tensor.coordinates import SparseTensor, dense, from_scipy, sparse
from singa_py.tensor.files import load, save
from singa_py.tensor.formula import Formula
from singa_py.tensor.strided import Tensor
from singa_py.tensor.table import SelectTensor, Table
from singa_py.tensor.transformer import Transformer

__all__ = [
    "Formula",
    "SelectTensor",
    "SparseTensor",
    "Table",
    "Tensor",
    "TensorContainer",
    "Transformer",
    "dense",
    "expand",
    "expand_as",
    "from_data",
    "from_dlpack",
    "from_scipy",
    "from_storage",
    "gaussian1d",
    "load",
    "ones",
    "randperm",
    "range",
    "repeat_tensor",
    "save",
    "scalar",
    "sparse",
    "zeros",
]
