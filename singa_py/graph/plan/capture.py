"""Captures a graph that repeats into a program, which gives eager evaluation's bits faster.

A plan reads parameters in place, fuses relu and pooling into their neighbours and, where no
operation crosses examples, takes several grains in one call and adds their gradients by the tree.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from singa_py.graph.computation import Expression
from singa_py.graph.leaves import Input, Learned, Lookup, Whole, touched_rows
from singa_py.graph.lowering import Values, lower_backward
from singa_py.graph.nodes import Node, Nodes
from singa_py.graph.parameter import Parameter
from singa_py.graph.plan.fusion import optimise
from singa_py.kernels.indexing.rows import add_rows
from singa_py.kernels.indexing.sparse import Rows, RowSums
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime.program import Program, ceil_div


class RowGradient:
    """Where a plan leaves the gradient of a sparse table."""

    def __init__(self, columns: int) -> None:
        self._uses = [Rows.none(columns)]
        self._grains = [self._uses[0].ids]
        self._sums: RowSums | None = None

    def add_use(self, rows: Rows, ids_in_grain: int) -> None:
        self._uses.append(rows)
        self._grains.append(np.arange(len(rows.ids)) // ids_in_grain)

    def total(self) -> Rows:
        """The touched rows' sums, from the plan's last run."""
        self._sums = self._sums or RowSums(self._uses, self._grains)
        return self._sums.total()


def _nodes_for(outputs: Sequence[Expression]) -> Nodes:
    last = max(outputs, key=lambda output: output._number)
    return last._graph._prefix(last)


def takes_many_grains(outputs: Sequence[Expression], rows: int) -> bool:
    """Whether a graph, built on a batch of `rows` above 1, may take several grains at once.

    A value computed from parameters alone rules that out: each grain has its own gradient for it.
    """

    def fits(node: Node) -> bool:
        if node.dim.batch == rows:
            return not node.op.crosses_examples
        is_derived = node.needs_gradient and not isinstance(node.op, Whole)
        return node.dim.batch == 1 and not (node.op.crosses_examples or is_derived)

    return all(map(fits, _nodes_for(outputs))) and all(x.dim.batch == rows for x in outputs)


def capture(
    program: Program,
    outputs: Sequence[Expression],
    grain: int | None,
    gradients: Mapping[Parameter, np.ndarray | RowGradient],
    on_final: Callable[[Parameter], None] = lambda parameter: None,
) -> list[np.ndarray]:
    """Append the calls that compute `outputs`, and return the buffers that will hold them.

    Each of `gradients` gets its parameter's gradient of the first output's sum: computed for each
    `grain` of examples alone, and added by the tree. With no `grain`, the batch is one grain.
    `on_final` is called with each parameter once the last call that writes its gradient is added.
    """
    nodes = _nodes_for(outputs)
    learned = {i: node.op for i, node in enumerate(nodes) if isinstance(node.op, Learned)}
    for number, op in learned.items():
        if isinstance(op, Lookup):
            raise ValueError("a static model cannot use add_lookup: use embedding, with scope.ids")
        if isinstance(op, Whole) and not op.parameter._sparse:
            nodes.ops[number] = Input(op.parameter.value[None])
    if not gradients:
        nodes.ops = [op.without_backward() for op in nodes.ops]
    optimise(nodes, kept={output._number for output in outputs}, on_gpu=program.on_gpu)
    values = Values()
    values.extend(program, nodes)
    if gradients:
        to_loss = nodes.prefix(outputs[0]._number + 1)
        _capture_backward(program, to_loss, values, grain, learned, gradients, on_final)
    return [row_major(program, values[output._number]) for output in outputs]


def _operands_with_gradients(nodes: Nodes) -> list[int]:
    """The inputs of every node that the last node's gradient passes through, once for each use."""
    operands: list[int] = []
    reached = {len(nodes) - 1}
    for number in reversed(range(len(nodes))):
        if number in reached and (node := nodes[number]).needs_gradient:
            operands += node.inputs
            reached.update(node.inputs)
    return operands


def _capture_backward(
    program: Program,
    nodes: Nodes,
    values: Values,
    grain: int | None,
    learned: Mapping[int, Learned],
    gradients: Mapping[Parameter, np.ndarray | RowGradient],
    on_final: Callable[[Parameter], None],
) -> None:
    root = nodes[-1].dim
    grains = ceil_div(root.batch, grain or root.batch)
    operands = _operands_with_gradients(nodes)
    uses = Counter(learned[i].parameter for i in operands if i in learned)

    def destination(number: int) -> np.ndarray | None:
        if not isinstance(learned.get(number), Whole) or not nodes[number].needs_gradient:
            return None
        out = gradients[learned[number].parameter]
        if uses[learned[number].parameter] == 1 and isinstance(out, np.ndarray):
            return out[None]
        # Tied weights add their uses inside each grain, before the tree.
        return program.buffer(grains, *nodes[number].dim.shape)

    seed = np.ones((root.batch, *root.shape), np.float32)
    totals: dict[Parameter, np.ndarray] = {}
    leaves = [op for i, op in learned.items() if i < len(nodes) and op.is_differentiable]
    awaited, unfinished = Counter(op.parameter for op in leaves), dict(gradients)

    def finish(parameter: Parameter) -> None:
        if isinstance(out := unfinished.pop(parameter), np.ndarray):
            _add_grains(program, out, totals.get(parameter))
        on_final(parameter)

    for leaf, part in lower_backward(program, nodes, values, seed, grain, destination):
        (number,) = leaf.call.numbers.tolist()
        parameter = learned[number].parameter
        out, earlier = gradients[parameter], totals.get(parameter)
        if isinstance(learned[number], Whole):
            totals[parameter] = part if earlier is None else elementwise.add(program, earlier, part)
        else:
            rows = touched_rows(program, part, leaf.result)
            ids_in_grain = len(rows.ids) // len(part) * (grain or len(part))
            if isinstance(out, RowGradient):
                out.add_use(rows, ids_in_grain)
            else:
                totals[parameter] = program.buffer(grains, *out.shape)
                copy(program, totals[parameter], 0.0 if earlier is None else earlier)
                add_rows(program, totals[parameter], *rows, ids_in_grain)
        awaited[parameter] -= 1
        if not awaited[parameter]:
            finish(parameter)
    for parameter in list(unfinished):  # parameters with a node that the loss does not use
        finish(parameter)


def _add_grains(program: Program, out: np.ndarray, parts: np.ndarray | None) -> None:
    if parts is None:
        copy(program, out, 0.0)
    elif len(parts) > 1:
        add_by_tree(program, out, row_major(program, parts))
    elif not np.may_share_memory(parts, out):
        copy(program, out, parts[0])
