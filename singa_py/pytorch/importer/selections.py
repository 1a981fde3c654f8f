"""`x[mask]`, where the mask has a batch axis and so the number of rows depends on values.

Every row is kept, and the mask goes with the symbol that export made for their number. An op of
each row then works as it is. A sum, a mean, a loss or `y[mask] = ...` leaves out the other rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from singa_py.pytorch.importer.problems import Place, Problem, ShapeFromValues
from singa_py.pytorch.importer.rules.reductions import axes_of
from singa_py.pytorch.importer.rules.table import AtenCall
from singa_py.pytorch.importer.sizes import SYMBOLIC, Sizes
from singa_py.pytorch.importer.values.batch_sums import sum_over
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import Divisor, LazyTensor, common_shape, where

Rule = Callable[..., Any]
Indices = Sequence[LazyTensor | None]


class _Selection(NamedTuple):
    mask: LazyTensor
    """With one axis."""
    place: Place


def _are_same(a: LazyTensor, b: LazyTensor) -> bool:
    """Equal instructions are emitted once, so `y != 0` may be written twice."""
    return (a.shape, a.lead) == (b.shape, b.lead) and a.dense() is b.dense()


def _filled(mask: LazyTensor, x: LazyTensor, value: float) -> LazyTensor:
    assert x.batch_axis is not None
    return where(mask.reshape(-1, *[1] * (x.ndim - 1 - x.batch_axis)), x, value)


def _tamed(mask: LazyTensor, x: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """The rows that were not selected get a value that any op takes, so that no NaN or bad id comes
    of them."""
    return _filled(mask, x, float(dtype.is_floating_point))


def _only_mask(call: AtenCall, indices: Indices) -> LazyTensor | None:
    *skipped, mask = indices
    is_mask = mask is not None and not any(skipped) and call.types[1] == torch.bool
    return mask if mask and is_mask and mask.batch_axis is not None else None


def _reduced(mask: LazyTensor, is_mean: bool, call: AtenCall, x: LazyTensor, *rest: Any) -> Any:
    axes = axes_of(x, rest[0] if rest else None)
    sums = sum_over(_filled(mask, x, 0), axes).reshape(*call.shape)
    if not is_mean:
        return sums
    each = math.prod(x.shape[i] for i in axes if i != x.batch_axis)
    return replace(sums / each, divisor=Divisor(True, sum_over(mask, [0]).dense()))


def _assigned(
    mask: LazyTensor, call: AtenCall, x: LazyTensor, indices: Indices, y: LazyTensor, adds: bool
) -> LazyTensor:
    own, first = _only_mask(call, indices), len(indices) - 1
    if own is None or not _are_same(own.reshape(-1), mask):
        raise ShapeFromValues
    rows = x.reshape(*x.shape[:first], -1, *x.shape[first + own.ndim :])
    y = y.expand(*rows.shape)
    is_set = mask.reshape(-1, *[1] * (rows.ndim - 1 - first))
    return where(is_set, rows + y if adds else y, rows).reshape(*x.shape)


class Selections:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._by_symbol: dict[Any, _Selection] = {}

    def _behind(self, sizes: Sequence[Any]) -> list[_Selection]:
        symbols = [y for x in sizes if isinstance(x, SYMBOLIC) for y in x.node.expr.free_symbols]
        return [self._by_symbol[x] for x in symbols if x in self._by_symbol]

    def problem_of(self, result: torch.Tensor) -> Problem | None:
        """Selected rows cannot leave the module."""
        error, found = ShapeFromValues(), self._behind(result.shape)
        return Problem(found[0].place, error.what, error.cure) if found else None

    def count_in(self, size: Any) -> tuple[LazyTensor, int] | None:
        """If a size counts selected rows: their sum over the examples, and how many each has."""
        if not (found := self._behind([size])):
            return None
        if len(found) > 1:
            raise ShapeFromValues
        mask = found[0].mask
        return sum_over(mask, [0]).reshape(), per_example(mask.shape[0])

    def _select(self, call: AtenCall, x: LazyTensor, mask: LazyTensor, axis: int) -> LazyTensor:
        size, flat = call.results[0].shape[axis], mask.reshape(-1)
        if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
            raise ShapeFromValues
        if not self._sizes.is_known(size):
            self._sizes.learn(size, flat.shape[0])
            self._by_symbol[size.node.expr] = _Selection(flat, call.writer.place)
        # Export gives one symbol to two selections whose rows are paired.
        known = self._by_symbol.get(size.node.expr)
        if known is None or not _are_same(known.mask, flat):
            raise ShapeFromValues
        return _tamed(flat, x.reshape(*call.shape), call.dtype)

    def starting(self, name: str, rule: Rule | None) -> Rule | None:
        """The rule of an op that the user called, extended to masks that are computed."""

        def index(call: AtenCall, x: LazyTensor, indices: Indices) -> Any:
            assert rule is not None
            if (mask := _only_mask(call, indices)) is None:
                return rule(call, x, indices)
            return self._select(call, x, mask, len(indices) - 1)

        def masked_select(call: AtenCall, x: LazyTensor, mask: LazyTensor) -> LazyTensor:
            if mask.batch_axis is None:
                raise ShapeFromValues
            shape = common_shape([x, mask])
            return self._select(call, x.expand(*shape), mask.expand(*shape), 0)

        rules: dict[str, Rule] = {"index": index, "masked_select": masked_select}
        return rules.get(name, rule)

    def adapted(
        self, name: str, rule: Rule, operands: list[Any], results: list[Any], is_view: bool
    ) -> Rule | None:
        """The rule for an op that has selected rows, or None if it has none."""
        found = [y for x in (*operands, *results) for y in self._behind(x.shape)]
        starts = name in ("index", "masked_select") and not self._has_any(operands)
        if not found or not operands or starts:
            return None
        mask = found[0].mask
        if not all(_are_same(x.mask, mask) for x in found):
            raise ShapeFromValues
        if name == "index_put" and not self._has_any(results):
            return functools.partial(_assigned, mask)
        for x in (*operands, *results):
            for size in x.shape:
                # An axis with the batch in it must be just the selected rows.
                is_rows = isinstance(size, torch.SymInt) and size.node.expr in self._by_symbol
                if not is_rows and has_batch(self._sizes.number(size)):
                    raise ShapeFromValues
        keeps_rows = all(self._behind(x.shape) for x in results)
        if name in ("sum", "mean") and not keeps_rows:
            return functools.partial(_reduced, mask, name == "mean")
        is_loss = name in ("cross_entropy_loss", "nll_loss", "nll_loss_nd")
        if name == "batch_norm" or not (keeps_rows or is_loss):
            raise ShapeFromValues

        def on_rows(call: AtenCall, *args: Any) -> Any:
            if is_loss:  # the fifth argument is the label that does not count
                args = args[0], _filled(mask, args[1], args[4]), *args[2:]
            draws, returned = len(call.writer.draws), rule(call, *args)
            if len(call.writer.draws) > draws:  # the self-check could not give PyTorch the same
                raise ShapeFromValues
            if is_view or is_loss or returned is NotImplemented:
                return returned
            parts = returned if isinstance(returned, list | tuple) else [returned]
            return [x and _tamed(mask, x, y.dtype) for x, y in zip(parts, results, strict=True)]

        return on_rows

    def _has_any(self, tensors: list[Any]) -> bool:
        return any(self._behind(x.shape) for x in tensors)
