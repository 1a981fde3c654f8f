"""Sequences packed as rows, one example after another.

An argument `starts` is an int64 array with one entry more than there are examples: example e has
the rows from starts[e] to starts[e + 1].
"""

import numpy as np

from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime import Program
from singa_py.kernels.runtime.strides import step


def even_starts(examples: int, time: int) -> np.ndarray:
    return np.arange(examples + 1, dtype=np.int64) * time


def as_rows(program: Program, x: np.ndarray) -> np.ndarray:
    """(examples, time, width) as (rows, width) with contiguous rows, copied only if need be."""
    examples, time, width = x.shape
    is_evenly_spaced = 1 in (examples, time) or x.strides[0] == time * x.strides[1]
    return (x if is_evenly_spaced and step(x, 2) == 1 else row_major(program, x)).reshape(-1, width)
