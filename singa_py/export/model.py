"""A finished run as an ONNX model whose outputs match those of `predict`."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
from onnx import ModelProto, TensorProto

from singa_py.data.encoding import Quantity
from singa_py.export.builder import Builder, Initializer, NotExportable, Operand, Value
from singa_py.export.inputs import NamedFeed
from singa_py.export.rules import RULES, OpCall
from singa_py.export.time_axis import Time
from singa_py.graph import Expression, Ids, Parameter, current_graph
from singa_py.graph.computation import separate_graph
from singa_py.graph.leaves import Embedding, Input, Whole
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops.shape.computed_ids import AsIds, ComputedIds
from singa_py.graph.ops.user import UserOp
from singa_py.graph.per_token import PerToken
from singa_py.use import Run
from singa_py.use.readout import Part, Readout


def onnx_model(run: Run) -> ModelProto:
    trained, readout, b = run._trained, run._readout, Builder()
    if not trained.is_static:
        raise NotExportable(
            "it builds a graph for each grain, and ONNX holds one. If that graph is always the "
            "same, set model.static = true and train again."
        )
    network = trained.pretrained and trained.pretrained.network
    generator = network.at_every_token if network and network.task == "generate" else None
    if generator is None:
        run._need_output()
    with separate_graph():
        with trained.explaining(None):
            model, weights = trained.built_on_blanks(generator) if generator else trained.static
            feed = NamedFeed(b, trained.description)
            output = model.trace(feed, weights.parameters, None).output
        assert output is not None
        scores, *probabilities = translate(
            b, readout.nodes(output), feed.value_of, weights.parameters, feed.time_of
        )
        time = feed.time_of(output.dim.lengths) if output.dim.lengths else None

    def add_output(name: str, value: Value, dtype: type = np.float32) -> None:
        if time is None:
            b.output(name, value, dtype)
        else:
            b.output(name, time.padded(value, Initializer(np.zeros((), dtype))), dtype, time.name)

    if probabilities:
        add_output("probabilities", probabilities[0])
    elif generator is None and not readout.parts:
        add_output("values", *_values(b, readout, scores))
    if quantities := [part for part in readout.parts if part.readout.kind == "values"]:
        add_output("values", _quantities(b, quantities, scores), np.float64)
    add_output("scores", scores)
    encoding = trained.description.encoding
    facts = {"encoding": encoding, "classes": readout.classes, "targets": run.targets}
    metadata = {key: msgspec.json.encode(x).decode() for key, x in facts.items() if x is not None}
    return b.model(metadata)


def _values(b: Builder, readout: Readout, scores: Value) -> tuple[Value, type]:
    values = b.reshape(scores, scores.shape[:-1]) if scores.shape[-1] == 1 else scores
    if readout.quantity is None:
        return values, np.float32
    # In float32, a large shift would swallow the model's precision.
    wide = b.add("Cast", values, to=TensorProto.DOUBLE)
    # The shift comes first, in the model's units: ONNX Runtime drops an Add that is 0 as a float32.
    shift, scale = readout.quantity.shift, readout.quantity.scale
    shifted = b.add("Add", wide, Initializer(np.array(shift / scale), "target_shift"))
    scaled = b.add("Mul", shifted, Initializer(np.array(scale), "target_scale"))
    return Value(scaled, values.shape), np.float64


def _quantities(b: Builder, parts: list[Part], scores: Value) -> Value:
    """Those of several targets that are no classes, side by side."""
    places = Initializer(np.array([part.outputs.start for part in parts]))
    wide = b.add("Cast", b.add("Gather", scores, places, axis=-1), to=TensorProto.DOUBLE)
    units = [part.readout.quantity or Quantity(0.0, 1.0) for part in parts]
    shifts = Initializer(np.array([own.shift / own.scale for own in units]), "target_shift")
    scales = Initializer(np.array([own.scale for own in units]), "target_scale")
    return Value(b.add("Mul", b.add("Add", wide, shifts), scales), (len(parts),))


def _ids_of(op: object) -> Ids | None:
    held = (getattr(op, name, None) for name in ("ids", "indices", "labels"))
    return next((x for x in held if isinstance(x, Ids)), None)


def translate(
    b: Builder,
    results: Sequence[Expression],
    column_in: Callable[[np.ndarray], Value],
    parameters: Mapping[str, Parameter],
    time_of: Callable[[Lengths], Time] | None = None,
) -> list[Value]:
    """Translate the nodes that `results` need into ONNX nodes.

    `column_in` maps one of the graph's input buffers to its ONNX value, and `time_of` does the like
    for lengths. A node that does not depend on the examples is computed now, and stored as an
    initializer.
    """
    graph, labels = current_graph(), {parameter: name for name, parameter in parameters.items()}
    nodes, needed = graph._nodes, {result._number for result in results}
    for number in reversed(range(len(nodes))):
        if number in needed:
            needed.update(nodes[number].inputs)
            if isinstance(held := _ids_of(nodes.ops[number]), ComputedIds):
                needed.add(held.source._number)
        if isinstance(op := nodes.ops[number], AsIds):
            nodes.ops[number] = op.unchecked()  # constants are computed beside blank examples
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

    def time(lengths: Lengths | None) -> Time | None:
        return time_of(lengths) if time_of and lengths else None

    def ids(given: Ids) -> Operand:
        if isinstance(given, ComputedIds):
            source = operand(given.source._number)
            if isinstance(source, Initializer):
                return Initializer(source.array.astype(np.int64))
            return Value(b.add("Cast", source, to=TensorProto.INT64), source.shape)
        if time_of and given.lengths:
            for start, positions in given.lengths.shifted_positions.items():
                if given.array.base is positions:
                    return time_of(given.lengths).positions_from(start)
        if not given.is_data and len(given.array) > 1:
            raise NotExportable(f"it has ids for a fixed batch of {len(given.array)}.")
        return column_in(given.array) if given.is_data else Initializer(given.array[0])

    for number in sorted(needed):
        op, inputs, dim, _ = nodes[number]
        op, shape = op.op if isinstance(op, PerToken) else op, dim.of_tokens.shape
        if not op.is_data and not any(i in values for i in inputs):
            continue
        if isinstance(op, Input):
            values[number] = b.reshape(column_in(op.array), shape)
            continue
        if op.crosses_examples:
            raise NotExportable(f"its {op.name} mixes the examples of a batch.")
        if op.name not in RULES or isinstance(op, UserOp):
            raise NotExportable(f"the op {op.name} has no ONNX form. Write it with other ops.")
        operands = [operand(i) for i in inputs]
        if isinstance(op, Embedding):
            operands = [stored(op.parameter), ids(op.ids)]
        elif held := _ids_of(op):
            operands.append(ids(held))
        times = [time(x.lengths) for x in (dim, *(nodes[i].dim for i in inputs))]
        values[number] = Value(RULES[op.name](b, OpCall(op, operands, shape, times)), shape)
    if any(result._number not in values for result in results):
        raise NotExportable("its output does not depend on the examples.")
    return [values[result._number] for result in results]
