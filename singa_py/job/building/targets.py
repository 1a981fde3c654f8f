"""What several targets ask of a model: a loss, outputs and units for each."""

from singa_py.columns import metric_of
from singa_py.data.encoding import Classes, Encoding, Quantity, Targets
from singa_py.graph.op import Shape
from singa_py.job.spec.schema import Job
from singa_py.nn.losses import BinaryCrossEntropy, Head, HeadLosses, Loss, PerTarget
from singa_py.nn.metrics import MetricLayout


def with_heads(loss: Loss, encoding: Encoding) -> Loss:
    """The job's loss, applied to each target if there are several."""
    if not isinstance(targets := encoding.target, Targets) or not loss.reads_y:
        return loss
    losses = loss.each if isinstance(loss, PerTarget) else [loss] * len(targets.each)
    pairs = zip(targets.each, losses, strict=True)
    return HeadLosses(tuple(Head(target.name, own, target.outputs) for target, own in pairs))


def check_heads(job: Job, encoding: Encoding, shape: Shape) -> None:
    """Refuse a model whose output, of `shape`, does not fit the targets."""
    loss, targets = with_heads(job.model.full_loss, encoding), encoding.target
    assert isinstance(loss, HeadLosses) and isinstance(targets, Targets)
    for head, target in zip(loss.heads, targets.each, strict=True):
        classes = len(target.meaning.labels) if isinstance(target.meaning, Classes) else None
        if isinstance(head.loss, BinaryCrossEntropy) and classes not in (None, 2):
            problem = f'{target.name!r} has {classes:,} classes, not two. Use "cross_entropy".'
            raise job.origin.error("model.loss", problem)
        weights = getattr(head.loss, "class_weights", None)
        if weights and len(weights) != classes:
            problem = (
                f"has {len(weights)} class_weights, but {target.name!r} has {classes} classes."
            )
            raise job.origin.error("model.loss", f"{problem} Give one for each.")
    if shape != (targets.outputs,):
        needs = ", ".join(f"{target.outputs} for {target.name!r}" for target in targets.each)
        raise job.origin.error(
            f"model.{job.model.kind}",
            f"each example ends with shape {shape}, but the targets need {targets.outputs} "
            f"outputs: {needs}. Give the last layer that many units.",
        )


def set_units(layout: MetricLayout, encoding: Encoding) -> None:
    """Have errors reported in the user's units."""
    if isinstance(encoding.target, Quantity):
        layout.rmse_unit = encoding.target.scale
    for target in encoding.target.each if isinstance(encoding.target, Targets) else ():
        if isinstance(target.meaning, Quantity):
            layout.target_units[metric_of("rmse", target.name)] = target.meaning.scale
