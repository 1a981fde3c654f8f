"""Ids that a graph computes, such as `x + offsets`, and sums at the positions that ids name."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from singa_py.errors import JobError
from singa_py.graph.ids import Ids
from singa_py.graph.op import SameDim
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.indexing.picks import add_picked, pick, to_ids
from singa_py.kernels.pointwise.copies import row_major


@dataclass(eq=False)
class AsIds(SameDim):
    """Passes its input on, and also writes it to the array that later ops hold as their ids."""

    out: np.ndarray
    count: int
    allowed: int | None
    user: str
    is_checked: bool = True
    name = "as_ids"
    is_differentiable = False

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        to_ids(program, self.out, row_major(program, inputs[0]))
        if self.is_checked:
            program.after_each_run(functools.partial(_check, self))
        return Result(inputs[0])

    def unchecked(self) -> "AsIds":
        return replace(self, is_checked=False)


def _check(op: AsIds) -> None:
    """The kernels that take ids skip those out of range, so it is safe to look afterwards."""
    is_outside = op.out.view(np.uint64) >= op.count
    if is_outside.any() and len(wrong := op.out[is_outside & (op.out != op.allowed)]):
        op.out[:] = 0
        raise JobError(
            f"{op.user} got the index {wrong[0]}, outside 0 to {op.count - 1}. "
            "Correct the example that holds it, or make the model larger."
        )


class ComputedIds(Ids):
    """The whole numbers in `x`. A pass raises if one is not from 0 below `count`, or `allowed`.

    They are filled when `source` is evaluated, which comes before any node that takes them.
    """

    def __init__(self, x: Expression, count: int, user: str, allowed: int | None = None) -> None:
        shape, batch = x.dim
        super().__init__(np.zeros((batch, *shape), np.int64), (0, count - 1), is_data=batch > 1)
        self.source = apply(AsIds(self.array, count, allowed, user), x)


@dataclass(frozen=True)
class _AddAt(Op):
    indices: Ids
    length: int
    is_data: bool
    name = "add_at"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (shape, batch), ids = inputs[0], self.indices.dim
        if len(shape) != 3 or shape[1] != ids.size or ids.batch not in (1, batch):
            raise self.misfit(inputs, f"it needs (outer, {ids.size}, inner) for each row of ids")
        return Dim((shape[0], self.length, shape[2]), batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = self.new_value(program, inputs)
        add_picked(program, out, row_major(program, inputs[0]), self.indices.array)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        out = back.program.buffer(*back.inputs[0].shape)
        pick(back.program, out, row_major(back.program, back.gradient), self.indices.array)
        return [out]


def add_at(x: Expression, ids: Ids, length: int) -> Expression:
    """From +0, out[:, ids[i], :] += x[:, i, :] in the order of i: the gradient of `take`."""
    ids.check("add_at", length)
    return apply(_AddAt(ids, length, ids.is_data), x)
