"""Plays a case's list of steps on this thread's graph."""

import numpy as np

from singa_py import graph
from singa_py.graph import Dim, Index, Parameter

OPERATIONS = ("add", "mul", "matmul", "tanh", "square", "sum", "sum_batch")


class Player:
    def __init__(self, inputs):
        self.graph = graph.current_graph()
        self.graph.reset()
        initial = inputs.get("params", {}) | inputs.get("tables", {})
        self.parameters = {name: Parameter(value) for name, value in initial.items()}
        self.nodes, self.indices, self.results = {}, {}, []

    def play(self, op, *arguments):
        match op, *arguments:
            case "forward" | "incremental_forward" | "get_value", name:
                self.results.append(getattr(self.graph, op)(self.nodes[name]))
            case "dim", name:
                shape, batch = self.graph.get_dimension(self.nodes[name])
                self.results.append({"shape": list(shape), "batch": batch})
            case "grad", name:
                self.results.append(self.parameters[name].gradient.copy())
            case ("version",):
                self.results.append(self.graph.version)
            case "backward", name:
                self.graph.backward(self.nodes[name])
            case "set_param", name, value:
                self.parameters[name].value = value
            case "set_index", name, index:
                if isinstance(self.indices[name], Index):
                    self.indices[name].value = index
                else:
                    self.indices[name][:] = index
                self.graph.invalidate()
            case (_,):
                getattr(self.graph, op)()
            case _, name, *rest:
                self.nodes[name] = self.node(op, name, *rest)

    def node(self, op, name, *arguments):
        match op, *arguments:
            case "scalar", value:
                return self.graph.add_input(value)
            case "input", data:
                return self.graph.add_input(np.shape(data), data)
            case "batch_input", data:
                return self.graph.add_input(Dim(np.shape(data)[1:], len(data)), data)
            case "sparse_input", shape, *entries:
                return self.graph.add_input(shape, *entries)
            case "batch_sparse_input", [batch, *shape], *entries:
                return self.graph.add_input(Dim(shape, batch), *entries)
            case "param" | "const_param", parameter:
                return getattr(self.graph, f"add_{op}eters")(self.parameters[parameter])
            case "lookup" | "const_lookup", table, index:
                self.indices[name] = list(index) if isinstance(index, list) else Index(index)
                return getattr(self.graph, f"add_{op}")(self.parameters[table], self.indices[name])
        assert op in OPERATIONS
        return getattr(graph, op)(*(self.nodes[operand] for operand in arguments))


def check(case):
    player = Player(case["inputs"])
    for step in case["inputs"]["steps"]:
        try:
            player.play(*step)
        except (ValueError, IndexError, RuntimeError):
            player.results.append({"error": step[0]})
            break
    for ours, expected in zip(player.results, case["expected"], strict=True):
        if isinstance(ours, np.ndarray):
            assert ours.shape == np.shape(expected)
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)
        else:
            assert ours == expected
