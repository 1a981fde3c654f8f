"""Where a PyTorch tensor's elements lie in one of our values, whose batch is never an axis.

Each axis of the tensor is a product of *factors*, and each factor steps through the value's
row-major elements by a stride. The batch is one such factor, so views only regroup factors, and
the batch is followed through all of them. With B examples and a value of (T, C):

    (B, T, C)      (B) (T:C) (C:1)
    (T * B, C)     (T:C B) (C:1)          after transpose(0, 1).reshape(-1, C)
    (B * H, T, d)  (B H:d) (T:C) (d:1)    after splitting C into heads

In a shape, the prime `BATCH` stands for the batch size, so shapes are ordinary whole numbers.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from singa_py.graph.op import Shape

BATCH = 4_294_967_311
"""The first prime above 2 ** 32. No real size is a multiple of it."""


class Factor(NamedTuple):
    size: int
    stride: int
    """0 repeats the same elements. The batch has a stride only if the examples differ."""

    @property
    def is_examples(self) -> bool:
        return self.size == BATCH and self.stride != 0


Axis = tuple[Factor, ...]
Layout = tuple[Axis, ...]


def has_batch(size: int) -> bool:
    return size != 0 and size % BATCH == 0


def per_example(size: int) -> int:
    return size // BATCH if has_batch(size) else size


def example_shape(shape: Iterable[int]) -> Shape:
    """One example's part of a shape. An axis that is only the batch disappears."""
    return tuple(per_example(size) for size in shape if size != BATCH)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def row_major(
    shape: Sequence[int], lead: int, is_batched: bool, repeated: Collection[int] = ()
) -> Layout:
    """The layout of a value that holds each example's elements in order.

    The axis with the batch is (lead, batch, the rest). The value lacks the `repeated` axes.
    """
    axes, stride = [], 1
    for number, size in reversed(list(enumerate(shape))):
        step = 0 if number in repeated else stride
        factors = [Factor(size, step)]
        if has_batch(size):
            rest = size // BATCH // lead
            # The examples' stride only has to differ from 0, as no instruction uses it.
            factors = [Factor(lead, step * rest), Factor(BATCH, is_batched), Factor(rest, step)]
        axes.append(tuple(factor for factor in factors if factor.size != 1))
        stride *= 1 if number in repeated else per_example(size)
    return tuple(reversed(axes))


def merged(factors: Iterable[Factor]) -> list[Factor]:
    """The fewest factors that visit the same elements in the same order."""
    result: list[Factor] = []
    for factor in factors:
        last = result[-1] if result else None
        is_next = last and last.stride == factor.size * factor.stride
        if last and is_next and not last.is_examples and not factor.is_examples:
            result[-1] = Factor(last.size * factor.size, factor.stride)
        else:
            result.append(factor)
    return result


def regrouped(factors: Iterable[Factor], shape: Sequence[int]) -> Layout | None:
    """The factors as the axes of `shape`, or None if an axis would end inside a factor unevenly."""
    pending, axes = merged(factors)[::-1], []
    for size in shape:
        axis = []
        while size > 1:
            factor = pending.pop()
            if size % factor.size:
                if factor.size % size:
                    return None
                pending.append(Factor(factor.size // size, factor.stride))
                factor = Factor(size, factor.stride * pending[-1].size)
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def within_example(factors: Iterable[Factor]) -> list[Factor]:
    """The factors without the batch, merged."""
    own = (Factor(per_example(size), stride) for size, stride in factors)
    return merged(factor for factor in own if factor.size != 1)


def before_batch(factors: Sequence[Factor]) -> int:
    """The product of the sizes before the batch."""
    place = next(i for i, factor in enumerate(factors) if has_batch(factor.size))
    return size_of(factors[:place])
