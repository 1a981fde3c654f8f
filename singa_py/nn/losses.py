"""The losses of a job file. Each gives the terms that a model returns; see `Tallies`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ops.losses import label_weights
from singa_py.nn.layer import NonNegative, Positive, Share
from singa_py.nn.scope import Scope

Terms = dict[str, Expression]


class Loss(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    def terms(self, output: Expression, scope: Scope) -> Terms:
        """Values for each position of an example: every axis of `output` but the last."""
        raise NotImplementedError


class CrossEntropy(Loss, tag="cross_entropy", frozen=True):
    """The target is a class, or its number from 0. The metric is `accuracy`."""

    class_weights: Annotated[
        Annotated[tuple[NonNegative, ...], Meta(min_length=1)] | None,
        Meta(description="A weight for each class."),
    ] = None
    label_smoothing: Annotated[
        Share, Meta(description="The share of each target that is spread evenly over all classes.")
    ] = 0.0
    ignore_index: Annotated[
        int | None, Meta(description="Labels with this value do not count.")
    ] = None

    def terms(self, output: Expression, scope: Scope) -> Terms:
        labels = scope.ids("y")
        return {
            "loss": graph.cross_entropy(output, labels, self.class_weights, self.label_smoothing),
            "accuracy": graph.is_correct(output, labels),
            "weight": label_weights(output, labels, self.class_weights),
            "metric_weight": label_weights(output, labels, None),
        }


def _mean_of_outputs(each: Expression) -> Expression:
    return graph.sum(each, -1) * (1 / each.dim.shape[-1])


def _with_unit_weights(terms: Terms) -> Terms:
    dim = terms["loss"].dim
    return terms | {"weight": graph.current_graph().add_input(dim, [], [], default=1.0)}


class Mse(Loss, tag="mse", frozen=True):
    """The mean squared error. The target is a number for each output. The metric is `rmse`."""

    def terms(self, output: Expression, scope: Scope) -> Terms:
        squares = _mean_of_outputs(graph.square(output - scope.input("y")))
        return _with_unit_weights({"loss": squares, "rmse": squares})


class BinaryCrossEntropy(Loss, tag="binary_cross_entropy", frozen=True):
    """The target is a number from 0 to 1 for each output. The metric is `accuracy`.

    It applies the sigmoid itself. If the last layer is `sigmoid`, it takes that layer's input, so
    both spellings give the same model.
    """

    pos_weight: Annotated[
        Positive, Meta(description="Multiplies the loss of positive targets.")
    ] = 1.0

    def terms(self, output: Expression, scope: Scope) -> Terms:
        targets = scope.input("y")
        losses = graph.binary_cross_entropy(output, targets, self.pos_weight)
        is_right = graph.where(output > 0, targets > 0.5, targets <= 0.5)
        means = {"loss": _mean_of_outputs(losses), "accuracy": _mean_of_outputs(is_right)}
        return _with_unit_weights(means)


AnyLoss = CrossEntropy | Mse | BinaryCrossEntropy
LossName = Literal["cross_entropy", "mse", "binary_cross_entropy"]
