"""Views, joins and new tensors"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from singa_py.pytorch.importer.problems import MixesExamples, Unsupported
from singa_py.pytorch.importer.rules.table import AtenCall, rule
from singa_py.pytorch.importer.values import tensors
from singa_py.pytorch.importer.values.layout import BATCH, has_batch, per_example
from singa_py.pytorch.importer.values.tensors import (
    LazyTensor,
    common_lead,
    concat,
    constant,
    where,
)
from singa_py.pytorch.importer.values.writer import Emitted, Writer

_WHOLE_FROM_FLOAT = 2.0**20
"""Stands for the size of whole numbers that come from floats, which is not known."""


@rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze")
def _reshape(call: AtenCall, x: LazyTensor, *_: Any) -> LazyTensor:
    if call.dtype != call.types[0]:
        raise Unsupported("viewing a tensor's bits as another type is not supported")
    return x.reshape(*call.shape)


@rule("alias clone contiguous lift_fresh lift_fresh_copy")
def _same(call: AtenCall, x: LazyTensor) -> LazyTensor:
    return x


@rule("detach")
def _detach(call: AtenCall, x: LazyTensor) -> LazyTensor:
    return x.detach()


def truncated(x: LazyTensor) -> LazyTensor:
    return where(x < 0, -(-x).map("floor"), x.map("floor"))


def converted(x: LazyTensor, old: torch.dtype, new: torch.dtype) -> LazyTensor:
    """Booleans and whole numbers are floats in the graph, so most conversions do nothing."""
    if new == torch.bool and old != torch.bool:
        return x.ne(0)
    if old.is_floating_point and not new.is_floating_point:
        x = truncated(x)
        x.source.bound = min(x.source.bound, _WHOLE_FROM_FLOAT, torch.iinfo(new).max)
    return x


@rule("to _to_copy prims.convert_element_type")
def _convert(call: AtenCall, x: LazyTensor, *_: Any) -> LazyTensor:
    return converted(x, call.types[0], call.dtype)


@rule("copy_ copy")
def _copy(call: AtenCall, target: LazyTensor, x: LazyTensor | float) -> LazyTensor:
    if not isinstance(x, LazyTensor):
        return _full(call, x)
    x = converted(x, call.types[1], call.dtype)
    if x.divisor is None:
        common_lead([target, x])
    return x.expand(*call.shape)


@rule("permute")
def _permute(call: AtenCall, x: LazyTensor, order: list[int]) -> LazyTensor:
    return x.permute(*order)


@rule("transpose t")
def _transpose(call: AtenCall, x: LazyTensor, a: int = 0, b: int = -1) -> LazyTensor:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(*order)


@rule("expand")
def _expand(call: AtenCall, x: LazyTensor, _: Any) -> LazyTensor:
    return x.expand(*call.shape)


@rule("repeat")
def _repeat(call: AtenCall, x: LazyTensor, counts: list[int]) -> LazyTensor:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    x = x.reshape(*(n for size in sizes for n in (1, size)))
    return x.expand(*itertools.chain(*zip(counts, sizes, strict=True))).reshape(*call.shape)


@rule("slice")
def _slice(
    call: AtenCall, x: LazyTensor, axis: int, start: int | None, stop: int | None, step: int
) -> LazyTensor:
    if 0 in call.shape:
        raise Unsupported("a tensor with no elements is not supported")
    return x.slice(axis, start or 0, stop, step)


@rule("select")
def _select(call: AtenCall, x: LazyTensor, axis: int, index: int) -> LazyTensor:
    return x.select(axis, index)


@rule("split split_with_sizes chunk unsafe_split unsafe_chunk")
def _split(call: AtenCall, x: LazyTensor, _: Any, axis: int) -> list[LazyTensor | None]:
    edges = itertools.accumulate((call.shape_of(part)[axis] for part in call.results), initial=0)
    return [x.slice(axis, a, b) if a < b else None for a, b in itertools.pairwise(edges)]


@rule("unbind")
def _unbind(call: AtenCall, x: LazyTensor, axis: int) -> list[LazyTensor]:
    return [x.select(axis, index) for index in range(len(call.results))]


@rule("cat")
def _cat(call: AtenCall, parts: list[LazyTensor], axis: int) -> LazyTensor:
    return concat(parts, axis)


@rule("stack")
def _stack(call: AtenCall, parts: list[LazyTensor], axis: int) -> LazyTensor:
    return tensors.stack(parts, axis)


@rule("flip")
def _flip(call: AtenCall, x: LazyTensor, axes: list[int]) -> LazyTensor:
    for axis in axes:
        x.example_axis(axis, "flips")
        x = x.slice(axis, -1, None, -1)
    return x


@rule("roll")
def _roll(call: AtenCall, x: LazyTensor, shifts: list[int], axes: list[int]) -> LazyTensor:
    if not axes:
        return _roll(call, x.reshape(-1), shifts, [0]).reshape(*x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x.example_axis(axis, "rolls")
        if cut := -shift % x.shape[axis]:
            x = concat([x.slice(axis, cut, None), x.slice(axis, 0, cut)], axis)
    return x


def padded(
    x: LazyTensor, widths: Sequence[int], mode: str = "constant", value: float = 0
) -> LazyTensor:
    """`widths` are as for `F.pad`: before and after each axis, from the last back."""
    shape, own = list(x.shape), list[int]()
    for axis, sides in zip(
        reversed(range(x.ndim)), zip(widths[::2], widths[1::2], strict=True), strict=False
    ):
        if any(sides):
            x.example_axis(axis, "pads")
        own += sides if shape[axis] != BATCH else ()
        shape[axis] += sum(sides)
    return x.like(x.dense().then("pad", value, padding=own, mode=mode), shape) if any(own) else x


@rule("pad")
def _pad(
    call: AtenCall, x: LazyTensor, widths: list[int], mode: str, value: float | None
) -> LazyTensor:
    return padded(x, widths, mode, value or 0)


@rule("constant_pad_nd")
def _constant_pad(call: AtenCall, x: LazyTensor, widths: list[int], value: float) -> LazyTensor:
    return padded(x, widths, "constant", value)


def _full(call: AtenCall, value: float) -> LazyTensor:
    if 0 in call.shape:
        raise Unsupported("a tensor with no elements is not supported")
    return constant(
        call.writer, torch.tensor(value, dtype=torch.float64).to(call.dtype).numpy()
    ).expand(*call.shape)


@rule("zeros zeros_like new_zeros empty empty_like new_empty empty_strided", reads_only_shape=True)
def _zeros(call: AtenCall, *_: Any) -> LazyTensor:
    return _full(call, 0)


@rule("ones ones_like new_ones", reads_only_shape=True)
def _ones(call: AtenCall, *_: Any) -> LazyTensor:
    return _full(call, 1)


@rule("full full_like new_full scalar_tensor", reads_only_shape=True)
def _filled(call: AtenCall, *arguments: Any) -> LazyTensor:
    value = arguments[-1]
    return value.expand(*call.shape) if isinstance(value, LazyTensor) else _full(call, value)


def example_numbers(writer: Writer, size: int, lead: int = 1, step: int = 1) -> LazyTensor:
    """`arange(size) * step` for a size with the batch in it. It can only pair examples up."""
    shape = (per_example(size),)
    source = Emitted(writer, "example_numbers", (), {"step": step}, shape, is_batched=True)
    source.problem = writer.problem(MixesExamples("uses an example's place in the batch"))
    return LazyTensor.over(source, [size], lead)


@rule("arange")
def _arange(call: AtenCall, *bounds: int) -> LazyTensor:
    """Of the batch size, only to index each example's own row."""
    start, _, step = {1: (0, *bounds, 1), 2: (*bounds, 1), 3: bounds}[len(bounds)]
    if start != 0 or not has_batch(call.shape[0]):
        raise MixesExamples("uses an example's place in the batch")
    return example_numbers(call.writer, call.shape[0], step=step)


def positions_along(writer: Writer, shape: Sequence[int], axis: int) -> LazyTensor:
    """0, 1, 2... along one axis, for broadcasting against `shape`."""
    return constant(writer, np.arange(shape[axis])).reshape(
        -1, *[1] * (len(shape) - 1 - axis % len(shape))
    )
