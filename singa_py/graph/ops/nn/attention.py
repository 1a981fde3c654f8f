"""Multi-head attention, between its projections."""

import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.graph.ops.pointwise.broadcast import over_copies
from singa_py.kernels.nn.attention import Attention, Dropout
from singa_py.kernels.nn.rotary import angles_for, frequencies_for
from singa_py.kernels.nn.sequences import as_rows, even_starts, for_each_example
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime.strides import step

_FLOAT32 = np.finfo(np.float32)


def _rows(program: Program, x: np.ndarray, lengths: Lengths | None) -> np.ndarray:
    return as_rows(lengths.program(program) if lengths else program, x)


def _axis(x: np.ndarray, lengths: Lengths | None) -> tuple[np.ndarray, int]:
    """Where each example's rows start, and the most that one can have."""
    return (lengths.starts, lengths.longest) if lengths else (even_starts(*x.shape[:2]), x.shape[1])


def _like_scores(program: Program, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A view of a mask or bias with all the axes of the scores, and adjacent keys."""
    x = x[:, *[None] * (len(shape) - x.ndim)]
    x = np.broadcast_to(x, (*x.shape[:-1], shape[-1]))
    if step(x, -1) != 1:
        x, spread = program.buffer(*x.shape), x
        copy(program, x, spread)
    return np.broadcast_to(x, shape)


@dataclass(frozen=True)
class _Attention(Op):
    """Its inputs are `qkv` or its three parts, then the mask and the bias if it has them."""

    heads: int
    kv_heads: int
    causal: bool
    parts: int
    has_mask: bool
    has_bias: bool
    scale: float | None
    rotary: float | tuple[float, ...] | None
    indices: Ids | None
    """The lengths."""
    dropout: Dropout | None
    ragged: tuple[Lengths | None, ...]
    """The time axis of each part, if it is ragged."""
    is_data: bool
    draws_by_place: bool
    name = "attention"
    reads_lengths = True

    def head_sizes(self, widths: Sequence[int]) -> tuple[int, int]:
        """The size of a head of queries or keys, and that of a head of values."""
        if self.parts == 1:
            size = widths[0] // (self.heads + 2 * self.kv_heads)
            return size, size
        return widths[0] // self.heads, widths[2] // self.kv_heads

    def scale_for(self, size: int) -> float:
        return self.scale or 1 / math.sqrt(size)  # IEEE 754 fixes a square root's bits

    def frequencies(self, size: int) -> tuple[float, ...] | None:
        return frequencies_for(self.rotary, size) if isinstance(self.rotary, float) else self.rotary

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shapes = [x.shape for x in inputs[: self.parts]]
        if problem := self._problem_with(shapes):
            raise self.misfit(inputs, problem)
        size, value_size = self.head_sizes([width for _, width in shapes])
        if isinstance(self.rotary, float) and size % 2:
            raise self.misfit(inputs, f"rotary positions need an even head size, not {size}")
        if isinstance(self.rotary, tuple) and 2 * len(self.rotary) > size:
            raise self.misfit(inputs, f"a head of {size} has at most {size // 2} frequencies")
        scores = self.heads, shapes[0][0], shapes[-1][0]
        if any(x.lengths for x in inputs) and len(inputs) > self.parts:
            reason = "a mask or bias needs examples of one length. Ragged keys need no mask"
            raise self.misfit(inputs, reason)
        if any(broadcast_shapes([x.shape, scores]) != scores for x in inputs[self.parts :]):
            reason = f"a mask or bias must broadcast to (heads, queries, keys), which is {scores}"
            raise self.misfit(inputs, reason)
        lengths = [] if self.indices is None else [self.indices.dim]
        batch = self.common_batch([*inputs, *lengths])
        if any(x.lengths and x.batch != batch for x in inputs):
            raise self.misfit(inputs, "a ragged operand needs the whole batch")
        if self.dropout and self.dropout.batch not in (None, batch):
            raise self.misfit(inputs, "in a static model, dropout needs the whole batch")
        return Dim((scores[1], self.heads * value_size), batch)

    def _problem_with(self, shapes: Sequence[tuple[int, ...]]) -> str | None:
        heads, kv_heads, width = self.heads, self.kv_heads, shapes[0][-1]
        is_three_widths = self.parts == 1 and heads == kv_heads
        if any(len(shape) != 2 for shape in shapes) or (is_three_widths and width % 3):
            return f"it needs examples of (time, {'3 * ' if is_three_widths else ''}width)"
        if is_three_widths:
            width //= 3
        if heads < 1 or ((is_three_widths or self.parts == 3) and width % heads):
            return f"a width of {width} is not {heads} equal heads"
        if kv_heads < 1 or heads % kv_heads:
            return f"kv_heads is {kv_heads}, and must divide the {heads} heads"
        if self.parts == 1:
            is_even = shapes[0][1] % (heads + 2 * kv_heads) == 0
            return None if is_even else f"{width} is not {heads} + 2 * {kv_heads} equal heads"
        keys, values = shapes[1:]
        if keys[1] != width // heads * kv_heads:
            return f"the keys must be {kv_heads} heads (kv_heads) of the queries' {width // heads}"
        whole = self.ragged[0].suffix_of if self.ragged[0] else None
        if self.causal and keys[0] not in (shapes[0][0], whole):
            return "the queries and keys have different times, so it needs causal=False"
        if values[0] != keys[0] or values[1] % kv_heads:
            return f"the values need a row for each key, of {kv_heads} equal heads"
        return None

    def _by_head(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Views (rows, heads, size) of the queries, keys and values in `parts`."""
        if self.parts == 1:
            size, _ = self.head_sizes([parts[0].shape[-1]])
            heads = parts[0].reshape(-1, self.heads + 2 * self.kv_heads, size)
            return np.split(heads, [self.heads, self.heads + self.kv_heads], axis=1)
        counts = self.heads, self.kv_heads, self.kv_heads
        return [x.reshape(-1, n, x.shape[-1] // n) for x, n in zip(parts, counts, strict=True)]

    def _batch(self, inputs: Sequence[np.ndarray]) -> int:
        if lengths := next(filter(None, self.ragged), None):
            return len(lengths.counts)
        return max(map(len, inputs if self.indices is None else [*inputs, self.indices.array]))

    def _parts(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch, parts = self._batch(inputs), zip(inputs, self.ragged, strict=False)
        return [x if lengths else for_each_example(x, batch) for x, lengths in parts]

    def _operands(self, program: Program, inputs: Sequence[np.ndarray]) -> Attention:
        batch, parts = self._batch(inputs), list(zip(self._parts(inputs), self.ragged, strict=True))
        queries, keys, values = self._by_head([_rows(program, *part) for part in parts])
        (query_starts, time), (key_starts, key_time) = _axis(*parts[0]), _axis(*parts[-1])
        times, size = (time, key_time), queries.shape[2]
        scores = batch, self.heads, *times
        others = [_like_scores(program, x, scores) for x in inputs[self.parts :]]
        lengths = None if self.indices is None else self.indices.array.reshape(-1)
        if lengths is not None and len(lengths) < batch:
            lengths = lengths.repeat(batch)
        frequencies = self.frequencies(size)
        return Attention(
            queries,
            keys,
            values,
            query_starts,
            key_starts,
            times,
            self.scale_for(size),
            self.causal,
            None if frequencies is None else angles_for(frequencies, max(times)),
            lengths,
            mask=others[0] if self.has_mask else None,
            bias=others[-1] if self.has_bias else None,
            dropout=self.dropout,
        )

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        operands = self._operands(program, inputs)
        out = program.buffer(len(operands.queries), self.heads, operands.values.shape[2])
        statistics = operands.forward(program, out)
        return Result(out.reshape(*self._parts(inputs)[0].shape[:2], -1), (statistics,))

    def backward(self, back: Backward) -> Gradients:
        program, operands = back.program, self._operands(back.program, back.inputs)
        gradient = _rows(program, back.gradient, self.ragged[0])
        gradient = gradient.reshape(len(gradient), self.heads, -1)
        of_parts = [program.buffer(*x.shape) for x in self._parts(back.inputs)]
        of_bias = None
        if self.has_bias and back.wanted[-1]:
            of_bias = program.buffer(*operands.score_shape)
            copy(program, of_bias, 0.0)
        operands.backward(program, back.saved[0], gradient, self._by_head(of_parts), of_bias)
        each = [*of_parts, *[None] * self.has_mask, *[of_bias] * self.has_bias]
        return [
            over_copies(back, i, x) if x is not None and back.wanted[i] else None
            for i, x in enumerate(each)
        ]


def _checked_rotary(rotary: float | Sequence[float] | None) -> float | tuple[float, ...] | None:
    if rotary is None:
        return None
    if isinstance(rotary, numbers.Real):
        if 1 < float(rotary) < math.inf:
            return float(rotary)
    else:
        frequencies = np.asarray(rotary, np.float64)
        if frequencies.ndim == 1 and len(frequencies) and np.isfinite(frequencies).all():
            return tuple(frequencies.tolist())
    raise ValueError(f"attention: rotary is a base such as 10000, or frequencies, not {rotary!r}")


def _checked_lengths(lengths: Ids | ArrayLike, of_keys: Dim) -> Ids:
    ids, keys = Ids.of(lengths), of_keys.shape[0]
    if of_keys.lengths:
        raise ValueError("attention to ragged keys takes no `lengths`, as they have their own")
    if ids.lengths or ids.dim.size != 1:
        raise ValueError(f"attention needs one length for each example, not {ids.dim}")
    try:
        ids.check("attention", keys + 1)
    except IndexError:
        raise IndexError(f"attention of {keys} keys: each length must be 0 to {keys}") from None
    return ids


def attention(
    qkv: Expression | Sequence[Expression],
    heads: int,
    causal: bool = True,
    *,
    kv_heads: int | None = None,
    lengths: Ids | ArrayLike | None = None,
    mask: Expression | None = None,
    bias: Expression | None = None,
    scale: float | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: Dropout | None = None,
) -> Expression:
    """Attention over examples of (time, width), as `scaled_dot_product_attention` of each head.

    `qkv` is the queries, keys and values: side by side in one value, or as three, whose keys and
    values may have another time. The queries are cut into `heads` equal parts, and the others into
    `kv_heads`, each of which serves consecutive heads of queries. For each head, query i gets

        s[j] = q[i] @ k[j]
        e[j] = exp((s[j] - max(s)) * scale)
        out[i] = (e / sum(e)) @ v

    `scale` is by default 1 / sqrt(the size of a head). With a `bias`, s[j] becomes
    fma(s[j], scale, bias[i, j]) and is not scaled again. Keys after i if `causal`, and those from
    the example's entry of `lengths` on, take no part even if they are NaN. Keys where `mask` is 0
    get no weight. The mask and the bias broadcast to (heads, queries, keys). A query that sees no
    key gets zeros. The queries or the keys may be ragged, but then there is no mask or bias.

    `rotary` first turns elements n and n + size / 2 of each query and key, by its position times
    rotary ** (-2 n / size). A list of m frequencies turns elements n and n + m instead.
    `dropout`, from `scope.attention_dropout(p)`, acts on the weights e / sum(e).

    The products are chains in order, and the sum is in lanes. The gradients of keys and values
    are chains over their heads of queries in order, each from the last position back.
    """
    parts = list(qkv) if isinstance(qkv, Sequence) else [qkv]
    if len(parts) not in (1, 3) or not all(isinstance(x, Expression) for x in parts):
        raise TypeError("attention takes one Expression, or a tuple of queries, keys and values")
    if scale is not None and not _FLOAT32.tiny <= scale <= _FLOAT32.max:
        raise ValueError(f"attention needs a finite scale above 0, not {scale}")
    if dropout is not None and not isinstance(dropout, Dropout):
        raise TypeError(f"attention takes dropout=scope.attention_dropout(p), not {dropout!r}")
    ids = None if lengths is None else _checked_lengths(lengths, parts[-1].dim)
    op = _Attention(
        operator.index(heads),
        operator.index(heads if kv_heads is None else kv_heads),
        bool(causal),
        len(parts),
        has_mask=mask is not None,
        has_bias=bias is not None,
        scale=None if scale is None else float(scale),
        rotary=_checked_rotary(rotary),
        indices=ids,
        dropout=dropout,
        is_data=ids is not None and ids.is_data,
        draws_by_place=dropout is not None,
        ragged=tuple(x.dim.lengths for x in parts),
    )
    return apply(op, *parts, *(x for x in (mask, bias) if x is not None))
