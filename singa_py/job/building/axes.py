"""Finds the axes of a model's tensors that run along its inputs, ids or outputs.

A column's name says what the last axis of its node stands for. Most ops keep the meaning of that
axis, and a product hands it to an axis of its weight. Following those links through the graph
serves a list of layers and a model in Python alike.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.feed import Dataset, Feed
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Embedding, Input, Learned, Whole
from singa_py.graph.nodes import Node
from singa_py.graph.op import SameDim
from singa_py.graph.ops.pointwise.broadcast import Pointwise
from singa_py.graph.per_token import PerToken
from singa_py.nn.ensemble import within_member
from singa_py.nn.model import Model
from singa_py.tensor import SelectTensor

VALUES, OUTPUT, IDS, NUMBERS = "values", "output", "ids of ", "numbers, each "
"""What an axis may run along: the values of x with the embeddings that are joined to it, the
output, the ids of the column whose name follows, or the numbers that a piecewise_linear layer
embeds, each as many times as follows. "" stands for anything else."""
Parts = list[tuple[str, int]]
"""An axis, as the meaning and the length of each of its stretches."""
Axes = dict[str, list[tuple[int, Parts]]]
"""For each tensor's name, the numbers and parts of the axes that have a meaning."""

_Axis = tuple[int | str, int]  # a node's number or a tensor's name, and an axis of it
_KEEP_LAST_AXIS = {
    *("layer_norm", "batch_norm", "batch_moments", "binary_cross_entropy", "reshape", "index"),
    *("stack", "concat", "sum", "max", "sum_batch", "rms_norm", "group_norm"),
    *("sum_over_time", "max_over_time", "end_of_time", "repeat_over_time"),
}


class WatchedFeed(Feed):
    """Notes which column each buffer comes from."""

    def __init__(self, dataset: Dataset, chosen: np.ndarray, grain: int) -> None:
        super().__init__(dataset, chosen, grain)
        self._buffers: list[tuple[np.ndarray, object]] = []

    def floats(self, column: str | SelectTensor) -> np.ndarray:
        self._buffers.append((buffer := super().floats(column), column))
        return buffer

    def ids(self, column: str) -> Ids:
        self._buffers.append(((ids := super().ids(column)).array, column))
        return ids

    def column_of(self, array: np.ndarray) -> object:
        return next((name for x, name in self._buffers if np.may_share_memory(x, array)), None)


def named_axes(model: Model, sample: WatchedFeed, joined: str | None) -> Axes:
    """`sample` is what the model was built on, and `joined` the layer that stands for x, if any."""
    nodes = [*map(_on_tokens, model.sample_graph._nodes)]
    tensors = {parameter: name for name, parameter in model.stand_ins.items()}
    links: defaultdict[_Axis, list[_Axis]] = defaultdict(list)
    xs = [visit.nodes[-1] for visit in model.visits if within_member(visit.name)[1] == joined]
    starts: list[tuple[_Axis, str, int]] = [((x, -1), VALUES, nodes[x].dim.shape[-1]) for x in xs]
    for number, node in enumerate(nodes):
        pairs = list(_links(nodes, number))
        if isinstance(op := node.op, Learned) and (name := tensors.get(op.parameter)):
            shape = model.declarations[name].shape
            # A look-up's node lacks the table's first axis.
            shared = range(-len(shape) + (not isinstance(op, Whole)), 0)
            pairs += [((number, axis), (name, axis)) for axis in shared if number not in xs]
            if isinstance(op, Embedding) and (column := sample.column_of(op.ids.array)):
                starts.append(((name, -len(shape)), f"{IDS}{column}", shape[0]))
        for one, other in pairs:
            links[one].append(other)
            links[other].append(one)
    found: dict[_Axis, Parts] = {}

    def spread(start: _Axis, parts: Parts) -> None:
        waiting = [start]
        while waiting:
            if (axis := waiting.pop()) not in found:
                found[axis] = parts
                waiting += links[axis]

    for axis, meaning, length in [*starts, *_starts(model, nodes, sample)]:
        spread(axis, [(meaning, length)])
    for number, node in enumerate(nodes):
        if any((i, -1) in found for i in node.inputs):
            given = [found.get((i, -1), [("", nodes[i].dim.shape[-1])]) for i in node.inputs]
            parts = [part for own in given for part in own]
            times, rest = divmod(node.dim.shape[-1], sum(length for _, length in parts))
            if node.op.name in ("concat", "reshape") and not rest:
                spread((number, -1), parts * times)
    axes: Axes = {}
    for (owner, index), parts in found.items():
        if isinstance(owner, str):
            axes.setdefault(owner, []).append((index, parts))
    return axes


