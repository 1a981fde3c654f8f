"""Attention

Attention that is written by hand becomes the fused op too. Each product of matrices is marked as
possible `_Scores`, and the mark is handed on through scaling, masks, softmax and dropout. If it
reaches a product with values, that is emitted as attention, and the steps before it fall away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.pytorch.importer.problems import MixesExamples
from singa_py.pytorch.importer.rules.table import AtenCall, rule
from singa_py.pytorch.importer.values import layout
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor, common_lead, constant
from singa_py.pytorch.importer.values.writer import Draw, Emitted

_FEWEST_QUERIES = 4  # the kernel takes a block of queries at a time
_AS_GOOD_AS_INFINITE = -1e9


@dataclass(frozen=True)
class _Scores:
    """softmax(scale * queries @ keys.T + bias) where `mask` is true. All have three axes."""

    queries: LazyTensor
    keys: LazyTensor
    scale: float = 1.0
    mask: LazyTensor | None = None
    bias: LazyTensor | None = None
    is_softmax: bool = False
    p: float = 0.0
    draw: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.queries.shape[0], self.queries.shape[1], self.keys.shape[1]


def _by_head(x: LazyTensor, leading: Sequence[int], *matrix: int) -> LazyTensor:
    """All the leading axes as one. Whatever is in it besides the batch counts as heads."""
    matrix = matrix or x.shape[-2:]
    return x.expand(*leading, *matrix).reshape(math.prod(leading), *matrix)


def _compact(x: LazyTensor) -> Emitted:
    axes = [axis for axis in range(3) if x.repeats(axis)]
    return x.dense([1 if i in axes else per_example(n) for i, n in enumerate(x.shape)], axes)


def _copies_of_heads(x: LazyTensor) -> int:
    """How many heads in a row are one, as in grouped-query attention."""
    factors = layout.within_example(x.axes[0])
    return factors[-1].size if factors and not factors[-1].stride else 1


def _side_by_side(x: LazyTensor, copies: int = 1) -> Emitted:
    """(time, heads * size), as the op takes it."""
    heads, time, size = per_example(x.shape[0]) // copies, *x.shape[1:]
    own = replace(x, axes=(tuple(layout.within_example(x.axes[0])), *x.axes[1:]))
    return (
        own.reshape(heads, copies, time, size).permute(2, 0, 1, 3).dense([time, heads * size], [2])
    )


def _origin(x: Emitted) -> tuple[Emitted, np.ndarray]:
    """What `x` is a view of, and the position there of each of its elements."""
    if x.op not in ("reshape", "transpose", "slice"):
        return x, np.arange(x.size).reshape(x.shape)
    (whole, positions), settings = _origin(x.operands[0]), x.settings
    if x.op == "slice":
        span = slice(settings["start"], settings["stop"], settings["step"])
        return whole, positions[*[slice(None)] * settings["axis"], span]
    return whole, positions.reshape(x.shape) if x.op == "reshape" else positions.transpose(
        settings["axes"]
    )


def _packed(parts: list[Emitted], head_sizes: set[int]) -> list[Emitted]:
    """One projection, if the parts are its three column blocks. Its gradient then needs no sum."""
    wholes, positions = zip(*map(_origin, parts), strict=True)
    if len(set(wholes)) == len({x.shape[0] for x in parts}) == len(head_sizes) == 1:
        joined = np.hstack(positions)
        if np.array_equal(joined.ravel(), np.arange(wholes[0].size)):
            return [wholes[0].reshaped(joined.shape)]
    return parts


def _simplified(scores: _Scores) -> tuple[Emitted | None, Emitted | None, bool]:
    """The mask, the bias, and whether attention is causal. Constants may turn out to be that."""
    mask, bias = (_compact(x) if x else None for x in (scores.mask, scores.bias))
    writer, (_, queries, keys) = scores.queries.writer, scores.shape
    if mask is None and bias is not None and bias.array is not None:
        is_seen = bias.array == 0
        if (is_seen | (bias.array <= _AS_GOOD_AS_INFINITE)).all() and is_seen.any(-1).all():
            mask, bias = writer.constant(is_seen), None
    if mask is not None and mask.array is not None:
        if mask.array.all():
            return None, bias, False
        if queries == keys and ((mask.array != 0) == np.tri(keys, dtype=bool)).all():
            return None, bias, True
    return mask, bias, False


def _attend(scores: _Scores, values: LazyTensor, lead: int) -> LazyTensor:
    queries, keys, writer = scores.queries, scores.keys, values.writer
    heads, (time, size) = per_example(queries.shape[0]), (queries.shape[1], values.shape[2])
    copies = math.gcd(_copies_of_heads(keys), _copies_of_heads(values))
    scale = scores.scale if 1e-30 < scores.scale < 1e30 else 1.0
    parts = [_side_by_side(queries * (scores.scale / scale))]
    parts += [_side_by_side(x, copies) for x in (keys, values)]
    if scores.p and has_batch(queries.shape[0]):
        parts[0] = writer.for_each_example(parts[0])
    mask, bias, causal = _simplified(scores)
    settings: dict[str, Any] = {
        "heads": heads,
        "kv_heads": heads // copies,
        "causal": causal,
        "scale": scale,
    }
    if scores.p:
        settings |= {"p": scores.p, "draw": scores.draw}
        writer.draws[scores.draw] = Draw("attention", scores.shape, lead, scores.p)
    result = writer.emit(
        "attention", mask, bias, *_packed(parts, {size, keys.shape[2]}), **settings
    )
    return LazyTensor.over(result, [time, queries.shape[0], size], lead).permute(1, 0, 2)


@rule("scaled_dot_product_attention")
def _attention(
    call: AtenCall,
    queries: LazyTensor,
    keys: LazyTensor,
    values: LazyTensor,
    mask: LazyTensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> LazyTensor:
    leading, times = call.shape[:-2], (queries.shape[-2], keys.shape[-2])
    if any(map(has_batch, (*times, queries.shape[-1], values.shape[-1]))):
        raise MixesExamples(
            "attends along the batch axis", "Check batch_first, and the order of axes"
        )

    def with_all_heads(x: LazyTensor) -> LazyTensor:
        if grouped and x.shape[-3] != leading[-1]:
            x = x.unsqueeze(-3).expand(*x.shape[:-2], leading[-1] // x.shape[-3], *x.shape[-2:])
            x = x.reshape(*x.shape[:-4], -1, *x.shape[-2:])
        return _by_head(x, leading)

    queries, keys, values = map(with_all_heads, (queries, keys, values))
    scores = _Scores(queries, keys, 1 / math.sqrt(queries.shape[2]) if scale is None else scale)
    if causal:
        mask = constant(call.writer, np.tri(*times, dtype=bool))
    if mask is not None:
        mask = _by_head(mask, leading, *times)
        is_bias = not causal and call.types[3] != torch.bool
        scores = replace(scores, bias=mask) if is_bias else replace(scores, mask=mask)
    lead = common_lead(x for x in (queries, keys, values, mask) if x is not None)
    if p and call.writer.training:
        scores = replace(
            scores, p=p, draw=call.writer.draw(Draw("attention", scores.shape, lead, p))
        )
    return _attend(scores, values, lead).reshape(*call.shape)


def _scores_in(x: Any) -> _Scores | None:
    if isinstance(x, LazyTensor) and isinstance(scores := x.source.pattern, _Scores):
        is_whole = x.is_in_order and (math.prod(x.shape[:-2]), *x.shape[-2:]) == scores.shape
        return scores if is_whole and x.divisor is None else None
    return None


def fused(weights: LazyTensor, values: LazyTensor) -> LazyTensor | None:
    """`weights @ values` as attention, or None if the weights are not known to be that."""
    scores, leading = _scores_in(weights), weights.shape[:-2]
    if scores is None or not scores.is_softmax or values.ndim < 2 or has_batch(values.shape[-1]):
        return None
    if broadcast_shapes([leading, values.shape[:-2]]) != leading:
        return None
    values = _by_head(values, leading)
    lead = common_lead([_by_head(weights, leading), values])
    return _attend(scores, values, lead).reshape(*weights.shape[:-1], -1)


def _unscaled(x: LazyTensor) -> tuple[LazyTensor, float]:
    """Queries before they were multiplied by a number, and that number."""
    if x.source.op == "mul" and isinstance(scale := x.source.inputs[1], float) and scale > 0:
        return replace(x, source=x.source.operands[0]), scale
    return x, 1.0


def follow(name: str, args: Sequence[Any], result: Any) -> None:
    """Mark the result of an op, if it may be a step of attention."""
    if not isinstance(result, LazyTensor) or result.ndim < 2 or result.source.pattern is not None:
        return
    leading, times = result.shape[:-2], result.shape[-2:]
    if name in ("matmul", "bmm") and min(args[0].ndim, args[1].ndim) >= 2:
        if min(times) >= _FEWEST_QUERIES and not any(map(has_batch, times)):
            queries, scale = _unscaled(args[0])
            result.source.pattern = _Scores(
                _by_head(queries, leading), _by_head(args[1].mT, leading), scale
            )
        return
    if name in ("add", "mul") and not _scores_in(args[0]):
        args = [args[1], args[0], *args[2:]]
    scores = _scores_in(args[0]) if args else None
    if scores and args[0].shape == result.shape:
        result.source.pattern = _next_step(scores, name, args[1:], result)


def _next_step(
    scores: _Scores, name: str, others: Sequence[Any], result: LazyTensor
) -> _Scores | None:
    def like_scores(x: LazyTensor) -> LazyTensor:
        return _by_head(x, result.shape[:-2], *result.shape[-2:])

    def number(x: Any) -> Any:
        return x.number if isinstance(x, LazyTensor) else x

    if scores.is_softmax:
        source = result.source
        is_dropout = name == "dropout" and source.op == "dropout" and not scores.p
        return replace(scores, **source.settings) if is_dropout else None
    if name in ("softmax", "_softmax") and others[0] in (-1, result.ndim - 1):
        return replace(scores, is_softmax=True)
    if name in ("mul", "div") and (factor := number(others[0])) and not any(others[1:]):
        factor = factor if name == "mul" else 1 / factor
        bias = scores.bias and scores.bias * factor
        return replace(scores, scale=scores.scale * factor, bias=bias) if factor > 0 else None
    if (
        name == "add"
        and isinstance(others[0], LazyTensor)
        and others[0].divisor is None
        and others[1] == 1
    ):
        bias = like_scores(others[0])
        return replace(scores, bias=scores.bias + bias if scores.bias else bias)
    if (
        name == "masked_fill"
        and (value := number(others[1])) is not None
        and value <= _AS_GOOD_AS_INFINITE
    ):
        mask = like_scores(others[0].eq(0)) * (scores.mask or 1)
        # A finite value gives equal weights where a whole row is masked, and ours would be 0.
        array = _compact(mask).array
        if value == -math.inf or (array is not None and array.any(-1).all() and not scores.bias):
            return replace(scores, mask=mask)
    return None
