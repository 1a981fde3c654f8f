"""A learned tensor, which outlives any graph."""

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.op import Shape
from singa_py.halves import is_half, widened
from singa_py.kernels.indexing.rows import add_rows, take_rows
from singa_py.kernels.indexing.sparse import Rows, sum_rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.widening import widen_rows
from singa_py.kernels.runtime.packed import unpacked
from singa_py.kernels.runtime.program import Program


class Parameter:
    """A float32 array and the gradient that `backward` has added up for it.

    A table for look-ups is a parameter whose first axis numbers its rows. A `sparse` one keeps
    the gradient of the touched rows alone, and can only be looked up.
    """

    def __init__(self, value: ArrayLike, sparse: bool = False) -> None:
        self._sparse, self._const = sparse, False
        self._value = np.array(value, np.float32, order="C", ndmin=1)
        if self._value.size == 0:
            raise ValueError(f"a parameter needs at least one element, not {self._value.shape}")
        self._gradient: np.ndarray | None = None
        self._touched: list[Rows] = []
        self._reads = 0  # a graph built without reading the value cannot depend on it

    @classmethod
    def _over(cls, memory: np.ndarray, sparse: bool = False, const: bool = False) -> "Parameter":
        """A parameter that uses `memory` itself instead of a copy.

        If it is `const`, that may be read-only, and may hold floats of 16 bits.
        """
        parameter = cls(0.0, sparse)
        parameter._value, parameter._const = memory, const
        return parameter

    @property
    def _shape(self) -> Shape:
        return self._value.shape

    @property
    def _stored(self) -> np.ndarray:
        self._reads += 1
        return self._value

    @property
    def value(self) -> np.ndarray:
        """The live array. Assigning to it copies values of the same shape in."""
        return widened(self._stored)

    @value.setter
    def value(self, values: ArrayLike) -> None:
        if np.shape(values) != self._value.shape:
            raise ValueError(f"a parameter of shape {self._value.shape} got {np.shape(values)}")
        self._value[...] = values

    @property
    def gradient(self) -> np.ndarray:
        """The sum of all gradients since `zero_gradient`, in the shape of `value`."""
        if self._gradient is not None:
            return self._gradient
        gradient = np.zeros(self._shape, np.float32)
        ids, rows = self._row_gradient()
        gradient.reshape(len(gradient), -1)[ids] = rows
        return gradient

    def zero_gradient(self) -> None:
        self._gradient, self._touched = None, []

    def _take(self, program: Program, out: np.ndarray, ids: np.ndarray) -> None:
        """out[i] = value[ids[i]]"""
        table = self._stored
        if not table.strides[0]:  # a broadcast row, which must not be expanded
            table, ids = table[:1], np.zeros_like(ids)
        take = widen_rows if is_half(table) else take_rows
        take(program, out, row_major(unpacked(program), table), ids)

    def _row_gradient(self) -> Rows:
        return sum_rows([Rows.none(self._value[0].size), *self._touched])

    def _add_gradient(self, program: Program, gradient: np.ndarray) -> None:
        # The first gradient is copied, because adding it to zeros would turn -0 into +0.
        if self._gradient is None:
            self._gradient = np.empty_like(self._value)
            copy(program, self._gradient, gradient)
        else:
            elementwise.add.into(program, self._gradient, self._gradient, gradient)

    def _add_row_gradients(self, program: Program, rows: Rows) -> None:
        if self._sparse:
            self._touched.append(rows)
        else:
            self._gradient = self.gradient
            add_rows(program, self._gradient[None], *rows, len(rows.ids))


class FrozenUse(Parameter):
    """Stands for a trained parameter in uses that must give it no gradient."""

    def __init__(self, original: Parameter) -> None:
        self.original, self._value = original, original._value
        self._sparse, self._const = original._sparse, True
        self.zero_gradient()

    @property
    def value(self) -> np.ndarray:
        return self.original.value

    @value.setter
    def value(self, values: ArrayLike) -> None:
        self.original.value = values
