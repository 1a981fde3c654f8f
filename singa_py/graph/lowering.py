"""Turns nodes into kernel calls, forward and backward. Eager evaluation and plans both do this."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from singa_py.graph.batching.schedule import BatchedCall, CallSchedule
from singa_py.graph.nodes import Nodes
from singa_py.graph.op import Backward, Gradients, Op, Result
from singa_py.halves import widened
from singa_py.kernels.indexing.gather import gather, scatter_add
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.widening import as_float32
from singa_py.kernels.runtime.program import Program


class Evaluated(NamedTuple):
    call: BatchedCall
    op: Op
    inputs: list[np.ndarray]
    """As they are stored, so a frozen weight may have 16 bits."""
    result: Result


def _as_taken(program: Program, op: Op, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Each use widens a weight anew, so that a plan holds it as float32 only for that moment."""
    return [x if i in op.takes_halves else as_float32(program, x) for i, x in enumerate(inputs)]


class Values:
    """The values of a graph's first `count` nodes. Each is a row of the call that computed it."""

    def __init__(self) -> None:
        self.count = 0
        self._calls: list[Evaluated] = []
        self._call_of = self._row_of = np.empty(0, np.int64)
        self._first_schedule: CallSchedule | None = None
        self._dropped: dict[int, Sequence[int]] = {}

    def extend(self, program: Program, nodes: Nodes) -> None:
        """Append the calls for the nodes that have no value yet. If one fails, none gets one."""
        schedule, count = CallSchedule(nodes, self.count), self.count
        del self._calls[self._call_of[:count].max(initial=-1) + 1 :]
        self._call_of = np.concatenate([self._call_of[:count], schedule.call_of + len(self._calls)])
        self._row_of = np.concatenate([self._row_of[:count], schedule.row_of])
        for call in schedule.calls:
            self._calls.append(self._forward(program, nodes, call))
        if not count:
            self._first_schedule = schedule
        self.count = len(nodes)

    def truncate(self, count: int) -> None:
        self.count, self._first_schedule = min(self.count, count), None

    def drop(self, numbers: Sequence[int]) -> None:
        """Have these nodes computed again, in this order, when backward first needs one of them.

        Backward then names none of their present buffers, so a plan can reuse those.
        """
        self._dropped |= dict.fromkeys(numbers, numbers)

    def __getitem__(self, number: int) -> np.ndarray:
        return widened(self._stored(number))

    def _stored(self, number: int) -> np.ndarray:
        call, _, _, (value, _) = self._maker(number)
        return value if len(call.numbers) == 1 else value[self._row_of[number], None]

    def schedule(self, nodes: Nodes) -> CallSchedule:
        """The schedule for evaluating all `nodes` at once, however they were in fact evaluated."""
        known = self._first_schedule
        return known if known and len(known.call_of) == len(nodes) else CallSchedule(nodes)

    def evaluated(self, program: Program, nodes: Nodes, call: BatchedCall) -> Evaluated:
        """The forward pass of `call`, repeated if its nodes were batched differently before."""
        for number in self._dropped.get(call.numbers[0], ()):
            del self._dropped[number]
            its_call = self._maker(number).call
            self._calls[self._call_of[number]] = self._forward(program, nodes, its_call)
        evaluated = self._maker(call.numbers[0])
        if evaluated.call.key == call.key:
            return evaluated
        if call.operands:
            return self._forward(program, nodes, call)
        # Repeating a leaf would read its table and index again, so gather its earlier rows.
        saved = []
        for number in call.numbers:
            its_call, _, _, result = self._maker(number)
            rows, row = len(its_call.numbers), self._row_of[number]
            saved.append([array.reshape(rows, -1)[row] for array in result.saved])
        value = self._batch(program, call.numbers)
        result = Result(value, tuple(map(np.concatenate, zip(*saved, strict=True))))
        return Evaluated(call, call.merged_op(nodes), [], result)

    def _maker(self, number: int) -> Evaluated:
        return self._calls[int(self._call_of[number])]

    def _forward(self, program: Program, nodes: Nodes, call: BatchedCall) -> Evaluated:
        op, inputs = call.merged_op(nodes), [self._batch(program, x) for x in call.operands]
        program.name_calls(op.name)
        return Evaluated(call, op, inputs, op.forward(program, _as_taken(program, op, inputs)))

    def _batch(self, program: Program, numbers: np.ndarray) -> np.ndarray:
        first = self._maker(numbers[0])
        if first.call.key == numbers.tobytes():
            return first.result.value
        if len(numbers) == 1:
            return self._stored(numbers[0])
        calls = self._call_of[numbers]
        arrays = {i: as_float32(program, self._calls[i].result.value) for i in set(calls.tolist())}
        return gather(program, arrays, calls, self._row_of[numbers])


