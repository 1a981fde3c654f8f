"""The handle that users hold on a node."""

from typing import TYPE_CHECKING

from singa_py.graph.lowering import Node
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
