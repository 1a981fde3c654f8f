"""Losses"""

import math
from dataclasses import replace
from typing import Any

import torch

from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.pytorch.importer.rules.indexing import gathered, indexed
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.batch_sums import sum_over
from singa_py.pytorch.importer.values.folding import is_constant, values_of
from singa_py.pytorch.importer.values.layout import per_example
from singa_py.pytorch.importer.values.tensors import Divisor, LazyTensor, common_lead, where
from singa_py.pytorch.importer.values.writer import Emitted

_NONE, _MEAN, _SUM = range(3)


def _may_hold(x: Emitted, number: int) -> bool:
    """False only if `x` is part of a column whose extremes rule the number out."""
    while x.op in ("reshape", "transpose", "slice"):
        x = x.operands[0]
    extremes = x.writer.inputs.extremes.get(x.settings["column"]) if x.op == "input" else None
    return not extremes or min(extremes) <= number <= max(extremes)


def _reduced(
    losses: LazyTensor, weights: LazyTensor, reduction: int, labels: LazyTensor | None, classes: int
) -> LazyTensor:
    """`labels` are given if each of them has the weight 1 in the job's data."""
    if reduction == _NONE:
        return losses
    loss, weight = (sum_over(x, range(x.ndim)).reshape() for x in (losses, weights))
    if reduction == _SUM or loss.divisor is None:
        return loss if reduction == _SUM else loss / weight

    def usual_weight() -> float:
        assert labels is not None
        if not labels.writer.training:  # a finished run may be evaluated on other data
            user = "a loss that was imported for labels of which none is ignored"
            labels.writer.effects.append(labels.source.then("in_range", count=classes, user=user))
        return per_example(math.prod(labels.shape))

    return replace(loss, divisor=Divisor(True, weight.dense(), usual_weight if labels else None))


@rule("cross_entropy_loss")
def _cross_entropy(
    call: AtenCall,
    scores: LazyTensor,
    labels: LazyTensor,
    weights: LazyTensor | None,
    *options: Any,
) -> Any:
    reduction, ignored, smoothing = options
    if call.types[1].is_floating_point or not (weights is None or is_constant(weights)):
        return NotImplemented
    scores = scores.movedim(min(1, scores.ndim - 1), -1).for_each_example()
    scores.example_axis(-1, "takes classes")
    lead, classes, own = common_lead([scores, labels]), scores.shape[-1], labels
    if ignored != IGNORED:
        own = where(labels.eq(ignored), IGNORED, labels)
    ids = call.writer.ids(own.for_each_example().dense(), classes, "cross_entropy", ignores=True)
    rows, listed = scores.dense([*ids.shape, classes]), weights and values_of(weights).tolist()
    each = rows.then("cross_entropy", ids, class_weights=listed, label_smoothing=smoothing)
    counts = rows.then("label_weights", ids, weights=listed)
    is_plain = weights is None and not _may_hold(labels.source, ignored)
    losses, counted = (LazyTensor.over(x, labels.shape, lead) for x in (each, counts))
    return _reduced(losses, counted, reduction, labels if is_plain else None, classes)


@rule("nll_loss nll_loss_nd")
def _nll_loss(
    call: AtenCall,
    scores: LazyTensor,
    labels: LazyTensor,
    weights: LazyTensor | None,
    *options: Any,
) -> LazyTensor:
    reduction, ignored = options
    scores, is_counted = scores.movedim(min(1, scores.ndim - 1), -1), labels.ne(ignored)
    own = where(is_counted, labels, 0)
    counted = is_counted * (1 if weights is None else indexed(weights, [own], "nll_loss"))
    picked = gathered(scores, -1, own.unsqueeze(-1), "nll_loss").unflatten(-1)
    losses = where(is_counted, -picked * (1 if weights is None else counted), 0)
    is_plain = weights is None and not _may_hold(labels.source, ignored)
    return _reduced(losses, counted, reduction, labels if is_plain else None, scores.shape[-1])


@formula("binary_cross_entropy")
def _binary_cross_entropy(
    x: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    # The gradient is stated apart, as that of the logarithms would be NaN at 0 and at 1.
    p = x.detach()
    value = (targets - 1) * torch.log1p(-p).clamp(min=-100) - targets * p.log().clamp(min=-100)
    losses = value + (x - p) * ((p - targets.detach()) / ((1 - p) * p).clamp(min=1e-12))
    losses = losses if weights is None else losses * weights
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