class _Gradients:
    """The gradients added up so far, with one array for each call of a schedule."""

    def __init__(self, program: Program, schedule: CallSchedule) -> None:
        self._program, self._schedule = program, schedule
        self._reached = np.zeros(len(schedule.call_of), bool)
        self._wholly_reached: set[int] = set()
        self._sums: dict[int, np.ndarray] = {}
        self._writable: set[int] = set()  # any other sum is an op's array, and must not change

    def add(self, numbers: np.ndarray, part: np.ndarray) -> None:
        program, schedule, sums = self._program, self._schedule, self._sums
        place = int(schedule.call_of[numbers[0]])
        if schedule.calls[place].key != numbers.tobytes():
            self._reached[numbers] = True
            places = schedule.call_of[numbers]
            arrays = {i: self._writable_sum(i) for i in set(places.tolist())}
            scatter_add(program, arrays, places, schedule.row_of[numbers], part)
            return
        self._wholly_reached.add(place)
        if place in sums and (lengths := schedule.calls[place].group.dim.lengths):
            program = lengths.program(program)
        if place not in sums:
            sums[place] = part
        elif place in self._writable:
            elementwise.add.into(program, sums[place], sums[place], part)
        else:
            sums[place] = elementwise.add(program, sums[place], part)

    def take_so_far(self, number: int) -> np.ndarray | None:
        """Hand over the sum of a node that runs alone. Its next part must include it."""
        place = int(self._schedule.call_of[number])
        self._writable.discard(place)
        return self._sums.pop(place, None)

    def _writable_sum(self, place: int) -> np.ndarray:
        if place not in self._writable:
            call = self._schedule.calls[place]
            total = self._program.buffer(len(call.numbers), *call.group.dim.shape)
            copy(self._program, total, self._sums.get(place, -0.0))  # -0 + x is x, even for x = -0
            self._sums[place] = total
            self._writable.add(place)
        return self._sums[place]

    def take(self, place: int) -> tuple[BatchedCall, np.ndarray] | None:
        """The call's nodes that the root depends on, and their finished gradient."""
        call, total = self._schedule.calls[place], self._sums.pop(place, None)
        if total is None or not call.group.needs_gradient:
            return None
        if place in self._wholly_reached or self._reached[call.numbers].all():
            return call, total
        # The others cannot get a zero gradient: 0 x NaN is NaN, and it would touch table rows.
        rows = np.flatnonzero(self._reached[call.numbers])
        gradient = gather(self._program, {0: total}, np.zeros_like(rows), rows)
        return self._schedule.call(call.numbers[rows]), gradient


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


def _grain_by_grain(op: Op, back: Backward) -> Gradients:
    """Backward for a value that all examples share, whose gradient has a row for each grain."""
    unset: list[np.ndarray | None] = [None] * len(back.inputs)
    by_grain = [
        op.backward(replace(back, gradient=row[None], grain=1, destinations=unset))
        for row in back.gradient
    ]
    return [
        _joined(back.program, parts) if wanted and parts[0] is not None else None
        for wanted, parts in zip(back.wanted, zip(*by_grain, strict=True), strict=False)
    ]


def lower_backward(
    program: Program,
    nodes: Nodes,
    values: Values,
    seed: np.ndarray,
    grain: int | None = None,
    destination: Callable[[int], np.ndarray | None] = lambda number: None,
) -> Iterator[tuple[Evaluated, np.ndarray]]:
    """Yield each leaf with its gradient as soon as that is done. `seed` is the last node's.

    The calls go in reverse, and add to their operands from last to first. `destination` may say
    where the gradient from one use of a node is to be written.
    """
    schedule = values.schedule(nodes)
    gradients = _Gradients(program, schedule)
    gradients.add(np.array([len(nodes) - 1]), seed)
    earliest = {call.group.series: call for call in reversed(schedule.calls)}
    postponed: dict[Hashable, list[Backward]] = {}

    def add(op: Op, call: BatchedCall, back: Backward) -> None:
        program.name_calls(op.name, " backward")
        if not any(back.wanted):
            return
        is_by_grain = len(back.gradient) > len(back.value)
        parts = _grain_by_grain(op, back) if is_by_grain else op.backward(back)
        for i in reversed(range(len(parts))):
            if (part := parts[i]) is not None and back.wanted[i]:
                gradients.add(call.operands[i], part)

    for place, whole in reversed(list(enumerate(schedule.calls))):
        series = whole.group.series if schedule.is_batched else None
        numbers = [int(rows[0]) for rows in whole.operands]
        operands = [nodes.groups[number] for number in numbers]
        if taken := gradients.take(place):
            call, gradient = taken
            _, op, inputs, result = evaluated = values.evaluated(program, nodes, call)
            if not inputs:
                yield evaluated, gradient
                continue
            wanted = [op.joins_operands or x.needs_gradient for x in operands]
            rows = grain or max(len(gradient), *map(len, inputs))
            destinations = [destination(number) for number in numbers]
            inputs = _as_taken(program, op, inputs)
            back = Backward(program, gradient, inputs, *result, wanted, rows, destinations)
            if op.adds_earlier and not schedule.is_batched and wanted[0]:
                # A shared value's gradient may have a row for each grain.
                is_own = operands[0].dim.batch > 1 or operands[0].dim.lengths or not grain
                if is_own and numbers[0] not in numbers[1:]:
                    back.earlier = gradients.take_so_far(numbers[0])
            if series is not None and op.postpones_shared_gradients:
                back.wanted = [x.needs_gradient and not x.is_shared for x in operands]
                postponed.setdefault(series, []).append(back)
            add(op, call, back)
        if series in postponed and whole is earliest[series]:
            shared = [x.is_shared for x in operands]
            wanted = [x.needs_gradient and x.is_shared for x in operands]
            if any(wanted):
                add(whole.op, whole, _whole_series(postponed[series], shared, wanted))
