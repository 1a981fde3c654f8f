"""Formulas of several operands, with NumPy's broadcasting of shapes and of a batch of 1."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.kernels.pointwise.elementwise import Elementwise
from singa_py.kernels.pointwise.sums import sum_axes

Operand = Expression | float
Rule = Callable[..., np.ndarray]
"""Takes the program, the result's gradient, the result and the operands."""

_NUMBERS = (float, int, np.floating, np.integer)


@dataclass(frozen=True)
class Pointwise(Op):
    name: str
    function: Elementwise
    rules: tuple[Rule | None, ...] = field(default=(), compare=False)
    """For each operand, its gradient at every element of the result."""
    is_differentiable: bool = True
    numbers: tuple[bytes | None, ...] = ()
    """For each operand that is a number, its bits (which tell 0 from -0), and otherwise None."""

    def __call__(self, *operands: Operand) -> Expression:
        """Add a node. Numbers become part of its op."""
        if len(operands) == 2:
            a, b = operands
            if isinstance(a, Expression) and isinstance(b, Expression):  # by far the commonest
                return apply(self, a, b)
        expressions = [x for x in operands if isinstance(x, Expression)]
        if len(expressions) == len(operands):
            return apply(self, *expressions)
        numbers = [np.float32(x).tobytes() if isinstance(x, _NUMBERS) else None for x in operands]
        if not expressions or numbers.count(None) > len(expressions):
            kinds = " and ".join(type(x).__name__ for x in operands)
            raise TypeError(f"{self.name} takes an Expression, and others or numbers, not {kinds}")
        op = Pointwise(self.name, self.function, self.rules, self.is_differentiable, (*numbers,))
        return apply(op, *expressions)

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if inputs.count(inputs[0]) == len(inputs):
            return inputs[0]
        shape = broadcast_shapes([dim.shape for dim in inputs])
        if shape is None:
            raise self.misfit(inputs, "counted from the last axis, sizes must be equal, or 1")
        return Dim(shape, self.common_batch(inputs))

    def _operands(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rank = max(x.ndim for x in inputs)
        operands = [x if x.ndim == rank else x[:, *[None] * (rank - x.ndim)] for x in inputs]
        for place, bits in enumerate(self.numbers):
            if bits is not None:
                operands.insert(place, np.frombuffer(bits, np.float32))
        return operands

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.function(program, *self._operands(inputs)))

    def backward(self, back: Backward) -> Gradients:
        known = back.program, back.gradient, back.value, *self._operands(back.inputs)
        pairs = itertools.zip_longest(self.rules, self.numbers)
        rules = [rule for rule, bits in pairs if bits is None]
        return [
            over_copies(back, i, rule(*known)) if rule and back.wanted[i] else None
            for i, rule in enumerate(rules)
        ]


def over_copies(back: Backward, position: int, each: np.ndarray) -> np.ndarray:
    """An input's gradient: summed over its copies in each example, and then over examples."""
    shape = back.inputs[position].shape[1:]
    if shape != each.shape[1:]:
        padded = (len(each), *[1] * (each.ndim - 1 - len(shape)), *shape)
        if axes := [axis for axis, size in enumerate(padded) if size < each.shape[axis]]:
            each = sum_axes(back.program, each, axes)
        each = each.reshape(-1, *shape, copy=False)
    return back.over_batch(position, each)
