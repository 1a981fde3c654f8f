"""Turns nodes into kernel calls, forward and backward. Eager evaluation and plans both do this."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.graph.op import Backward, Dim, Op, Result
from singa_py.kernels import elementwise
from singa_py.kernels.program import Program


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    dim: Dim
    needs_gradient: bool


def lower_forward(program: Program, nodes: Sequence[Node], results: list[Result]) -> None:
    """Extend `results` until every node has one."""
    for node in nodes[len(results) :]:
        results.append(node.op.forward(program, [results[i].value for i in node.inputs]))


def lower_backward(
    program: Program,
    nodes: Sequence[Node],
    results: Sequence[Result],
    seed: np.ndarray,
    grain: int | None = None,
    destination: Callable[[int], np.ndarray | None] = lambda number: None,
) -> Mapping[int, np.ndarray]:
    """The gradient of each leaf, last leaf first, given that of the last node.

    The uses of a value add their gradients in reverse node order. `destination` may say where
    the gradient from one use of a node is to be written.
    """
    pending, of_leaves = {len(nodes) - 1: seed}, {}
    for number in reversed(range(len(nodes))):
        node, gradient = nodes[number], pending.pop(number, None)
        if gradient is None or not node.needs_gradient:
            continue
        if not node.inputs:
            of_leaves[number] = gradient
            continue
        back = Backward(
            program,
            gradient,
            [results[i].value for i in node.inputs],
            *results[number],
            wanted=[nodes[i].needs_gradient for i in node.inputs],
            grain=grain or max(nodes[i].dim.batch for i in node.inputs),
            destinations=[destination(i) for i in node.inputs],
        )
        for i, part in reversed(list(zip(node.inputs, node.op.backward(back), strict=True))):
            if part is not None and nodes[i].needs_gradient:
                pending[i] = elementwise.add(program, pending[i], part) if i in pending else part
    return of_leaves
