"""Scores turned into probabilities along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import SameDim
from singa_py.graph.ops import Backward, Expression, Gradients, Program, Result, apply
from singa_py.graph.ops.axes import checked_axis, dim_of
from singa_py.kernels.nn import distributions
from singa_py.kernels.pointwise.copies import row_major


@dataclass(frozen=True)
class Softmax(SameDim):
    name: str
    axis: int
    as_log: bool

    def _swapped(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(self.axis + 1, -1)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        scores = row_major(program, self._swapped(inputs[0]))
        rows = distributions.softmax(program, scores, self.as_log)
        return Result(self._swapped(rows), (rows,))

    def backward(self, back: Backward) -> Gradients:
        program, (rows,) = back.program, back.saved
        gradient = row_major(program, self._swapped(back.gradient))
        return [self._swapped(distributions.softmax_gradient(program, gradient, rows, self.as_log))]


def softmax(x: Expression, axis: int = -1) -> Expression:
    """exp(x) over its sum along an axis. A score of -inf gets the probability 0."""
    return apply(Softmax("softmax", checked_axis("softmax", dim_of(x), axis), False), x)


def log_softmax(x: Expression, axis: int = -1) -> Expression:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    return apply(Softmax("log_softmax", checked_axis("log_softmax", dim_of(x), axis), True), x)
