"""Captures a graph that repeats into a program, which gives eager evaluation's bits faster.

A plan reads parameters in place, fuses relu and pooling into their neighbours and, where no
operation crosses examples, takes several grains in one call and adds their gradients by the tree.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap

import numpy as np

from singa_py.graph.computation import Expression
from singa_py.graph.leaves import Input, Learned, Lookup, Whole, touched_rows
from singa_py.graph.lowering import Values, lower_backward
from singa_py.graph.nodes import Node, Nodes
from singa_py.graph.op import Dim, Result
from singa_py.graph.ops.nn.batch_norm import keeps_grains_apart
from singa_py.graph.parameter import Parameter
from singa_py.graph.plan.fusion import optimise
from singa_py.kernels.indexing.rows import add_rows, first_uses
from singa_py.kernels.indexing.sparse import Rows, RowSums, sum_rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import add_by_tree
from singa_py.kernels.runtime.packed import PackedProgram, PackedRows, unpacked
from singa_py.kernels.runtime.program import Program, ceil_div

_REARRANGING = frozenset({"transpose", "reshape", "index", "concat", "stack"})
"""The ops that only move elements, so that adding gradients before or after them is the same."""


class RowGradient:
    """Where a plan leaves the gradient of a sparse table."""

    def __init__(self, columns: int) -> None:
        self._uses = [Rows.none(columns)]
        self._grains = [self._uses[0].ids]
        self._ragged: dict[int, tuple[PackedRows, np.ndarray]] = {}
        """For a use of ragged ids: their lengths, and the first token of each grain."""

    def add_use(self, program: Program, rows: Rows, ids_in_grain: int) -> None:
        if isinstance(program, PackedProgram):
            self._ragged[len(self._uses)] = program.rows, program.edges
        self._uses.append(rows)
        self._grains.append(np.arange(len(rows.ids)) // ids_in_grain)

    def total(self) -> Rows:
        """The touched rows' sums, from the plan's last run."""
        if self._ragged:
            uses, grains = list(self._uses), list(self._grains)
            for i, (packed, edges) in self._ragged.items():
                counts = np.diff(edges) * (len(uses[i].ids) // packed.capacity)
                grains[i] = np.arange(len(counts)).repeat(counts)
                uses[i] = Rows(*(array[: len(grains[i])] for array in uses[i]))
            return sum_rows(uses, grains)
        return self.sums.total()

    @functools.cached_property
    def sums(self) -> RowSums:
        """Once all uses are added, and unless one is ragged."""
        return RowSums(self._uses, self._grains)

    @property
    def needs_python(self) -> bool:
        return bool(self._ragged) or self.sums.needs_python


def nodes_for(outputs: Sequence[Expression]) -> Nodes:
    last = max(outputs, key=lambda output: output._number)
    return last._graph._prefix(last)


def parameter_views(nodes: Nodes) -> set[int]:
    """The nodes that are parameters, whole or rearranged. They do not grow with the batch."""
    found: set[int] = set()
    for number, (op, inputs, _, _) in enumerate(nodes):
        if isinstance(op, Whole) or (op.name in _REARRANGING and found.issuperset(inputs)):
            found.add(number)
    return found


def takes_many_grains(outputs: Sequence[Expression], rows: int) -> bool:
    """Whether a graph, built on a batch of `rows` above 1, may take several grains at once."""

    nodes = nodes_for(outputs)

    def fits(number: int, node: Node) -> bool:
        if keeps_grains_apart(nodes, number):
            return True
        if node.dim.batch == rows:
            return not node.op.crosses_examples
        # A single draw, such as dropout on a weight, is another one in each grain.
        return node.dim.batch == 1 and not (node.op.crosses_examples or node.op.draws_by_place)

    return all(starmap(fits, enumerate(nodes))) and all(x.dim.batch == rows for x in outputs)


def capture(
    program: Program,
    outputs: Sequence[Expression],
    grain: int | None,
    gradients: Mapping[Parameter, np.ndarray | RowGradient],
    on_final: Callable[[Parameter], None] = lambda parameter: None,
    adds: bool = False,
    recomputed: Sequence[range] = (),
) -> list[np.ndarray]:
    """Append the calls that compute `outputs`, and return the buffers that will hold them.

    Each of `gradients` gets its parameter's gradient of the first output's sum: computed for each
    `grain` of examples alone, and added by the tree. With no `grain`, the batch is one grain.
    `on_final` is called with each parameter once the last call that writes its gradient is added.
    With `adds`, a dense gradient is added to what its array holds. The values of each range of
    nodes in `recomputed` are dropped after forward, and computed again in backward.
    """
    nodes = nodes_for(outputs)
    learned = {i: node.op for i, node in enumerate(nodes) if isinstance(node.op, Learned)}
    for number, op in learned.items():
        if isinstance(op, Lookup):
            raise ValueError("a static model cannot use add_lookup: use embedding, with scope.ids")
        if isinstance(op, Whole) and not op.parameter._sparse:
            nodes.ops[number] = Input(op.parameter._stored[None])
    if not gradients:
        nodes.ops = [op.without_backward() for op in nodes.ops]
    optimise(nodes, kept={output._number for output in outputs}, on_gpu=program.on_gpu)
    values = Values()
    values.extend(program, nodes)
    results = [
        row_major(_over(program, nodes[x._number].dim, grain), values[x._number]) for x in outputs
    ]
    if gradients:
        to_loss = nodes.prefix(outputs[0]._number + 1)
        _drop(values, to_loss, recomputed)
        _capture_backward(program, to_loss, values, grain, learned, gradients, on_final, adds)
    return results


def _over(program: Program, dim: Dim, grain: int | None) -> Program:
    """The program for calls on a value of `dim`, which for a ragged one stop at its last token."""
    return dim.lengths.program(program, grain) if dim.lengths else program


def _drop(values: Values, nodes: Nodes, segments: Sequence[range]) -> None:
    """Recompute the nodes that a gradient passes through, and what they need in their segment."""
    reached = {i for i in _operands_with_gradients(nodes) if nodes[i].needs_gradient}
    for segment in segments:
        needed = reached.intersection(segment)
        for number in reversed(segment):
            if number in needed:
                needed.update(i for i in nodes[number].inputs if i in segment)
        values.drop([number for number in sorted(needed) if nodes[number].inputs])


def _operands_with_gradients(nodes: Nodes) -> list[int]:
    """The inputs of every node that the last node's gradient passes through, once for each use."""
    operands: list[int] = []
    reached = {len(nodes) - 1}
    for number in reversed(range(len(nodes))):
        if number in reached and (node := nodes[number]).needs_gradient:
            operands += node.inputs
            reached.update(node.inputs)
    return operands


