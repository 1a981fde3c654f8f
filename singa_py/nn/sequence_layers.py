"""Layers for examples of shape (time, features)."""

import math
from collections.abc import Callable
from typing import Literal

from singa_py import graph
from singa_py.graph import Expression
from singa_py.nn.initial import Constant, Normal, Uniform
from singa_py.nn.layer import Layer, NonNegative, Share, Size
from singa_py.nn.layers import LayerNorm, Linear
from singa_py.nn.scope import Scope


class _Recurrent(Layer, frozen=True):
    units: Size
    """The size of the state."""
    bias: bool = True
    """Whether to add learned biases."""
    last: bool = False
    """Keeps only the last time step."""
    _reads_time = True

    def _run(
        self, op: Callable[..., Expression], gates: int, scope: Scope, x: Expression
    ) -> Expression:
        rows, initial = gates * self.units, Uniform(1 / math.sqrt(self.units))
        shapes = {"weight_ih": [rows, x.dim.shape[-1]], "weight_hh": [rows, self.units]}
        if self.bias:
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]}
        states = op(x, *(scope.parameter(f"{n}_l0", shape, initial) for n, shape in shapes.items()))
        return states[-1] if self.last else states


class Lstm(_Recurrent, tag="lstm", frozen=True):
    """An LSTM from zero state: its output at every time, or with `last` at the final one."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return self._run(graph.lstm, 4, scope, x)


class Gru(_Recurrent, tag="gru", frozen=True):
    """A GRU from zero state: its output at every time, or with `last` at the final one."""

    separate_gates: bool = False
    """Each gate `r`, `z` and `n` has its own tensors, and a single bias beside the input's product:
    `weight_ir`, `weight_hr`, `bias_r` and so on."""

    def _build(self, scope: Scope, x: Expression) -> Expression:
        if not self.separate_gates:
            return self._run(graph.gru, 3, scope, x)
        units, initial = self.units, Uniform(1 / math.sqrt(self.units))
        shapes = {"weight_i": [units, x.dim.shape[-1]], "weight_h": [units, units]}
        if self.bias:
            shapes["bias_"] = [units]
        joined = [
            graph.concat([scope.parameter(name + gate, shape, initial) for gate in "rzn"])
            for name, shape in shapes.items()
        ]
        states = graph.gru(x, *joined)
        return states[-1] if self.last else states


class Positions(Layer, tag="positions", frozen=True):
    """Adds a learned vector for each time."""

    std: NonNegative = 1.0
    """The initial standard deviation."""
    _reads_time = True

    def _build(self, scope: Scope, x: Expression) -> Expression:
        return x + scope.parameter("weight", x.dim.shape, Normal(self.std))


class Attention(Layer, tag="attention", frozen=True):
    """Multi-head self-attention, with the tensors of `torch.nn.MultiheadAttention`."""

    heads: Size
    """The heads, which must divide the width."""
    causal: bool = True
    """Whether a position ignores later ones."""
    _reads_time = True

    def _build(self, scope: Scope, x: Expression) -> Expression:
        width = x.dim.shape[-1]

        def project(x: Expression, name: str, units: int, bound: float) -> Expression:
            weight = scope.parameter(f"{name}weight", [units, width], Uniform(bound))
            return graph.linear(x, weight, scope.parameter(f"{name}bias", [units], Constant()))

        qkv = project(x, "in_proj_", 3 * width, math.sqrt(1.5 / width))
        mixed = graph.attention(qkv, self.heads, self.causal)
        return project(mixed, "out_proj.", width, 1 / math.sqrt(width))


class Transformer(Layer, tag="transformer", frozen=True):
    """One block, with the tensors of `torch.nn.TransformerEncoderLayer` and the defaults of GPT."""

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
    """The probability of a zero after each branch and after the activation. Attention weights have
    no dropout."""
    _reads_time = True

    def _build(self, scope: Scope, x: Expression) -> Expression:
        width = x.dim.shape[-1]

        def attend(x: Expression) -> Expression:
            return Attention(self.heads, self.causal, name="self_attn")(scope, x)

        def feed_forward(x: Expression) -> Expression:
            x = Linear(self.hidden or 4 * width, name="linear1")(scope, x)
            x = graph.gelu(x) if self.activation == "gelu" else graph.relu(x)
            return Linear(width, name="linear2")(scope, scope.dropout(x, self.dropout))

        for norm, branch in (
            (LayerNorm(name="norm1"), attend),
            (LayerNorm(name="norm2"), feed_forward),
        ):
            x = x + scope.dropout(branch(norm(scope, x) if self.norm_first else x), self.dropout)
            x = x if self.norm_first else norm(scope, x)
        return x
