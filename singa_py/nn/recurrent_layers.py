"""LSTMs and GRUs, for examples of shape (time, features)."""

import math
from collections.abc import Callable

from singa_py import graph
from singa_py.graph import Expression
from singa_py.nn.initial import Uniform
from singa_py.nn.layer import Layer, Share, Size
from singa_py.nn.scope import Scope


class _Stacked(Layer, frozen=True, kw_only=True):
    layers: Size = 1
    """How many are stacked, each reading the states of the one below."""
    bidirectional: bool = False
    """Also reads each example from its end, and puts those states after the others."""
    dropout: Share = 0.0
    """The probability of a zero in the states between two stacked layers."""
    _reads_time = True
    _joins = True


class _Recurrent(_Stacked, frozen=True):
    units: Size
    """The size of the state."""
    bias: bool = True
    """Whether to add learned biases."""
    last: bool = False
    """Keeps only the top layer's final state, of each direction."""

    def _weights(self, scope: Scope, gates: int, features: int, suffix: str) -> list[Expression]:
        rows, initial = gates * self.units, Uniform(1 / math.sqrt(self.units))
        shapes = {"weight_ih": [rows, features], "weight_hh": [rows, self.units]}
        if self.bias:
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]}
        return [scope.parameter(name + suffix, shape, initial) for name, shape in shapes.items()]

    def _run(
        self,
        op: Callable[..., Expression],
        gates: int,
        scope: Scope,
        x: Expression,
        initial: dict[str, Expression],
    ) -> Expression:
        if self.dropout and self.layers == 1:
            raise ValueError("its dropout acts between stacked layers, so it needs layers above 1")
        directions = ["", "_reverse"][: 1 + self.bidirectional]
        rows = {role: self._by_layer(role, value) for role, value in initial.items()}
        for layer in range(self.layers):
            x, states = scope.dropout(x, self.dropout) if layer else x, []
            for number, direction in enumerate(directions, layer * len(directions)):
                weights = self._weights(scope, gates, x.dim.shape[-1], f"_l{layer}{direction}")
                own = {role: value[number] for role, value in rows.items()}
                states.append(op(x, *weights, reverse=bool(direction), **own))
            if self.last and layer == self.layers - 1:
                states = [each[end] for each, end in zip(states, (-1, 0), strict=False)]
            x = graph.concat(states, -1) if self.bidirectional else states[0]
        return x

    def _by_layer(self, role: str, initial: Expression) -> Expression:
        """An initial value, with a row for each layer and direction as in PyTorch."""
        shape = self.layers * (1 + self.bidirectional), self.units
        if initial.dim.shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"the initial {role} has the shape {initial.dim.shape}. It needs {shape}, with a "
                f"row for each layer and direction, or ({math.prod(shape)},)"
            )
        return graph.reshape(initial, shape)


class Lstm(_Recurrent, tag="lstm", frozen=True):
    """An LSTM: its state at every time, or with `last` the final one.

    A second and a third input give the initial state and cell, which are otherwise zeros: `units`
    values for each layer and direction.
    """

    def _build(self, scope: Scope, x: Expression, *initial: Expression) -> Expression:
        if len(initial) > 2:
            raise ValueError("lstm takes a sequence, and at most an initial state and cell")
        given = dict(zip(("state", "cell"), initial, strict=False))
        return self._run(graph.lstm, 4, scope, x, given)


class Gru(_Recurrent, tag="gru", frozen=True):
    """A GRU: its state at every time, or with `last` the final one.

    A second input gives the initial state, as for `lstm`.
    """

    separate_gates: bool = False
    """Each gate `r`, `z` and `n` has its own tensors, and a single bias beside the input's product:
    `weight_ir`, `weight_hr`, `bias_r` and so on."""

    def _weights(self, scope: Scope, gates: int, features: int, suffix: str) -> list[Expression]:
        if not self.separate_gates:
            return super()._weights(scope, gates, features, suffix)
        units, initial = self.units, Uniform(1 / math.sqrt(self.units))
        shapes = {"weight_i": [units, features], "weight_h": [units, units]}
        if self.bias:
            shapes["bias_"] = [units]
        endings = [gate + suffix.removeprefix("_l0") for gate in "rzn"]
        return [
            graph.concat([scope.parameter(name + ending, shape, initial) for ending in endings])
            for name, shape in shapes.items()
        ]

    def _build(self, scope: Scope, x: Expression, *initial: Expression) -> Expression:
        if len(initial) > 1:
            raise ValueError("gru takes a sequence, and at most an initial state")
        return self._run(graph.gru, 3, scope, x, {"state": initial[0]} if initial else {})
