"""What each instruction of a program adds to the graph.

Stored runs name these ops and their settings, so neither may change its meaning.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from singa_py import graph
from singa_py.graph import Expression, Ids, leaves
from singa_py.graph.computation import apply
from singa_py.graph.ops.nn import convolutions, images, losses, noise, resizing
from singa_py.graph.ops.nn.batch_norm import normalised_by_grain
from singa_py.graph.ops.pointwise import activations, arithmetic
from singa_py.graph.ops.shape.computed_ids import ComputedIds, add_at
from singa_py.kernels.nn.attention import Dropout
from singa_py.nn.initial import Initial
from singa_py.nn.scope import Scope
from singa_py.pytorch.program import TensorSpec
from singa_py.random import Stream


def _slice(x: Expression, axis: int, start: int, stop: int | None, step: int) -> Expression:
    if not 0 <= axis < len(x.dim.shape):
        raise ValueError(f"slice of {x.dim}: there is no axis {axis}")
    return x[*[slice(None)] * axis, start:stop:step]


def _recurrent(function: Callable[..., Expression]) -> Callable[..., Expression]:
    def call(*inputs: Any, **settings: bool) -> Expression:
        initial = dict(zip(("state", "cell"), inputs[5:], strict=False))
        return function(*inputs[:5], **initial, **settings)

    return call


def _label_weights(scores: Expression, labels: Ids, weights: list[float] | None) -> Expression:
    return losses.label_weights(scores, labels, None if weights is None else tuple(weights))


_AS_IN_GRAPH = """
    abs add cos cross_entropy cumsum div elu equal erf exp gelu layer_norm leaky_relu
    less less_equal linear log log_softmax matmul max maximum mean_batch minimum mul not_equal
    relu relu6 reshape rms_norm sigmoid silu sin softmax softplus sqrt stop_gradient sub sum
    sum_batch take tanh transpose upsample where
