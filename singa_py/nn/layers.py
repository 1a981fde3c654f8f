"""Layers for values of any kind."""

import functools
import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ids import Ids
from singa_py.graph.ops.linalg.linear import sparse_linear
from singa_py.graph.ops.nn.batch_norm import normalised_by_grain
from singa_py.graph.ops.nn.norms import RMS_EPS
from singa_py.kernels.matmul.sparse_product import SparseBatch
from singa_py.nn.initial import Constant, Normal, Uniform
from singa_py.nn.layer import Layer, NonNegative, Positive, Share, Size, weight_and_bias
from singa_py.nn.scope import Scope


class Linear(Layer, tag="linear", frozen=True):
    """An affine map of the last axis."""

    units: Size
    """The number of outputs."""
    bias: bool = True
    """Whether to add a learned bias."""
    transpose: bool = False
    """The weight has a row for each input, not for each output, so that a decoder can share its
    encoder's."""

    def _build(self, scope: Scope, x: Expression | SparseBatch) -> Expression:
        if self.transpose:
            assert isinstance(x, Expression)
            initial = Uniform(1 / math.sqrt(width := x.dim.shape[-1]))
            product = graph.matmul(x, scope.parameter("weight", [width, self.units], initial))
            if not self.bias:
                return product
            return product + scope.parameter("bias", [self.units], initial)
        if isinstance(x, SparseBatch):
            return sparse_linear(x, *weight_and_bias(scope, (self.units, x.width), self.bias))
        return graph.linear(x, *weight_and_bias(scope, (self.units, x.dim.shape[-1]), self.bias))


class IdReader(Layer, frozen=True):
    """A layer whose input is a column of ids."""

    @property
    def id_count(self) -> int | None:
        """The number of distinct ids, or None if the data decides."""
        raise NotImplementedError

    def _count_for(self, x: Any) -> int:
        if not isinstance(x, Ids):
            kind = self.__struct_config__.tag
            raise ValueError(f"{kind} takes a column of ids from the data, not a layer's output")
        return self.id_count or max(x.extremes) + 1


class Embedding(IdReader, tag="embedding", frozen=True):
    """A learned row for each id of a column."""

    units: Size
    """The length of a row."""
    rows: Size | None = None
    """By default the data's highest id, plus one."""
    sparse: bool = False
    """A step reads, sums and updates only the touched rows, and the others get no decay or
    momentum."""
    std: NonNegative = 1.0
    """The initial standard deviation."""

    @property
    def id_count(self) -> int | None:
        return self.rows

    def _build(self, scope: Scope, x: Any) -> Expression:
        shape = self._count_for(x), self.units
        return graph.embedding(scope.table("weight", shape, Normal(self.std), self.sparse), x)


class OneHot(IdReader, tag="one_hot", frozen=True):
    """For each id of a column, a vector of zeros with a 1 in that place."""

    classes: Annotated[int, Meta(ge=1, le=2**24)]
    """The length of a vector."""

    @property
    def id_count(self) -> int | None:
        return self.classes

    def _build(self, scope: Scope, x: Any) -> Expression:
        count = self._count_for(x)
        x.check("one_hot", count)
        assert self.inputs is not None
        numbers = graph.reshape(scope.input(self.inputs[0]), (*x.dim.shape, 1))
        return graph.equal(numbers, graph.current_graph().add_input((count,), np.arange(count)))


class Dropout(Layer, tag="dropout", frozen=True):
    """Zeroes elements at random, and scales the others to match. It is off in evaluation."""

    p: Share = 0.5
    """The probability of a zero."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return scope.dropout(x, self.p)


class GaussianNoise(Layer, tag="gaussian_noise", frozen=True):
    """Adds normal noise to each element. It is off in evaluation."""

    std: NonNegative
    """The noise's standard deviation."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return x + scope.noise(x) * self.std if scope.training else x


