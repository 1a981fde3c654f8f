"""The nodes that have no inputs: data, parameters and rows of tables."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Dim, Op, Result
from singa_py.graph.parameter import FrozenUse, Parameter
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.random.philox import step_as_float
from singa_py.kernels.runtime.program import Program


@dataclass
class Index:
    """A row number that a look-up reads again at each evaluation."""

    value: int


class Input(Op):
    """An array (batch, *shape), held by reference: a plan's caller refills it between runs."""

    name = "input"
    is_data = True

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(self.array.shape[1:], len(self.array))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.array)


class RaggedInput(Input):
    """An array (capacity, 1, *rest) of tokens."""

    def __init__(self, array: np.ndarray, lengths: Lengths) -> None:
        self.array, self.lengths = array, lengths

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim.ragged(self.lengths, self.array.shape[2:])


class Constant(Input):
    """An array that the graph owns, and that never changes."""

    is_data = False

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.merge_key = array, array.shape

    def merged(self, ops: Sequence[Self]) -> Op:
        return Constant(np.concatenate([op.array for op in ops]))


class StepNumber(Op):
    """The first whole number of an array, which a plan's caller sets before each run."""

    name = "step"
    is_differentiable = False

    def __init__(self, counter: np.ndarray) -> None:
        self._counter = counter

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((1,))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        value = program.buffer(1, 1)
        step_as_float(program, value, self._counter)
        return Result(value)


class Learned(Op):
    """A leaf whose value comes from a parameter, and whose gradient goes back to it."""

    is_learned = True

    def __init__(self, parameter: Parameter, is_const: bool) -> None:
        is_const = is_const or parameter._const
        self.is_differentiable = not is_const
        self.parameter: Parameter = (
            parameter.original if isinstance(parameter, FrozenUse) else parameter
        )
        self.name = f"const_{self.name}" if is_const else self.name

    @abstractmethod
    def rows_read(self) -> np.ndarray: ...

    def deposit(self, program: Program, gradient: np.ndarray, result: Result) -> None:
        self.parameter._add_row_gradients(program, touched_rows(program, gradient, result))


class Whole(Learned):
    name = "parameters"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if self.parameter._sparse and self.is_differentiable:
            raise ValueError("a sparse table can only be looked up: to use it whole, make it dense")
        return Dim(self.parameter._shape)

    def rows_read(self) -> np.ndarray:
        return np.arange(self.parameter._shape[0])

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        if not self.parameter._sparse and not (stored := self.parameter._stored).flags.writeable:
            return Result(stored[None])  # a frozen weight cannot change, and needs no copy
        value = program.buffer(1, *self.parameter._shape)
        if self.parameter._sparse:
            self.parameter._take(program, value, self.rows_read())
        else:
            copy(program, value, self.parameter.value)
        return Result(value)

    def deposit(self, program: Program, gradient: np.ndarray, result: Result) -> None:
        self.parameter._add_gradient(program, gradient[0])


class Lookup(Learned):
    name = "lookup"

    def __init__(
        self, table: Parameter, is_const: bool, index: int | Index | Sequence[int]
    ) -> None:
        super().__init__(table, is_const)
        self._index = index
        self._batch = len(self._numbers())
        if isinstance(index, (int, np.integer, Index)):
            self.merge_key = (table, is_const)

    def merged(self, ops: Sequence[Self]) -> Op:
        numbers = [op._numbers()[0] for op in ops]
        return Lookup(self.parameter, not self.is_differentiable, numbers)

    def _numbers(self) -> Sequence[int]:
        index = self._index.value if isinstance(self._index, Index) else self._index
        return [index] if isinstance(index, int | np.integer) else index

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(self.parameter._shape[1:] or (1,), max(1, self._batch))

    def rows_read(self) -> np.ndarray:
        return np.array(self._numbers(), np.int64)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        numbers, rows = [operator.index(n) for n in self._numbers()], self.parameter._shape[0]
        if len(numbers) != self._batch:
            raise ValueError(f"{self.name} had {self._batch} indices and now has {len(numbers)}")
        if not numbers:
            raise ValueError(f"{self.name} needs at least one index")
        for number in (min(numbers), max(numbers)):
            if not 0 <= number < rows:
                raise IndexError(f"{self.name} of row {number} in a table of {rows} rows")
        ids, value = np.array(numbers, np.int64), program.buffer(len(numbers), *self.dim(()).shape)
        self.parameter._take(program, value, ids)
        return Result(value, (ids,))


class Embedding(Learned):
    """The rows that `ids` name, in their shape: a look-up that a plan can repeat."""

    name = "embedding"

    def __init__(self, table: Parameter, is_const: bool, ids: Ids) -> None:
        super().__init__(table, is_const)
        ids.check(self.name, table._shape[0])
        self.ids, self.is_data = ids, ids.is_data
        self.merge_key = (table, is_const, ids.array.shape)

    def merged(self, ops: Sequence[Self]) -> Op:
        ids = Ids.joined([op.ids for op in ops])
        return Embedding(self.parameter, not self.is_differentiable, ids)

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape, batch = self.ids.dim
        return Dim((*shape, *self.parameter._shape[1:]) or (1,), batch)

    def rows_read(self) -> np.ndarray:
        ids = self.ids
        return ids.array if ids.lengths is None else ids.array[: ids.lengths.tokens]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        value = self.new_value(program, inputs)
        if self.ids.lengths is not None:
            program = self.ids.lengths.program(program)
        self.parameter._take(program, value, self.ids.array)
        return Result(value, (self.ids.array.reshape(-1),))


def touched_rows(program: Program, gradient: np.ndarray, result: Result) -> Rows:
    """A look-up's gradient, paired with the ids of the rows that it read."""
    (ids,) = result.saved
    return Rows(ids, row_major(program, gradient).reshape(len(ids), -1))
