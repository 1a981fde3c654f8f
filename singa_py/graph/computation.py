"""The computation graph, an append-only list of nodes evaluated on demand, and handles on them."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.batching.groups import GroupTable
from singa_py.graph.leaves import Constant, Index, Learned, Lookup, RaggedInput, Whole
from singa_py.graph.lengths import Lengths
from singa_py.graph.lowering import Values, lower_backward
from singa_py.graph.nodes import NodeGroup, Nodes
from singa_py.graph.op import Dim, Op, Shape
from singa_py.graph.parameter import Parameter
from singa_py.kernels.runtime.program import Program

Key = int | slice | EllipsisType | None
_Method = Callable[..., "Expression"]
_Binary = Callable[["Expression", "Expression | float"], "Expression"]


class Expression:
    """A handle on one node of a graph. It goes stale when the node is removed."""

    __slots__ = ("_generation", "_graph", "_group", "_number")
    __array_ufunc__ = None  # a NumPy number on the left of an operator then defers to ours

    # The operators add ops, which are defined above this module, so `operators.py` assigns them.
    __getitem__: ClassVar[Callable[["Expression", Key | tuple[Key, ...]], "Expression"]]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __matmul__: ClassVar[Callable[["Expression", "Expression"], "Expression"]]
    __pow__: ClassVar[Callable[["Expression", float], "Expression"]]
    __neg__: ClassVar[Callable[["Expression"], "Expression"]]
    __abs__: ClassVar[Callable[["Expression"], "Expression"]]
    sum: ClassVar[_Method]
    mean: ClassVar[_Method]
    max: ClassVar[_Method]
    min: ClassVar[_Method]
    cumsum: ClassVar[_Method]
    softmax: ClassVar[_Method]
    log_softmax: ClassVar[_Method]
    reshape: ClassVar[_Method]
    transpose: ClassVar[_Method]
    flatten: ClassVar[_Method]
    clamp: ClassVar[_Method]
    clip: ClassVar[_Method]
    pow: ClassVar[_Method]
    abs: ClassVar[_Method]
    square: ClassVar[_Method]
    sqrt: ClassVar[_Method]
    exp: ClassVar[_Method]
    log: ClassVar[_Method]
    sin: ClassVar[_Method]
    cos: ClassVar[_Method]
    tanh: ClassVar[_Method]
    sigmoid: ClassVar[_Method]
    relu: ClassVar[_Method]

    def __init__(
        self, graph: "ComputationGraph", number: int, group: NodeGroup, era: object
    ) -> None:
        self._graph = graph
        self._number = number
        self._group = group
        self._generation = era

    @property
    def dim(self) -> Dim:
        return self._graph.get_dimension(self)

    @property
    def T(self) -> "Expression":
        """A view with each example's axes reversed."""
        return self.transpose()

    def __repr__(self) -> str:
        return f"<v{self._number} = {self._group.name}: {self._group.dim}>"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is neither true nor false: use `where`, or get its value")


def _checked_dim(dim: Dim) -> Dim:
    shape, batch = dim
    checked = Dim(tuple(map(operator.index, shape)), operator.index(batch))
    if not checked.shape or min(checked.batch, *checked.shape) < 1:
        raise ValueError(f"an input needs at least one axis, and no size below 1: {checked}")
    return checked


def _dense(dim: Dim, data: ArrayLike) -> np.ndarray:
    values = np.array(data, np.float32, order="C")
    if values.size != dim.batch * dim.size:
        raise ValueError(
            f"an input of {dim} needs {dim.batch * dim.size} values, not {values.size}"
        )
    return values


def _scattered(dim: Dim, ids: Sequence[int], data: ArrayLike, default: float) -> np.ndarray:
    values = np.full(dim.batch * dim.size, default, np.float32)
    entries = np.asarray(data, np.float32).ravel()
    if len(ids) != len(entries):
        raise ValueError(f"a sparse input has {len(ids)} ids but {len(entries)} values")
    for position, entry in zip(ids, entries, strict=True):
        if not 0 <= position < len(values):
            raise IndexError(f"id {position} is outside an input of {dim}")
        values[position] = entry
    return values


