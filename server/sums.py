"""A contribution's arrays as slabs, and the sum of two."""

from collections.abc import Sequence

import numpy as np

from singa_py.server import bfloat16
from singa_py.server.partition import NOTHING, Part, Slab, pack
from singa_py.server.protocol import Contribution
from singa_py.tree import Span
from singa_py.workers.nodes import Sums
from singa_py.workers.passes import Outcome


def add_slabs(left: Slab, right: Slab, _parent: Span) -> Slab:
    """The parent of two siblings, over the left one's dense gradient."""
    first, second = (Sums(x.dense, Outcome(x.beside, x.tables)) for x in (left, right))
    return slab_of(first.add(second))


def slab_of(sums: Sums) -> Slab:
    return Slab(sums.dense, sums.tally, sums.tables)


def arrays_of(section: int, slabs: Sequence[Slab]) -> tuple[np.ndarray, ...]:
    return (slabs[0].dense,) if section else pack(*slabs)


def slabs_of(part: Part, contribution: Contribution, arrays: Sequence[np.ndarray]) -> list[Slab]:
    slabs = [Slab(arrays[0], NOTHING, [])] if contribution.section else part.unpack(arrays)
    slabs[0] = bfloat16.widen(slabs[0])
    return slabs
