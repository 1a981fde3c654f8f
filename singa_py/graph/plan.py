"""Captures a graph that repeats into a program, which gives eager evaluation's bits faster.

A plan reads parameters in place, fuses relu into its neighbours and, where no operation crosses
examples, takes several grains in one call and adds their gradients by the tree.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from singa_py.graph.batching import Node
from singa_py.graph.expression import Expression
from singa_py.graph.leaves import Input, Lookup, Whole
from singa_py.graph.lowering import Values, lower_backward
from singa_py.graph.op import Op
from singa_py.graph.ops.activations import RELU, FusedRelu
from singa_py.graph.parameter import Parameter
from singa_py.kernels import elementwise
from singa_py.kernels.copies import copy, row_major
from singa_py.kernels.program import Program, ceil_div
from singa_py.kernels.sums import add_by_tree


def _nodes_for(outputs: Sequence[Expression]) -> list[Node]:
    last = max(outputs, key=lambda output: output._number)
    return last._graph._prefix(last)


def takes_many_grains(outputs: Sequence[Expression]) -> bool:
    """Whether a graph, built on a batch above 1, may be captured for several grains at once.

    A value computed from parameters alone rules that out: each grain has its own gradient for it.
    """
    return not any(
        node.op.crosses_examples or (node.inputs and node.needs_gradient and node.dim.batch == 1)
        for node in _nodes_for(outputs)
    )


def _fuse_relus(nodes: list[Node], kept: set[int]) -> None:
    uses = Counter([*kept, *(i for node in nodes for i in node.inputs)])
    user = {i: number for number, node in enumerate(nodes) for i in node.inputs}

    def fuse(relu: int, host: int, op: Op, in_backward_too: bool) -> None:
        nodes[host] = nodes[host]._replace(op=op)
        nodes[relu] = nodes[relu]._replace(op=FusedRelu(in_backward_too))

    for number, node in enumerate(nodes):
        if node.op is not RELU:
            continue
        source, only_user = node.inputs[0], user.get(number) if uses[number] == 1 else None
        if only_user is not None and (op := nodes[only_user].op.with_relu_before()):
            fuse(number, only_user, op, in_backward_too=True)
        elif uses[source] == 1 and (op := nodes[source].op.with_relu_after()):
            fuse(number, source, op, in_backward_too=False)


def capture(
    program: Program,
    outputs: Sequence[Expression],
    grain: int,
    gradients: Mapping[Parameter, np.ndarray],
) -> list[np.ndarray]:
    """Append the calls that compute `outputs`, and return the buffers that will hold them.

    Each array in `gradients` gets its parameter's gradient of the first output's sum: computed
    for each `grain` of examples alone, and added by the tree.
    """
    nodes, parameters = _nodes_for(outputs), {}
    for number, node in enumerate(nodes):
        if isinstance(node.op, Lookup):
            raise ValueError("a plan cannot hold a look-up whose indices are Python values")
        if isinstance(node.op, Whole):
            parameters[number] = node.op.parameter
            nodes[number] = node._replace(op=Input(node.op.parameter.value[None]))
    _fuse_relus(nodes, kept={output._number for output in outputs})
    values = Values()
    values.extend(program, nodes)
    if gradients:
        backward_nodes = nodes[: outputs[0]._number + 1]
        _capture_backward(program, backward_nodes, values, grain, parameters, gradients)
    return [row_major(program, values[output._number]) for output in outputs]


def _capture_backward(
    program: Program,
    nodes: list[Node],
    values: Values,
    grain: int,
    parameters: Mapping[int, Parameter],
    gradients: Mapping[Parameter, np.ndarray],
) -> None:
    root = nodes[-1].dim
    grains = ceil_div(root.batch, grain)
    learned = {i: p for i, p in parameters.items() if p in gradients}
    uses = Counter(learned[i] for node in nodes for i in node.inputs if i in learned)

    def destination(number: int) -> np.ndarray | None:
        if number not in parameters or not nodes[number].needs_gradient:
            return None
        if uses[parameters[number]] == 1:
            return gradients[parameters[number]][None]
        # Tied weights add their uses inside each grain, before the tree.
        return program.buffer(grains, *nodes[number].dim.shape)

    seed = np.ones((root.batch, *root.shape), np.float32)
    totals: dict[Parameter, np.ndarray] = {}
    for leaf, part in lower_backward(program, nodes, values, seed, grain, destination):
        (number,) = leaf.call.numbers
        earlier = totals.get(parameters[number])
        totals[parameters[number]] = (
            part if earlier is None else elementwise.add(program, earlier, part)
        )
    for parameter, out in gradients.items():
        total = totals.get(parameter)
        if total is None:
            copy(program, out, 0.0)
        elif len(total) > 1:
            add_by_tree(program, out, row_major(program, total))
        elif not np.may_share_memory(total, out):
            copy(program, out, total[0])
