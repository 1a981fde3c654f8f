"""An imported module as a static model function. It needs neither PyTorch nor the user's code."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from singa_py.graph import Expression, current_graph, leaves
from singa_py.graph.computation import apply
from singa_py.graph.ids import IdError
from singa_py.nn.initial import Initial, Loaded
from singa_py.nn.scope import LayerTrace, Scope
from singa_py.pytorch.instructions import Interpreter
from singa_py.pytorch.program import Instruction, ModuleProgram
from singa_py.tensor import Table


class ModuleFunction:
    """Calling it gives the terms of a module that has its own loss. Any other has only `output`."""

    def __init__(
        self, program: ModuleProgram, initial: Callable[[str], Initial] = lambda name: Loaded()
    ) -> None:
        self.program, self._initial = program, initial
        self._constants = [constant.as_example() for constant in program.constants]

    def output(self, batch: Table, scope: Scope) -> Expression:
        return self(batch, scope)["output"]

    def __call__(self, batch: Table, scope: Scope) -> dict[str, Expression]:
        program, call = self.program, scope._call
        routine = program.training if scope.training else program.evaluation
        interpreter = self.declare(scope)
        if call.recorded is not None and program.submodules:
            inside: list[Any] = []
            for instruction in program.submodules.instructions:
                inside.append(_run(interpreter, instruction, inside))
            for name, position in program.submodules.results.items():
                call.record(name, inside[position])
        values: list[Any] = []
        for layer, instructions in itertools.groupby(routine.instructions, lambda x: x.layer):
            first = len(current_graph()._nodes)
            for instruction in instructions:
                values.append(_run(interpreter, instruction, values))
            nodes = range(first, len(current_graph()._nodes))
            if call.may_declare and layer in program.layers and nodes:
                dim = current_graph()._nodes[-1].dim
                call.visits.append(LayerTrace(layer, program.layers[layer], nodes, dim, []))
        results: dict[str, Expression] = {name: values[i] for name, i in routine.results.items()}
        if call.may_declare and "output" not in results and program.output_shape is not None:
            # Training does not compute the output, but a model's first call must show its shape.
            shape = call.inputs.rows, *(program.output_shape or (1,))
            results["output"] = apply(leaves.Constant(np.broadcast_to(np.float32(0), shape)))
        return results

    def declare(self, scope: Scope) -> Interpreter:
        interpreter = Interpreter(scope, self._constants)
        for name, spec in self.program.tensors.items():
            if spec.is_declared:
                interpreter.declare(name, spec, self._initial(name))
                if scope._call.may_declare:
                    scope._call.declarations.ties |= {x: name for x in spec.names if x != name}
        return interpreter


def _run(interpreter: Interpreter, instruction: Instruction, values: list[Any]) -> Any:
    try:
        inputs = [
            None if x is None else float(x) if isinstance(x, str) else values[x]
            for x in instruction.inputs
        ]
        return interpreter.run(instruction.op, inputs, instruction.settings)
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        if isinstance(error, IdError):  # the data's fault
            raise
        raise ValueError(
            f"instruction {len(values)} ({instruction.op}) of the imported module is damaged: "
            f"{error!r}"
        ) from error
