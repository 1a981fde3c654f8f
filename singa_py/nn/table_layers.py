"""Layers for the numbers, flags and texts of a table's rows."""

import math
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta

from singa_py import graph
from singa_py.column_names import INPUT
from singa_py.graph import Expression
from singa_py.graph.computation import apply
from singa_py.graph.ops.shape.sequences import TokenCounts
from singa_py.nn.initial import Constant, Normal
from singa_py.nn.layer import Layer, NonNegative, Size
from singa_py.nn.layers import Embedding
from singa_py.nn.scope import Scope

QUANTILES: Final = "quantiles"
"""The data set's fact that `PiecewiseLinear` needs: the positions in x of the numbers that it
embeds, and a float32 array with a row of evenly spaced quantiles for each, after scaling."""

_NARROWEST_BIN = 1e-30  # its slope still fits a float32


class PiecewiseLinear(Layer, tag="piecewise_linear", frozen=True):
    """Appends to its input an embedding of each number in the column x.

    An embedding is a learned function that is straight between the number's quantiles in the
    training set, and level beyond them. Flags, and numbers with only two values, get none.
    """

    bins: Annotated[int, Meta(ge=1, le=1024)] = 48
    """The most straight pieces for a number. Equal quantiles make fewer."""
    units: Size = 8
    """The length of a number's embedding."""
    std: NonNegative = 0.05
    """The initial standard deviation of the rise over a bin."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        if QUANTILES not in scope.facts or len(x.dim.shape) > 1:
            raise ValueError(
                "piecewise_linear is for a list of layers whose column x, and whose input here, "
                "is a dense vector of numbers"
            )
        positions, quantiles = scope.facts[QUANTILES]
        if not (count := len(positions)):
            return x
        ramps = scope._once(
            (QUANTILES, self.bins), lambda: _ramps(scope, positions, quantiles, self.bins)
        )
        weight = scope.parameter("weight", (count, self.bins, self.units), Normal(self.std))
        return graph.concat([x, graph.reshape(ramps @ weight, (count * self.units,))])


def _ramps(scope: Scope, positions: list[int], quantiles: np.ndarray, bins: int) -> Expression:
    """(numbers, 1, bins): how far each number is through each bin, less the mean of that."""
    points = quantiles[:, np.arange(bins + 1) * (quantiles.shape[1] - 1) // bins]
    starts, widths = points[:, :-1], np.diff(points)
    is_used = widths > _NARROWEST_BIN
    slopes = is_used / np.where(is_used, widths, np.float32(1))
    # The quantiles stand in for the training rows: each lies before a bin or beyond it.
    means = is_used * (np.arange(bins, 0, -1) / (bins + 1))

    def constant(values: np.ndarray) -> Expression:
        return graph.current_graph().add_input(values.shape, values.ravel())

    numbers = graph.reshape(graph.take(scope._column(INPUT), positions), (len(positions), 1))
    through = graph.clamp((numbers - constant(starts)) * constant(slopes), 0.0, 1.0)
    return graph.reshape(through - constant(means), (len(positions), 1, bins))


class Scale(Layer, tag="scale", frozen=True):
    """Multiplies each value of the last axis by a learned factor.

    With a high `lr_scale` and weight decay, a model soon turns down the inputs that it cannot use.
    """

    initial: Annotated[float, Meta(ge=-1e9, le=1e9)] = 1.0
    """The factors' initial value."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return x * scope.parameter("weight", x.dim.shape[-1:], Constant(self.initial))


class EmbeddingBag(Embedding, tag="embedding_bag", frozen=True):
    """One vector for all the ids of an example, such as the features of a text."""

    mode: Literal["mean", "sum", "sqrt"] = "mean"
    """How the ids' rows are combined. `"sqrt"` divides their sum by the root of their number."""

    def _build(self, scope: Scope, x: Any) -> Expression:
        rows = super()._build(scope, x)
        if len(rows.dim.shape) != 2:
            raise ValueError(f"embedding_bag of {x.dim}: it needs a list of ids for each example")
        if self.mode != "sqrt":
            return graph.mean(rows, 0) if self.mode == "mean" else graph.sum(rows, 0)
        total, lengths = graph.sum(rows, 0), rows.dim.lengths
        if lengths is None:
            return total / math.sqrt(rows.dim.shape[0])
        return total / graph.sqrt(apply(TokenCounts(lengths), rows))
