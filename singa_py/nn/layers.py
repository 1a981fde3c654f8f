"""The layers of a job file. Each holds its settings, and adds its nodes to the current graph.

Formulas, defaults, initial distributions and parameter names are PyTorch's.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.op import Shape
from singa_py.graph.ops.draws import dropout
from singa_py.graph.ops.images import pair
from singa_py.nn.scope import Scope

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Margin = Annotated[int, Meta(ge=0, lt=2**31)]
# One number, or (down, across). Not tuple[Size, Size]: in a union with Size that crashes msgspec.
Sizes = Size | Annotated[tuple[Size, ...], Meta(min_length=2, max_length=2)]
Margins = Margin | Annotated[tuple[Margin, ...], Meta(min_length=2, max_length=2)]


class Layer(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)] | None = None
    frozen: bool = False

    def __call__(self, x: Expression, scope: Scope) -> Expression:
        raise NotImplementedError


def _weight_and_bias(
    scope: Scope, shape: Shape, bias: bool
) -> tuple[Expression, Expression | None]:
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    weight = scope.parameter("weight", shape, bound)
    return weight, scope.parameter("bias", shape[:1], bound) if bias else None


class Linear(Layer, tag="linear", frozen=True):
    units: Size
    bias: bool = True

    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.linear(x, *_weight_and_bias(scope, (self.units, x.dim.shape[-1]), self.bias))


class Conv2d(Layer, tag="conv2d", frozen=True):
    filters: Size
    kernel: Sizes
    stride: Sizes = 1
    padding: Margins = 0
    bias: bool = True

    def __call__(self, x: Expression, scope: Scope) -> Expression:
        shape = (self.filters, x.dim.shape[0], *pair(self.kernel))
        return graph.conv2d(
            x, *_weight_and_bias(scope, shape, self.bias), self.stride, self.padding
        )


class MaxPool2d(Layer, tag="max_pool2d", frozen=True):
    kernel: Sizes
    stride: Sizes | None = None
    padding: Margins = 0

    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.max_pool2d(x, self.kernel, self.stride, self.padding)


class Relu(Layer, tag="relu", frozen=True):
    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.relu(x)


class Tanh(Layer, tag="tanh", frozen=True):
    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.tanh(x)


class Sigmoid(Layer, tag="sigmoid", frozen=True):
    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.sigmoid(x)


class Dropout(Layer, tag="dropout", frozen=True):
    p: Annotated[float, Meta(ge=0, le=1)] = 0.5

    def __call__(self, x: Expression, scope: Scope) -> Expression:
        if scope.address is None:
            return x
        return dropout(x, self.p, scope.stream.split("dropout"), scope.address)


class Flatten(Layer, tag="flatten", frozen=True):
    def __call__(self, x: Expression, scope: Scope) -> Expression:
        return graph.reshape(x, (x.dim.size,))


AnyLayer = Linear | Conv2d | MaxPool2d | Relu | Tanh | Sigmoid | Dropout | Flatten
