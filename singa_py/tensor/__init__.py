"""Strided and sparse tensors, tables of them, and resizable containers."""

from singa_py.tensor.container import TensorContainer
from singa_py.tensor.formula import Formula
from singa_py.tensor.strided import Tensor
from singa_py.tensor.table import SelectTensor, Table

__all__ = ["Formula", "SelectTensor", "Table", "Tensor", "TensorContainer"]
