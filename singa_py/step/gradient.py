"""The sum of two siblings in the tree."""

import numpy as np

from singa_py.kernels.indexing.sparse import sum_rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime import devices
from singa_py.step.partition import Slab


def add_to(total: np.ndarray, right: np.ndarray) -> None:
    if total.size:
        program = devices.program_on(total, right)
        elementwise.add.into(program, total, total, right)
        program.run()


def add_slabs(left: Slab, right: Slab) -> Slab:
    """Over the left one's dense gradient."""
    add_to(left.dense, right.dense)
    tables = [sum_rows(pair) for pair in zip(left.tables, right.tables, strict=True)]
    return Slab(left.dense, left.beside + right.beside, tables)
