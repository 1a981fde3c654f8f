"""Recurrent layers"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singa_py.pytorch.importer.problems import MixesExamples
from singa_py.pytorch.importer.rules.images import each_in_example, weights_of
from singa_py.pytorch.importer.rules.indexing import gathered
from singa_py.pytorch.importer.rules.noise import dropped
from singa_py.pytorch.importer.rules.products import matmul
from singa_py.pytorch.importer.rules.shapes import positions_along
from singa_py.pytorch.importer.rules.table import AtenCall, rule
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor, common_lead, concat, stack, where
from singa_py.pytorch.importer.values.writer import Emitted

Tensors = Sequence[LazyTensor]
Outcome = tuple[LazyTensor, list[LazyTensor]]
"""The states (sequences, time, units), and the final state and perhaps the final cell."""
Final = Callable[[LazyTensor], LazyTensor]
"""Picks the final time step from (sequences, time, units)."""


def _fused(
    op: str,
    x: LazyTensor,
    weights: Tensors,
    initial: Tensors,
    reverse: bool,
    final: Final,
    with_cells: bool,
) -> Outcome:
    lead, count, units = common_lead([x, *initial]), per_example(x.shape[0]), initial[0].shape[1]
    stored = [*weights_of(*weights), None, None][:4]
    settings = {"reverse": reverse} | ({"with_cells": True} if with_cells else {})

    def run(number: int, sequence: Emitted) -> Emitted:
        rows = [None if y.number == 0 else y.dense([count, units]) for y in initial]
        own = [y and y.sliced(0, number, number + 1).reshaped([units]) for y in rows]
        return sequence.then(op, *stored, *own, **settings)

    result = each_in_example(x, 2, run)
    states = LazyTensor.over(result, [*x.shape[:2], result.shape[-1]], lead)
    last = final(states)
    finals = [last.slice(1, start, start + units) for start in range(0, last.shape[1], units)]
    return states.slice(2, 0, units), finals


def _step_by_step(
    op: str, x: LazyTensor, weights: Tensors, initial: Tensors, reverse: bool, final: Final
) -> Outcome:
    """For a plain RNN and an LSTM with a projection, which have no op of their own."""
    biases = weights[2] + weights[3] if len(weights) > 3 else None
    sums, (state, *cell), steps = matmul(x, weights[0].mT, biases), initial, []
    for time in range(x.shape[1])[:: -1 if reverse else 1]:
        gates = sums.select(1, time) + matmul(state, weights[1].mT)
        if op == "lstm":
            i, f, g, o = (gates.unflatten(1, 4, -1).select(1, n) for n in range(4))
            cell = [f.map("sigmoid") * cell[0] + i.map("sigmoid") * g.map("tanh")]
            state = matmul(o.map("sigmoid") * cell[0].map("tanh"), weights[-1].mT)
        else:
            state = gates.map(op.removeprefix("rnn_"))
        steps.append([state, *cell])
    histories = [stack(parts[:: -1 if reverse else 1], 1) for parts in zip(*steps, strict=True)]
    return histories[0], [*map(final, histories)]


def _layer(op: str, call: AtenCall, x: LazyTensor, weights: int) -> Callable[..., Outcome]:
    """What runs one direction of a layer that has so many weights."""
    if any(map(has_batch, x.shape[1:])):
        raise MixesExamples("takes them for a sequence's steps", "Check the layer's batch_first")
    if op in ("lstm", "gru") and weights in (2, 4):
        return functools.partial(_fused, op, with_cells=op == "lstm" and 2 not in call.unused)
    return functools.partial(_step_by_step, op)


def _recurrent(
    op: str, call: AtenCall, x: LazyTensor, first: Any, tensors: Tensors, *options: Any
) -> Any:
    _, layers, p, training, bidirectional, batch_first = options
    initial, directions = first if op == "lstm" else [first], 1 + bidirectional
    each = len(tensors) // (layers * directions)
    x = x if batch_first else x.permute(1, 0, 2)
    run, finals = _layer(op, call, x, each), []
    for layer in range(layers):
        if layer and training:
            x = dropped(x.permute(1, 0, 2), p).permute(1, 0, 2)  # PyTorch draws with time first
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            weights = tensors[number * each : (number + 1) * each]
            reverse, own = number > layer * directions, [y.select(0, number) for y in initial]
            at_end = functools.partial(LazyTensor.select, axis=1, index=0 if reverse else -1)
            states, final = run(x, weights, own, reverse, at_end)
            outputs.append(states)
            finals.append(final)
        x = concat(outputs, 2)
    results = [x if batch_first else x.permute(1, 0, 2)]
    results += [stack(parts, 0) for parts in zip(*finals, strict=True)]
    return [*results, None][: len(call.results)]


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    rule(_name)(lambda call, *arguments, op=_name: _recurrent(op, call, *arguments))


@rule("_packed_layer")
def _packed_layer(
    call: AtenCall, x: LazyTensor, lengths: LazyTensor, initial: Tensors, *rest: Any
) -> Any:
    """Each sequence runs on into its padding, and the states there are never used."""
    tensors, op, _, bidirectional = rest
    each, time = len(tensors) // (1 + bidirectional), positions_along(x.writer, x.shape, 1)
    run, user = _layer(op, call, x, each), "pack_padded_sequence, as a length - 1,"
    last = (lengths - 1).map("in_range", count=x.shape[1], user=user).reshape(-1, 1, 1)
    x, backwards = where(time <= last, x, 0), where(time <= last, last - time, time)

    def at(steps: LazyTensor, y: LazyTensor) -> LazyTensor:
        return gathered(y, 1, steps.expand(*steps.shape[:2], y.shape[2]), user)

    outputs, finals = [], []
    for number in range(1 + bidirectional):
        states, final = run(
            at(backwards, x) if number else x,
            tensors[number * each : (number + 1) * each],
            [y.select(0, number) for y in initial],
            False,
            lambda y: at(last, y).unflatten(1),
        )
        outputs.append(at(backwards, states) if number else states)
        finals.append(final)
    results = [concat(outputs, 2), *(stack(parts, 0) for parts in zip(*finals, strict=True))]
    return [*results, None][: len(call.results)]
