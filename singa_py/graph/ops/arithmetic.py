"""Element-wise arithmetic on values of one shape. A batch of 1 serves any batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels import elementwise
from singa_py.kernels.elementwise import Elementwise
from singa_py.kernels.program import Program

_Rule = Callable[[Backward], np.ndarray]


@dataclass(eq=False)
class _Binary(Op):
    name: str
    function: Elementwise
    rules: tuple[_Rule, _Rule]

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if inputs[0].shape != inputs[1].shape:
            raise self.misfit(inputs, "the shapes must be equal")
        return Dim(inputs[0].shape, self.common_batch(inputs))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.function(program, *inputs))

    def backward(self, back: Backward) -> Gradients:
        return [
            back.over_batch(i, rule(back)) if back.wanted[i] else None
            for i, rule in enumerate(self.rules)
        ]


def _unchanged(back: Backward) -> np.ndarray:
    return back.gradient


def _negated(back: Backward) -> np.ndarray:
    return elementwise.multiply(back.program, back.gradient, -1.0)


def _times_input(position: int) -> _Rule:
    return lambda back: elementwise.multiply(back.program, back.gradient, back.inputs[position])


_ADD = _Binary("add", elementwise.add, (_unchanged, _unchanged))
_SUB = _Binary("sub", elementwise.subtract, (_unchanged, _negated))
_MUL = _Binary("mul", elementwise.multiply, (_times_input(1), _times_input(0)))


def add(a: Expression, b: Expression) -> Expression:
    return apply(_ADD, a, b)


def sub(a: Expression, b: Expression) -> Expression:
    return apply(_SUB, a, b)


def mul(a: Expression, b: Expression) -> Expression:
    return apply(_MUL, a, b)


def square(x: Expression) -> Expression:
    return mul(x, x)
