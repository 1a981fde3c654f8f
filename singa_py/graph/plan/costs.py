"""What a graph's use of its weights says about the best size of a pass."""

from collections import Counter

from singa_py.graph.leaves import Learned
from singa_py.graph.nodes import Nodes

_PRODUCTS = frozenset({"linear", "conv1d", "conv2d"})


def floats_for_each_grain(nodes: Nodes) -> int:
    """The size of the parameters that have several uses, and so a gradient for each grain."""
    leaves = {i: op for i, op in enumerate(nodes.ops) if isinstance(op, Learned)}
    uses = Counter(
        leaves[i].parameter for i in nodes.inputs if i in leaves and leaves[i].is_differentiable
    )
    return sum(x._value.size for x, count in uses.items() if count > 1 and not x._sparse)


def rows_of_products(nodes: Nodes) -> int:
    """How many rows a weight of a linear layer or a convolution multiplies, on average."""
    multiply_adds = weights = 0
    for op, inputs, dim, _ in nodes:
        if op.name in _PRODUCTS:
            weight = nodes[inputs[1]].dim
            multiply_adds += dim.floats // weight.shape[0] * weight.size
            weights += weight.size
    return max(1, multiply_adds // max(1, weights))
