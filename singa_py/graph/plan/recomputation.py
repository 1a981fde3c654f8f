"""Cuts a graph into segments, whose values a plan can drop and compute again in backward.

A recomputed segment keeps only the values that enter it, so cuts are made where few values cross.
"""

import math

import numpy as np

from singa_py.graph.nodes import Nodes
from singa_py.graph.plan.capture import parameter_views

_GROWTH = 1.5  # between the sizes of segment that are tried


def segments(nodes: Nodes) -> list[range]:
    """Consecutive ranges of nodes, which need the least memory if all are recomputed.

    The graph's end is in none of them: backward starts there, so recomputing it saves nothing.
    """
    # A leaf is never recomputed.
    floats = np.array([x.dim.floats if x.inputs else 0 for x in nodes], np.int64)
    floats[list(parameter_views(nodes))] = 0
    last_use = np.arange(len(nodes))
    for number, node in enumerate(nodes):
        last_use[list(node.inputs)] = number
    # Entry i of these is about a cut just before node i.
    before = np.append(0, np.cumsum(floats))
    ended = np.bincount(last_use + 1, floats, len(before)).astype(np.int64)
    crossing = before - np.cumsum(ended)

    def cuts_for(limit: float) -> list[int]:
        cuts = [0]
        while before[-1] - before[cuts[-1]] > limit:
            low, high = np.searchsorted(before, before[cuts[-1]] + np.array([limit / 2, limit]))
            low = max(cuts[-1] + 1, min(low, high - 1))
            cuts.append(int(low + crossing[low : max(high, low + 1)].argmin()))
        return [cut for cut in cuts if cut < len(nodes)]

    def cost(cuts: list[int]) -> int:
        """While a segment goes backward, it is whole, and what enters earlier ones is kept."""
        return int((np.cumsum(crossing[cuts]) + np.diff(before[[*cuts, -1]])).max())

    tries = int(math.log(len(nodes), _GROWTH)) + 1
    best = min((cuts_for(before[-1] / _GROWTH**i) for i in range(1, tries + 1)), key=cost)
    return list(map(range, best, best[1:]))
