"""The part of fused steps that adds up, averages and applies the gradients of sparse tables.

How many rows a step touches is known only as it runs. So the buffers have room for every id of a
batch, and the calls read their counts from memory.
"""

import numpy as np

from singa_py.kernels.indexing.sparse import RowSums, find_blocks, mark_rows
from singa_py.kernels.nn.update import divide_and_square
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime.counted import CountedProgram
from singa_py.kernels.runtime.program import Program, ceil_div
from singa_py.server.shard.store import Store
from singa_py.step.partition import block_rows


class FusedTable:
    def __init__(self, store: Store, number: int, sums: RowSums, steps: int) -> None:
        """The store must hold all of table `number`. `sums` is its gradient in the plan."""
        self._store, self._number, self._sums = store, number, sums
        self._rows, self._count = sums.buffers()
        self._capacity, self._columns = self._rows.values.shape
        table_rows = len(store.change_marks(number)[0])
        blocks = min(self._capacity, ceil_div(table_rows, block_rows(self._columns)))
        self._edges = np.zeros(blocks + 1, np.int64)
        self._touched_blocks = np.zeros((steps, 1), np.int64)
        self.squares = np.empty((steps, blocks))
        """Each step's touched blocks, and then zeros."""

    def touched_squares(self, step: int) -> np.ndarray:
        return self.squares[step, : self._touched_blocks[step, 0]]

    def append_average(self, program: Program, step: int, divisor: float) -> None:
        squares, touched = self.squares[step], self._touched_blocks[step]
        self._sums.append_total(program, self._rows.values)
        sizes = block_rows(self._columns), self._columns
        find_blocks(program, self._edges, touched, self._rows.ids, self._count, *sizes)
        copy(program, squares.view(np.float32), 0.0)
        self._edges[-1] = self._rows.values.size  # as if every id were distinct, for the checks
        counted = CountedProgram(program, touched, len(squares))
        divide_and_square(counted, squares, self._rows.values, self._edges, divisor)

    def append_update(self, program: Program, numbers: np.ndarray) -> None:
        """`numbers` is as for `OptimizerStep.append_update`."""
        counted = CountedProgram(program, self._count, self._capacity)
        self._store.optimizer.append_row_update(counted, self._number, self._rows, numbers)
        for marks in self._store.change_marks(self._number):
            mark_rows(counted, marks, self._rows.ids)
