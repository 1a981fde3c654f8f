"""Turns nodes into kernel calls, forward and backward. Eager evaluation and plans both do this."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.graph.batching import Call, Node, Numbers, schedule
from singa_py.graph.op import Backward, Op, Result
from singa_py.kernels import elementwise
from singa_py.kernels.copies import copy
from singa_py.kernels.gather import gather, scatter_add
from singa_py.kernels.program import Program


class Evaluated(NamedTuple):
    call: Call
    op: Op
    inputs: list[np.ndarray]
    result: Result


class Values:
    """The values of a graph's first nodes, each a row of the call that made it."""

    def __init__(self) -> None:
        self.count = 0
        self._made_by: dict[int, Evaluated] = {}
        self._schedules: dict[tuple[int, int], list[Call]] = {}

    def extend(self, program: Program, nodes: Sequence[Node]) -> None:
        """Append the calls for the nodes that have no value yet. If one fails, none gets any."""
        calls = schedule(nodes, self.count)
        for call in calls:
            evaluated = self._forward(program, nodes, call)
            self._made_by.update(dict.fromkeys(call.numbers, evaluated))
        self._schedules[self.count, len(nodes)] = calls
        self.count = len(nodes)

    def truncate(self, count: int) -> None:
        self.count = min(self.count, count)
        self._schedules.clear()

    def __getitem__(self, number: int) -> np.ndarray:
        call, _, _, (value, _) = self._made_by[number]
        return value if len(call.numbers) == 1 else value[call.rows[number], None]

    def schedule(self, nodes: Sequence[Node]) -> list[Call]:
        """The calls for all of `nodes` at once, however they were in fact evaluated."""
        return self._schedules.get((0, len(nodes))) or schedule(nodes, 0)

    def evaluated(self, program: Program, nodes: Sequence[Node], call: Call) -> Evaluated:
        """The forward pass of just these nodes, done again if they ran in other company."""
        evaluated = self._made_by[call.numbers[0]]
        if evaluated.call.numbers == call.numbers:
            return evaluated
        if call.operands:
            return self._forward(program, nodes, call)
        # A leaf would read its table and its index afresh, so its rows are collected instead.
        saved = []
        for number in call.numbers:
            its_call, _, _, result = self._made_by[number]
            rows = its_call.rows
            saved.append([array.reshape(len(rows), -1)[rows[number]] for array in result.saved])
        value = self._batch(program, call.numbers)
        result = Result(value, tuple(map(np.concatenate, zip(*saved, strict=True))))
        return Evaluated(call, call.merged_op(nodes), [], result)

    def _forward(self, program: Program, nodes: Sequence[Node], call: Call) -> Evaluated:
        op, inputs = call.merged_op(nodes), [self._batch(program, x) for x in call.operands]
        return Evaluated(call, op, inputs, op.forward(program, inputs))

    def _batch(self, program: Program, numbers: Numbers) -> np.ndarray:
        first = self._made_by[numbers[0]]
        if first.call.numbers == numbers:
            return first.result.value
        if len(numbers) == 1:
            return self[numbers[0]]
        made = zip(numbers, map(self._made_by.__getitem__, numbers), strict=True)
        return gather(program, [(e.result.value, e.call.rows[number]) for number, e in made])


