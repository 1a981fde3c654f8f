"""Runs a program as a model, eagerly, as a plan and in ONNX Runtime."""

import numpy as np
import onnxruntime

from singa_py.export.builder import Builder
from singa_py.export.model import translate
from singa_py.graph.computation import separate_graph
from singa_py.graph.ids import extremes_of
from singa_py.graph.plan.capture import capture
from singa_py.kernels.runtime.program import Program
from singa_py.pytorch.function import ModuleFunction
from singa_py.pytorch.importer.values.writer import SampleInputs


class NamedInputs(SampleInputs):
    def __init__(self, columns):
        ids = {name: extremes_of(x) for name, x in columns.items() if x.dtype == np.int64}
        super().__init__(columns, ids)
        self.names = []

    def floats(self, column):
        self.names.append((array := super().floats(column), column))
        return array

    def ids(self, column):
        self.names.append(((ids := super().ids(column)).array, column))
        ids.is_data = True
        return ids


def traced(program, state, inputs, training=False):
    """Adds the model to the current graph, and returns its results and its parameters."""
    function, scope = ModuleFunction(program), inputs.scope(training)
    function.declare(scope)
    for name, parameter in scope._call.parameters.items():
        parameter._value = np.array(state[name], np.float32, ndmin=1)
    return function(None, scope), scope._call.parameters


def planned_output(program, state, columns):
    with separate_graph():
        results, _ = traced(program, state, NamedInputs(columns))
        (output,) = capture(plan := Program(), [results["output"]], None, {})
    plan.run()
    return output


def onnx_output(program, state, columns):
    """The model is exported for two blank examples, as a run's is."""
    b, declared = Builder(), {}
    inputs = NamedInputs({name: np.zeros_like(x[:2]) for name, x in columns.items()})

    def column_in(buffer):
        name = next(name for array, name in inputs.names if array is buffer)
        if name not in declared:
            declared[name] = b.input(name, columns[name].dtype.type, columns[name].shape[1:])
        value = declared[name]
        return value._replace(name=b.add("Cast", value, to=1 if buffer.dtype == np.float32 else 7))

    with separate_graph():
        results, parameters = traced(program, state, inputs)
        b.output("result", *translate(b, [results["output"]], column_in, parameters))
    session = onnxruntime.InferenceSession(b.model({}).SerializeToString())
    return session.run(None, {name: columns[name] for name in declared})[0]
