"""A sparse table of which a worker holds only the rows that its batch needs."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.op import Shape
from singa_py.graph.parameter import Parameter
from singa_py.kernels.indexing.row_index import RowIndex
from singa_py.kernels.indexing.rows import take_rows
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.packed import PackedProgram, PackedRows
from singa_py.kernels.runtime.program import Program


class RowsMissing(Exception):
    """A look-up needs rows that are absent. `ids` lists them for each table, sorted and unique."""

    def __init__(self, ids: list[np.ndarray]) -> None:
        super().__init__(f"{sum(map(len, ids))} row(s) of sparse tables are not held")
        self.ids = ids


class PartialTable(Parameter):
    """Table `number` of a model's `tables`. Look-ups and gradients use the full table's ids."""

    def __init__(self, shape: Shape, number: int, tables: int) -> None:
        super().__init__(0.0, sparse=True)
        self._value = np.broadcast_to(np.float32(0), shape)  # for its shape alone
        self._number, self._tables = number, tables
        self.rows = Rows.none(self._value[0].size)
        self._index: RowIndex | None = None

    def hold(self, rows: Rows) -> None:
        """Replace the rows. The values are kept by reference, and read at each look-up."""
        if rows.values.shape != (len(rows.ids), self._value[0].size):
            raise ValueError(f"{len(rows.ids)} rows of {self._shape} are not {rows.values.shape}")
        self.rows, self._index = rows, None

    @property
    def value(self) -> np.ndarray:
        """The full table. Raises RowsMissing unless every row is present."""
        self._reads += 1
        if len(self.rows.ids) < self._shape[0]:
            raise self._missing(np.setdiff1d(np.arange(self._shape[0]), self.rows.ids))
        return self.rows.values.reshape(self._shape)

    @value.setter
    def value(self, values: ArrayLike) -> None:
        raise ValueError("a model cannot assign to a sparse table")

    def _take(self, program: Program, out: np.ndarray, ids: np.ndarray) -> None:
        self._reads += 1
        # A plan outlives the current rows, so none of its calls may point at them.
        packed = program.rows if isinstance(program, PackedProgram) else None
        program.pause(functools.partial(self._take_now, out, ids, packed))

    def _take_now(self, out: np.ndarray, ids: np.ndarray, packed: PackedRows | None) -> None:
        if packed is not None:
            out, ids = out[: packed.tokens], ids[: packed.tokens]
        self._index = self._index or RowIndex(self.rows.ids)
        places, program = self._index.places(ids), devices.program_on(out)
        if places.min() < 0:
            raise self._missing(np.unique(ids[places < 0]))
        take_rows(program, out, self.rows.values, places)
        program.run()

    def _missing(self, ids: np.ndarray) -> RowsMissing:
        return RowsMissing([ids if i == self._number else ids[:0] for i in range(self._tables)])
