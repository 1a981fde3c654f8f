"""Automatic batching: which nodes run as one call, and in what order the calls go.

Nodes of batch 1 are one group if they have the same op, depth and shared operands, and their other
operands have the same shapes. A node's group follows from its ancestors, so it is fixed when the
node is added, by one look-up in a table. Groups that differ only in depth are a series.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from singa_py.graph.op import Dim, Op

Numbers = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Group:
    """What the nodes that run together have in common."""

    dim: Dim
    needs_gradient: bool
    depth: int
    is_shared: bool = False
    """A single value made from parameters alone, which a call takes once for all its nodes."""
    series: Hashable = None
    """Equal for groups that differ only in depth. None for a node that must run alone."""


class Node(NamedTuple):
    op: Op
    inputs: Numbers
    dim: Dim
    needs_gradient: bool
    group: Group


def _depth(operands: Sequence[Group]) -> int:
    return 1 + max([x.depth for x in operands], default=0)


def _alone(op: Op, operands: Sequence[Group]) -> Group:
    dim = op.dim([x.dim for x in operands])
    learns = op.is_differentiable and (op.is_learned or any(x.needs_gradient for x in operands))
    is_shared = dim.batch == 1 and op.merge_key is None and all(x.is_shared for x in operands)
    return Group(dim, learns, _depth(operands), is_shared)


def _runs_as_a_batch(op: Op, dim: Dim, operands: Sequence[Group]) -> bool:
    has_a_batch = dim.batch > 1 or any(x.dim.batch > 1 for x in operands)
    if has_a_batch or op.crosses_examples or op.draws_by_place:
        return False
    doubled = [x.dim if x.is_shared else Dim(x.dim.shape, 2) for x in operands]
    try:
        return op.merged([op, op]).dim(doubled) == Dim(dim.shape, 2)
    except ValueError:  # such as a weight that differs from node to node
        return False


class Groups:
    """The groups of one graph."""

    def __init__(self) -> None:
        self.table: dict[Hashable, Group] = {}
        """Groups under several keys. Quickest is (id(op), *operands' groups): the node that made
        such an entry keeps its op, and so that id, for as long as the entry lasts."""

    def __len__(self) -> int:
        return len(self.table)

    def truncate(self, length: int) -> None:
        while len(self.table) > length:
            self.table.popitem()

    def find(self, op: Op, operands: Sequence[Group]) -> Group:
        """The group of a new node. Raises ValueError if the operands do not fit the op."""
        key = op.merge_key
        if key is None:
            key = op
        elif op.dim([x.dim for x in operands]).batch == 1:  # also checks what the key leaves out
            key = type(op), key
        else:
            return _alone(op, operands)
        try:
            group = self.table.get((key, *operands))
        except TypeError:  # an op without a hash equals no other
            return _alone(op, operands)
        return group or self._find_by_shapes(op, key, operands)

    def _find_by_shapes(self, op: Op, key: Hashable, operands: Sequence[Group]) -> Group:
        shapes = (key, tuple([x if x.is_shared else (x.dim, x.needs_gradient) for x in operands]))
        first = self.table.get(shapes)
        if first is None:
            first = _alone(op, operands)
            if first.is_shared or not _runs_as_a_batch(op, first.dim, operands):
                return first
            first.series = object()
            self.table[shapes] = self.table[first.series, first.depth] = first
        depth = _depth(operands)
        group = self.table.get((first.series, depth))
        if group is None:
            group = Group(first.dim, first.needs_gradient, depth, series=first.series)
        self.table[first.series, depth] = group
        self.table[key, *operands] = self.table[id(op), *operands] = group
        return group


class Call:
    """Nodes that run as one batch, a row each, the last node first."""

    def __init__(self, nodes: Sequence[Node], numbers: Numbers, series: Hashable = None) -> None:
        self.numbers, self.series = numbers, series
        self.node = node = nodes[numbers[0]]
        self.operands: list[Numbers]
        """For each of the op's inputs, the nodes whose values are its rows."""
        if node.op.joins_operands:
            self.operands = [node.inputs]
        else:
            columns = zip(*[nodes[number].inputs for number in numbers], strict=True)
            self.operands = [x[:1] if nodes[x[0]].group.is_shared else x for x in columns]

    @functools.cached_property
    def rows(self) -> dict[int, int]:
        return dict(zip(self.numbers, range(len(self.numbers)), strict=True))

    def merged_op(self, nodes: Sequence[Node]) -> Op:
        op = self.node.op
        if op.merge_key is None or len(self.numbers) == 1:
            return op
        return op.merged([nodes[number].op for number in self.numbers])


def _series_outside_loops(needs: Mapping[Group, set[Group]]) -> set[Hashable]:
    """The series that feed neither themselves nor any that does, such as a loss at every node."""
    sources: dict[Hashable, set[Hashable]] = defaultdict(set)
    for group, needed in needs.items():
        sources[group.series or group].update([x.series or x for x in needed])
    users = Counter(source for each in sources.values() for source in each)
    found = [series for series in sources if not users[series]]
    for series in found:
        for source in sources[series]:
            users[source] -= 1
            if not users[source]:
                found.append(source)
    return set(found)


def schedule(nodes: Sequence[Node], start: int) -> list[Call]:
    """The calls for the nodes from `start` on.

    They go in the order of their first nodes, except that each comes after those it needs.
    """
    members: dict[Group, list[int]] = defaultdict(list)
    for number in range(start, len(nodes)):
        members[nodes[number].group].append(number)
    if any(nodes[numbers[0]].op.is_data for numbers in members.values()):
        # Plans take such a graph node by node, even if a short grain leaves the data one row.
        return [Call(nodes, (number,)) for number in range(start, len(nodes))]
    calls = {g: Call(nodes, tuple(numbers[::-1]), g.series) for g, numbers in members.items()}
    needs = {
        group: {nodes[i].group for rows in call.operands for i in rows if i >= start}
        for group, call in calls.items()
    }
    # Such a series waits until all its nodes are ready, and its first group stands for them all.
    waiting, series_of = _series_outside_loops(needs), defaultdict(list)
    for group in members:
        series_of[group.series if group.series in waiting else group].append(group)
    leader = {group: groups[0] for groups in series_of.values() for group in groups}
    for first, *others in series_of.values():
        if others:
            numbers = [number for group in (first, *others) for number in calls.pop(group).numbers]
            calls[first] = Call(nodes, tuple(sorted(numbers, reverse=True)), first.series)
            needs[first].update(*(needs[group] for group in others))
    order, stack = [], [leader[group] for group in reversed(members)]
    while stack:
        if stack[-1] not in calls:
            stack.pop()
        elif needed := calls.keys() & {leader[group] for group in needs[stack[-1]]}:
            stack += sorted(needed, key=lambda group: -members[group][0])
        else:
            order.append(calls.pop(stack.pop()))
    return order
