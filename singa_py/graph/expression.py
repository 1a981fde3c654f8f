"""The handle that users hold on a node."""

from typing import TYPE_CHECKING

from singa_py.graph import ops  # its modules import this one, so they are looked up at each call
from singa_py.graph.batching.groups import NodeGroup
from singa_py.graph.nodes import Node
from singa_py.graph.op import Dim

if TYPE_CHECKING:
    from singa_py.graph.computation import ComputationGraph


class Expression:
    """A handle on one node of a graph. It goes stale when the node is removed."""

    __slots__ = ("_generation", "_graph", "_group", "_number")
    __array_ufunc__ = None  # a NumPy number on the left of an operator then defers to ours

    def __init__(
        self, graph: "ComputationGraph", number: int, group: NodeGroup, generation: object
    ) -> None:
        self._graph = graph
        self._number = number
        self._group = group
        self._generation = generation

    @property
    def _node(self) -> Node:
        return self._graph._nodes[self._graph._number(self)]

    @property
    def dim(self) -> Dim:
        return self._graph.get_dimension(self)

    def __repr__(self) -> str:
        return f"<v{self._number} = {self._group.name}: {self._group.dim}>"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is neither true nor false: use `where`, or get its value")

    def __getitem__(
        self, key: "ops.shape.indexing.Key | tuple[ops.indexing.Key, ...]"
    ) -> "Expression":
        return ops.shape.indexing.view(self, key)

    def __add__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.arithmetic.add(self, other)

    def __radd__(self, other: float) -> "Expression":
        return ops.pointwise.arithmetic.add(other, self)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.arithmetic.sub(self, other)

    def __rsub__(self, other: float) -> "Expression":
        return ops.pointwise.arithmetic.sub(other, self)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.arithmetic.mul(self, other)

    def __rmul__(self, other: float) -> "Expression":
        return ops.pointwise.arithmetic.mul(other, self)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.arithmetic.div(self, other)

    def __rtruediv__(self, other: float) -> "Expression":
        return ops.pointwise.arithmetic.div(other, self)

    def __matmul__(self, other: "Expression") -> "Expression":
        return ops.linalg.matmul.matmul(self, other)

    def __pow__(self, exponent: float) -> "Expression":
        return ops.pointwise.arithmetic.power(self, exponent)

    def __neg__(self) -> "Expression":
        return ops.pointwise.arithmetic.mul(self, -1.0)

    def __abs__(self) -> "Expression":
        return ops.pointwise.activations.abs(self)

    # == stays identity, so that an expression can be a key or be looked for in a list.

    def __lt__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.choices.less(self, other)

    def __le__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.choices.less_equal(self, other)

    def __gt__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.choices.greater(self, other)

    def __ge__(self, other: "Expression | float") -> "Expression":
        return ops.pointwise.choices.greater_equal(self, other)
