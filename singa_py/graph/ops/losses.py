"""Scores against class labels, which come in as an int64 input of shape (1,)."""

from collections.abc import Sequence

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels import elementwise, softmax
from singa_py.kernels.copies import row_major
from singa_py.kernels.program import Program


class _AgainstLabels(Op):
    def dim(self, inputs: Sequence[Dim]) -> Dim:
        scores, labels = inputs
        if len(scores.shape) != 1 or labels != Dim((1,), scores.batch):
            raise self.misfit(inputs, "it needs a vector of scores and one label an example")
        return labels


class _CrossEntropy(_AgainstLabels):
    name = "cross_entropy"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        scores, labels = inputs
        losses, slopes = program.buffer(*labels.shape), program.buffer(*scores.shape)
        softmax.softmax_loss(program, losses, slopes, row_major(program, scores), labels)
        return Result(losses, (slopes,))

    def backward(self, back: Backward) -> Gradients:
        return [elementwise.multiply(back.program, back.saved[0], back.gradient), None]


class _IsCorrect(_AgainstLabels):
    name = "is_correct"
    is_differentiable = False

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        scores, labels = inputs
        out = program.buffer(*labels.shape)
        softmax.hits(program, out, row_major(program, scores), labels)
        return Result(out)


def cross_entropy(scores: Expression, labels: Expression) -> Expression:
    """-log softmax(scores)[label] for each example."""
    return apply(_CrossEntropy(), scores, labels)


def is_correct(scores: Expression, labels: Expression) -> Expression:
    """1 where an example's first largest score is its label's, else 0."""
    return apply(_IsCorrect(), scores, labels)
