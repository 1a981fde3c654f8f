"""Indexing and embeddings"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from singa_py.graph.op import Shape
from singa_py.pytorch.importer.problems import MixesExamples, ShapeFromValues, Unsupported
from singa_py.pytorch.importer.rules.shapes import example_numbers, positions_along
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.folding import is_constant, values_of
from singa_py.pytorch.importer.values.layout import BATCH, Factor, has_batch, per_example
from singa_py.pytorch.importer.values.tensors import (
    LazyTensor,
    Operand,
    common_lead,
    common_shape,
    constant,
    total,
    where,
)
from singa_py.pytorch.importer.values.writer import LARGEST_WHOLE, Emitted

Indices = Sequence[LazyTensor | None]


def _count(shape: Sequence[int]) -> int:
    return math.prod(map(per_example, shape))


class _Selection(NamedTuple):
    """Advanced indexing as one look-up, in an example arranged as (before, indexed, after)."""

    arranged: LazyTensor
    order: list[int]
    blocks: Shape
    positions: LazyTensor
    """In the indexed axes, taken as one."""
    shape: Shape
    """Of what is selected."""

    @classmethod
    def of(cls, x: LazyTensor, indices: Indices, user: str, wraps: bool) -> "_Selection":
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
        # As in NumPy, the result's new axes come first unless the indexed ones are adjacent.
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        before, after = ([x.shape[i] for i in part] for part in (others[:first], others[first:]))
        shape, length = common_shape(given.values()), _count([x.shape[axis] for axis in axes])
        if length > LARGEST_WHOLE:
            raise Unsupported(f"{user} among more than {LARGEST_WHOLE:,} elements is not supported")
        positions = constant(x.writer, 0)
        for axis, index in given.items():
            size = per_example(x.shape[axis])
            if has_batch(x.shape[axis]):
                index = _own_rows(x, axis, index)
            else:
                index = where(index < 0, index + size, index) if wraps else index
                if index.source.array is None and length > size:
                    index = index.map("in_range", count=size, user=user)
            positions = index if positions.number == 0 else positions * size + index
        order = [*others[:first], *axes, *others[first:]]
        blocks = _count(before), length, _count(after)
        return cls(
            x.permute(*order), order, blocks, positions.expand(*shape), (*before, *shape, *after)
        )

    @property
    def lead(self) -> int:
        return max(self.arranged.lead, self.positions.lead)

    def ids(self, user: str) -> Emitted:
        return self.arranged.writer.ids(self.positions.dense(), self.blocks[1], user)


def _own_rows(x: LazyTensor, axis: int, index: LazyTensor) -> LazyTensor:
    """An index along the batch axis must be `arange` of it. Within an example it is a constant."""
    source = index.source
    is_arange = source.op == "example_numbers" and source.settings["step"] == 1
    if not is_arange or source.size * BATCH != x.shape[axis] or index.lead != x.lead:
        raise MixesExamples("indexes along the batch axis")
    axes = tuple(tuple(Factor(BATCH, 0) if f.is_examples else f for f in own) for own in index.axes)
    return LazyTensor(x.writer.constant(np.arange(source.size)), axes)


def indexed(x: LazyTensor, indices: Indices, user: str, wraps: bool = False) -> LazyTensor:
    """`x[indices]`. If it `wraps`, negative indices count from the end."""
    selection = _Selection.of(x, indices, user, wraps)
    picked = selection.arranged.dense(selection.blocks).then("take", selection.ids(user), axis=1)
    return LazyTensor.over(picked, selection.shape, selection.lead)


def put(
    x: LazyTensor, indices: Indices, values: LazyTensor, adds: bool, user: str, wraps: bool = False
) -> LazyTensor:
    """`x` after `x[indices] = values`, or `+=`. A place that is set twice gets the mean."""
    selection = _Selection.of(x, indices, user, wraps)
    (before, length, after), ids, writer = selection.blocks, selection.ids(user), x.writer
    while values.ndim > len(selection.shape):
        values = values.unflatten(0)

    def added(terms: Emitted) -> Emitted:
        terms = writer.for_each_example(terms) if ids.is_batched else terms
        return terms.then("add_at", ids, length=length)

    old = selection.arranged.dense(selection.blocks)
    new = added(values.expand(*selection.shape).dense([before, ids.size, after]))
    if adds:
        new = old.then("add", new)
    else:
        hits = added(writer.constant(np.ones((1, ids.size, 1), np.float32)))
        new = hits.then("where", new.then("div", hits.then("maximum", 1)), old)
    result = LazyTensor.over(new, selection.arranged.shape, selection.lead)
    return result.permute(*np.argsort(selection.order).tolist())


def _without_masks(call: AtenCall, indices: Indices) -> Indices:
    """A mask that is a constant stands for the positions where it is true."""
    types, result = iter(call.types[1:]), list[LazyTensor | None]()
    for index in indices:
        if index is None or next(types) not in (torch.bool, torch.uint8):
            result.append(index)
        elif is_constant(index) and values_of(index).any():
            result += [constant(call.writer, own) for own in values_of(index).nonzero()]
        else:
            raise ShapeFromValues
    return result


@rule("index _unsafe_index")
def _index(call: AtenCall, x: LazyTensor, indices: Indices) -> LazyTensor:
    """A mask that is computed must be the only index, and have the batch axis."""
    return indexed(x, _without_masks(call, indices), "indexing", wraps=True)


@rule("index_put _unsafe_index_put")
def _index_put(
    call: AtenCall, x: LazyTensor, indices: Indices, values: LazyTensor, adds: bool
) -> LazyTensor:
    """A computed mask takes one row, or rows that it selected. A place set twice gets the mean."""
    *skipped, mask = indices
    if mask is not None and call.types[1] == torch.bool and not any(skipped):
        rest = x.ndim - len(skipped) - mask.ndim
        if math.prod(values.shape[: max(0, values.ndim - rest)]) == 1:
            values = values.reshape(*values.shape[max(0, values.ndim - rest) :])
            return where(mask.reshape(*mask.shape, *[1] * rest), x + values if adds else values, x)
    return put(x, _without_masks(call, indices), values, adds, "an assignment", wraps=True)


@rule("index_select")
def _index_select(call: AtenCall, x: LazyTensor, axis: int, index: LazyTensor) -> LazyTensor:
    return indexed(x, [*[None] * (axis % x.ndim), index.reshape(-1)], "index_select")


def _cut_to(x: LazyTensor, shape: Shape) -> LazyTensor:
    for axis, size in enumerate(shape):
        x = x.slice(axis, 0, size)
    return x


def _as_indices(x: LazyTensor, axis: int, index: LazyTensor) -> list[LazyTensor]:
    """The index of gather or scatter as those of advanced indexing, for the axes up to the last
    along which it varies. The others are taken whole."""
    x.example_axis(axis, "indexes")
    last = index.ndim - 1
    while last > axis and index.repeats(last) and index.shape[last] == x.shape[last]:
        if has_batch(index.shape[last]):
            break
        index, last = index.select(last, 0), last - 1
    indices = []
    for own, size in enumerate(index.shape):
        if own == axis:
            indices.append(index)
        elif has_batch(size):
            numbers = example_numbers(x.writer, size, common_lead([x, index]))
            indices.append(numbers.reshape(size, *[1] * (last - own)))
        else:
            indices.append(positions_along(x.writer, index.shape, own))
    return indices


def gathered(x: LazyTensor, axis: int, index: LazyTensor, user: str) -> LazyTensor:
    return indexed(x, _as_indices(x, axis % x.ndim, index), user)


@rule("gather")
def _gather(call: AtenCall, x: LazyTensor, axis: int, index: LazyTensor, _: Any) -> LazyTensor:
    return gathered(x, axis, index, "gather")


def _scattered(
    x: LazyTensor, axis: int, index: LazyTensor, values: Operand, adds: bool
) -> LazyTensor:
    values = (
        _cut_to(values, index.shape)
        if isinstance(values, LazyTensor)
        else constant(x.writer, values)
    )
    return put(x, _as_indices(x, axis % x.ndim, index), values, adds, "scatter")


@rule("scatter.src scatter.value")
def _scatter(
    call: AtenCall, x: LazyTensor, axis: int, index: LazyTensor, values: Operand
) -> LazyTensor:
    """A place that is set twice gets the mean."""
    return _scattered(x, axis, index, values, adds=False)


@rule("scatter_add")
def _scatter_add(
    call: AtenCall, x: LazyTensor, axis: int, index: LazyTensor, values: LazyTensor
) -> LazyTensor:
    return _scattered(x, axis, index, values, adds=True)


@rule("unfold")
def _unfold(call: AtenCall, x: LazyTensor, axis: int, size: int, step: int) -> LazyTensor:
    axis %= x.ndim
    count = call.shape[axis]
    if size == step:
        return x.slice(axis, 0, count * size).unflatten(axis, count, size).movedim(axis + 1, -1)
    windows = constant(call.writer, step * np.arange(count)[:, None] + np.arange(size))
    return indexed(x, [*[None] * axis, windows], "unfold").movedim(axis + 1, -1)


@rule("diagonal")
def _diagonal(call: AtenCall, x: LazyTensor, offset: int, down: int, across: int) -> LazyTensor:
    last = [down % x.ndim, across % x.ndim]
    x = x.permute(*(axis for axis in range(x.ndim) if axis not in last), *last)
    x.example_axis(-2, "takes a diagonal")
    width, start = x.shape[-1], max(0, offset) + max(0, -offset) * x.shape[-1]
    stop = start + (call.shape[-1] - 1) * (width + 1) + 1
    return x.reshape(*x.shape[:-2], -1).slice(-1, start, stop, width + 1)


@rule("one_hot")
def _one_hot(call: AtenCall, x: LazyTensor, classes: int) -> LazyTensor:
    """With `num_classes`."""
    x = x if x.source.array is not None else x.map("in_range", count=call.shape[-1], user="one_hot")
    return x.unsqueeze(-1).eq(constant(call.writer, np.arange(call.shape[-1])))


def _rows_of(table: LazyTensor, ids: LazyTensor, padding: int | None, sparse: bool) -> LazyTensor:
    (rows, width), source, writer = table.shape, ids.source, table.writer
    is_parameter = (
        table.source.op == "tensor" and table.source.shape == table.shape and table.is_in_order
    )
    table.example_axis(0, "looks up rows")
    numbers = source.array if source.array is None else source.array.ravel().astype(np.int64)
    if (
        numbers is not None
        and 0 <= numbers[0] <= rows - len(numbers)
        and (np.diff(numbers) == 1).all()
    ):
        # Positions in order are a slice, whose gradient needs no look-up.
        found = table.slice(0, int(numbers[0]), int(numbers[-1]) + 1).dense()
    elif is_parameter and (source.is_batched or numbers is not None):
        own = writer.ids(source, rows, "an embedding")
        found = own.then("embedding", **table.source.settings)
        found.pattern = "sparse" if sparse and own.op == "column_ids" else None
    else:
        found = table.dense().then("take", writer.ids(source, rows, "an embedding"), axis=0)
    # Each id has become a row, wherever the views of the ids have put it.
    axes = [
        tuple(f if f.is_examples else Factor(f.size, f.stride * width) for f in axis)
        for axis in ids.axes
    ]
    result = LazyTensor(found, (*axes, (Factor(width, 1),) * (width > 1)))
    if padding is None or padding < 0 or not found.needs_gradient:
        return result
    return where(ids.eq(padding).unsqueeze(-1), result.detach(), result)


@rule("embedding")
def _embedding(
    call: AtenCall, table: LazyTensor, ids: LazyTensor, padding: int, scales: bool, sparse: bool
) -> LazyTensor:
    """Without `max_norm` or `scale_grad_by_freq`."""
    if scales:
        raise Unsupported("scale_grad_by_freq is not supported", "Remove it")
    return _rows_of(table, ids, padding, sparse)


@rule("embedding_bag")
def _embedding_bag(
    call: AtenCall,
    table: LazyTensor,
    ids: LazyTensor,
    offsets: LazyTensor,
    scales: bool,
    mode: int,
    sparse: bool,
    weights: LazyTensor | None,
    _: bool,
    padding: int | None = None,
) -> list[LazyTensor | None]:
    """Of bags of one size, as a matrix of ids."""
    size = offsets.source.settings.get("step") if offsets.source.op == "example_numbers" else None
    if not size or scales or offsets.shape[0] * size != ids.shape[0]:
        cure = "Pass a matrix of ids, padded with padding_idx"
        raise Unsupported(
            "an EmbeddingBag with offsets or scale_grad_by_freq is not supported", cure
        )
    ids = ids.reshape(-1, size)
    rows = _rows_of(table, ids, None, sparse)
    rows = rows if weights is None else rows * weights.reshape(-1, size, 1)
    count: Operand = size
    if padding is not None and padding >= 0:
        is_real = ids.ne(padding).unsqueeze(-1)
        rows, count = where(is_real, rows, -math.inf if mode == 2 else 0), total(is_real, [1])
    bags = total(rows, [1], "max" if mode == 2 else "sum")
    if isinstance(count, LazyTensor):
        bags, count = where(count, bags, 0), count.map("maximum", 1)
    return [(bags / count if mode == 1 else bags).reshape(*call.shape), None, None, None]


@formula("scatter_reduce")
def _scatter_reduce(
    x: torch.Tensor, axis: int, index: Any, values: Any, reduce: str, include_self: bool = True
) -> Any:
    """With "sum" or "mean"."""
    if reduce not in ("sum", "mean"):
        return NotImplemented
    hits = torch.zeros_like(x).scatter_add(axis, index, torch.ones_like(values))
    sums = (x if include_self else torch.where(hits > 0, 0, x)).scatter_add(axis, index, values)
    return sums if reduce == "sum" else sums / (hits + int(include_self)).clamp(min=1)


@formula("max_unpool2d")
def _max_unpool(x: torch.Tensor, positions: torch.Tensor, size: list[int]) -> torch.Tensor:
    empty = x.new_zeros(*x.shape[:-2], math.prod(size))
    return empty.scatter(-1, positions.flatten(-2), x.flatten(-2)).unflatten(-1, size)  # type: ignore[no-any-return, no-untyped-call]
