"""The calls that evaluate a graph's groups, and their order."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from operator import attrgetter

import numpy as np

from singa_py.graph.nodes import Nodes
from singa_py.graph.op import Op


class BatchedCall:
    """Nodes that run as one batch, with a row each. The last node has the first row."""

    def __init__(self, nodes: Nodes, numbers: np.ndarray, operands: list[np.ndarray]) -> None:
        self.numbers, self.key = numbers, numbers.tobytes()
        last = int(numbers[0])
        self.op, self.group = nodes.ops[last], nodes.groups[last]
        self.operands = operands
        """For each of the op's inputs, the nodes whose values are its rows."""

    def merged_op(self, nodes: Nodes) -> Op:
        if self.op.merge_key is None or len(self.numbers) == 1:
            return self.op
        return self.op.merged([nodes.ops[number] for number in self.numbers.tolist()])


def _outside_loops(sources: Mapping[Hashable, set[Hashable]]) -> set[Hashable]:
    """The series that neither are in a cycle nor feed one, such as a loss at every node."""
    users = Counter(source for each in sources.values() for source in each)
    found = [series for series in sources if not users[series]]
    for series in found:
        for source in sources[series]:
            users[source] -= 1
            if not users[source]:
                found.append(source)
    return set(found)


def _places(nodes: Nodes, needs: Mapping[int, set[int]]) -> dict[int, int]:
    """The position of each group's call. A group is identified by its first node's number.

    Calls keep the order of those numbers, except that each comes after the calls it needs. A series
    outside all cycles waits until all its groups are ready, and then runs as a single call.
    """
    series = {first: nodes.groups[first].series or first for first in needs}
    sources: dict[Hashable, set[Hashable]] = defaultdict(set)
    for first, needed in needs.items():
        sources[series[first]].update(map(series.__getitem__, needed))
    waiting, leaders = _outside_loops(sources), dict[Hashable, int]()
    leader = {g: leaders.setdefault(its, g) if its in waiting else g for g, its in series.items()}
    waits_for: dict[int, set[int]] = defaultdict(set)
    for first, needed in needs.items():
        waits_for[leader[first]].update(map(leader.__getitem__, needed))
    places: dict[int, int] = {}
    stack = list(reversed(waits_for))
    while stack:
        if missing := [first for first in waits_for[stack[-1]] if first not in places]:
            stack += sorted(missing, reverse=True)
        else:
            places.setdefault(stack.pop(), len(places))
    return {first: places[leader[first]] for first in needs}


class CallSchedule:
    """The calls that evaluate the nodes from `start` on, and the call and row of each node."""

    def __init__(self, nodes: Nodes, start: int = 0) -> None:
        self._nodes, self._start = nodes, start
        self._inputs = np.array(nodes.inputs[nodes.starts[start] :])
        self._starts = np.array(nodes.starts[start:]) - nodes.starts[start]
        firsts = np.fromiter(map(attrgetter("first"), nodes.groups[start:]), np.int64)
        groups = np.unique(firsts)
        # A plan runs a graph with data node by node, so eager evaluation must, even for one row.
        self.is_batched = not any(nodes.ops[first].is_data for first in groups.tolist())
        self.call_of = np.arange(len(firsts))
        if self.is_batched:
            places = _places(nodes, self._needs(groups, firsts))
            self.call_of = np.array(list(places.values()))[np.searchsorted(groups, firsts)]
        order, sizes = np.argsort(-self.call_of, kind="stable")[::-1], np.bincount(self.call_of)
        ends = np.cumsum(sizes)
        self.row_of = np.empty_like(order)
        self.row_of[order] = np.arange(len(order)) - np.repeat(ends - sizes, sizes)
        order = order + start
        edges = zip((ends - sizes).tolist(), ends.tolist(), strict=True)
        self.calls = [self.call(order[begin:end]) for begin, end in edges]

    def _needs(self, groups: np.ndarray, firsts: np.ndarray) -> dict[int, set[int]]:
        count, is_new = len(self._nodes), self._inputs >= self._start
        users = np.repeat(firsts, np.diff(self._starts))[is_new]
        needs: dict[int, set[int]] = {first: set() for first in groups.tolist()}
        for pair in set((users * count + firsts[self._inputs[is_new] - self._start]).tolist()):
            needs[pair // count].add(pair % count)
        return needs

    def call(self, numbers: np.ndarray) -> BatchedCall:
        """The call for some nodes of one series."""
        nodes, last = self._nodes, int(numbers[0])
        inputs = nodes.inputs[nodes.starts[last] : nodes.starts[last + 1]]
        if nodes.ops[last].joins_operands:
            return BatchedCall(nodes, numbers, [np.array(inputs)])
        starts = self._starts[numbers - self._start if self._start else numbers]
        operands = [
            self._inputs[place:][starts[:1] if nodes.groups[i].is_shared else starts]
            for place, i in enumerate(inputs)
        ]
        return BatchedCall(nodes, numbers, operands)
