"""A contribution's arrays as slabs."""

from collections.abc import Sequence

import numpy as np

from singa_py.step import bfloat16
from singa_py.step.partition import NOTHING, ShardSpec, Slab, pack
from singa_py.step.protocol import Push


def arrays_of(bucket: int, slabs: Sequence[Slab]) -> tuple[np.ndarray, ...]:
    return (slabs[0].dense,) if bucket else pack(*slabs)


def slabs_of(spec: ShardSpec, contribution: Push, arrays: Sequence[np.ndarray]) -> list[Slab]:
    slabs = [Slab(arrays[0], NOTHING, [])] if contribution.bucket else spec.unpack(arrays)
    slabs[0] = bfloat16.widen(slabs[0])
    return slabs
