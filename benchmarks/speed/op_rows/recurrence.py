"""Bidirectional LSTMs and GRUs, beside the functions that `nn.LSTM` and `nn.GRU` call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from benchmarks.speed.op_rows import Each, Row, Weight
from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.lengths import Lengths

_BATCH, _FEATURES, _UNITS = 16, 128, 256
_COUNTS = [7, 19, 3, 12, 25, 9, 14, 5, 11, 8, 17, 4, 10, 21, 6, 13]
_TOKENS = np.random.default_rng(0).standard_normal((sum(_COUNTS), _FEATURES), np.float32)
_PACKED = rnn.pack_sequence([*torch.split(torch.tensor(_TOKENS), _COUNTS)], enforce_sorted=False)


def _weights(gates: int) -> list[Weight]:
    sums = gates * _UNITS
    return [Weight(sums, _FEATURES), Weight(sums, _UNITS), Weight(sums), Weight(sums)] * 2


def _both_ways(
    op: Callable[..., Expression],
    x: Expression,
    weights: Sequence[Expression],
    state: Expression | None = None,
) -> list[Expression]:
    return [op(x, *weights[:4], state=state), op(x, *weights[4:], state=state, reverse=True)]


def _even(name: str, gates: int) -> Row:
    def ours(x: Expression, state: Expression, *weights: Expression) -> Expression:
        return graph.concat(_both_ways(getattr(graph, name), x, weights, state), -1)

    def theirs(x: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
        states = state.repeat(2, 1, 1)
        initial = (states, torch.zeros_like(states)) if name == "lstm" else states
        out: Tensor = getattr(torch, name)(x, initial, weights, True, 1, 0.0, True, True, True)[0]
        return out

    inputs = [Each(_BATCH, 16, _FEATURES), Each(_BATCH, _UNITS)]
    return Row(f"{name}, bidirectional from a state", [*inputs, *_weights(gates)], ours, theirs)


def _our_final_states(gain: Expression, *weights: Expression) -> Expression:
    x = graph.current_graph().add_input(graph.Dim.ragged(Lengths(_COUNTS), (_FEATURES,)), _TOKENS)
    forwards, backwards = _both_ways(graph.lstm, x * gain, weights)
    return graph.concat([forwards[-1], backwards[0]])


def _their_final_states(gain: Tensor, *weights: Tensor) -> Tensor:
    x, zeros = _PACKED.data * gain, [torch.zeros(2, _BATCH, _UNITS)] * 2
    _, final, _ = torch.lstm(x, _PACKED.batch_sizes, zeros, weights, True, 1, 0.0, True, True)
    return torch.cat(final[:, _PACKED.unsorted_indices].unbind(), 1)


ROWS = [
    _even("lstm", 4),
    _even("gru", 3),
    Row(
        "lstm, bidirectional on mixed lengths",
        [Weight(_FEATURES), *_weights(4)],
        _our_final_states,
        _their_final_states,
    ),
]
