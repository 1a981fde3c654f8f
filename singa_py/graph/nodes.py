"""A graph's nodes, stored as columns: an object per node would cost more than its arithmetic."""

from array import array
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from singa_py.graph.op import Dim, Op


@dataclass(eq=False, slots=True)
class NodeGroup:
    """What the nodes that run as one call have in common. See `batching/groups.py`."""

    first: int
    """The number of the group's first node."""
    name: str
    dim: Dim
    needs_gradient: bool
    depth: int
    is_shared: bool = False
    """Whether the value depends on parameters alone, so that a call takes it once for all nodes."""
    series: Hashable = None
    """Equal for groups that differ only in depth. None for a node that must run alone."""


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    dim: Dim
    needs_gradient: bool


class Nodes:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.groups: list[NodeGroup] = []
        self.inputs = array("q")
        self.starts = array("q", [0])
        """Node i has inputs[starts[i] : starts[i + 1]]."""

    def __len__(self) -> int:
        return len(self.ops)

    def __getitem__(self, number: int) -> Node:
        number = range(len(self))[number]
        inputs = tuple(self.inputs[self.starts[number] : self.starts[number + 1]])
        group = self.groups[number]
        return Node(self.ops[number], inputs, group.dim, group.needs_gradient)

    def __iter__(self) -> Iterator[Node]:
        return map(self.__getitem__, range(len(self)))

    def add_inputs(self, further: Mapping[int, int]) -> None:
        """Give each of some nodes an earlier node as one more input."""
        inputs, starts = array("q"), array("q", [0])
        for number in range(len(self)):
            inputs += self.inputs[self.starts[number] : self.starts[number + 1]]
            if number in further:
                inputs.append(further[number])
            starts.append(len(inputs))
        self.inputs, self.starts = inputs, starts

    def prefix(self, count: int) -> "Nodes":
        """A copy of the first `count` nodes."""
        copy = Nodes()
        copy.ops, copy.groups = self.ops[:count], self.groups[:count]
        copy.inputs, copy.starts = self.inputs[: self.starts[count]], self.starts[: count + 1]
        return copy
