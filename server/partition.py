"""How the flat parameters are cut into shards, and a batch's grains into runs."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from singa_py.tree import Span

BLOCK = 4096
"""A sum over parameters takes each tensor in blocks of this many, whatever the shards."""


class Part(NamedTuple):
    """One shard's share: whole blocks, and none if there are more shards than blocks."""

    elements: slice
    edges: np.ndarray
    """Where its blocks start and end, from the start of the part."""


def cut_parameters(tensor_sizes: Iterable[int], shards: int) -> list[Part]:
    bounds = [0, *itertools.accumulate(tensor_sizes)]
    starts = [np.arange(start, stop, BLOCK) for start, stop in itertools.pairwise(bounds)]
    edges = np.concatenate([*starts, bounds[-1:]], dtype=np.int64)
    cuts = np.searchsorted(edges, [bounds[-1] * shard // shards for shard in range(shards + 1)])
    return [
        Part(slice(int(edges[first]), int(edges[last])), edges[first : last + 1] - edges[first])
        for first, last in itertools.pairwise(cuts)
    ]


def deal_grains(grains: int, workers: int) -> tuple[Span, ...]:
    """Consecutive runs, as even as can be. The first workers take what is left over."""
    each, extra = divmod(grains, workers)
    starts = [worker * each + min(worker, extra) for worker in range(workers + 1)]
    return tuple(Span(start, stop) for start, stop in itertools.pairwise(starts))
