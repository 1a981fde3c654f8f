"""Tells the ops of a plan where to expect many zeros. That changes their speed, and no bit."""

from singa_py.graph.nodes import Nodes

# The ops that pass on the zeros of their first input and of their gradient. Dropout is a mul.
_PASS_ON = {"reshape", "mul", "max_pool2d"}


def expect_zeros(nodes: Nodes) -> None:
    """Tell each op whether to expect many zeros in its input or its gradient."""
    in_value: list[bool] = []
    for op, inputs in ((node.op, node.inputs) for node in nodes):
        in_value.append(op.name == "relu" or (op.name in _PASS_ON and in_value[inputs[0]]))
    in_gradient = [True] * len(nodes)
    for number in reversed(range(len(nodes))):
        op, inputs = nodes[number].op, nodes[number].inputs
        leaves_zeros = op.name in ("relu", "max_pool2d") or (
            op.name in _PASS_ON and in_gradient[number]
        )
        for i in inputs:
            in_gradient[i] &= leaves_zeros
        if inputs:
            nodes.ops[number] = op.expecting_zeros(in_value[inputs[0]], in_gradient[number])
