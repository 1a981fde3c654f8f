"""Functions of one element."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels import elementwise
from singa_py.kernels.elementwise import Elementwise
from singa_py.kernels.program import Program


@dataclass(eq=False)
class _Activation(Op):
    name: str
    function: Elementwise
    gradient_from_result: Elementwise

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.function(program, inputs[0]))

    def backward(self, back: Backward) -> Gradients:
        gradient = back.program.buffer_like(back.value)
        self.gradient_from_result.into(back.program, gradient, back.gradient, back.value)
        return [gradient]


RELU = _Activation("relu", elementwise.relu, elementwise.relu_gradient)
_TANH = _Activation("tanh", elementwise.tanh, elementwise.tanh_gradient)
_SIGMOID = _Activation("sigmoid", elementwise.sigmoid, elementwise.sigmoid_gradient)


@dataclass
class FusedRelu(Op):
    """What is left in a plan of a relu that a neighbour computes."""

    in_backward_too: bool
    name = "relu"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(inputs[0])

    def backward(self, back: Backward) -> Gradients:
        return [back.gradient] if self.in_backward_too else RELU.backward(back)


def relu(x: Expression) -> Expression:
    return apply(RELU, x)


def tanh(x: Expression) -> Expression:
    return apply(_TANH, x)


def sigmoid(x: Expression) -> Expression:
    return apply(_SIGMOID, x)
