"""From the nodes that some expressions need to ONNX's, one by one."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from singa_py.export.builder import Builder, NotExportable, Operand, Initializer, Value
from singa_py.export.rules import RULES, OpCall
from singa_py.graph import Expression, Ids, Parameter, current_graph
from singa_py.graph.leaves import Embedding, Input, Whole
from singa_py.graph.ops.user import _UserOp


def translate(
    b: Builder,
    results: Sequence[Expression],
    column_in: Callable[[np.ndarray], Value],
    parameters: Mapping[str, Parameter],
) -> list[Value]:
    """`column_in` gives the ONNX value for one of the graph's buffers of examples.

    Whatever does not depend on the examples is computed here, and stored.
    """
    graph, labels = current_graph(), {parameter: name for name, parameter in parameters.items()}
    nodes, needed = graph._nodes, {result._number for result in results}
    for number in reversed(range(len(nodes))):
        if number in needed:
            needed.update(nodes[number].inputs)
    values: dict[int, Value] = {}

    def stored(parameter: Parameter) -> Initializer:
        return Initializer(parameter.value, labels.get(parameter, "constant"))

    def operand(number: int) -> Operand:
        node = nodes[number]
        if number in values:
            return values[number]
        if isinstance(node.op, Whole):
            return stored(node.op.parameter)
        if node.dim.batch > 1:
            raise NotExportable(f"its {node.op.name} has a fixed batch of {node.dim.batch}.")
        return Initializer(graph.get_value(graph._expression(number)))

    def ids(given: Ids) -> Operand:
        if not given.is_data and len(given.array) > 1:
            raise NotExportable(f"it has ids for a fixed batch of {len(given.array)}.")
        return column_in(given.array) if given.is_data else Initializer(given.array[0])

    for number in sorted(needed):
        op, inputs, (shape, _) = nodes[number][:3]
        if not op.is_data and not any(i in values for i in inputs):
            continue
        if isinstance(op, Input):
            values[number] = b.reshape(column_in(op.array), shape)
            continue
        if op.crosses_examples:
            raise NotExportable(f"its {op.name} mixes the examples of a batch.")
        if op.name not in RULES or isinstance(op, _UserOp):
            raise NotExportable(f"the op {op.name} has no ONNX form. Write it with other ops.")
        operands = [operand(i) for i in inputs]
        if isinstance(op, Embedding):
            operands = [stored(op.parameter), ids(op.ids)]
        elif isinstance(indices := getattr(op, "indices", None), Ids):
            operands.append(ids(indices))
        values[number] = Value(RULES[op.name](b, OpCall(op, operands, shape)), shape)
    if any(result._number not in values for result in results):
        raise NotExportable("its output does not depend on the examples.")
    return [values[result._number] for result in results]
