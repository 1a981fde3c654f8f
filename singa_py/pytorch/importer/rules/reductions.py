"""Reductions, softmax and sorting"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singa_py.pytorch.importer.problems import Unsupported
from singa_py.pytorch.importer.rules.indexing import gathered
from singa_py.pytorch.importer.rules.shapes import padded, positions_along
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.batch_sums import sum_over, taken
from singa_py.pytorch.importer.values.layout import BATCH, has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor, concat, total, where

Axes = Sequence[int] | int | None
_MOST_SORTED = 256


def axes_of(x: LazyTensor, axes: Axes) -> list[int]:
    """No axes mean all of them."""
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.ndim for axis in axes) if axes and x.ndim else list(range(x.ndim))


@rule("sum")
def _sum(call: AtenCall, x: LazyTensor, axes: Axes = None, *_: Any) -> LazyTensor:
    return sum_over(x, axes_of(x, axes)).reshape(*call.shape)


@rule("mean")
def _mean(call: AtenCall, x: LazyTensor, axes: Axes = None, *_: Any) -> LazyTensor:
    axes = axes_of(x, axes)
    if axes == [2, 3] and x.shape == (BATCH, *x.source.shape) and x.is_in_order and x.ndim == 4:
        # Images lie channels-last, which pooling reads as it is.
        return x.like(x.source.then("adaptive_pool", kind="avg", size=[1, 1]), call.shape)
    return sum_over(x, axes, is_mean=True).reshape(*call.shape)


def largest(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """The first of equals gets the gradient."""
    return total(x, axes, "max")


def first_position(x: LazyTensor, value: LazyTensor, axis: int) -> LazyTensor:
    """Of `value` along an axis, or of the first NaN."""
    x, length = x.detach(), x.shape[axis]
    is_it = where(x.ne(x), 1, x.eq(value.detach()))
    from_end = length - positions_along(x.writer, x.shape, axis)
    return length - largest(where(is_it, from_end, 0), [axis])


def _shared_extreme(x: LazyTensor, axes: Sequence[int], sign: int) -> LazyTensor:
    """The maximum, or with a sign of -1 the minimum. Equals share the gradient."""
    value = largest(x.detach() * sign, axes) * sign
    if not x.source.needs_gradient:
        return value
    is_it = where(x.ne(x), 1, x.eq(value))
    return total(where(is_it, x, 0), axes) / total(is_it, axes)


def _add_extreme(name: str, sign: int) -> None:
    @rule(f"a{name} {name}.default")
    def extreme(call: AtenCall, x: LazyTensor, axes: Axes = None, *_: Any) -> LazyTensor:
        return _shared_extreme(x, axes_of(x, axes), sign).reshape(*call.shape)

    @rule(f"{name}.dim")
    def with_position(call: AtenCall, x: LazyTensor, axis: int, _: Any) -> list[LazyTensor]:
        value = largest(x * sign, [axis]) * sign
        return [y.reshape(*call.shape) for y in (value, first_position(x, value, axis))]

    @rule(f"arg{name}")
    def position(call: AtenCall, x: LazyTensor, axis: int | None, _: Any) -> LazyTensor:
        return with_position(call, x.reshape(-1) if axis is None else x, axis or 0, None)[1]


_add_extreme("max", 1)
_add_extreme("min", -1)


@rule("any")
def _any(call: AtenCall, x: LazyTensor, axes: Axes = None, *_: Any) -> LazyTensor:
    return largest(x.ne(0), axes_of(x, axes)).reshape(*call.shape)


@rule("all")
def _all(call: AtenCall, x: LazyTensor, axes: Axes = None, *_: Any) -> LazyTensor:
    return largest(x.eq(0), axes_of(x, axes)).eq(0).reshape(*call.shape)


def _root(x: LazyTensor, degree: float = 2) -> LazyTensor:
    """Its gradient at 0 is 0, as PyTorch has it for norms and deviations."""
    return where(x.eq(0), 0, where(x.eq(0), 1, x).map("power", 1 / degree))


def _moments(x: LazyTensor, axes: Axes, correction: float | None) -> tuple[LazyTensor, LazyTensor]:
    """The variance and the mean."""
    axes, correction = axes_of(x, axes), 1 if correction is None else correction
    count, mean = math.prod(x.shape[axis] for axis in axes), taken(sum_over(x, axes, True))
    squares = (x - mean) * (x - mean)
    if not has_batch(count):
        return total(squares, axes) / max(0, count - correction), mean
    variance = taken(sum_over(squares, axes, True))
    if correction:
        factor = x.writer.emit("bessel", values=per_example(count), correction=correction)
        variance *= LazyTensor.over(factor, ())
    return variance, mean


def _spread(function: Callable[[LazyTensor], LazyTensor]) -> Callable[..., Any]:
    def apply(call: AtenCall, x: LazyTensor, axes: Axes, correction: float | None, _: Any) -> Any:
        variance, mean = _moments(x, axes, correction)
        return [y.reshape(*call.shape) for y in (function(variance), mean)[: len(call.results)]]

    return apply


rule("var.correction var_mean.correction")(_spread(lambda x: x))
rule("std.correction std_mean.correction")(_spread(_root))


@rule("linalg_vector_norm")
def _norm(call: AtenCall, x: LazyTensor, order: float, axes: Axes, _: Any) -> LazyTensor:
    size = x if order == 2 else x.map("abs")
    if math.isinf(order):
        return _shared_extreme(size, axes_of(x, axes), 1 if order > 0 else -1).reshape(*call.shape)
    sums = sum_over(x.ne(0) if order == 0 else size.map("power", order), axes_of(x, axes))
    return (sums if order in (0, 1) else _root(taken(sums), order)).reshape(*call.shape)


@rule("logsumexp")
def _logsumexp(call: AtenCall, x: LazyTensor, axes: Axes, _: Any) -> LazyTensor:
    axes = axes_of(x, axes)
    shift = largest(x.detach(), axes)
    shift = where(shift.map("abs") < math.inf, shift, 0)
    return (total((x - shift).map("exp"), axes).map("log") + shift).reshape(*call.shape)


def along(x: LazyTensor, op: str, axis: int) -> LazyTensor:
    """An op of ours that works along one axis, and keeps the shape."""
    own = x.example_axis(axis, f"takes a {op}")
    return x.like(x.dense().then(op, axis=own))


for _op, _names in {"softmax": "_softmax", "log_softmax": "_log_softmax", "cumsum": ""}.items():
    rule(f"{_op} {_names}")(lambda call, x, axis, *_, op=_op: along(x, op, axis))


def _scan(
    x: LazyTensor, axis: int, combine: Callable[[LazyTensor, LazyTensor], LazyTensor], unit: float
) -> LazyTensor:
    """Each round combines every element with an earlier one, and so doubles what it covers."""
    x.example_axis(axis, "accumulates")
    x, reach = x.movedim(axis, -1), 1
    while reach < x.shape[-1]:
        x, reach = combine(x, padded(x.slice(-1, 0, -reach), [reach, 0], value=unit)), 2 * reach
    return x.movedim(-1, axis)


@rule("cumprod")
def _cumprod(call: AtenCall, x: LazyTensor, axis: int) -> LazyTensor:
    return _scan(x, axis, operator.mul, 1)


def _running_extreme(sign: int) -> Callable[..., Any]:
    def apply(call: AtenCall, x: LazyTensor, axis: int) -> list[LazyTensor | None]:
        """Without the indices."""
        running = _scan(x * sign, axis, lambda a, b: where(a < b, b, a), -math.inf)
        return [running * sign, None]

    return apply


rule("cummax")(_running_extreme(1))
rule("cummin")(_running_extreme(-1))


@rule("logcumsumexp")
def _logcumsumexp(call: AtenCall, x: LazyTensor, axis: int) -> LazyTensor:
    def added(a: LazyTensor, b: LazyTensor) -> LazyTensor:
        high, low = where(a < b, b, a), where(a < b, a, b)
        return high + where(low > -math.inf, low - high, -math.inf).map("softplus")

    return _scan(x, axis, added, -math.inf)


@rule("prod")
def _prod(call: AtenCall, x: LazyTensor, axis: int | None = None, *_: Any) -> LazyTensor:
    products = _scan(x.reshape(-1) if axis is None else x, axis or 0, operator.mul, 1)
    return products.select(axis or 0, -1).reshape(*call.shape)


@rule("topk")
def _topk(
    call: AtenCall, x: LazyTensor, count: int, axis: int, descending: bool, _: Any = None
) -> list[LazyTensor]:
    """Of at most 256. The first of equals comes first."""
    if count > _MOST_SORTED:
        raise Unsupported(f"sorting more than {_MOST_SORTED} values is not supported")
    # Infinities are made finite, so that they still rank above what has been picked.
    left = (x.detach() * (1 if descending else -1)).map("maximum", -3e38)
    numbers, picked = positions_along(call.writer, x.shape, axis), []
    for _ in range(count):
        picked.append(first_position(left, largest(left, [axis]), axis))
        left = where(numbers.eq(picked[-1]), -math.inf, left)
    positions = concat(picked, axis)
    return [gathered(x, axis, positions, "topk"), positions]


@rule("sort")
def _sort(call: AtenCall, x: LazyTensor, *options: Any) -> list[LazyTensor]:
    """Along an axis of at most 256."""
    axis, descending = options[-2:]
    x.example_axis(axis, "sorts")
    return _topk(call, x, x.shape[axis], axis, descending)


@rule("median.dim")
def _median(call: AtenCall, x: LazyTensor, axis: int, _: Any) -> list[LazyTensor]:
    """Along an axis of at most 512."""
    x.example_axis(axis, "takes a median")
    lower_half = _topk(call, x, (x.shape[axis] + 1) // 2, axis, False)
    return [y.select(axis, -1).reshape(*call.shape) for y in lower_half]


@formula("kthvalue")
def _kthvalue(x: torch.Tensor, k: int, axis: int = -1, keeps: bool = False) -> list[torch.Tensor]:
    """With `k` at most 256."""
    last = [y.narrow(axis, k - 1, 1) for y in x.topk(k, axis, largest=False)]
    return last if keeps else [y.squeeze(axis) for y in last]


@formula("quantile.scalar")
def _quantile(
    x: torch.Tensor,
    q: float,
    axis: int | None = None,
    keeps: bool = False,
    interpolation: str = "linear",
) -> Any:
    """For one `q`, with linear interpolation, along an axis of at most 256."""
    if axis is None or interpolation != "linear":
        return NotImplemented
    rank, ordered = q * (x.size(axis) - 1), x.sort(axis).values
    below, above = (ordered.narrow(axis, i, 1) for i in (math.floor(rank), math.ceil(rank)))
    between = below + (above - below) * (rank % 1)
    return between if keeps else between.squeeze(axis)
