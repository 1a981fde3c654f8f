"""What each op does with a ragged operand, unless it reads the lengths itself.

Most act on each token alone, and need only be listed. An op that has no rule here is refused.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from singa_py.graph.computation import Expression, apply, on_ragged
from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Op
from singa_py.graph.ops.linalg.linear import Linear, linear
from singa_py.graph.ops.linalg.matmul import Matmul
from singa_py.graph.ops.nn import custom_gradients, losses, noise, norms
from singa_py.graph.ops.nn.softmax import Softmax
from singa_py.graph.ops.pointwise import activations
from singa_py.graph.ops.pointwise.broadcast import Pointwise
from singa_py.graph.ops.shape import indexing, reductions, running_sums, sequences, shapes
from singa_py.graph.per_token import MIXES_TOKENS, PerToken

Operands = Sequence[Expression]


def _lengths_of(operands: Operands) -> Lengths:
    return next(lengths for x in operands if (lengths := x.dim.lengths))


def _misfit(op: Op, operands: Operands, reason: str = MIXES_TOKENS) -> ValueError:
    return op.misfit([x.dim for x in operands], reason)


def _per_token(op: Op, operands: Operands, keeps_time: bool = True) -> Expression:
    if not keeps_time:
        raise _misfit(op, operands)
    return apply(PerToken(op, _lengths_of(operands)), *operands)


@on_ragged.register(Pointwise)
@on_ragged.register(activations.Activation)
@on_ragged.register(activations.SavesSlopes)
@on_ragged.register(custom_gradients.StopGradient)
@on_ragged.register(custom_gradients.ScaleGradient)
@on_ragged.register(losses.BinaryCrossEntropy)
@on_ragged.register(noise.Noise)
def _element_wise(op: Op, operands: Operands) -> Expression:
    """An operand with one value for each example is repeated for each of its tokens."""
    lengths, rank = _lengths_of(operands), max(len(x.dim.shape) for x in operands)

    def for_each_token(x: Expression) -> Expression:
        time, *rest = *[1] * (rank - len(x.dim.shape)), *x.dim.shape
        if not isinstance(time, Lengths) and (x.dim.lengths or time != 1):
            raise _misfit(op, operands)
        if x.dim.lengths or x.dim.batch == 1:
            return x
        return apply(sequences.RepeatOverTime(lengths, tuple(rest)), x)

    return _per_token(op, [*map(for_each_token, operands)])


@on_ragged.register(Linear)
@on_ragged.register(norms.LayerNorm)
def _along_last_axis(op: Op, operands: Operands) -> Expression:
    x, *weights = (x.dim for x in operands)
    return _per_token(op, operands, len(x.shape) > 1 and not any(w.lengths for w in weights))


@on_ragged.register
def _matmul(op: Matmul, operands: Operands) -> Expression:
    x, weight = operands
    shape, batch = weight.dim
    if weight.dim.lengths or batch > 1 or len(shape) > 2 or len(x.dim.shape) < 2:
        raise _misfit(op, operands, "a ragged value takes one matrix or vector for all examples")
    if x.dim.shape[-1] != shape[0]:
        raise _misfit(op, operands, f"it needs {x.dim.shape[-1]} rows on the right")
    if len(shape) == 1:
        return linear(x, weight[None])[..., 0]
    return linear(x, shapes.transpose(weight))


@on_ragged.register
def _against_labels(op: losses.AgainstLabels, operands: Operands) -> Expression:
    (scores,), labels = operands, op.labels
    if labels.dim != (scores.dim.shape[:-1], scores.dim.batch) or labels.lengths is None:
        raise _misfit(op, operands, f"it needs a label for each row, not {labels.dim}")
    op = copy.copy(op)
    op.labels = Ids(labels.array, labels.extremes, labels.is_data)
    return _per_token(op, operands)


@on_ragged.register
def _softmax(op: Softmax, operands: Operands) -> Expression:
    if op.axis:
        return _per_token(op, operands)
    (x,) = operands
    shifted = x - custom_gradients.stop_gradient(reductions.max(x, 0, keepdims=True))
    powers = activations.exp(shifted)
    total = reductions.sum(powers, 0, keepdims=True)
    return shifted - activations.log(total) if op.as_log else powers / total


@on_ragged.register
def _reduction(op: reductions.Reduction, operands: Operands) -> Expression:
    """Each token is reduced first, and then an example's tokens."""
    (x,), (first, *others) = operands, op.axes
    if first != 1:
        return _per_token(op, operands)
    shape = op.shape(x.dim.shape, op.keepdims)
    if others:
        x = _per_token(replace(op, axes=tuple(others), keepdims=True), operands)
    kind = sequences.MaxOverTime if isinstance(op, reductions.Max) else sequences.SumOverTime
    return shapes.reshape(apply(kind(_lengths_of(operands)), x), shape)


@on_ragged.register
def _cumsum(op: running_sums.Cumsum, operands: Operands) -> Expression:
    return _per_token(op, operands, op.axis > 0)


@on_ragged.register
def _join(op: shapes.Join, operands: Operands) -> Expression:
    return _per_token(op, operands, op.axis > 0 and all(x.dim.lengths for x in operands))


@on_ragged.register
def _transpose(op: shapes.Transpose, operands: Operands) -> Expression:
    return _per_token(op, operands, op.axes[0] == 0)


@on_ragged.register
def _take(op: indexing.Take, operands: Operands) -> Expression:
    if isinstance(op.indices, Ids):
        raise _misfit(op, operands, "a ragged value takes only a list of positions")
    return _per_token(op, operands)


@on_ragged.register
def _view(op: indexing.View, operands: Operands) -> Expression:
    time, *rest = op.picks
    if time == range(indexing.ANY_LENGTH):
        return _per_token(replace(op, picks=(range(1), *rest)), operands)
    if time not in (0, indexing.ANY_LENGTH - 1):
        raise _misfit(op, operands, "an axis of varying length takes only :, 0 and -1")
    token = apply(sequences.EndOfTime(_lengths_of(operands), is_last=time != 0), *operands)
    return apply(replace(op, picks=(0, *rest)), token)
