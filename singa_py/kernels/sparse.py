"""Gradients of a few rows of a table, which follow the tree row by row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.compiler import Kernel
from singa_py.kernels.program import Program, split
from singa_py.kernels.simd import Floats, Ints, load, store
from singa_py.kernels.strides import contiguous, require
from singa_py.kernels.target import WIDTH


class Rows(NamedTuple):
    """`values[i]` belongs to row `ids[i]`. Ids, not values, make a row touched."""

    ids: np.ndarray
    values: np.ndarray

    @classmethod
    def none(cls, columns: int) -> "Rows":
        return cls(np.empty(0, np.int64), np.empty((0, columns), np.float32))


@Kernel
def _add_runs(
    task: int, share: int, runs: int, edges: Ints, order: Ints, columns: int, x: Floats, out: Floats
) -> None:
    for run in range(task * share, min(runs, (task + 1) * share)):
        for j in range(0, columns, WIDTH):
            total = load(x + (order[edges[run]] * columns + j), columns - j)
            for place in range(edges[run] + 1, edges[run + 1]):
                total = total + load(x + (order[place] * columns + j), columns - j)
            store(out + (run * columns + j), total, columns - j)


def _add_repeats(rows: Rows) -> Rows:
    """Each id once and in ascending order. Its repeats are added in the order that they came."""
    require(contiguous(rows.values) and len(rows.ids) == len(rows.values), "add_repeats", *rows)
    order = np.argsort(rows.ids, kind="stable")
    ids, columns = rows.ids[order], rows.values.shape[1]
    edges = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1], [True]]))
    out, program = np.empty((len(edges) - 1, columns), np.float32), Program()
    tasks, share = split(len(out), columns)
    program.call(_add_runs, tasks, share, len(out), edges, order, columns, rows.values, out)
    program.run()
    return Rows(ids[edges[:-1]], out)


def sum_rows(parts: Sequence[Rows], grains: Sequence[np.ndarray] | None = None) -> Rows:
    """Each touched row's sum, in the order of `parts` and of their entries.

    With `grains`, the number of each entry's grain, those sums are made for each grain and then
    added by the tree. A row that a sibling lacks moves up unchanged.
    """
    ids, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if not len(ids):
        return Rows(ids, values)
    leaves = np.concatenate(grains) if grains else np.zeros(1, np.int64)
    levels = int(leaves.max()).bit_length()
    total = _add_repeats(Rows(ids << levels | leaves, values))
    for _ in range(levels):
        total = _add_repeats(Rows(total.ids >> 1, total.values))
    return total