class _Gradients:
    """The sums so far, with one array for each call."""

    def __init__(self, program: Program, calls: Sequence[Call]) -> None:
        self._program = program
        self._call_of: dict[int, Call] = {}
        for call in calls:
            self._call_of.update(dict.fromkeys(call.numbers, call))
        self._reached: set[int] = set()
        self._sums: dict[Call, np.ndarray] = {}
        self._writable: set[Call] = set()  # any other sum is an op's array, and must not change

    def add(self, numbers: Numbers, part: np.ndarray) -> None:
        self._reached.update(numbers)
        call = self._call_of[numbers[0]]
        if call.numbers != numbers:
            calls = [self._call_of[number] for number in numbers]
            for call in dict.fromkeys(calls):
                self._make_writable(call)
            places = [(self._sums[c], c.rows[i]) for c, i in zip(calls, numbers, strict=True)]
            scatter_add(self._program, places, part)
        elif call not in self._sums:
            self._sums[call] = part
        elif call in self._writable:
            elementwise.add.into(self._program, self._sums[call], self._sums[call], part)
        else:
            self._sums[call] = total = elementwise.add(self._program, self._sums[call], part)
            if total.flags.c_contiguous and len(call.numbers) > 1:
                self._writable.add(call)

    def _make_writable(self, call: Call) -> None:
        if call not in self._writable:
            total = self._program.buffer(len(call.numbers), *call.node.dim.shape)
            copy(self._program, total, self._sums.get(call, -0.0))  # -0 + x is x, even for x = -0
            self._sums[call] = total
            self._writable.add(call)

    def take(self, nodes: Sequence[Node], call: Call) -> tuple[Call, np.ndarray] | None:
        """Those of a call's nodes that the root depends on, and their finished gradient."""
        total = self._sums.pop(call, None)
        if total is None or not call.node.needs_gradient:
            return None
        if self._reached.issuperset(call.numbers):
            return call, total
        # A zero gradient would not do for the others: 0 x NaN is NaN, and their rows get touched.
        numbers = tuple(number for number in call.numbers if number in self._reached)
        gradient = gather(self._program, [(total, call.rows[number]) for number in numbers])
        return Call(nodes, numbers, call.series), gradient


def _joined(program: Program, parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    out, start = program.buffer(sum(map(len, parts)), *parts[0].shape[1:]), 0
    for part in parts:
        copy(program, out[start : start + len(part)], part)
        start += len(part)
    return out


def _whole_series(backs: Sequence[Backward], shared: list[bool], wanted: list[bool]) -> Backward:
    program, first = backs[0].program, backs[0]
    gradient = _joined(program, [back.gradient for back in backs])
    inputs = [
        x if shared[i] else _joined(program, [back.inputs[i] for back in backs])
        for i, x in enumerate(first.inputs)
    ]
    rows = len(gradient)
    return Backward(program, gradient, inputs, gradient, (), wanted, rows, first.destinations)


def lower_backward(
    program: Program,
    nodes: Sequence[Node],
    values: Values,
    seed: np.ndarray,
    grain: int | None = None,
    destination: Callable[[int], np.ndarray | None] = lambda number: None,
) -> list[tuple[Evaluated, np.ndarray]]:
    """The leaves with their gradients, given that of the last node.

    The calls go in reverse, and add to their operands from last to first. `destination` may say
    where the gradient from one use of a node is to be written.
    """
    calls = values.schedule(nodes)
    gradients, of_leaves = _Gradients(program, calls), []
    gradients.add((len(nodes) - 1,), seed)
    earliest = {call.series: call for call in reversed(calls)}
    postponed: dict[Hashable, list[Backward]] = {}

    def add(op: Op, call: Call, back: Backward) -> None:
        parts = op.backward(back) if any(back.wanted) else ()
        for i in reversed(range(len(parts))):
            if (part := parts[i]) is not None and back.wanted[i]:
                gradients.add(call.operands[i], part)

    for whole in reversed(calls):
        if taken := gradients.take(nodes, whole):
            call, gradient = taken
            _, op, inputs, result = evaluated = values.evaluated(program, nodes, call)
            if not inputs:
                of_leaves.append((evaluated, gradient))
                continue
            firsts = [nodes[numbers[0]] for numbers in call.operands]
            wanted = [op.joins_operands or x.needs_gradient for x in firsts]
            rows = grain or max(len(gradient), *map(len, inputs))
            destinations = [destination(numbers[0]) for numbers in call.operands]
            back = Backward(program, gradient, inputs, *result, wanted, rows, destinations)
            if call.series is not None and op.postpones_shared_gradients:
                back.wanted = [x.needs_gradient and not x.group.is_shared for x in firsts]
                postponed.setdefault(call.series, []).append(back)
            add(op, call, back)
        if whole.series in postponed and whole is earliest[whole.series]:
            firsts = [nodes[numbers[0]] for numbers in whole.operands]
            shared = [x.group.is_shared for x in firsts]
            wanted = [x.needs_gradient and x.group.is_shared for x in firsts]
            if any(wanted):
                add(whole.node.op, whole, _whole_series(postponed[whole.series], shared, wanted))
    return of_leaves