def _used_once(nodes: Nodes, operands: list[int], learned: Mapping[int, Learned]) -> set[int]:
    """The nodes that are the only use of a parameter, whole or rearranged.

    The op that takes one may add its gradient over the grains at once. Any other shared value
    needs a gradient for each grain, as its uses add, and backward goes on, before the tree.
    """
    uses = Counter(learned[i].parameter if i in learned else i for i in operands)
    found: set[int] = set()
    for number in sorted(set(operands)):
        op, inputs, dim, needs_gradient = nodes[number]
        if not needs_gradient or dim.batch > 1:
            continue
        if number in learned:
            is_found = isinstance(learned[number], Whole) and uses[learned[number].parameter] == 1
        else:
            sources = {i for i in inputs if nodes[i].needs_gradient}
            is_found = op.name in _REARRANGING and uses[number] == 1 and sources <= found
        if is_found:
            found.add(number)
    return found


def _tied_to_lookups(operands: list[int], learned: Mapping[int, Learned]) -> set[int]:
    """The nodes that are the only whole use of a table that is also looked up."""
    uses = [i for i in operands if i in learned and learned[i].is_differentiable]
    whole = Counter(learned[i].parameter for i in uses if isinstance(learned[i], Whole))
    looked_up = {learned[i].parameter for i in uses if not isinstance(learned[i], Whole)}
    tables = {table for table in looked_up if whole[table] == 1}
    return {i for i in uses if isinstance(learned[i], Whole) and learned[i].parameter in tables}