def _on_tokens(node: Node) -> Node:
    """A ragged node as if its examples had one time step, which leaves its last axis as it is."""
    op = node.op.op if isinstance(node.op, PerToken) else node.op
    return node._replace(op=op, dim=node.dim.of_tokens)


def _starts(
    model: Model, nodes: list[Node], sample: WatchedFeed
) -> Iterator[tuple[_Axis, str, int]]:
    """The nodes' axes whose meaning is known outright, and their lengths."""

    def last_axis(number: int, meaning: str) -> tuple[_Axis, str, int]:
        return (number, -1), meaning, nodes[number].dim.shape[-1]

    def column_of(node: Node) -> object:
        return sample.column_of(node.op.array) if isinstance(node.op, Input) else None

    for visit in model.visits:
        if visit.kind == "one_hot":
            yield last_axis(visit.nodes[-1], f"{IDS}{column_of(nodes[visit.nodes[0]])}")
        if visit.kind == "piecewise_linear" and visit.tensors:
            (weight,), embedded = visit.tensors, nodes[visit.nodes[-1]].inputs[-1]
            count, _, units = model.declarations[weight].shape
            yield (weight, -3), f"{NUMBERS}1", count
            yield last_axis(embedded, f"{NUMBERS}{units}")
    for number, node in enumerate(nodes):
        if node.op.name == "sparse_linear":
            yield last_axis(node.inputs[0], VALUES)
        elif column_of(node) == INPUT:
            yield last_axis(number, VALUES)
    if model.sample_output is not None:
        yield last_axis(model.sample_output, OUTPUT)
    for node in nodes:
        if node.op.name.endswith("cross_entropy"):
            yield last_axis(node.inputs[0], OUTPUT)


def _links(nodes: list[Node], number: int) -> Iterator[tuple[_Axis, _Axis]]:
    """The pairs of axes, of a node and its inputs, that have one meaning."""
    op, inputs, dim, _ = nodes[number]
    result = number, -1
    if op.name in ("linear", "lstm", "gru"):
        yield (inputs[0], -1), (inputs[1], -1)
    if op.name == "linear":
        yield result, (inputs[1], -2)
        yield from ((result, (bias, -1)) for bias in inputs[2:])
    elif op.name == "sparse_linear":
        yield result, (inputs[0], -2)
    elif op.name == "matmul" and len(nodes[inputs[1]].dim.shape) == 2:
        yield (inputs[0], -1), (inputs[1], -2)
        yield result, (inputs[1], -1)
    elif op.name == "matmul" and len(nodes[inputs[1]].dim.shape) == 1:
        yield (inputs[0], -1), (inputs[1], -1)
        if len(nodes[inputs[0]].dim.shape) == 2:
            yield result, (inputs[0], -2)
    elif op.name == "transpose" and len(dim.shape) == 2:
        yield result, (inputs[0], -2)
        yield (number, -2), (inputs[0], -1)
    elif isinstance(op, SameDim | Pointwise) or op.name in _KEEP_LAST_AXIS:
        yield from ((result, (i, -1)) for i in inputs if nodes[i].dim.shape[-1] == dim.shape[-1])
