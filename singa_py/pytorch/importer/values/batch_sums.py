"""Sums and means over the batch, which are put off for as long as the ops on them are linear.

A module's loss is such a mean. If it is still put off at the end, each example has a loss and a
weight of its own, and the step divides their sums as PyTorch would on the whole batch. An op that
is not linear makes the sum be *taken*, over the grain, which is then all that the op sees.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

from singa_py.pytorch.importer.values.layout import per_example
from singa_py.pytorch.importer.values.tensors import Divisor, LazyTensor, is_number, total
from singa_py.pytorch.importer.values.writer import ancestors

SUM, MEAN = Divisor(), Divisor(is_mean=True)
SUMMED_LOSS = (
    "the loss is a sum over the examples, but a step takes their mean",
    'Divide it by x.size(0), or use reduction="mean"',
)

_LINEAR = {"sum", "mean", "neg", "clone", "alias", "detach", "view", "reshape", "flatten"}
_LINEAR |= {"squeeze", "unsqueeze", "expand", "permute", "transpose", "select", "slice"}
_LINEAR |= {"contiguous", "to", "_to_copy", "prims.convert_element_type"}
_TINY = 1e-5


def is_put_off(x: Any) -> bool:
    return isinstance(x, LazyTensor) and x.divisor is not None


def sum_over(x: LazyTensor, axes: Sequence[int], is_mean: bool = False) -> LazyTensor:
    """The sum or the mean over any axes, which are kept with size 1."""
    axes, axis, count = [axis % x.ndim for axis in axes], x.batch_axis, 1
    for own in axes if is_mean else ():
        count *= per_example(x.shape[own])
    if axis is None or axis not in axes:
        return total(x, axes) / count
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    # Within an example, the axis is what the batch was folded with.
    own_shape = [per_example(size) for size in x.shape]
    each = total(LazyTensor.over(x.dense(), own_shape), axes) / count
    return replace(each.reshape(*shape), divisor=MEAN if is_mean else SUM)


def taken(x: LazyTensor) -> LazyTensor:
    """The value of a sum that was put off, over the grain."""
    writer, divisor = x.writer, x.divisor
    if divisor is None:
        return x
    op = "mean_batch" if divisor.is_mean and divisor.weight is None else "sum_batch"
    value = writer.for_each_example(x.dense()).then(op)
    if divisor.weight is not None:
        weight = writer.for_each_example(divisor.weight).then("sum_batch")
        value = value.then("div", weight.then("where", weight, 1))  # as a step does, for no weight
    return LazyTensor.over(value, x.shape)


def _each(x: Any) -> Any:
    return replace(x, divisor=None) if is_put_off(x) else x


def _is_shared(x: Any) -> bool:
    return not isinstance(x, LazyTensor) or (x.divisor is None and x.batch_axis is None)


def _comes_from_sums(x: Any) -> bool:
    """As 1 / batch does, with which a sum may become a mean."""
    return isinstance(x, LazyTensor) and any(y.op == "sum_batch" for y in ancestors([x.source]))


def _over_one_divisor(terms: Sequence[Any]) -> tuple[list[Any], Divisor] | None:
    """Each example's part of the terms of a sum, or None if their divisors do not agree."""
    divisors = [x.divisor for x in terms if is_put_off(x)]
    if not divisors or not all(is_put_off(x) or _is_shared(x) for x in terms):
        return None
    divisor = divisors[0]
    if any(other[:2] != divisor[:2] for other in divisors):
        if not all(x.is_mean and (x.weight is None or x.usual_weight) for x in divisors):
            return None
        divisor = MEAN
    parts = []
    for x in terms:
        if is_put_off(x):
            parts.append(
                _each(x) / (1 if x.divisor[:2] == divisor[:2] else x.divisor.usual_weight())
            )
        elif is_number(x.number if isinstance(x, LazyTensor) else x, 0) or divisor == MEAN:
            parts.append(x)
        elif divisor.weight is None:
            return None
        else:
            parts.append(LazyTensor.over(divisor.weight, ()) * x)
    return parts, divisor


def _count_in(x: Any) -> LazyTensor | None:
    """Each example's part of `x`, if that is one sum that a mean could be divided by."""
    if isinstance(x, LazyTensor) and isinstance(x.source.pattern, LazyTensor) and x.divisor is None:
        x = x.source.pattern
    is_count = is_put_off(x) and x.divisor == SUM and x.source.size == 1
    return _each(x) if is_count and not x.source.needs_gradient else None


def _linear_form(name: str, args: list[Any]) -> tuple[list[Any], Divisor] | None:
    """The arguments for each example, and the result's divisor. None if the op is not linear."""
    if name in ("cat", "stack"):
        form = _over_one_divisor(args[0])
        return form and ([form[0], *args[1:]], form[1])
    if name in ("add", "sub", "rsub"):
        form = _over_one_divisor(args[:2])
        return form and ([*form[0], *args[2:]], form[1])
    if name == "copy_" and is_put_off(args[1]):
        return [_each(args[0]), _each(args[1])], args[1].divisor
    if name == "mul" and (_is_shared(args[0]) or _count_in(args[0])):
        args = args[::-1]
    x, *others = args
    if not is_put_off(x):
        return None
    if name in _LINEAR and not any(map(is_put_off, others)):
        return [_each(x), *others], x.divisor
    if name not in ("mul", "div") or any(others[1:]):
        return None
    count = _count_in(others[0])
    if name == "div" and count is not None and x.divisor == SUM:
        if count.number is not None:
            return [_each(x), count], MEAN
        return [_each(x).reshape(*[1] * (count.ndim - x.ndim), *x.shape), 1], Divisor(
            True, count.source
        )
    if name == "mul" and count is not None and count.number is not None and x.divisor == MEAN:
        return [_each(x), count], SUM
    is_plain = _is_shared(others[0]) and not _comes_from_sums(others[0])
    return ([_each(x), others[0]], x.divisor) if is_plain else None


def apply_rule(name: str, rule: Callable[..., Any], args: list[Any]) -> Any:
    """Apply a rule to arguments among which there may be sums that were put off."""
    if not any(map(is_put_off, tree_leaves(args))):
        return rule(*args)
    if form := _linear_form(name, args):
        return replace(rule(*form[0]), divisor=form[1])
    result = rule(*tree_map_only(LazyTensor, taken, args))
    # `count + 1e-8` and `count.clamp(min=1)` only guard against a count of 0, as a step does too.
    x, guard, *rest = *args, None
    is_guard = isinstance(guard, (int, float)) and (
        0 < guard <= _TINY if name == "add" else name.startswith("clamp") and 0 < guard <= 1
    )
    if is_guard and name != "clamp_max" and (name == "add" or not any(rest)) and _count_in(x):
        result.source.pattern = x
    return result
