"""Operations that move elements and compute nothing."""

import functools
import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import Identity, Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import checked_axes, checked_axis, dim_of
from singa_py.graph.per_token import MIXES_TOKENS, PerToken
from singa_py.kernels.pointwise.copies import copy, row_major


def _reshaped(program: Program, x: np.ndarray, shape: Shape) -> np.ndarray:
    """A view if the strides allow one, as when an image that lies channels-last becomes tokens."""
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return row_major(program, x).reshape(shape)


@dataclass(frozen=True)
class _Reshape(Op):
    shape: Shape
    name = "reshape"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if min(self.shape, default=0) < 1 or math.prod(self.shape) != inputs[0].size:
            raise self.misfit(inputs, f"its elements do not fill {self.shape}")
        return Dim(self.shape, inputs[0].batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(_reshaped(program, inputs[0], (-1, *self.shape)))

    def backward(self, back: Backward) -> Gradients:
        return [_reshaped(back.program, back.gradient, back.inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]
    name = "transpose"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape, batch = inputs[0]
        if len(self.axes) != len(shape):
            raise self.misfit(inputs, f"{self.axes} must name every axis")
        return Dim(tuple(shape[axis] for axis in self.axes), batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(inputs[0].transpose(0, *(axis + 1 for axis in self.axes)))

    def backward(self, back: Backward) -> Gradients:
        places = (self.axes.index(axis) + 1 for axis in range(len(self.axes)))
        return [back.gradient.transpose(0, *places)]


@dataclass(frozen=True)
class Join(Op):
    axis: int

    @abstractmethod
    def places(self, whole: np.ndarray, parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Where each part lies in the whole."""

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = self.new_value(program, inputs)
        for place, x in zip(self.places(out, inputs), inputs, strict=True):
            copy(program, place, x)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        return [
            back.over_batch(i, place) if back.wanted[i] else None
            for i, place in enumerate(self.places(back.gradient, back.inputs))
        ]


def _has_channels_last(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.strides[1] == x.itemsize < x.strides[3]


class _Concat(Join):
    name = "concat"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        axis, first, length = self.axis, inputs[0].shape, 0
        before, after = first[:axis], first[axis + 1 :]
        for shape, _ in inputs:
            if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
                raise self.misfit(inputs, f"the shapes may differ only along axis {axis}")
            length += shape[axis]
        return Dim((*before, length, *after), self.common_batch(inputs))

    def new_value(self, program: Program, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Images that have their channels last in memory stay so, as a convolution wants them."""
        if not any(map(_has_channels_last, inputs)):
            return super().new_value(program, inputs)
        (channels, *sides), batch = self.dim([Dim(x.shape[1:], len(x)) for x in inputs])
        return np.moveaxis(program.buffer(batch, *sides, channels), -1, 1)

    def places(self, whole: np.ndarray, parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        before = (slice(None),) * (self.axis + 1)
        edges = itertools.accumulate((part.shape[self.axis + 1] for part in parts), initial=0)
        return (whole[*before, start:stop] for start, stop in itertools.pairwise(edges))


class _Stack(Join):
    name = "stack"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        axis, shape = self.axis, inputs[0].shape
        if any(dim.shape != shape for dim in inputs):
            raise self.misfit(inputs, "the shapes must be equal")
        return Dim((*shape[:axis], len(inputs), *shape[axis:]), self.common_batch(inputs))

    def places(self, whole: np.ndarray, parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        return iter(np.moveaxis(whole, self.axis + 1, 0))


def reshape(x: Expression, shape: Sequence[int]) -> Expression:
    """Each example's elements, in row-major order, under another shape. One size may be -1.

    The shape of a ragged value must begin with its `Lengths` again, or with -1 for them.
    """
    dim = dim_of(x)
    if (lengths := dim.lengths) is None:
        return apply(_reshape_op(dim, tuple(map(operator.index, shape))), x)
    time, rest, token = [*shape, 0][0], tuple(map(operator.index, shape[1:])), dim.of_tokens
    if time != dim.shape[0] and (time != -1 or math.prod(rest) != token.size):
        raise ValueError(f"reshape of {dim} to {tuple(shape)}: {MIXES_TOKENS}")
    return apply(PerToken(_reshape_op(token, (1, *rest)), lengths), x)


@functools.lru_cache(maxsize=1024)
def _reshape_op(dim: Dim, sizes: Shape) -> _Reshape:
    known, size = -math.prod(sizes), dim.size
    if sizes.count(-1) == 1 and known > 0 and size % known == 0:
        sizes = tuple(size // known if given == -1 else given for given in sizes)
    return _Reshape(sizes)


def transpose(x: Expression, axes: Sequence[int] | None = None) -> Expression:
    """A view whose axis i is axis `axes[i]` of `x`. By default the axes are reversed."""
    dim = dim_of(x)
    order = range(len(dim.shape))[::-1] if axes is None else axes
    return apply(Transpose(checked_axes("transpose", dim, order)), x)


def _join(kind: type[Join], expressions: Sequence[Expression], axis: int) -> Expression:
    if not len(expressions):
        raise ValueError(f"{kind.name} needs at least one expression")
    return apply(_join_op(kind, dim_of(expressions[0]), operator.index(axis)), *expressions)


@functools.lru_cache(maxsize=1024)
def _join_op(kind: type[Join], dim: Dim, axis: int) -> Join:
    return kind(checked_axis(kind.name, dim, axis, added=kind is _Stack))


def concat(expressions: Sequence[Expression], axis: int = 0) -> Expression:
    """The expressions joined end to end along an existing axis."""
    return _join(_Concat, expressions, axis)


def stack(expressions: Sequence[Expression], axis: int = 0) -> Expression:
    """Expressions of one shape, side by side along a new axis."""
    return _join(_Stack, expressions, axis)


class _AsBatch(Identity):
    name = "as_batch"
    crosses_examples = True
    joins_operands = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        if not inputs:
            raise ValueError("as_batch needs at least one expression")
        distinct = list(dict.fromkeys(inputs))
        if len(distinct) > 1 or inputs[0].batch > 1:
            raise self.misfit(distinct, "each must have the same shape, and batch 1")
        return Dim(inputs[0].shape, len(inputs))


def as_batch(examples: Sequence[Expression]) -> Expression:
    """One batch of these expressions, which have the same shape and batch 1.

    `sum_batch(as_batch(losses))` adds any number of losses in two calls.
    """
    return apply(_AsBatch(), *examples)


class _StackBatch(Op):
    name = "stack_batch"
    crosses_examples = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((inputs[0].batch, *inputs[0].shape))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(inputs[0][None])

    def backward(self, back: Backward) -> Gradients:
        return [back.gradient[0]]


def stack_batch(x: Expression) -> Expression:
    """One value of (batch, *shape), which has the examples of `x` along its first axis."""
    return apply(_StackBatch(), x)
