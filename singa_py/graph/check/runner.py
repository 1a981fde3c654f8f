"""Runs a function of expressions on given arrays, eagerly or as a plan, for `check_op`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.graph.computation import Expression, apply, current_graph, separate_graph
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Input
from singa_py.graph.op import Backward, Gradients
from singa_py.graph.ops.shape.reductions import sum, sum_batch
from singa_py.graph.parameter import Parameter
from singa_py.graph.plan.capture import capture, takes_many_grains
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime.compiler import Argument, Kernel
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.user import UserKernel

Outcome = dict[int | None, np.ndarray]
"""The value under the key None, and each float operand's gradient under its position."""


class _Tap(Input):
    """An input that records its gradient. Its operand is a parameter, so that it gets one."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.gradient = array, np.zeros_like(array)

    def backward(self, back: Backward) -> Gradients:
        copy(back.program, self.gradient, back.gradient)
        return [None]


class RecordingProgram(Program):
    """A program that fills each new buffer with `fill`, and records the users' kernels it calls."""

    def __init__(self, fill: float) -> None:
        super().__init__()
        self.fill = fill
        self.user_kernels: list[UserKernel] = []

    def buffer(self, *shape: int) -> np.ndarray:
        buffer = super().buffer(*shape)
        buffer.fill(self.fill)
        return buffer

    def call(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        if isinstance(kernel, UserKernel):
            self.user_kernels.append(kernel)
        super().call(kernel, tasks, *arguments)


class _OpGraph(NamedTuple):
    value: Expression
    parameters: dict[int, Parameter]
    """A parameter for each float operand: the operand itself if shared, or else its tap's."""
    taps: dict[int, _Tap]

    def outcome(self, value: np.ndarray, gradient: Callable[[Parameter], np.ndarray]) -> Outcome:
        return {None: value} | {
            i: self.taps[i].gradient if i in self.taps else gradient(parameter)[None]
            for i, parameter in self.parameters.items()
        }


class OpRunner:
    """Runs a function on operands, giving its value and the gradients of a random weighted sum.

    An operand of one row is shared. `rows` chooses examples from the others, and may repeat them.
    """

    def __init__(self, function: Callable[..., Expression], operands: list[np.ndarray]) -> None:
        self._function, self.operands = function, operands
        self.all_rows = np.arange(max(map(len, operands)))
        with separate_graph() as graph:
            value = self._build(operands, self.all_rows).value
            shape, batch = value.dim
            self.crosses_examples = any(node.op.crosses_examples for node in graph._prefix(value))
            self.takes_many_grains = takes_many_grains([value], len(self.all_rows))
        self.weights = np.random.default_rng(0).standard_normal((batch, *shape), np.float32)

    def _build(self, operands: list[np.ndarray], rows: np.ndarray) -> _OpGraph:
        arguments: list[Expression | Ids] = []
        parameters, taps = {}, {}
        for i, array in enumerate(operands):
            if array.dtype != np.float32:
                arguments.append(Ids.of(_choose(array, rows)))
                continue
            parameters[i] = Parameter(array[0])
            leaf = current_graph().add_parameters(parameters[i])
            if len(array) > 1:
                taps[i] = _Tap(array[rows])
                leaf = apply(taps[i], leaf)
            arguments.append(leaf)
        return _OpGraph(self._function(*arguments), parameters, taps)

    def _loss(self, value: Expression, rows: np.ndarray) -> Expression:
        return sum(value * apply(Input(_choose(self.weights, rows))))

    def value(self, operands: list[np.ndarray]) -> np.ndarray:
        with separate_graph() as graph:
            value = graph.get_value(self._build(operands, self.all_rows).value)
        return value.reshape(self.weights.shape)

    def eager(self, rows: np.ndarray) -> Outcome:
        with separate_graph() as graph:
            built = self._build(self.operands, rows)
            graph.backward(sum_batch(self._loss(built.value, rows)))
            value = graph.get_value(built.value).reshape(-1, *self.weights.shape[1:])
        return built.outcome(value, lambda parameter: parameter.gradient)

    def planned(self, program: RecordingProgram, rows: np.ndarray, grain: int) -> Outcome:
        with separate_graph():
            built = self._build(self.operands, rows)
            gradients = {p: np.full_like(p.value, program.fill) for p in built.parameters.values()}
            outputs = [self._loss(built.value, rows), built.value]
            _, value = capture(program, outputs, grain, gradients)
        program.run()
        return built.outcome(value, gradients.__getitem__)


def _choose(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array[rows] if len(array) > 1 else array
