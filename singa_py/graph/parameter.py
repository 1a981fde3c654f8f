"""What is learned, and outlives any graph."""

import numpy as np
from numpy.typing import ArrayLike

from singa_py.kernels import elementwise
from singa_py.kernels.copies import copy
from singa_py.kernels.program import Program


class Parameter:
    """A float32 array and the gradient that `backward` has added up for it.

    A table for look-ups is a parameter whose first axis numbers its rows.
    """

    def __init__(self, value: ArrayLike) -> None:
        self._value = np.array(value, np.float32, order="C", ndmin=1)
        if self._value.size == 0:
            raise ValueError(f"a parameter needs at least one element, not {self._value.shape}")
        self._gradient: np.ndarray | None = None

    @classmethod
    def _over(cls, memory: np.ndarray) -> "Parameter":
        """A parameter that lives in `memory` instead of in a copy."""
        parameter = cls(0.0)
        parameter._value = memory
        return parameter

    @property
    def value(self) -> np.ndarray:
        """The live array. Assigning to it copies values of the same shape in."""
        return self._value

    @value.setter
    def value(self, values: ArrayLike) -> None:
        if np.shape(values) != self._value.shape:
            raise ValueError(f"a parameter of shape {self._value.shape} got {np.shape(values)}")
        self._value[...] = values

    @property
    def gradient(self) -> np.ndarray:
        return np.zeros_like(self._value) if self._gradient is None else self._gradient

    def zero_gradient(self) -> None:
        self._gradient = None

    def _add_gradient(self, program: Program, gradient: np.ndarray) -> None:
        # The first is copied, not added to zeros, which would lose the sign of a -0.
        if self._gradient is None:
            self._gradient = np.empty_like(self._value)
            copy(program, self._gradient, gradient)
        else:
            elementwise.add.into(program, self._gradient, self._gradient, gradient)

    def _row_gradients(self) -> np.ndarray:
        self._gradient = self.gradient
        return self._gradient
