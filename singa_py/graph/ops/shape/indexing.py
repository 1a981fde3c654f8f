"""Indexing: views of an example, entries at given positions, and rows of a table."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.computation import Key
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Embedding
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import checked_axis, dim_of
from singa_py.graph.parameter import Parameter
from singa_py.kernels.indexing.picks import add_picked, pick
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime.program import ceil_div

ANY_LENGTH = 2**62
"""The size against which an index into an axis of varying length is resolved."""


@dataclass(frozen=True)
class View(Op):
    picks: tuple[int | range | None, ...]
    """Positions along each axis, and None for a new one. Unlike slices, equal ranges hash alike."""
    name = "index"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape = [1 if p is None else len(p) for p in self.picks if not isinstance(p, int)]
        if 0 in shape:
            raise self.misfit(inputs, "a slice is empty")
        return Dim(tuple(shape) or (1,), inputs[0].batch)

    def of(self, x: np.ndarray) -> np.ndarray:
        key = [
            slice(p.start, None if p.stop < 0 else p.stop, p.step) if isinstance(p, range) else p
            for p in self.picks
        ]
        part = x[:, *key]
        return part if part.ndim > 1 else part[:, None]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.of(inputs[0]))

    def backward(self, back: Backward) -> Gradients:
        out = back.buffer(0)
        copy(back.program, out, 0.0)
        copy(back.program, self.of(out), back.gradient)
        return [out]


@dataclass(frozen=True)
class Take(Op):
    axis: int
    indices: tuple[int, ...] | Ids
    is_data: bool = False
    name = "take"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape, ids = inputs[0].shape, self._ids()
        taken = (*shape[: self.axis], *ids.shape[1:], *shape[self.axis + 1 :])
        return Dim(taken or (1,), self.common_batch([*inputs, Dim(ids.shape[1:], len(ids))]))

    def _ids(self) -> np.ndarray:
        if isinstance(self.indices, Ids):
            return self.indices.array
        return np.array([self.indices], np.int64)

    def _around_axis(self, x: np.ndarray) -> tuple[int, int, int]:
        before, (length, *after) = x.shape[1 : self.axis + 1], x.shape[self.axis + 1 :]
        return math.prod(before), length, math.prod(after)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, ids = row_major(program, inputs[0]), self._ids()
        out = self.new_value(program, inputs)
        pick(program, out, x.reshape(-1, *self._around_axis(x)), ids)
        return Result(out, (ids,))

    def backward(self, back: Backward) -> Gradients:
        program, (x,), (ids,) = back.program, back.inputs, back.saved
        gradient, out = row_major(program, back.gradient), back.buffer(0)
        group = 1 if len(x) == len(gradient) else back.grain
        groups = ceil_div(len(gradient), group)
        sums = out if len(out) == groups else program.buffer(groups, *x.shape[1:])
        add_picked(program, sums.reshape(-1, *self._around_axis(x)), gradient, ids, group)
        if sums is not out:
            add_by_tree(program, out, sums)
        return [out]


def take(x: Expression, indices: Sequence[int] | Ids, axis: int = 0) -> Expression:
    """The entries along an axis at a list of positions, or at each example's own `Ids`.

    The shape of the indices takes the place of the axis. A listed position may count from the end.
    """
    dim = dim_of(x)
    axis = checked_axis("take", dim, axis)
    length = dim.shape[axis]
    if dim.lengths and not axis:
        raise ValueError(f"take of {dim}: a ragged value is taken along an axis after time")
    if isinstance(indices, Ids):
        if indices.lengths:
            raise ValueError(f"take of {dim}: ragged ids can only go to an embedding or a loss")
        indices.check("take", length)
        return apply(Take(axis, indices, indices.is_data), x)
    positions = [operator.index(index) for index in indices]
    if not positions:
        raise ValueError(f"take of {dim}: it needs at least one index")
    for position in positions:
        if not -length <= position < length:
            raise IndexError(f"take of {dim}: {position} is outside axis {axis}")
    return apply(Take(axis, tuple(position % length for position in positions)), x)


def embedding(table: Parameter, ids: Ids | ArrayLike) -> Expression:
    """For ids of shape (batch, *shape), examples of shape (*shape, *row).

    The gradients of a repeated id add in position order.
    """
    return apply(Embedding(table, False, Ids.of(ids)))


def view(x: Expression, key: Key | tuple[Key, ...]) -> Expression:
    """`x[key]`, as NumPy's basic indexing of each example."""
    if isinstance(key, slice):
        return apply(_sliced(x._group.dim, key.start, key.stop, key.step), x)
    return apply(_parsed(dim_of(x), key), x)


@functools.lru_cache(maxsize=1024, typed=True)
def _sliced(dim: Dim, start: int | None, stop: int | None, step: int | None) -> View:
    """Cached, because slicing out gates makes a third of the nodes of a recursive model."""
    return _parsed(dim, slice(start, stop, step))


def _parsed(dim: Dim, key: Key | tuple[Key, ...]) -> View:
    keys = key if isinstance(key, tuple) else (key,)
    sizes = list(reversed(dim.shape))
    if dim.lengths:
        sizes[-1] = ANY_LENGTH
    picks: list[int | range | None] = []
    for place, part in enumerate(keys):
        if part is None:
            picks.append(None)
        elif part is ...:
            later = [other for other in keys[place + 1 :] if other is not None]
            if any(other is ... for other in later):
                raise IndexError(f"index of {dim}: {key} has more than one ellipsis")
            picks += [range(sizes.pop()) for _ in range(len(sizes) - len(later))]
        elif not isinstance(part, (slice, int, np.integer)) or isinstance(part, bool):
            raise TypeError(f"index of {dim}: {part!r} is no whole number or slice; see `take`")
        else:
            try:
                picks.append(range(sizes.pop())[part])
            except IndexError:
                raise IndexError(f"index of {dim}: {key} is outside it") from None
    return View((*picks, *map(range, reversed(sizes))))
