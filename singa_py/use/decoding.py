"""Runs a decoder on a growing text. The keys and values of earlier tokens are kept."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from singa_py.graph import Expression, Ids
from singa_py.graph.computation import separate_graph
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops import Dim, Op, Program, Result, apply
from singa_py.graph.plan.capture import capture
from singa_py.kernels.nn.attention_cache import KeyValueCache
from singa_py.kernels.nn.rotary import angles_for
from singa_py.kernels.nn.sequences import as_rows
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.arena import Arena
from singa_py.nn.scope import Scope
from singa_py.pretrained.blocks import Block
from singa_py.pretrained.families.family import TextFamily
from singa_py.pretrained.tasks import Network
from singa_py.pretrained.tokens import Tokens, last_token

_PROMPT_ROWS = 128  # a prompt is read in pieces of so many tokens
_LEAST_ROOM = 1024


class _CachedAttention(Op):
    """Its inputs are the new tokens' queries, keys and values, as one value or as three."""

    name = "cached_attention"
    reads_lengths = True
    is_differentiable = False
    is_data = True

    def __init__(
        self,
        tokens: "_NewTokens",
        cache: KeyValueCache,
        heads: tuple[int, int],
        size: int,
        scale: float,
        angles: np.ndarray | None,
    ) -> None:
        self._tokens, self._cache, self._heads, self._size = tokens, cache, heads, size
        self._scale, self._angles = scale, angles

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim.ragged(self._tokens.lengths, (self._heads[0] * self._size,))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        lengths, (heads, key_heads) = self._tokens.lengths, self._heads
        rows = [as_rows(lengths.program(program), x) for x in inputs]
        parts = [x.reshape(len(x), -1, self._size) for x in rows]
        if len(parts) == 1:
            parts = np.split(parts[0], [heads, heads + key_heads], axis=1)
        out = program.buffer(lengths.capacity, heads, self._size)
        self._cache.attend(program, out, parts, self._tokens.span, self._scale, self._angles)
        return Result(out.reshape(lengths.capacity, 1, -1))


class _NewTokens(Tokens):
    """Up to `rows` tokens that continue a text, in buffers that `load` refills."""

    def __init__(self, rows: int, room: int, caches: dict[str, KeyValueCache]) -> None:
        self._room, self._caches = room, caches
        self.lengths, self.span = Lengths([rows], rows, capacity=rows), np.zeros(2, np.int64)
        self._ids, self._places = np.zeros((2, rows, 1), np.int64)

    def load(self, ids: Sequence[int], start: int) -> None:
        self.lengths.refill(np.array([len(ids)]))
        self.span[:] = start, start + len(ids)
        self._ids[: len(ids), 0], self._places[: len(ids), 0] = ids, range(*self.span)

    @property
    def ids(self) -> Ids:
        return Ids(self._ids, (0,), lengths=self.lengths)  # `Decoding` checks each one

    def positions(self, x: Expression, start: int = 0) -> Ids:
        return Ids(self._places, (0, self._room - 1), lengths=self.lengths)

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
        parts, kv_heads = [qkv] if isinstance(qkv, Expression) else qkv, kv_heads or heads
        size = sum(x.dim.shape[-1] for x in parts) // (heads + 2 * kv_heads)
        if block.path not in self._caches:
            self._caches[block.path] = KeyValueCache(kv_heads, size, self._room)
        angles = None if rotary is None else angles_for(tuple(rotary), self._room)
        cache, scale = self._caches[block.path], scale or 1 / math.sqrt(size)
        return apply(_CachedAttention(self, cache, (heads, kv_heads), size, scale, angles), *parts)


class Decoding:
    """Has one plan for a piece of a prompt, and one for a single token.

    A token's scores have the same bits as in training's evaluation of the whole text.
    """

    def __init__(self, network: Network, new_scope: Callable[[], Scope]) -> None:
        self._network, self._new_scope = network, new_scope
        self._room = 0
        self._kept: list[int] = []
        """The tokens whose keys and values the caches hold."""
        self._caches: dict[str, KeyValueCache] = {}
        self._plans: dict[int, tuple[_NewTokens, Program, np.ndarray]] = {}

    def scores_after(self, ids: list[int]) -> np.ndarray:
        """Those of the next token, until the next call. What `ids` shares with the text of the
        last call is not computed again."""
        family = self._network.family
        assert isinstance(family, TextFamily)
        if (
            not 0 < len(ids) <= family.most_tokens
            or not 0 <= min(ids) <= max(ids) < family.vocab_size
        ):
            raise ValueError(f"the model cannot read these {len(ids)} ids")
        if len(ids) > self._room:
            self._room = min(family.most_tokens, max(_LEAST_ROOM, 2 * len(ids)))
            self._kept, self._caches, self._plans = [], {}, {}
        known = min(len(self._kept), len(ids) - 1)
        shared = next((at for at in range(known) if ids[at] != self._kept[at]), known)
        del self._kept[shared:]
        for start in range(shared, len(ids), _PROMPT_ROWS):
            piece = ids[start : start + _PROMPT_ROWS]
            tokens, program, scores = self._plan(1 if len(piece) == 1 else _PROMPT_ROWS)
            tokens.load(piece, start)
            program.run()
            self._kept += piece
        return scores.reshape(-1)

    def _plan(self, rows: int) -> tuple[_NewTokens, Program, np.ndarray]:
        if rows not in self._plans:
            tokens, arena = _NewTokens(rows, self._room, self._caches), Arena()
            with separate_graph():
                node = self._network.next_token_scores(self._new_scope(), tokens, last_token)
            with threads.pool_lock:
                dry_run = arena.dry_run()
                _result = capture(dry_run, [node], None, {})  # what it refers to is not shared
                program = arena.program(dry_run.placement())
                self._plans[rows] = tokens, program, capture(program, [node], None, {})[0]
        return self._plans[rows]
