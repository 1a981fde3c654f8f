"""Positions, attention and transformer blocks, for examples of shape (time, features)."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from singa_py import graph
from singa_py.graph import Expression
from singa_py.nn.initial import Constant, Normal, Uniform
from singa_py.nn.layer import Layer, NonNegative, Positive, Share, Size
from singa_py.nn.layers import LayerNorm, Linear
from singa_py.nn.scope import Scope


class Positions(Layer, tag="positions", frozen=True):
    """Adds a learned vector for each time."""

    std: NonNegative = 1.0
    """The initial standard deviation."""
    rows: Size | None = None
    """The most times that an example may have; by default those of the data's longest."""
    _reads_time = True

    def _build(self, scope: Scope, x: Expression) -> Expression:
        (time, *features), lengths = x.dim.shape, x.dim.lengths
        longest = lengths.longest if lengths else time
        if (rows := self.rows or longest) < longest:
            raise ValueError(f"positions has {rows} rows, but an example has {longest} times")
        if lengths is None and rows == time:
            return x + scope.parameter("weight", x.dim.shape, Normal(self.std))
        table = scope.table("weight", [rows, *features], Normal(self.std))
        return x + graph.embedding(table, graph.positions(x))


def _by_role(roles: Sequence[str] | None, inputs: Sequence[Expression]) -> dict[str, Expression]:
    """The inputs after the first, by what `takes` says that they are."""
    roles = ["memory"][: len(inputs)] if roles is None else roles
    if len(set(roles)) != len(roles) or len(roles) != len(inputs):
        raise ValueError(
            f"`takes` must name each input after the first once, and there are {len(inputs)}"
        )
    return dict(zip(roles, inputs, strict=True))


class _Attending(Layer, frozen=True, kw_only=True):
    kv_heads: Size | None = None
    """Fewer heads for the keys and values, each of which serves consecutive heads of queries."""
    rotary: Annotated[float, Meta(gt=1)] | None = None
    """Turns queries and keys by their positions, with this base, such as 10000."""
    scale: Positive | None = None
    """Multiplies the scores; by default one over the square root of a head's size."""
    _reads_time = True
    _joins = True


class Attention(_Attending, tag="attention", frozen=True):
    """Multi-head attention, with the tensors of `torch.nn.MultiheadAttention`."""

    heads: Size
    """The heads, which must divide the width."""
    causal: bool = True
    """Whether a position ignores later ones. It must be false with a `memory`."""
    dropout: Share = 0.0
    """The probability that an attention weight is zeroed."""
    takes: tuple[Literal["memory", "mask", "bias"], ...] | None = None
    """What each input after the first is; by default a second one is the `memory`, which gives the
    keys and values. A key is ignored where the `mask` is 0, and the `bias` is added to the scores.
    Both broadcast to (heads, queries, keys)."""

    def _build(self, scope: Scope, x: Expression, *others: Expression) -> Expression:
        given, width = _by_role(self.takes, others), x.dim.shape[-1]
        if "memory" in given and self.causal:
            raise ValueError("attention to a memory needs causal = false")
        mixed = graph.attention(
            self._project(scope, x, given.get("memory")),
            self.heads,
            self.causal,
            kv_heads=self.kv_heads,
            mask=given.get("mask"),
            bias=given.get("bias"),
            scale=self.scale,
            rotary=self.rotary,
            dropout=scope.attention_dropout(self.dropout),
        )
        weight = scope.parameter("out_proj.weight", [width, width], Uniform(1 / math.sqrt(width)))
        return graph.linear(mixed, weight, scope.parameter("out_proj.bias", [width], Constant()))

    def _project(
        self, scope: Scope, x: Expression, memory: Expression | None
    ) -> Expression | list[Expression]:
        """The queries, keys and values."""
        width = x.dim.shape[-1]
        if width % self.heads:
            raise ValueError(f"attention: a width of {width} is not {self.heads} equal heads")
        key_width = width // self.heads * (self.kv_heads or self.heads)
        edges = 0, width, width + key_width, width + 2 * key_width
        spans = [slice(*pair) for pair in itertools.pairwise(edges)]

        def matrix(name: str, rows: int, columns: int) -> Expression:
            return scope.parameter(name, [rows, columns], Uniform(math.sqrt(6 / (rows + columns))))

        if memory is None or memory.dim.shape[-1] == width:
            weight = matrix("in_proj_weight", edges[-1], width)
            weights = [] if memory is None else [weight[span] for span in spans]
        else:
            weights = [matrix("q_proj_weight", width, width)]
            weights += [matrix(f"{n}_proj_weight", key_width, memory.dim.shape[-1]) for n in "kv"]
        bias = scope.parameter("in_proj_bias", [edges[-1]], Constant())
        if memory is None:
            return graph.linear(x, weight, bias)
        parts = zip((x, memory, memory), weights, spans, strict=True)
        return [graph.linear(source, own, bias[span]) for source, own, span in parts]


class Transformer(_Attending, tag="transformer", frozen=True):
    """One block, with the tensors of `torch.nn.TransformerEncoderLayer` and the defaults of GPT.

    With a `memory` it has those of `torch.nn.TransformerDecoderLayer`.
    """

    heads: Size
    """The heads, which must divide the width."""
    hidden: Size | None = None
    """The units of the feed-forward part; by default four times the width."""
    causal: bool = True
    """Whether a position ignores later ones."""
    activation: Literal["gelu", "relu"] = "gelu"
    """The activation of the feed-forward part."""
    norm_first: bool = True
    """Normalises before each branch, not after each sum."""
    dropout: Share = 0.0
    """The probability of a zero after each branch and after the activation."""
    attention_dropout: Share = 0.0
    """The probability that an attention weight is zeroed."""
    takes: tuple[Literal["memory", "mask", "bias", "memory_mask"], ...] | None = None
    """What each input after the first is, as for `attention`. The `mask`, the `bias` and rotary
    positions serve self-attention, and the `memory_mask` serves attention to the `memory`."""

    def _build(self, scope: Scope, x: Expression, *others: Expression) -> Expression:
        given, width = _by_role(self.takes, others), x.dim.shape[-1]
        if "memory_mask" in given and "memory" not in given:
            raise ValueError("a memory_mask needs a memory")
        attention = Attention(
            self.heads, dropout=self.attention_dropout, kv_heads=self.kv_heads, scale=self.scale
        )

        def attend(x: Expression) -> Expression:
            own = {role: given[role] for role in ("mask", "bias") if role in given}
            keys = {"causal": self.causal, "rotary": self.rotary, "takes": tuple(own)}
            return replace(attention, name="self_attn", **keys)(scope, x, *own.values())

        def attend_to_memory(x: Expression) -> Expression:
            own = [given[role] for role in ("memory", "memory_mask") if role in given]
            keys = {"causal": False, "takes": ("memory", "mask")[: len(own)]}
            return replace(attention, name="multihead_attn", **keys)(scope, x, *own)

        def feed_forward(x: Expression) -> Expression:
            x = Linear(self.hidden or 4 * width, name="linear1")(scope, x)
            x = graph.gelu(x) if self.activation == "gelu" else graph.relu(x)
            return Linear(width, name="linear2")(scope, scope.dropout(x, self.dropout))

        branches = [attend, *([attend_to_memory] if "memory" in given else []), feed_forward]
        for number, branch in enumerate(branches, 1):
            norm = LayerNorm(name=f"norm{number}")
            x = x + scope.dropout(branch(norm(scope, x) if self.norm_first else x), self.dropout)
            x = x if self.norm_first else norm(scope, x)
        return x
