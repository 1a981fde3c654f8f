"""Operations that users define with their own kernels."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime.user import UserFunction


@dataclass(eq=False)
class UserOp(Op):
    name: str
    shape_rule: Callable[..., Sequence[int]]
    value: UserFunction
    gradients: UserFunction

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        try:
            shape = tuple(map(operator.index, self.shape_rule(*(dim.shape for dim in inputs))))
        except ValueError as error:
            raise self.misfit(inputs, str(error)) from error
        if min(shape, default=0) < 1:
            raise self.misfit(inputs, f"a result needs an axis, and no size below 1, not {shape}")
        return Dim(shape, self.common_batch(inputs))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out, dense = self.new_value(program, inputs), [row_major(program, x) for x in inputs]
        self.value(program, [out], dense)
        return Result(out, (out, *dense))

    def backward(self, back: Backward) -> Gradients:
        program = back.program
        each = [program.buffer(len(back.value), *x.shape[1:]) for x in back.inputs]
        self.gradients(program, each, [row_major(program, back.gradient), *back.saved])
        return [back.over_batch(i, part) if back.wanted[i] else None for i, part in enumerate(each)]


def define_op(
    name: str,
    shape: Callable[..., Sequence[int]],
    forward: Callable[..., None],
    backward: Callable[..., None],
) -> Callable[..., Expression]:
    """Make an op from two functions that numba can compile. Call the result on expressions.

    For operands a, b, ...: `shape(a_shape, b_shape, ...)` gives the result's shape, or raises
    ValueError. `forward(out, a, b, ...)` writes all of `out`, and `backward(a_gradient, b_gradient,
    ..., out_gradient, out, a, b, ...)` all of each operand's gradient. Both see one example at a
    time, as contiguous float32 arrays; the gradient of a shared operand is summed for them.
    They should take exp, log and the like from `kernel_math`. Test the op with `check_op`.
    """
    op = UserOp(
        name,
        shape,
        UserFunction(f"the forward kernel of {name}", forward),
        UserFunction(f"the backward kernel of {name}", backward),
    )

    def add_node(first: Expression, *others: Expression) -> Expression:
        return apply(op, first, *others)

    # A model that is defined inline makes this call again in other processes.
    vars(add_node)["definition"] = name, shape, forward, backward
    return add_node
