"""One pass of a model over some grains: by a captured plan, or by a new graph for each grain."""

import contextlib
import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.data.feed import Feed
from singa_py.graph import ComputationGraph
from singa_py.graph.computation import separate_graph
from singa_py.graph.partial_table import RowsMissing
from singa_py.graph.plan.capture import RowGradient
from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import Arena
from singa_py.nn.metrics import MetricLayout
from singa_py.nn.passes import Computed, EagerPass, PlannedPass
from singa_py.nn.scope import Move
from singa_py.step.lookups import Sources, distinct, lookups_in, static_sources
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import tree_sum

_MOST_KEPT_GRAPHS = 64

Watch = tuple[slice, Callable[[], None]]
"""A stretch of the dense gradient, and what to call once it is final."""


class Task(NamedTuple):
    split: str
    chosen: np.ndarray
    """The examples."""
    address: tuple[int, int] | None = None
    """The step and the first example's place in its batch; None to evaluate."""
    dense: np.ndarray | None = None
    """Where the flat gradient of the dense parameters goes; None to evaluate."""

    def grains(self, grain: int) -> Iterator["Task"]:
        for start in range(0, len(self.chosen), grain):
            address = self.address and (self.address[0], self.address[1] + start)
            yield self._replace(chosen=self.chosen[start : start + grain], address=address)


class Outcome(NamedTuple):
    metrics: np.ndarray
    tables: list[Rows]
    """The gradient of each sparse table; none in evaluation."""


def _tally(metric_layout: MetricLayout, computed: Computed, moves: Sequence[Move]) -> np.ndarray:
    values = map(devices.to_host, computed.values)
    moved = [(m.name, x, m.weight) for m, x in zip(moves, values, strict=True)]
    return metric_layout.make([tree_sum(grains) for grains in computed.sums.tolist()], moved)


class Plan:
    def __init__(self, training: Training, weights: Weights, task: Task, arena: Arena) -> None:
        model, parameters, grain = training.model, weights.parameters, training.grain
        self.address = None if task.address is None else np.array(task.address, np.int64)
        self.feed = Feed(training.data[task.split], task.chosen, grain, self.address, for_plan=True)
        self._metric_layout = model.metric_layout
        gradients: dict[str, np.ndarray | RowGradient] = {}
        if task.dense is not None:
            gradients |= model.declarations.views(task.dense, "dense")
            for name, table in model.declarations.of_kind("sparse").items():
                gradients[name] = RowGradient(table.columns)
        self._tables = [out for out in gradients.values() if isinstance(out, RowGradient)]
        with separate_graph():
            terms, self._moves, _ = model.trace(self.feed, parameters, self.address)
            wanted = {parameters[name]: out for name, out in gradients.items()}
            moved = [move.value for move in self._moves]
            self._pass = PlannedPass([*terms.values()], moved, self.feed.rows, grain, arena, wanted)
        self.program, self.sums = self._pass.program, self._pass.computed.sums
        self._finals = [
            (span, self._pass.finals[parameters[name]])
            for name, span in model.declarations.spans("dense").items()
            if gradients
        ]

    def run(self, watches: Sequence[Watch]) -> Outcome:
        self.program.run([(self._final(bucket), call) for bucket, call in watches])
        metrics = _tally(self._metric_layout, self._pass.computed, self._moves)
        return Outcome(metrics, [table.total() for table in self._tables])

    def _final(self, bucket: slice) -> int:
        inside = (at for x, at in self._finals if x.start < bucket.stop and bucket.start < x.stop)
        return max(inside, default=self.program.position)


class PlannedPasses:
    """Keeps a plan for each number of rows and each place for the gradient."""

    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        self._training, self._weights, self._stopwatch = training, weights, stopwatch
        self._arena = devices.arena()
        self._plans: dict[tuple[str, int, int], Plan] = {}
        self._sources: dict[bool, list[Sources]] = {}

    def rows_needed(self, task: Task) -> list[np.ndarray]:
        dataset, is_training = self._training.data[task.split], task.address is not None
        if is_training not in self._sources:
            self._sources[is_training] = static_sources(self._training.model, dataset, is_training)
        return [table.ids(dataset, task.chosen) for table in self._sources[is_training]]

    def plan(self, task: Task) -> Plan:
        key = task.split, len(task.chosen), 0 if task.dense is None else address(task.dense)
        if key not in self._plans:
            self._plans[key] = Plan(self._training, self._weights, task, self._arena)
        return self._plans[key]

    def run(self, task: Task, watches: Sequence[Watch] = ()) -> Outcome:
        plan = self.plan(task)
        if plan.address is not None and task.address is not None:
            plan.address[:] = task.address
        plan.feed.load(task.chosen)
        self._stopwatch.enter("compute")
        return plan.run(watches)


