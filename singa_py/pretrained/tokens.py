"""The sequences that a text family reads: their ids, their positions, and attention over them."""

from collections.abc import Callable, Sequence

from singa_py import graph
from singa_py.graph import Expression, Ids
from singa_py.graph.ops.nn.kept_tokens import Suffixes
from singa_py.nn.scope import Scope
from singa_py.pretrained.blocks import Block

Keep = Callable[[Expression], Expression]
"""Picks the tokens of a value (time, width) that are read. The last layer skips the others."""


def first_token(x: Expression) -> Expression:
    return x[0][None]


def last_token(x: Expression) -> Expression:
    return x[-1][None]


class Tokens:
    """A ragged column of ids, and perhaps another with each token's type."""

    def __init__(self, scope: Scope, column: str, types: str | None = None) -> None:
        self._scope, self._column, self._types = scope, column, types

    @property
    def ids(self) -> Ids:
        return self._scope.ids(self._column)

    @property
    def types(self) -> Ids | None:
        """None if all are 0."""
        return self._scope.ids(self._types) if self._types else None

    def embedded(
        self, block: Block, name: str, rows: int, width: int, padding: int | None = None
    ) -> Expression:
        """The tokens' rows of a table. As in PyTorch, the row `padding` gets no gradient."""
        ids = self.ids
        x = block.embedding(name, ids, rows, width)
        if padding is None or not block.is_trained(f"{name}.weight"):
            return x
        padding = padding + rows if padding < 0 else padding
        if not min(ids.extremes) <= padding <= max(ids.extremes):
            return x
        is_padding = graph.equal(self._scope.input(self._column), float(padding))[:, None]
        return graph.where(is_padding, graph.stop_gradient(x), x)

    def positions(self, x: Expression, start: int = 0) -> Ids:
        return graph.positions(x, start)

    def attend(
        self,
        block: Block,
        qkv: Expression | Sequence[Expression],
        heads: int,
        causal: bool,
        *,
        dropout: float,
        kv_heads: int | None = None,
        rotary: Sequence[float] | None = None,
        scale: float | None = None,
    ) -> Expression:
        drawn = block.scope.child(block.path).attention_dropout(dropout)
        return graph.attention(
            qkv, heads, causal, kv_heads=kv_heads, rotary=rotary, scale=scale, dropout=drawn
        )


class SuffixTokens(Tokens):
    """Tokens for a decoder without dropout, which computes a prefix once for all that share it."""

    def __init__(self, scope: Scope, column: str, labels: Ids, group: int) -> None:
        super().__init__(scope, column)
        self._suffixes = Suffixes(self.ids, labels, group)
        self.labels = self._suffixes.labels

    def embedded(
        self, block: Block, name: str, rows: int, width: int, padding: int | None = None
    ) -> Expression:
        return self._suffixes.pick(super().embedded(block, name, rows, width, padding))

    def positions(self, x: Expression, start: int = 0) -> Ids:
        assert start == 0
        return self._suffixes.source_positions

    def attend(
        self,
        block: Block,
        qkv: Expression | Sequence[Expression],
        heads: int,
        causal: bool,
        *,
        dropout: float,
        kv_heads: int | None = None,
        rotary: Sequence[float] | None = None,
        scale: float | None = None,
    ) -> Expression:
        if isinstance(qkv, Expression):
            size = qkv.dim.shape[-1] // (heads + 2 * (kv_heads or heads))
            keys_from, values_from = heads * size, (heads + (kv_heads or heads)) * size
            qkv = qkv[:, :keys_from], qkv[:, keys_from:values_from], qkv[:, values_from:]
        parts = [qkv[0], *map(self._suffixes.with_prefixes, qkv[1:])]
        return super().attend(
            block, parts, heads, causal,
            dropout=dropout, kv_heads=kv_heads, rotary=rotary, scale=scale,
        )  # fmt: skip


def kept_together(keep: Keep | None, a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """Both values at the kept tokens. One call of `keep` gives them the same lengths."""
    if keep is None:
        return a, b
    both, width = keep(graph.concat([a, b], -1)), a.dim.shape[-1]
    return both[:, :width], both[:, width:]
