"""A float32's upper half, as which a group's finished sum may travel."""

import numpy as np

from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.partition import Slab

_NAN = 0x7FC0


def _narrow(values: np.ndarray) -> np.ndarray:
    """To the nearest, and a tie to the even."""
    bits = values.view(np.uint32)
    halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    halves[np.isnan(values)] = _NAN  # the carry could make a number of it
    return halves


def _widen(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.uint16:
        return values
    return (values.astype(np.uint32) << 16).view(np.float32)


def narrow(slab: Slab) -> Slab:
    tables = [Rows(ids, _narrow(values)) for ids, values in slab.tables]
    return Slab(_narrow(slab.dense), slab.beside, tables)


def widen(slab: Slab) -> Slab:
    """One of float32 stays as it is."""
    tables = [Rows(ids, _widen(values)) for ids, values in slab.tables]
    return Slab(_widen(slab.dense), slab.beside, tables)
