"""Automatic batching: which nodes can run as one call.

Nodes of batch 1 are one group if they have the same op, depth and shared operands, and their other
operands have the same shapes. A node's group follows from its ancestors, so it is fixed when the
node is added, by one look-up in a table. Groups that differ only in depth are a series.
"""

from collections.abc import Hashable, Sequence

from singa_py.graph.nodes import NodeGroup
from singa_py.graph.op import Dim, Op


def _depth(operands: Sequence[NodeGroup]) -> int:
    return 1 + max([x.depth for x in operands], default=0)


def _alone(number: int, op: Op, operands: Sequence[NodeGroup]) -> NodeGroup:
    dim = op.dim([x.dim for x in operands])
    learns = op.is_differentiable and (op.is_learned or any(x.needs_gradient for x in operands))
    is_shared = dim.batch == 1 and op.merge_key is None and all(x.is_shared for x in operands)
    return NodeGroup(number, op.name, dim, learns, _depth(operands), is_shared)


def _runs_as_a_batch(op: Op, dim: Dim, operands: Sequence[NodeGroup]) -> bool:
    has_a_batch = dim.batch > 1 or any(x.dim.batch > 1 for x in operands)
    if has_a_batch or op.crosses_examples or op.draws_by_place:
        return False
    if dim.lengths or any(x.dim.lengths for x in operands):
        return False
    doubled = [x.dim if x.is_shared else Dim(x.dim.shape, 2) for x in operands]
    try:
        return op.merged([op, op]).dim(doubled) == Dim(dim.shape, 2)
    except ValueError:  # such as a weight that differs from node to node
        return False


class GroupTable:
    """The groups of one graph."""

    def __init__(self) -> None:
        self.table: dict[Hashable, NodeGroup] = {}
        """Each group under several keys. The fastest is (id(op), *operand groups). That id stays
        valid, since the node that made the entry keeps its op alive while the entry lasts."""

    def __len__(self) -> int:
        return len(self.table)

    def truncate(self, length: int) -> None:
        while len(self.table) > length:
            self.table.popitem()

    def find(self, number: int, op: Op, operands: Sequence[NodeGroup]) -> NodeGroup:
        """The group of a new node. Raises ValueError if the operands do not fit the op."""
        key = op.merge_key
        if key is None:
            key = op
        elif op.dim([x.dim for x in operands]).batch == 1:  # also checks what the key leaves out
            key = type(op), key
        else:
            return _alone(number, op, operands)
        try:
            group = self.table.get((key, *operands))
        except TypeError:  # an op without a hash equals no other
            return _alone(number, op, operands)
        group = group or self._find_by_shapes(number, op, key, operands)
        if group.series is not None:
            self.table[id(op), *operands] = group
        return group

    def _find_by_shapes(
        self, number: int, op: Op, key: Hashable, operands: Sequence[NodeGroup]
    ) -> NodeGroup:
        shapes = (key, tuple([x if x.is_shared else (x.dim, x.needs_gradient) for x in operands]))
        first = self.table.get(shapes)
        if first is None:
            first = _alone(number, op, operands)
            if first.is_shared or not _runs_as_a_batch(op, first.dim, operands):
                return first
            first.series = object()
            self.table[shapes] = self.table[first.series, first.depth] = first
        depth = _depth(operands)
        group = self.table.get((first.series, depth))
        if group is None:
            group = NodeGroup(
                number, op.name, first.dim, first.needs_gradient, depth, False, first.series
            )
        self.table[first.series, depth] = self.table[key, *operands] = group
        return group
