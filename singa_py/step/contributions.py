"""A contribution's arrays as slabs."""

from collections.abc import Sequence

import numpy as np

from singa_py.step import bfloat16
from singa_py.step.partition import NOTHING, Part, Slab, pack
from singa_py.step.protocol import Contribution


def arrays_of(section: int, slabs: Sequence[Slab]) -> tuple[np.ndarray, ...]:
    return (slabs[0].dense,) if section else pack(*slabs)


def slabs_of(part: Part, contribution: Contribution, arrays: Sequence[np.ndarray]) -> list[Slab]:
    slabs = [Slab(arrays[0], NOTHING, [])] if contribution.section else part.unpack(arrays)
    slabs[0] = bfloat16.widen(slabs[0])
    return slabs