class Flatten(Layer, tag="flatten", frozen=True):
    """Each example as one vector."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.reshape(x, (x.dim.size,))


class Add(Layer, tag="add", frozen=True):
    """The sum of its inputs, from the first to the last."""

    _joins = True

    def _build(self, scope: Scope, *inputs: Expression) -> Expression:
        if len(inputs) < 2 or len({x.dim.shape for x in inputs}) > 1:
            shapes = " and ".join(str(x.dim.shape) for x in inputs)
            raise ValueError(f"add of {shapes}: it needs two or more `inputs` of one shape")
        return functools.reduce(graph.add, inputs)


class Concat(Layer, tag="concat", frozen=True):
    """Its inputs, joined end to end."""

    axis: int | None = None
    """An example's axis; by default an image's channels, or else the last."""
    _joins = True

    def _build(self, scope: Scope, *inputs: Expression) -> Expression:
        default = 0 if len(inputs[0].dim.shape) == 3 else -1
        return graph.concat(inputs, default if self.axis is None else self.axis)


def _scale_and_shift(scope: Scope, size: int) -> tuple[Expression, Expression]:
    weight = scope.parameter("weight", [size], Constant(1))
    return weight, scope.parameter("bias", [size], Constant())


class LayerNorm(Layer, tag="layer_norm", frozen=True):
    """Normalises the last axis."""

    eps: Positive = 1e-5
    """Added to the variance."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.layer_norm(x, *_scale_and_shift(scope, x.dim.shape[-1]), self.eps)


class RmsNorm(Layer, tag="rms_norm", frozen=True):
    """Divides the last axis by its root mean square. It learns a weight, and no bias."""

    eps: Positive = RMS_EPS
    """Added to the mean square."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return graph.rms_norm(x, scope.parameter("weight", x.dim.shape[-1:], Constant(1)), self.eps)


class GroupNorm(Layer, tag="group_norm", frozen=True):
    """Normalises each group of neighbouring channels (an example's first axis) in each example."""

    groups: Size
    """The number of groups, which must divide the channels."""
    eps: Positive = 1e-5
    """Added to the variance."""
    affine: bool = True
    """Whether each channel learns a weight and a bias."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        weight, bias = _scale_and_shift(scope, x.dim.shape[0]) if self.affine else (None, None)
        return graph.group_norm(x, self.groups, weight, bias, self.eps)


class InstanceNorm(Layer, tag="instance_norm", frozen=True):
    """Normalises each channel (an example's first axis) in each example."""

    eps: Positive = 1e-5
    """Added to the variance."""
    affine: bool = False
    """Whether each channel learns a weight and a bias."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        weight, bias = _scale_and_shift(scope, x.dim.shape[0]) if self.affine else (None, None)
        return graph.instance_norm(x, weight, bias, self.eps)


class BatchNorm(Layer, tag="batch_norm", frozen=True):
    """Normalises each channel (an example's first axis) by its statistics over the grain.

    Evaluation, a frozen layer and a grain with one value a channel use the running statistics.
    """

    eps: Positive = 1e-5
    """Added to the variance."""
    momentum: Share = 0.1
    """How far the running statistics move, once a step."""
    frozen_statistics: bool = False
    """Training too uses the running statistics, and leaves them as they are. The weight and the
    bias still learn."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return self.normalised(scope, x, *_scale_and_shift(scope, x.dim.shape[0]))

    def normalised(
        self, scope: Scope, x: Expression, weight: Expression, bias: Expression
    ) -> Expression:
        """The layer with this weight and bias. `scope` holds the running statistics."""
        channels, affine, grain = x.dim.shape[0], (weight, bias), scope._grain_of(x)
        count = (grain or x.dim.batch) * x.dim.size // channels
        mean = scope._running("running_mean", channels, 0.0, self.momentum)
        variance = scope._running("running_var", channels, 1.0, self.momentum)
        if not scope.training or scope._frozen or self.frozen_statistics or count == 1:
            return graph.batch_norm(x, *affine, graph.stack([mean, variance]), self.eps, False)
        y, moments = normalised_by_grain(x, *affine, self.eps, grain)
        scope._move("running_mean", moments[0], count)
        scope._move("running_var", moments[1] * (count / (count - 1)), count)
        return y
