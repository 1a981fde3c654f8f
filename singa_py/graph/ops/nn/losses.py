"""Losses. Each gives a value for every position, for the caller to add up."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.computation import current_graph
from singa_py.graph.ids import Ids
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.graph.ops.nn.softmax import log_softmax
from singa_py.graph.ops.pointwise import activations
from singa_py.graph.ops.pointwise.broadcast import Pointwise
from singa_py.graph.ops.shape import reductions
from singa_py.kernels.nn import losses
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import row_major

IGNORED = -100
"""The label of a position that takes no part, such as padding."""


class AgainstLabels(Op):
    """Takes scores (*positions, classes) and holds labels (*positions)."""

    def __init__(
        self, labels: Ids, class_weights: tuple[float, ...] | None = None, smoothing: float = 0.0
    ) -> None:
        self.labels, self.class_weights, self.smoothing = labels, class_weights, smoothing
        self.is_data, self.merge_key = labels.is_data, (class_weights, smoothing)

    def merged(self, ops: Sequence[Self]) -> Op:
        labels = Ids.joined([op.labels for op in ops])
        return type(self)(labels, self.class_weights, self.smoothing)

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (*positions, classes), batch = inputs[0]
        if self.labels.dim != (tuple(positions), batch):
            raise self.misfit(inputs, f"it needs a label for each row, not {self.labels.dim}")
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise self.misfit(inputs, f"it has {len(self.class_weights)} class weights")
        self.labels.check(self.name, classes, allowed=IGNORED)
        return Dim(tuple(positions) or (1,), batch)

    def weights(self, scores: np.ndarray) -> np.ndarray:
        return np.array(self.class_weights or np.ones(scores.shape[-1]), np.float32)

    def buffer(self, program: Program, scores: np.ndarray) -> np.ndarray:
        return program.buffer(len(scores), *(scores.shape[1:-1] or (1,)))


class _CrossEntropy(AgainstLabels):
    name = "cross_entropy"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x = row_major(program, inputs[0])
        out, slopes = self.buffer(program, x), program.buffer(*x.shape)
        labels, weights = self.labels.array, self.weights(x)
        losses.softmax_loss(program, out, slopes, x, labels, weights, self.smoothing)
        return Result(out, (slopes,))

    def backward(self, back: Backward) -> Gradients:
        (slopes,) = back.saved
        gradient = back.gradient if slopes.ndim == 2 else back.gradient[..., None]
        return [elementwise.multiply(back.program, slopes, gradient)]


class _IsCorrect(AgainstLabels):
    name = "is_correct"
    is_differentiable = False

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = self.buffer(program, inputs[0])
        losses.hits(program, out, row_major(program, inputs[0]), self.labels.array)
        return Result(out)


class _LabelWeights(AgainstLabels):
    name = "label_weights"
    is_differentiable = False

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = self.buffer(program, inputs[0])
        losses.label_weights(program, out, self.labels.array, self.weights(inputs[0]))
        return Result(out)


@dataclass(frozen=True)
class BinaryCrossEntropy(Op):
    pos_weight: float
    name = "binary_cross_entropy"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if inputs[0] != inputs[1]:
            raise self.misfit(inputs, "it needs a target for each score")
        return inputs[0]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(losses.logistic_loss(program, *inputs, self.pos_weight))

    def backward(self, back: Backward) -> Gradients:
        slopes = losses.logistic_slope(back.program, *back.inputs, self.pos_weight)
        return [elementwise.multiply(back.program, slopes, back.gradient), None]


def _huber_gradient(
    program: Program, gradient: np.ndarray, x: np.ndarray, other: np.ndarray, delta: np.ndarray
) -> np.ndarray:
    """The gradient of `x`. The loss is symmetric, so `x` may be the output or the target."""
    slopes = losses.huber_slope(program, x, other, delta)
    elementwise.multiply.into(program, slopes, slopes, gradient)
    return slopes


_HUBER = Pointwise(
    "huber_loss",
    losses.huber_loss,
    (
        lambda p, g, y, output, target, delta: _huber_gradient(p, g, output, target, delta),
        lambda p, g, y, output, target, delta: _huber_gradient(p, g, target, output, delta),
        None,
    ),
)


@functools.lru_cache(maxsize=1024)
def _plain_cross_entropy(label: int) -> Op:
    """Cached, because a recursive model asks for a loss at every node."""
    return _CrossEntropy(Ids.of(label))


def cross_entropy(
    scores: Expression,
    labels: Ids | ArrayLike | Expression,
    class_weights: Sequence[float] | None = None,
    label_smoothing: float = 0.0,
) -> Expression:
    """-log softmax(scores)[label] along the last axis, with PyTorch's weights and smoothing.

    `labels` has shape (batch, *positions), or is one number. A label of -100 gives 0. Soft
    labels are an expression of the scores' shape, which holds each class's probability.
    """
    if type(labels) is int and class_weights is None and not label_smoothing:
        return apply(_plain_cross_entropy(labels), scores)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    weights = None if class_weights is None else tuple(class_weights)
    if isinstance(labels, Expression):
        return _soft_cross_entropy(scores, labels, weights, label_smoothing)
    return apply(_CrossEntropy(Ids.of(labels), weights, label_smoothing), scores)


def _soft_cross_entropy(
    scores: Expression, labels: Expression, weights: tuple[float, ...] | None, smoothing: float
) -> Expression:
    _check_same_shape("cross_entropy", scores, labels)
    classes = scores.dim.shape[-1]
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / classes
    if weights is not None:
        if len(weights) != classes:
            raise ValueError(f"cross_entropy of {scores.dim}: it has {len(weights)} class weights")
        labels = labels * current_graph().add_input((classes,), weights)
    return 0.0 - reductions.sum(log_softmax(scores) * labels, -1)


def _check_same_shape(op: str, output: Expression, target: Expression) -> None:
    """Broadcasting would compare each output with other outputs' targets, and say nothing."""
    if dim_of(output).shape != dim_of(target).shape:
        raise ValueError(f"{op} of {output.dim} and {target.dim}: their shapes must be equal")


def is_correct(scores: Expression, labels: Ids | ArrayLike) -> Expression:
    """1 where the first largest score along the last axis is the label's, else 0."""
    return apply(_IsCorrect(Ids.of(labels)), scores)


def label_weights(
    scores: Expression, labels: Ids, class_weights: tuple[float, ...] | None
) -> Expression:
    """What each position adds to the divisor of a mean cross-entropy."""
    return apply(_LabelWeights(labels, class_weights), scores)


def binary_cross_entropy(
    scores: Expression, targets: Expression, pos_weight: float = 1.0
) -> Expression:
    """The loss of each sigmoid(score) against its target from 0 to 1, which gets no gradient."""
    return apply(BinaryCrossEntropy(pos_weight), scores, targets)


def l1_loss(output: Expression, target: Expression) -> Expression:
    """|output - target| of each element."""
    _check_same_shape("l1_loss", output, target)
    return activations.abs(output - target)


def huber_loss(output: Expression, target: Expression, delta: float = 1.0) -> Expression:
    """e * e / 2 for each error e below `delta` in size, and otherwise delta * (|e| - delta / 2)."""
    _check_same_shape("huber_loss", output, target)
    if not 0 < delta < math.inf:
        raise ValueError(f"huber_loss: delta must be finite and above 0, not {delta}")
    return _HUBER(output, target, delta)
