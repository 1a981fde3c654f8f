"""The losses of a job file, and the figures that are reported with each."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ids import Ids
from singa_py.graph.ops.losses import cross_entropy, is_correct

LossName = Literal["cross_entropy", "mse"]


class Loss(NamedTuple):
    terms: Callable[[Expression, Expression], list[Expression]]
    """From outputs and targets: each example's loss, then whatever else `metrics` needs."""
    metrics: Callable[[list[float]], dict[str, float]]
    """From the means of the terms."""


def _mean_squared_error(output: Expression, target: Expression) -> list[Expression]:
    share = graph.current_graph().add_input(1 / output.dim.size)
    return [graph.mul(graph.sum(graph.square(graph.sub(output, target))), share)]


LOSSES: dict[LossName, Loss] = {
    "cross_entropy": Loss(
        lambda scores, y: [
            f(scores, Ids(y._node.op.array[:, 0], ())) for f in (cross_entropy, is_correct)
        ],
        lambda means: {"loss": means[0], "accuracy": means[1]},
    ),
    "mse": Loss(_mean_squared_error, lambda means: {"loss": means[0], "rmse": math.sqrt(means[0])}),
}
