"""PyTorch's tensors as lazy views of our values, and the few operations that rules build on.

A view emits nothing until an op needs its elements in order, so views that undo each other cancel.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from singa_py.graph.op import Shape
from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.pytorch.importer.problems import MixesExamples
from singa_py.pytorch.importer.values import layout
from singa_py.pytorch.importer.values.layout import BATCH, Factor, Layout, has_batch, per_example
from singa_py.pytorch.importer.values.writer import Emitted, Writer

_LONG = 32


class Divisor(NamedTuple):
    """Marks a sum over the batch that has not been taken yet. See `batch_sums.py`."""

    is_mean: bool = False
    """Whether the sum is divided by the number of examples, or with `weight` by the sum of that."""
    weight: Emitted | None = None
    usual_weight: Callable[[], float] | None = None
    """If every example of the job's data has the same weight: gives it, and makes sure of that."""


@dataclass(frozen=True, eq=False)
class LazyTensor:
    source: Emitted
    axes: Layout
    divisor: Divisor | None = None

    @classmethod
    def over(
        cls, source: Emitted, shape: Sequence[int], lead: int = 1, repeated: Collection[int] = ()
    ) -> "LazyTensor":
        """The elements of `source` in order, under a shape of PyTorch's."""
        return cls(source, layout.row_major(shape, lead, source.is_batched, repeated))

    @property
    def writer(self) -> Writer:
        return self.source.writer

    @property
    def shape(self) -> Shape:
        return tuple(map(layout.size_of, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def batch_axis(self) -> int | None:
        return next((i for i, size in enumerate(self.shape) if has_batch(size)), None)

    @property
    def lead(self) -> int:
        """The size of what comes before the batch within its axis, as T does in (T * B, C)."""
        return 1 if self.batch_axis is None else layout.before_batch(self.axes[self.batch_axis])

    @property
    def number(self) -> float | None:
        """Its value, if it is one constant repeated."""
        array = self.source.array
        return float(array.item()) if array is not None and array.size == 1 else None

    @property
    def is_in_order(self) -> bool:
        return layout.within_example(self.factors) in ([], [Factor(self.source.size, 1)])

    def repeats(self, axis: int) -> bool:
        """Whether an example's elements are the same all along an axis."""
        return not any(factor.stride for factor in layout.within_example(self.axes[axis]))

    def example_axis(self, axis: int, verb: str) -> int:
        """The number of an axis in `dense()`. An op may not work along the batch."""
        if has_batch(self.shape[axis]):
            raise MixesExamples(f"{verb} along the batch axis")
        return len(layout.example_shape(self.shape[: axis % self.ndim]))

    def dense(self, shape: Iterable[int] | None = None, without: Collection[int] = ()) -> Emitted:
        """Each example's elements in order. The axes `without` repeat, and are left out."""
        shape = layout.example_shape(self.shape) if shape is None else shape
        axes = [axis for i, axis in enumerate(self.axes) if i not in without]
        factors = [factor for axis in axes for factor in layout.within_example(axis)]
        stored, x = [factor for factor in factors if factor.stride], self.source
        if len(layout.merged(stored)) > 1:
            order = sorted(stored, key=lambda factor: -factor.stride)
            x = x.reshaped(factor.size for factor in order)
            x = x.then("transpose", axes=[order.index(factor) for factor in stored])
        if len(stored) < len(factors):
            ones = np.ones([1 if stride else size for size, stride in factors], np.float32)
            x = x.reshaped(size if stride else 1 for size, stride in factors)
            x = x.then("mul", self.writer.constant(ones))
        return x.reshaped(shape)

    def like(self, source: Emitted, shape: Sequence[int] | None = None) -> "LazyTensor":
        """The result of an op that leaves the batch where it is in its axis."""
        return LazyTensor.over(source, self.shape if shape is None else shape, self.lead)

    def map(self, op: str, *numbers: float, **settings: Any) -> "LazyTensor":
        """An op on each element alone, which needs no particular order."""
        return replace(self, source=self.source.then(op, *numbers, **settings))

    def detach(self) -> "LazyTensor":
        return self.map("stop_gradient") if self.source.needs_gradient else self

    def for_each_example(self) -> "LazyTensor":
        """With a value for each example, even where they could all share one."""
        if self.source.is_batched or self.batch_axis is None:
            return self
        return self.like(self.writer.for_each_example(self.dense()))

    def reshape(self, *shape: int) -> "LazyTensor":
        size = math.prod(self.shape)
        shape = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
        if (axes := layout.regrouped(self.factors, shape)) is not None:
            return replace(self, axes=axes)
        lead = 1 if self.batch_axis is None else layout.before_batch(self.factors)
        flat = LazyTensor.over(self.dense(), [size], lead)
        if (axes := layout.regrouped(flat.factors, shape)) is None:
            raise MixesExamples(
                f"reshapes {shown(self.shape)} to {shown(shape)}",
                "To swap axes, use transpose or permute",
            )
        return replace(flat, axes=axes)

    def permute(self, *order: int) -> "LazyTensor":
        return replace(self, axes=tuple(self.axes[i] for i in order))

    def movedim(self, axis: int, to: int) -> "LazyTensor":
        order = list(range(self.ndim))
        order.insert(to % self.ndim, order.pop(axis))
        return self.permute(*order)

    @property
    def mT(self) -> "LazyTensor":
        return self.movedim(-1, -2)

    def unsqueeze(self, axis: int) -> "LazyTensor":
        axis %= self.ndim + 1
        return replace(self, axes=(*self.axes[:axis], (), *self.axes[axis:]))

    def unflatten(self, axis: int, *sizes: int) -> "LazyTensor":
        """With no sizes, it drops an axis of size 1."""
        axis %= self.ndim
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def expand(self, *shape: int) -> "LazyTensor":
        axes = ((),) * (len(shape) - self.ndim) + self.axes
        pairs = zip(axes, shape, strict=True)
        return replace(self, axes=tuple(a if a or n == 1 else (Factor(n, 0),) for a, n in pairs))

    def slice(self, axis: int, start: int, stop: int | None, step: int = 1) -> "LazyTensor":
        axis, shape = axis % self.ndim, list(self.shape)
        span = range(shape[axis])[start:stop:step]
        if span == range(shape[axis]):
            return self
        if has_batch(shape[axis]):
            # Whole batches that were joined end to end may be taken apart again.
            part = shape[axis] // self.lead
            if step != 1 or span.start % part or span.stop % part:
                raise MixesExamples("picks some of them")
            parts = self.unflatten(axis, self.lead, part)
            shape[axis] = len(span)
            return parts.slice(axis, span.start // part, span.stop // part).reshape(*shape)
        shape[axis] = len(span)
        repeated = [i for i in range(self.ndim) if self.repeats(i)]
        x = self.dense(compact_shape(self.shape, repeated), repeated)
        if axis not in repeated:
            own = self.example_axis(axis, "slices")
            if step == 1:
                x = x.sliced(own, span.start, span.stop)
            else:
                stop = None if span.stop < 0 else span.stop
                x = x.then("slice", axis=own, start=span.start, stop=stop, step=step)
        return LazyTensor.over(x, shape, self.lead, repeated)

    def select(self, axis: int, index: int) -> "LazyTensor":
        index %= (length := self.shape[axis])
        if 0 < index < length - 1 and _LONG <= length < BATCH and self.source.needs_gradient:
            # A slice's gradient is as large as the whole, which in a loop over time adds up to
            # the square of the length. Going through blocks makes that far less.
            block = math.isqrt(length)
            start = index - index % block
            return self.slice(axis, start, start + block).select(axis, index - start)
        return self.slice(axis, index, index + 1).unflatten(axis)

    def __add__(self, other: "Operand") -> "LazyTensor":
        return self if is_number(other, 0) else pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "LazyTensor":
        return self if is_number(other, 0) else pointwise("sub", self, other)

    def __mul__(self, other: "Operand") -> "LazyTensor":
        return self if is_number(other, 1) else pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "LazyTensor":
        return self if is_number(other, 1) else pointwise("div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "LazyTensor":
        return pointwise("sub", other, self)

    def __rtruediv__(self, other: float) -> "LazyTensor":
        return pointwise("div", other, self)

    def __neg__(self) -> "LazyTensor":
        return self * -1

    def __lt__(self, other: "Operand") -> "LazyTensor":
        return pointwise("less", self, other)

    def __le__(self, other: "Operand") -> "LazyTensor":
        return pointwise("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "LazyTensor":
        return pointwise("less", other, self)

    def __ge__(self, other: "Operand") -> "LazyTensor":
        return pointwise("less_equal", other, self)

    def eq(self, other: "Operand") -> "LazyTensor":
        return pointwise("equal", self, other)

    def ne(self, other: "Operand") -> "LazyTensor":
        return pointwise("not_equal", self, other)


Operand = LazyTensor | float


def is_number(x: Any, number: float) -> bool:
    return isinstance(x, (int, float)) and x == number


def shown(shape: Shape) -> str:
    sizes = [f"{n // BATCH} * batch" if has_batch(n) else str(n) for n in shape]
    return f"({', '.join('batch' if size == '1 * batch' else size for size in sizes)})"


def constant(writer: Writer, values: Any) -> LazyTensor:
    return LazyTensor.over(writer.constant(values), np.shape(values))


def compact_shape(shape: Shape, repeated: Collection[int]) -> Shape:
    """One example's shape, with 1 for the axes that repeat."""
    return tuple(1 if i in repeated else per_example(n) for i, n in enumerate(shape) if n != BATCH)


def common_shape(tensors: Iterable[LazyTensor]) -> Shape:
    shape = broadcast_shapes([x.shape for x in tensors])
    assert shape is not None, "PyTorch has checked the shapes"
    return shape


def common_lead(tensors: Iterable[LazyTensor]) -> int:
    """The `lead` of tensors whose elements are about to be paired, which must suit them all."""
    axes = [x.axes[x.batch_axis] for x in tensors if x.batch_axis is not None]
    fixed = [axis for axis in axes if any(factor.is_examples for factor in axis)]
    fixed += [axis for axis in axes if any(factor.stride for factor in axis)]
    lead = layout.before_batch(fixed[0]) if fixed else 1
    for axis in fixed:
        rest, remainder = divmod(layout.size_of(axis), lead * BATCH)
        if remainder or layout.regrouped(axis, (lead, BATCH, rest)) is None:
            raise MixesExamples("pairs two tensors whose examples are folded in different orders")
    return lead


def pointwise(op: str, *operands: Operand) -> LazyTensor:
    """An op of each element, with broadcasting. Axes along which nothing varies stay lazy."""
    tensors = {i: x for i, x in enumerate(operands) if isinstance(x, LazyTensor)}
    shape = common_shape(tensors.values())
    varying = {i: x for i, x in tensors.items() if x.number is None} or tensors
    varying = {i: x.expand(*shape) for i, x in varying.items()}
    inputs: list[Any] = [x.number if isinstance(x, LazyTensor) else x for x in operands]
    first = next(iter(varying.values()))
    if all((x.axes, x.source.shape) == (first.axes, first.source.shape) for x in varying.values()):
        for i, x in varying.items():
            inputs[i] = x.source
        return LazyTensor(first.writer.emit(op, *inputs), first.axes)
    lead, repeated = common_lead(varying.values()), set(range(len(shape)))
    for i, x in varying.items():
        own = [axis for axis in range(len(shape)) if x.repeats(axis)]
        sizes = compact_shape(shape, own)
        while sizes[:1] == (1,) and sizes != x.source.shape:
            sizes = sizes[1:]
        inputs[i] = x.dense(sizes, own)
        repeated.intersection_update(own)
    return LazyTensor.over(first.writer.emit(op, *inputs), shape, lead, repeated)


def where(condition: LazyTensor, a: Operand, b: Operand) -> LazyTensor:
    return pointwise("where", condition, a, b)


def concat(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    first, shape = parts[0], list(parts[0].shape)
    if len(parts) == 1:
        return first
    axis %= first.ndim
    shape[axis] = sum(x.shape[axis] for x in parts)
    if has_batch(shape[axis]):
        part = math.gcd(*(x.shape[axis] // x.lead for x in parts))
        return concat([x.unflatten(axis, -1, part) for x in parts], axis).reshape(*shape)
    lead, own = common_lead(parts), first.example_axis(axis, "joins")
    joined = first.writer.emit("concat", *(x.dense() for x in parts), axis=own)
    return LazyTensor.over(joined, shape, lead)


def stack(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    return concat([x.unsqueeze(axis) for x in parts], axis)


def total(x: LazyTensor, axes: Iterable[int], op: str = "sum") -> LazyTensor:
    """The sum or the "max" over axes other than the batch, which are kept with size 1."""
    axes = sorted({axis % x.ndim for axis in axes if x.shape[axis] > 1})
    if not axes:
        return x
    own = [x.example_axis(axis, f"takes a {op}") for axis in axes]
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return x.like(x.dense().then(op, axis=own), shape)
