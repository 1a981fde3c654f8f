"""The handle that users hold on a node."""

from typing import TYPE_CHECKING

from singa_py.graph import ops  # its modules import this one, so they are looked up at each call
from singa_py.graph.batching import Node
from singa_py.graph.op import Dim

if TYPE_CHECKING:
    from singa_py.graph.computation import ComputationGraph


class Expression:
    """A handle on one node of a graph. It goes stale when the node is removed."""

    __slots__ = ("_graph", "_node", "_number")

    def __init__(self, graph: "ComputationGraph", number: int, node: Node) -> None:
        self._graph, self._number, self._node = graph, number, node

    @property
    def dim(self) -> Dim:
        return self._graph.get_dimension(self)

    def __repr__(self) -> str:
        return f"<v{self._number} = {self._node.op.name}: {self._node.dim}>"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is neither true nor false: use `where`, or get its value")

    def __getitem__(self, key: "ops.indexing.Key | tuple[ops.indexing.Key, ...]") -> "Expression":
        return ops.indexing.view(self, key)

    def __add__(self, other: "Expression") -> "Expression":
        return ops.arithmetic.add(self, other)

    def __sub__(self, other: "Expression") -> "Expression":
        return ops.arithmetic.sub(self, other)

    def __mul__(self, other: "Expression") -> "Expression":
        return ops.arithmetic.mul(self, other)