"""

PURE_OPS: dict[str, Callable[..., Expression]] = {
    **{name: getattr(graph, name) for name in _AS_IN_GRAPH.split()},
    "adaptive_pool": lambda x, kind, size: resizing.adaptive_pool(kind, len(size), x, size),
    "add_at": add_at,
    "concat": lambda *parts, axis: graph.concat(parts, axis),
    "conv": lambda x, w, b, **settings: convolutions.convolve(
        len(x.dim.shape) - 1, x, w, b, **settings
    ),
    "conv_transpose": lambda x, w, b, **settings: convolutions.convolve_transposed(
        len(x.dim.shape) - 1, x, w, b, **settings
    ),
    "floor": activations.floor,
    "group_norm": lambda x, w, b, groups, eps: graph.group_norm(x, groups, w, b, eps),
    "gru": _recurrent(graph.gru),
    "hardsigmoid": activations.hardsigmoid,
    "hardswish": activations.hardswish,
    "label_weights": _label_weights,
    "lstm": _recurrent(graph.lstm),
    "pad": lambda x, value, padding, mode: graph.pad(x, padding, mode, value),
    "pool": lambda x, kind, **window: images.pool(kind, len(x.dim.shape) - 1, x, **window),
    "power": arithmetic.power,
    "slice": _slice,
}
"""The ops whose result depends on their inputs and settings alone."""


class Interpreter:
    """Adds the instructions of one call of a model to the current graph."""

    def __init__(self, scope: Scope, constants: Sequence[np.ndarray]) -> None:
        self._scope, self._constants = scope, constants
        self._frozen = copy.copy(scope)
        self._frozen._frozen = True
        self._owners: dict[str, Scope] = {}

    def declare(self, name: str, spec: TensorSpec, initial: Initial) -> None:
        assert spec.kind != "constant" and spec.kind != "counter"
        scope = self._owners[name] = self._frozen if spec.kind == "frozen" else self._scope
        kind = "dense" if spec.kind == "frozen" else spec.kind
        scope._declare(name, spec.shape or (1,), initial, kind, spec.momentum)

    def run(self, op: str, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Expression | Ids:
        if op in PURE_OPS:
            return PURE_OPS[op](*inputs, **settings)
        if op not in _SCOPED_OPS:
            raise ValueError(f"there is no op {op!r}")
        return _SCOPED_OPS[op](self, *inputs, **settings)

    def _input(self, column: str) -> Expression:
        return self._scope.input(column)

    def _tensor(self, name: str) -> Expression:
        return self._owners[name]._node(name)

    def _constant(self, number: int) -> Expression:
        return apply(leaves.Constant(self._constants[number]))

    def _column_ids(self, column: str) -> Ids:
        return self._scope.ids(column)

    def _constant_ids(self, number: int) -> Ids:
        return Ids.of(self._constants[number].astype(np.int64))

    def _computed_ids(self, x: Expression, count: int, user: str, ignores: bool) -> Ids:
        return ComputedIds(x, count, user, losses.IGNORED if ignores else None)

    def _in_range(self, x: Expression, count: int, user: str) -> Expression:
        return ComputedIds(x, count, user).source

    def _embedding(self, ids: Ids, name: str) -> Expression:
        return graph.embedding(self._owners[name]._used(name), ids)

    def _stream(self, draw: int) -> tuple[Stream, np.ndarray]:
        """The stream of a routine's random op with this number, and the step's counter."""
        counter = self._scope._call.counter
        if counter is None:
            raise ValueError("evaluation draws nothing")
        return self._scope._stream.split(f"draw {draw}"), counter

    def _dropout(self, x: Expression, p: float, draw: int) -> Expression:
        return noise.dropout(x, _probability(p), *self._stream(draw))

    def _noise(self, like: Expression, normal: bool, draw: int) -> Expression:
        return noise.noise_like(like, *self._stream(draw), gaussian=normal)

    def _attention(
        self,
        mask: Expression | None,
        bias: Expression | None,
        *parts: Expression,
        p: float = 0.0,
        draw: int = 0,
        **settings: Any,
    ) -> Expression:
        dropout = None
        if _probability(p):
            stream, counter = self._stream(draw)
            dropout = Dropout(p, stream.key, counter)
        return graph.attention(parts, mask=mask, bias=bias, dropout=dropout, **settings)

    def _batch_norm(
        self,
        x: Expression,
        weight: Expression,
        bias: Expression,
        *running: Expression,
        eps: float,
        from_batch: bool,
        moved: Sequence[str] = (),
        share: float = 1.0,
    ) -> Expression:
        """`share` weights this use's statistics, if a step moves the same tensors several times."""
        grain = self._scope._grain_of(x) if moved else None
        count = (grain or x.dim.batch) * x.dim.size // x.dim.shape[0]
        if running and (count == 1 or not from_batch):
            return graph.batch_norm(x, weight, bias, graph.stack(running), eps, from_batch=False)
        y, moments = normalised_by_grain(x, weight, bias, eps, grain)
        rows = grain or self._scope._call.inputs.rows
        for i, name in enumerate(moved):
            factor = share * (count / (count - 1) if i else 1)
            self._scope._move(name, moments[i] if factor == 1 else moments[i] * factor, rows)
        return y

    def _move(self, x: Expression, name: str) -> Expression:
        self._scope._move(name, x, self._scope._call.inputs.rows)
        return x

    def _bessel(self, values: int, correction: float) -> Expression:
        """n / (n - correction), where each example of the grain has so many of the n values."""
        count = values * self._scope._call.inputs.rows
        factor = count / (count - correction) if count > correction else math.nan
        return graph.current_graph().add_input(factor)


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout needs a probability from 0 to 1, not {p}")
    return p


_SCOPED_OPS: dict[str, Callable[..., Expression | Ids]] = {
    "attention": Interpreter._attention,
    "batch_norm": Interpreter._batch_norm,
    "bessel": Interpreter._bessel,
    "column_ids": Interpreter._column_ids,
    "computed_ids": Interpreter._computed_ids,
    "constant": Interpreter._constant,
    "constant_ids": Interpreter._constant_ids,
    "dropout": Interpreter._dropout,
    "embedding": Interpreter._embedding,
    "in_range": Interpreter._in_range,
    "input": Interpreter._input,
    "move": Interpreter._move,
    "noise": Interpreter._noise,
    "tensor": Interpreter._tensor,
}
