"""Calls whose number of items is known only when they run, as an earlier call writes it."""

import numpy as np

from singa_py.kernels.lang import Ints
from singa_py.kernels.runtime.atomics import APART
from singa_py.kernels.runtime.compiler import Argument, Kernel
from singa_py.kernels.runtime.program import Program, ceil_div
from singa_py.kernels.runtime.threads import ROW_HEADER, TASKS, invoke


@Kernel
def _call(task: int, rows: Ints, row_step: int, count: Ints, items_per_count: int) -> None:
    row, items = rows + task * row_step, max(0, count[0]) * items_per_count
    share = (max(1, count[0]) + row[TASKS] - 1) // row[TASKS] * items_per_count
    if task * share < items:
        row[ROW_HEADER], row[ROW_HEADER + 1] = share, items
        invoke(row, task)


class CountedProgram(Program):
    """Passes calls on to `plain`. They are made for `capacity`, and run for the first `count[0]`.

    Their kernels' first two arguments must be `share` and the number of items, which is a multiple
    of `capacity`.
    """

    uses_templates = False

    def __init__(self, plain: Program, count: np.ndarray, capacity: int) -> None:
        super().__init__()
        self._plain, self._count, self._capacity = plain, count, capacity

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        words = kernel.pack(arguments)
        if kernel._body.__code__.co_varnames[1] != "share" or words[1] % self._capacity:
            raise ValueError(f"{kernel.name} cannot take a count that is written at run time")
        # Each task rewrites a copy of the call, in cache lines of its own.
        length = ROW_HEADER + len(words)
        rows = np.zeros((tasks, ceil_div(length, APART) * APART + APART), np.int64)
        rows[:, :length] = kernel.address, tasks, length, *words
        self._plain.call(_call, tasks, rows, rows.shape[1], self._count, words[1] // self._capacity)
        for array in arguments:
            if isinstance(array, np.ndarray):
                self._plain.keep(array)
