"""The losses of a job file. Each gives the loss and metric terms that a model returns."""

import functools
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from singa_py import graph
from singa_py.column_names import TARGET
from singa_py.columns import metric_of
from singa_py.graph import Expression, Ids
from singa_py.graph.ops.nn.custom_gradients import scale_gradient
from singa_py.graph.ops.nn.losses import label_weights
from singa_py.nn.layer import Layer, Name, NonNegative, Positive, Share, Size
from singa_py.nn.rbm import Rbm
from singa_py.nn.scope import Scope

Terms = dict[str, Expression]


class Net(NamedTuple):
    """What a loss may use besides the output."""

    last: Layer | None
    """None unless the model is a list of layers."""
    value: Callable[[str], Expression]
    """Gives the value of a layer or a column, by its name."""


class Loss(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    @property
    def reads(self) -> tuple[str, ...]:
        """The columns, or layers, that the loss compares with the model's output."""
        return (TARGET,)

    @property
    def reads_y(self) -> bool:
        """False if the model learns without targets from the data."""
        return TARGET in self.reads

    @property
    def applies_sigmoid(self) -> bool:
        return False

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        """The loss and its metrics, each with the shape of `output` less its last axis."""
        raise NotImplementedError


class CrossEntropy(Loss, tag="cross_entropy", frozen=True):
    """The target is a class, or its number from 0. The metric is `accuracy`."""

    class_weights: Annotated[tuple[NonNegative, ...], Meta(min_length=1)] | None = None
    """A weight for each class."""
    label_smoothing: Share = 0.0
    """The share of each target that is spread evenly over all classes."""
    ignore_index: int | None = None
    """Labels with this value do not count."""
    scale: Positive = 1.0
    """Multiplies the loss and its gradient. The length of a sequence gives the sum over time."""
    top_k: Size = 1
    """`accuracy` counts a label that is among this many best scores."""
    ties: Literal["first", "last"] = "first"
    """Which class of those with equal scores ranks higher in `accuracy`."""
    accuracy_scale: Positive = 1.0
    """Multiplies `accuracy`."""
    soft_labels: bool = False
    """The target is a probability for each class, and `accuracy` takes the likeliest as the label.
    Held-out arrays may still hold class numbers."""

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        labels = net.value(TARGET) if self.soft_labels else scope.ids(TARGET)
        loss = graph.cross_entropy(output, labels, self.class_weights, self.label_smoothing)
        terms = {
            "loss": _times(loss, self.scale),
            "accuracy": _times(self._hits(output, labels), self.accuracy_scale),
        }
        if isinstance(labels, Expression):
            return _with_unit_weights(terms)  # as in PyTorch, class weights leave the divisor alone
        return terms | {
            "weight": label_weights(output, labels, self.class_weights),
            "metric_weight": label_weights(output, labels, None),
        }

    def _hits(self, scores: Expression, labels: Ids | Expression) -> Expression:
        if isinstance(labels, Ids) and (self.top_k, self.ties) == (1, "first"):
            return graph.is_correct(scores, labels)
        *positions, classes = scores.dim.shape
        if classes > 2**24:  # their numbers must be exact as floats
            raise ValueError(f"this loss can rank {2**24:,} classes, not {classes:,}")
        numbers = graph.current_graph().add_input((classes,), range(classes))
        if isinstance(labels, Expression):
            is_likeliest = labels >= graph.max(labels, -1, keepdims=True)
            label = -graph.max(graph.where(is_likeliest, -numbers, -classes), -1, keepdims=True)
        else:
            # The labels are ids, not a graph node. Weighting each class by its number gives one.
            label = label_weights(scores, labels, (*range(classes),))
            label = graph.reshape(label, (*positions, 1))
        own = graph.sum(graph.where(graph.equal(numbers, label), scores, 0.0), -1, keepdims=True)
        wins_ties = numbers < label if self.ties == "first" else numbers > label
        behind = graph.sum(graph.where(wins_ties, scores < own, scores <= own), -1)
        hits = behind > max(0, classes - self.top_k)
        return hits * label_weights(scores, labels, None) if isinstance(labels, Ids) else hits


def _times(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else x * factor


def _mean_of_outputs(each: Expression) -> Expression:
    return graph.sum(each, -1) * (1 / each.dim.shape[-1])


def _with_unit_weights(terms: Terms) -> Terms:
    dim = terms["loss"].dim
    if dim.lengths:
        return terms | {"weight": graph.where(graph.stop_gradient(terms["loss"]), 1.0, 1.0)}
    return terms | {"weight": graph.current_graph().add_input(dim, [], [], default=1.0)}


class Regression(Loss, frozen=True):
    """A loss whose targets are quantities, one for each output."""

    target: Name = TARGET
    """The column or layer to match, such as `"x"` for an autoencoder. It gets no gradient."""
    reduction: Literal["mean", "sum"] = "mean"
    """How an example's errors are combined, or a token's if lengths differ."""
    gradient_scale: Positive = 1.0
    """Multiplies the gradient, and not the loss that is shown."""

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.target,)

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        target, size = net.value(self.target), output.dim.of_tokens.size
        if not self.reads_y:
            if target.dim.of_tokens.size != size:
                raise ValueError(
                    f"its shape {output.dim.shape} does not match the {target.dim.shape} of the "
                    f"loss's target {self.target!r}"
                )
            target = graph.reshape(graph.stop_gradient(target), output.dim.shape)
        mean, mean_square = self._means(output, target)
        loss = _times(mean, size if self.reduction == "sum" else 1)
        loss = scale_gradient(loss, self.gradient_scale)
        return _with_unit_weights({"loss": loss, "rmse": mean_square})

    def _means(self, output: Expression, target: Expression) -> tuple[Expression, Expression]:
        """The loss and the squared error, each averaged over the outputs."""
        raise NotImplementedError


def _mean_square(output: Expression, target: Expression) -> Expression:
    return _mean_of_outputs(graph.square(output - target))


class Mse(Regression, tag="mse", frozen=True):
    """The mean squared error. The target is a number for each output. The metric is `rmse`."""

    def _means(self, output: Expression, target: Expression) -> tuple[Expression, Expression]:
        squares = _mean_square(output, target)
        return squares, squares


class L1(Regression, tag="l1", frozen=True):
    """The mean absolute error. The targets and the metric are as for `mse`."""

    def _means(self, output: Expression, target: Expression) -> tuple[Expression, Expression]:
        return _mean_of_outputs(graph.l1_loss(output, target)), _mean_square(output, target)


class Huber(Regression, tag="huber", frozen=True):
    """Half the squared error up to `delta`, and linear beyond. The rest is as for `mse`."""

    delta: Positive = 1.0
    """The error at which the loss turns linear. Where the target is standardised, as a table's is,
    this counts its standard deviations."""

    def _means(self, output: Expression, target: Expression) -> tuple[Expression, Expression]:
        losses = graph.huber_loss(output, target, self.delta)
        return _mean_of_outputs(losses), _mean_square(output, target)


class BinaryCrossEntropy(Loss, tag="binary_cross_entropy", frozen=True):
    """The target is a number from 0 to 1 for each output. The metric is `accuracy`.

    It applies the sigmoid itself. If the last layer is `sigmoid`, it takes that layer's input, so
    both spellings give the same model.
    """

    pos_weight: Positive = 1.0
    """Multiplies the loss of positive targets."""

    @property
    def applies_sigmoid(self) -> bool:
        return True

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        targets = net.value(TARGET)
        losses = graph.binary_cross_entropy(output, targets, self.pos_weight)
        is_right = graph.where(output > 0, targets > 0.5, targets <= 0.5)
        means = {"loss": _mean_of_outputs(losses), "accuracy": _mean_of_outputs(is_right)}
        return _with_unit_weights(means)


class ContrastiveDivergence(Loss, tag="contrastive_divergence", frozen=True):
    """Trains the last layer, an `rbm`, with no targets. The layers before it are frozen.

    The loss shown is the sum of an example's squared errors in its first reconstruction. The
    metric is `rmse`. Evaluation reconstructs from the hidden means, and samples nothing.
    """

    steps: Annotated[int, Meta(ge=1, le=1000)] = 1
    """The Gibbs steps of a chain."""

    @property
    def reads(self) -> tuple[str, ...]:
        return ()

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        if not isinstance(net.last, Rbm) or net.last.phase:
            raise ValueError("contrastive_divergence needs an rbm, in both phases, as last layer")
        assert net.last.inputs is not None
        x = net.value(net.last.inputs[0])
        error = net.last.divergence(scope, x, output, self.steps)
        return _with_unit_weights({"loss": error, "rmse": error / x.dim.size})


class InBatchMatches(Loss, frozen=True):
    """Stands for the loss of `model.task = "embed"`, which has no targets. No job names it."""

    @property
    def reads(self) -> tuple[str, ...]:
        return ()


TargetLoss = CrossEntropy | Mse | L1 | Huber | BinaryCrossEntropy
TargetLossName = Literal["cross_entropy", "mse", "l1", "huber", "binary_cross_entropy"]


class PerTarget(Loss, tag="per_target", frozen=True):
    """Gives each of a table's several targets a loss of its own. The loss is their mean."""

    losses: Annotated[tuple[TargetLossName | TargetLoss, ...], Meta(min_length=2)]
    """A name or a table for each target, in the order of `data.target`."""

    @property
    def each(self) -> list[Loss]:
        return [x if isinstance(x, Loss) else convert({"type": x}, TargetLoss) for x in self.losses]


class Head(NamedTuple):
    """One of several targets, with the number of the model's outputs that are its own."""

    name: str
    loss: Loss
    outputs: int


class HeadLosses(Loss, frozen=True):
    """A job's loss once its several targets are known. y has a float for each. No job names it."""

    heads: tuple[Head, ...]

    @property
    def applies_sigmoid(self) -> bool:
        return all(head.loss.applies_sigmoid for head in self.heads)

    def terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        y, start, terms = net.value(TARGET), 0, Terms()
        for at, (name, loss, outputs) in enumerate(self.heads):
            target, scores = y[at : at + 1], output[start : (start := start + outputs)]
            if isinstance(loss, CrossEntropy):  # its class numbers are no column of ids
                numbers = graph.current_graph().add_input((outputs,), range(outputs))
                target, loss = graph.equal(numbers, target), replace(loss, soft_labels=True)
            own = loss.terms(scores, scope, Net(net.last, {TARGET: target}.__getitem__))
            terms |= {metric_of(key, name): term for key, term in own.items() if key != "weight"}
        losses = [terms[metric_of("loss", head.name)] for head in self.heads]
        mean = _times(functools.reduce(graph.add, losses), 1 / len(losses))
        return _with_unit_weights({"loss": mean, **terms})


AnyLoss = TargetLoss | ContrastiveDivergence | PerTarget
LossName = Literal[
    "cross_entropy", "mse", "l1", "huber", "binary_cross_entropy", "contrastive_divergence"
]