def _capture_backward(
    program: Program,
    nodes: Nodes,
    values: Values,
    grain: int | None,
    learned: Mapping[int, Learned],
    gradients: Mapping[Parameter, np.ndarray | RowGradient],
    on_final: Callable[[Parameter], None],
    adds: bool,
) -> None:
    root = nodes[-1].dim
    grains = ceil_div(root.batch, grain or root.batch)
    operands = _operands_with_gradients(nodes)
    used_once, tied = _used_once(nodes, operands, learned), _tied_to_lookups(operands, learned)
    writable: dict[Parameter, np.ndarray] = {}

    def destination(number: int) -> np.ndarray | None:
        _, _, dim, needs_gradient = nodes[number]
        if number in used_once:
            out = gradients[learned[number].parameter] if number in learned else None
            return out[None] if isinstance(out, np.ndarray) and not adds else None
        if number in tied:  # the look-ups then add their rows to this gradient in place
            parameter = learned[number].parameter
            if isinstance(out := gradients[parameter], np.ndarray) and grains == 1 and not adds:
                writable[parameter] = out[None]
            else:
                writable[parameter] = program.buffer(grains, *dim.shape)
            return writable[parameter]
        if grains > 1 and needs_gradient and dim.batch == 1:
            return program.buffer(grains, *dim.shape)
        return None

    seed = np.ones((root.batch, *root.shape), np.float32)
    totals: dict[Parameter, np.ndarray] = {}
    leaves = [op for i, op in learned.items() if i < len(nodes) and op.is_differentiable]
    awaited, unfinished = Counter(op.parameter for op in leaves), dict(gradients)

    def finish(parameter: Parameter) -> None:
        if isinstance(out := unfinished.pop(parameter, None), np.ndarray):
            _add_grains(program, out, totals.get(parameter), adds)
        on_final(parameter)

    for leaf, part in lower_backward(program, nodes, values, seed, grain, destination):
        (number,) = leaf.call.numbers.tolist()
        parameter = learned[number].parameter
        out, earlier = gradients[parameter], totals.get(parameter)
        if isinstance(learned[number], Whole):
            totals[parameter] = part if earlier is None else elementwise.add(program, earlier, part)
        else:
            own = _over(program, nodes[number].dim, grain)
            rows, ids_in_grain = _rows_by_grain(own, part, leaf.result, grain)
            if isinstance(out, RowGradient):
                out.add_use(own, rows, ids_in_grain)
            elif earlier is None and awaited[parameter] == 1 and _touches_few(program, rows, out):
                _add_touched_rows(own, out, rows, ids_in_grain, grains, adds)
                del unfinished[parameter]
            else:
                if earlier is None or earlier is not writable.get(parameter):
                    totals[parameter] = writable[parameter] = program.buffer(grains, *out.shape)
                    copy(program, totals[parameter], 0.0 if earlier is None else earlier)
                add_rows(own, totals[parameter], *rows, ids_in_grain)
        awaited[parameter] -= 1
        if not awaited[parameter]:
            finish(parameter)
    for parameter in list(unfinished):  # parameters with a node that the loss does not use
        finish(parameter)


def _rows_by_grain(
    program: Program, gradient: np.ndarray, result: Result, grain: int | None
) -> tuple[Rows, int]:
    """A look-up's gradient, and how many of its ids each grain has."""
    if len(gradient) > len(result.value):  # all grains read the same, constant ids
        result, grain = result._replace(saved=(np.tile(result.saved[0], len(gradient)),)), 1
    rows = touched_rows(program, gradient, result)
    return rows, len(rows.ids) // len(gradient) * (grain or len(gradient))


def _touches_few(program: Program, rows: Rows, table: np.ndarray) -> bool:
    return len(rows.ids) < len(table) and not program.on_gpu


def _add_touched_rows(
    program: Program, out: np.ndarray, rows: Rows, ids_in_grain: int, grains: int, adds: bool
) -> None:
    """The gradient of a dense table's only look-up, without a whole table for each grain.

    Each sum starts from +0 and so is never -0. An untouched row's zeros would not change it.
    """
    (places, firsts), plain = first_uses(program, rows.ids, len(out)), unpacked(program)
    parts, total = plain.buffer(grains, *rows.values.shape), plain.buffer(*rows.values.shape)
    copy(plain, parts, 0.0)
    add_rows(program, parts, places, rows.values, ids_in_grain)
    if grains > 1:
        add_by_tree(plain, total, parts)
    if not adds:
        copy(plain, out, 0.0)
    add_rows(plain, out[None], firsts, total if grains > 1 else parts[0], len(firsts))


def _add_grains(program: Program, out: np.ndarray, parts: np.ndarray | None, adds: bool) -> None:
    total: np.ndarray | float = 0.0 if parts is None else parts[0]
    if parts is not None and len(parts) > 1:
        total = program.buffer(*out.shape) if adds else out
        add_by_tree(program, total, row_major(program, parts))
    if adds:
        elementwise.add.into(program, out, out, total)
    elif not np.may_share_memory(total, out):
        copy(program, out, total)
