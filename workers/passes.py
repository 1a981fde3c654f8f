"""One pass of a model over some grains: by a captured plan, or by a new graph for each grain."""

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from singa_py import graph
from singa_py.data.feed import Feed
from singa_py.graph.computation import ComputationGraph, separate_graph
from singa_py.graph.plan import RowGradient, capture
from singa_py.job import Training
from singa_py.kernels.program import Arena, Program
from singa_py.kernels.sparse import Rows
from singa_py.nn.tally import sums_by_grain
from singa_py.nn.weights import Weights
from singa_py.tree import tree_sum
from singa_py.workers.stopwatch import Stopwatch


class Task(NamedTuple):
    split: str
    chosen: np.ndarray
    """The examples."""
    address: tuple[int, int] | None = None
    """The step and the first example's place in its batch; None to evaluate."""
    dense: np.ndarray | None = None
    """Where the flat gradient of the dense parameters goes; None to evaluate."""


class Outcome(NamedTuple):
    tally: np.ndarray
    tables: list[Rows]
    """The gradient of each sparse table; none in evaluation."""


class _Plan:
    def __init__(self, training: Training, weights: Weights, task: Task, arena: Arena) -> None:
        model, rows = training.model, len(task.chosen)
        self.address = None if task.address is None else np.zeros(2, np.int64)
        self.feed = Feed(training.data[task.split], task.chosen, training.grain, self.address)
        self._program, self._tallies = Program(arena), model.tallies
        gradients: dict[str, np.ndarray | RowGradient] = {}
        if task.dense is not None:
            gradients |= model.declarations.views(task.dense, "dense")
            for name, table in model.declarations.of_kind("sparse").items():
                gradients[name] = RowGradient(table.columns)
        self._tables = [out for out in gradients.values() if isinstance(out, RowGradient)]
        grain = training.grain if rows > training.grain else None
        with separate_graph():
            terms, moves, _ = model.trace(self.feed, weights.parameters, self.address)
            outputs = [*terms.values(), *(move.value for move in moves)]
            wanted = {weights.parameters[name]: out for name, out in gradients.items()}
            values = capture(self._program, outputs, grain, wanted)
        self._moves = [
            (m.name, x, m.weight) for m, x in zip(moves, values[len(terms) :], strict=True)
        ]
        self._sums = sums_by_grain(self._program, values[: len(terms)], rows, training.grain)

    def run(self) -> Outcome:
        self._program.run()
        sums = [tree_sum(grains) for grains in self._sums.tolist()]
        return Outcome(self._tallies.make(sums, self._moves), [t.total() for t in self._tables])


class PlannedPasses:
    """Keeps a plan for each number of rows and each place for the gradient."""

    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        self._training, self._weights, self._stopwatch = training, weights, stopwatch
        self._arena = Arena()
        self._plans: dict[tuple[str, int, int], _Plan] = {}

    def run(self, task: Task) -> Outcome:
        key = task.split, len(task.chosen), id(task.dense)
        if key not in self._plans:
            self._plans[key] = _Plan(self._training, self._weights, task, self._arena)
        plan = self._plans[key]
        if plan.address is not None and task.address is not None:
            plan.address[:] = task.address
        plan.feed.load(task.chosen)
        self._stopwatch.enter("compute")
        return plan.run()


@contextlib.contextmanager
def _graph_for_a_grain() -> Iterator[ComputationGraph]:
    """Python's collector waits meanwhile: it would spend a third of the time walking the nodes."""
    was_collecting = gc.isenabled()
    gc.disable()
    with separate_graph() as cg:
        try:
            yield cg
        finally:
            cg.clear()  # a recursive function in the model is a cycle, and would keep it all
            if was_collecting:
                gc.enable()


class EagerPasses:
    """Takes one grain at a time. This is what a step means; plans must give the same bits."""

    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        self._training, self._weights, self._stopwatch = training, weights, stopwatch

    def run(self, task: Task) -> Outcome:
        training, parameters = self._training, self._weights.parameters
        model, address = training.model, None if task.address is None else np.array(task.address)
        feed = Feed(training.data[task.split], task.chosen, training.grain, address)
        self._stopwatch.enter("compute")
        with _graph_for_a_grain() as cg:
            terms, moves, _ = model.trace(feed, parameters, address)
            for parameter in parameters.values():
                parameter.zero_gradient()
            # Nothing comes after the total, so one evaluation batches the whole graph.
            total = graph.sum_batch(graph.sum(terms["loss"]))
            if task.dense is None:
                cg.get_value(total)
            else:
                cg.backward(total)
            values = [cg.get_value(term).reshape(1, -1) for term in terms.values()]
            moved = [(move.name, cg.get_value(move.value), move.weight) for move in moves]
        program = Program()
        sums = sums_by_grain(program, values, 1, 1)
        program.run()
        tally = model.tallies.make(sums.ravel().tolist(), moved)
        if task.dense is None:
            return Outcome(tally, [])
        for name, out in model.declarations.views(task.dense, "dense").items():
            out[...] = parameters[name].gradient
        tables = model.declarations.of_kind("sparse")
        return Outcome(tally, [parameters[name]._row_gradient() for name in tables])
