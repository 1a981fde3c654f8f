"""The table of tasks that both matrix kernels work through."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.runtime import ceil_div

MULTIPLY_ADDS_PER_FLOAT = 16  # this many cost as much as touching one float, for sizing tasks
_SMALLEST_OF_SHARE = 4  # a smaller piece would read the left operand too often

Cuts = list[tuple[int, int]]


class Subproduct(NamedTuple):
    """One of the products of a call: the offsets of its operands, and its range of k."""

    out: int
    a: int
    b: int
    k_start: int
    k_stop: int


TASK_WORDS = len(Subproduct._fields) + 4


def cuts(size: int, pieces: int, multiple: int) -> Cuts:
    """Cut range(size) into `pieces` of nearly equal length, each starting at a `multiple`."""
    units = ceil_div(size, multiple)
    edges = [min(size, units * piece // pieces * multiple) for piece in range(pieces + 1)]
    return list(itertools.pairwise(edges))


def tapering_cuts(size: int, shares: int, multiple: int, longest: int) -> Cuts:
    """Cut range(size) into `shares`, and each into pieces of at most `longest` that halve.

    A thread that ends early then finds only small pieces left to steal, so all end together.
    """
    edges = [0]
    for start, stop in cuts(size, shares, multiple):
        shortest = (stop - start) // _SMALLEST_OF_SHARE
        while rest := stop - edges[-1]:
            piece = min(longest, rest if rest <= shortest else ceil_div(rest, 2))
            edges.append(min(stop, edges[-1] + ceil_div(piece, multiple) * multiple))
    return list(itertools.pairwise(edges))


def task_table(matrices: Sequence[Subproduct], rows: Cuts, columns: Cuts) -> np.ndarray:
    """A row for each task: the product's fields, then its ranges of rows and of columns."""
    blocks = itertools.product(matrices, rows, columns)
    return np.array([(*matrix, *down, *across) for matrix, down, across in blocks], np.int64)