class ComputationGraph:
    """Adding a node fixes its shape and computes nothing. Values are cached for a prefix."""

    def __init__(self) -> None:
        self._version = 0
        self._nodes = Nodes()
        self._groups = GroupTable()
        self._values = Values()
        self._checkpoints: list[tuple[int, int]] = []
        # Node numbers are reused, so each removal starts a generation, and each node notes its own.
        self._generation = object()
        self._generations: list[object] = []

    @property
    def version(self) -> int:
        """How often the graph has been renewed."""
        return self._version

    def add_input(
        self, dim: Dim | Shape | float, *contents: ArrayLike, default: float = 0.0
    ) -> Expression:
        """Add a constant: `(number)`, `(dim, data)`, or sparse as `(dim, ids, data, default)`.

        Data and ids are row-major over (batch, *shape), and are copied. A shape that begins with
        `Lengths` is ragged, and its data has the examples' tokens end to end.
        """
        if not contents:
            dim, contents = Dim((1,)), (dim,)
        if not isinstance(dim, Sequence) or len(contents) > 3:
            raise TypeError("add_input takes (number), (dim, data) or (dim, ids, data, default)")
        given = dim if isinstance(dim, Dim) else Dim(tuple(dim))
        checked = _checked_dim(given.of_tokens)
        if len(contents) == 1:
            values = _dense(checked, contents[0])
        else:
            fill = np.asarray(contents[2]).item() if len(contents) == 3 else default
            values = _scattered(checked, np.ravel(contents[0]).tolist(), contents[1], fill)
        values = values.reshape(checked.batch, *checked.shape)
        return self._add(RaggedInput(values, given.lengths) if given.lengths else Constant(values))

    def add_parameters(self, parameter: Parameter) -> Expression:
        """The parameter's value as it is when the node is evaluated."""
        return self._add(Whole(parameter, is_const=False))

    def add_const_parameters(self, parameter: Parameter) -> Expression:
        """Like `add_parameters`, with no gradient."""
        return self._add(Whole(parameter, is_const=True))

    def add_lookup(self, table: Parameter, index: int | Index | Sequence[int]) -> Expression:
        """A row, or a batch of rows. An `Index` or a list is read again at each evaluation."""
        return self._add(Lookup(table, False, index))

    def add_const_lookup(self, table: Parameter, index: int | Index | Sequence[int]) -> Expression:
        """Like `add_lookup`, with no gradient."""
        return self._add(Lookup(table, True, index))

    def get_dimension(self, expression: Expression) -> Dim:
        self._number(expression)
        return expression._group.dim

    def incremental_forward(self, expression: Expression) -> np.ndarray:
        """Evaluate every uncached node up to this one. A batch of 1 has no batch axis.

        A ragged value has its examples' tokens end to end, along the first axis.
        """
        number = self._number(expression)
        self._evaluate(number + 1)
        value = self._values[number]
        if expression._group.dim.lengths:
            return np.array(value[:, 0], order="C")
        return np.array(value[0] if len(value) == 1 else value, order="C")

    get_value = incremental_forward

    def forward(self, expression: Expression) -> np.ndarray:
        """Drop the cache, then evaluate."""
        self._number(expression)
        self.invalidate()
        return self.incremental_forward(expression)

    def invalidate(self) -> None:
        """Drop the cached values."""
        self._values = Values()

    def backward(self, expression: Expression) -> None:
        """Add the gradients of a one-element expression to those of the parameters."""
        nodes = self._prefix(expression)
        dim = nodes[-1].dim
        if dim.lengths or dim.floats != 1:
            raise ValueError(f"backward needs one element, not {dim}: sum it, and its batch, first")
        self._evaluate(len(nodes))
        program, seed = Program(), np.ones((1, *dim.shape), np.float32)
        # Lower everything first, so that an op that raises leaves the gradients unchanged.
        for leaf, gradient in list(lower_backward(program, nodes, self._values, seed)):
            assert isinstance(leaf.op, Learned)
            leaf.op.deposit(program, gradient, leaf.result)
        program.run()

    def checkpoint(self) -> None:
        """Evaluate the present nodes, and remember them for `revert`."""
        self._evaluate(len(self._nodes))
        self._checkpoints.append((len(self._nodes), len(self._groups)))

    def revert(self) -> None:
        """Remove the nodes added since the last checkpoint, if there is one."""
        if self._checkpoints:
            nodes, groups = self._checkpoints.pop()
            self._nodes, self._generation = self._nodes.prefix(nodes), object()
            del self._generations[nodes:]
            self._groups.truncate(groups)
            self._values.truncate(nodes)

    def clear(self) -> None:
        """Remove all nodes, values and checkpoints."""
        self._nodes, self._groups, self._values = Nodes(), GroupTable(), Values()
        self._checkpoints, self._generation, self._generations = [], object(), []

    def renew(self) -> None:
        """Clear the graph and raise its version."""
        self.clear()
        self._version += 1

    def reset(self) -> None:
        """Clear the graph and set its version to 0."""
        self.clear()
        self._version = 0

    def print_graphviz(self) -> None:
        """Write the graph to standard error as DOT, without evaluating it."""
        print(self.to_dot(), file=sys.stderr)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        lines = ["digraph G {", "  rankdir=LR;"]
        for number, node in enumerate(self._nodes):
            arguments = ", ".join(f"v{i}" for i in node.inputs) or node.dim
            lines.append(f'  N{number} [label="v{number} = {node.op.name}({arguments})"];')
            lines += [f"  N{i} -> N{number};" for i in node.inputs]
        return "\n".join([*lines, "}"])

    def _number(self, expression: Expression) -> int:
        if not isinstance(expression, Expression):
            raise TypeError(f"expected an Expression, not {type(expression).__name__}")
        number = expression._number
        if number >= len(self._nodes) or self._generations[number] is not expression._generation:
            raise RuntimeError(f"{expression} is stale: its node is gone, or is another graph's")
        return number

    def _expression(self, number: int) -> Expression:
        return Expression(self, number, self._nodes.groups[number], self._generations[number])

    def _prefix(self, expression: Expression) -> Nodes:
        return self._nodes.prefix(self._number(expression) + 1)

    def _add(self, op: Op, operands: Sequence[Expression] = ()) -> Expression:
        # A tree-shaped model calls this thousands of times a grain, so it avoids function calls.
        nodes, generation = self._nodes, self._generation
        number = len(nodes.ops)
        route: list[Any] = [id(op)]
        for operand in operands:
            if type(operand) is not Expression or operand._generation is not generation:
                self._number(operand)  # raises, unless the node survived a revert
            route.append(operand._group)
        group = self._groups.table.get(tuple(route))
        if group is None:
            for source in route[1:]:
                if isinstance(source.dim.shape[0], Lengths) and not op.reads_lengths:
                    return on_ragged(op, operands)
            group = self._groups.find(number, op, route[1:])
        for operand in operands:
            nodes.inputs.append(operand._number)
        nodes.starts.append(len(nodes.inputs))
        nodes.ops.append(op)
        nodes.groups.append(group)
        self._generations.append(generation)
        return Expression(self, number, group, generation)

    def _evaluate(self, count: int) -> None:
        if count > self._values.count:
            program = Program()
            self._values.extend(program, self._nodes.prefix(count))
            program.run()


@functools.singledispatch
def on_ragged(op: Op, operands: Sequence[Expression]) -> Expression:
    """Add the nodes for an op with a ragged operand. `ops/ragged.py` registers the rules."""
    reason = "it cannot take a ragged value. Pool over time first"
    raise op.misfit([x.dim for x in operands], reason)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.graph = ComputationGraph()


_current = _PerThread()


def current_graph() -> ComputationGraph:
    """This thread's graph, to which every operation adds its node."""
    return _current.graph


@contextlib.contextmanager
def separate_graph() -> Iterator[ComputationGraph]:
    """Make an empty graph current inside the block, leaving the caller's graph unchanged."""
    callers, _current.graph = _current.graph, ComputationGraph()
    try:
        yield _current.graph
    finally:
        _current.graph = callers


def apply(op: Op, *operands: Expression) -> Expression:
    return _current.graph._add(op, operands)
