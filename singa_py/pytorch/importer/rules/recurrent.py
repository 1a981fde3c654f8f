"""Recurrent layers"""

from typing import Any

import torch
from torch._decomp import decomposition_table

from singa_py.pytorch.importer.layout import has_batch, per_example
from singa_py.pytorch.importer.problems import MixesExamples
from singa_py.pytorch.importer.rules.images import each_in_example, weights_of
from singa_py.pytorch.importer.rules.noise import dropped
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.tensors import LazyTensor, common_lead, concat, stack
from singa_py.pytorch.importer.writer import Emitted


def _direction(
    op: str, x: LazyTensor, weights: list[Any], initial: list[LazyTensor], **settings: bool
) -> LazyTensor:
    """One direction of one layer, from (sequences, time, features)."""
    lead, count = common_lead([x, *initial]), per_example(x.shape[0])

    def run(number: int, sequence: Emitted) -> Emitted:
        states = [
            None
            if y.number == 0
            else LazyTensor.over(y.dense(), [count, y.shape[1]]).select(0, number).dense()
            for y in initial
        ]
        return sequence.then(op, *weights, *states, **settings)

    result = each_in_example(x, 2, run)
    return LazyTensor.over(result, [*x.shape[:2], result.shape[-1]], lead)


@rule("lstm.input gru.input")
def _recurrent(
    call: AtenCall, x: LazyTensor, first: Any, tensors: list[LazyTensor], *options: Any
) -> Any:
    """Of padded, not packed, sequences."""
    has_biases, layers, p, training, bidirectional, batch_first = options
    op, initial = ("lstm", first) if isinstance(first, list) else ("gru", [first])
    directions, units, each = 1 + bidirectional, initial[-1].shape[-1], 2 + 2 * has_biases
    x = x if batch_first else x.permute(1, 0, 2)
    if any(map(has_batch, x.shape[1:])):
        raise MixesExamples(
            "takes them for the steps of a sequence", "Check the layer's batch_first"
        )
    if len(tensors) != each * layers * directions:
        return NotImplemented  # it has projections
    with_cells = op == "lstm" and 2 not in call.unused
    settings = {"with_cells": True} if with_cells else {}
    finals: list[LazyTensor] = []
    for layer in range(layers):
        if layer and training:
            x = dropped(x.permute(1, 0, 2), p).permute(1, 0, 2)
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            weights = [*weights_of(*tensors[number * each : (number + 1) * each]), None, None][:4]
            reverse, own = number > layer * directions, [y.select(0, number) for y in initial]
            states = _direction(op, x, weights, own, reverse=reverse, **settings)
            finals.append(states.select(1, 0 if reverse else -1))
            outputs.append(states.slice(2, 0, units))
        x = concat(outputs, 2)
    final = stack(finals, 0)
    results = [x if batch_first else x.permute(1, 0, 2), final.slice(2, 0, units)]
    return [*results, final.slice(2, units, None) if with_cells else None][: len(call.results)]


def _step_by_step(name: str) -> None:
    """PyTorch's usual form of these ops is for one kind of device. Its table has a plain one."""
    plain = decomposition_table[getattr(torch.ops.aten, name).input]
    formula(f"{name}.input")(lambda *arguments: plain(*arguments))


for _name in ("lstm", "rnn_tanh", "rnn_relu"):
    _step_by_step(_name)