@contextlib.contextmanager
def _collector_waiting() -> Iterator[None]:
    """Python's collector would spend a third of the time walking the nodes."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class _Grain(NamedTuple):
    graph: ComputationGraph
    computation: EagerPass
    moves: list[Move]


def _key(task: Task) -> tuple[object, ...]:
    return task.split, task.address, task.chosen.tobytes()


class EagerPasses:
    """Takes one grain at a time. This is what a step means; plans must give the same bits."""

    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        self._training, self._weights, self._stopwatch = training, weights, stopwatch
        # Building a graph is much of a pass, so those built to find their rows are kept for it:
        # the next step's, and those of the step in hand.
        self._kept: deque[dict[tuple[object, ...], _Grain]] = deque(maxlen=2)

    def rows_needed(self, task: Task) -> list[np.ndarray]:
        """As far as the rows in hand let the model get, if it evaluates while it builds."""
        model, parameters = self._training.model, self._weights.parameters
        tables = model.declarations.of_kind("sparse").values()
        found: list[list[np.ndarray]] = [[] for _ in tables]
        kept: dict[tuple[object, ...], _Grain] = {}
        self._kept.append(kept)
        for grain in task.grains(self._training.grain):
            reads = self._reads()
            with _collector_waiting(), separate_graph() as cg:
                # The weights may be another step's. A real mistake shows again in the pass.
                with contextlib.suppress(Exception):
                    try:
                        built = self._build(cg, grain)
                    except RowsMissing as missing:
                        for parts, ids in zip(found, missing.ids, strict=True):
                            parts.append(ids)
                    else:
                        if reads == self._reads() and len(kept) < _MOST_KEPT_GRAPHS:
                            kept[_key(grain)] = built
                    for number, ids in lookups_in(cg, model, parameters):
                        found[number].append(ids)
                if _key(grain) not in kept:
                    cg.clear()
        return [
            ids[slice(*ids.searchsorted([0, table.shape[0]]))]
            for table, ids in zip(tables, map(distinct, found), strict=True)
        ]

    def run(self, task: Task, watches: Sequence[Watch] = ()) -> Outcome:
        model, parameters = self._training.model, self._weights.parameters
        with _collector_waiting(), separate_graph() as cg:
            try:
                built = self._take_kept(task) or self._build(cg, task)
                cg = built.graph
                self._stopwatch.enter("compute")
                for parameter in parameters.values():
                    parameter.zero_gradient()
                computed = built.computation.run(backward=task.dense is not None)
            finally:
                cg.clear()  # a recursive function in the model is a cycle, and would keep it all
        metrics = _tally(model.metric_layout, computed, built.moves)
        if task.dense is None:
            return Outcome(metrics, [])
        for name, out in model.declarations.views(task.dense, "dense").items():
            out[...] = parameters[name].gradient
        for _, call in watches:
            call()
        tables = model.declarations.of_kind("sparse")
        return Outcome(metrics, [parameters[name]._row_gradient() for name in tables])

    def _take_kept(self, task: Task) -> _Grain | None:
        return next((kept.pop(_key(task)) for kept in self._kept if _key(task) in kept), None)

    def _reads(self) -> int:
        return sum(parameter._reads for parameter in self._weights.parameters.values())

    def _build(self, cg: ComputationGraph, task: Task) -> _Grain:
        training, address = self._training, None if task.address is None else np.array(task.address)
        feed = Feed(training.data[task.split], task.chosen, training.grain, address)
        self._stopwatch.enter("compute")
        terms, moves, _ = training.model.trace(feed, self._weights.parameters, address)
        return _Grain(cg, EagerPass([*terms.values()], [move.value for move in moves]), moves)
