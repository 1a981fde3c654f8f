"""Passes that build and evaluate a new graph for each grain."""

import contextlib
import gc
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from singa_py import graph
from singa_py.data.feed import Feed
from singa_py.graph import ComputationGraph, Expression
from singa_py.graph.computation import separate_graph
from singa_py.graph.partial_table import RowsMissing
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.program import Program
from singa_py.nn.metrics import sums_by_grain
from singa_py.nn.model import Model, Trace, predicted_shape
from singa_py.step.lookups import distinct, lookups_in
from singa_py.step.passes import Computed, Destination, Hook, ReadOut, Selection, wanted_nodes
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights

_MOST_KEPT_GRAPHS = 64


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's garbage collector would spend a third of the time walking the graph's nodes."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class _GrainGraph(NamedTuple):
    graph: ComputationGraph
    trace: Trace
    wanted: list[Expression]
    loss: Expression
    """The last node, so that evaluating it batches the whole graph at once."""


def _key(examples: Selection) -> tuple[object, ...]:
    return examples.dataset, examples.counter, examples.steps_taken, examples.chosen.tobytes()


class EagerPasses:
    """Builds and evaluates a new graph for each grain."""

    def __init__(self, model: Model, weights: Weights, grain: int, stopwatch: Stopwatch) -> None:
        self._model, self._grain, self._stopwatch = model, grain, stopwatch
        self._parameters = weights.parameters
        # Building a graph is much of a pass. So the graphs that `rows_needed` built are kept for
        # their pass: those of this step, and those of the next.
        self._kept: deque[dict[tuple[object, ...], _GrainGraph]] = deque(maxlen=2)

    def rows_needed(self, examples: Selection) -> list[np.ndarray]:
        """A model that evaluates while it builds is followed only as far as the held rows allow."""
        tables = self._model.declarations.of_kind("sparse").values()
        found: list[list[np.ndarray]] = [[] for _ in tables]
        kept: dict[tuple[object, ...], _GrainGraph] = {}
        self._kept.append(kept)
        for start in range(0, len(examples.rows), self._grain):
            grain, reads = examples.cut(start, start + self._grain), self._reads()
            with _collector_paused(), separate_graph() as cg:
                # The weights may be another step's. A real mistake is raised again in the pass.
                with contextlib.suppress(Exception):
                    try:
                        built = self._build(cg, grain)
                    except RowsMissing as missing:
                        for parts, ids in zip(found, missing.ids, strict=True):
                            parts.append(ids)
                    else:
                        # A graph whose building read a parameter holds only for those weights.
                        if reads == self._reads() and len(kept) < _MOST_KEPT_GRAPHS:
                            kept[_key(grain)] = built
                    for number, ids in lookups_in(cg, self._model, self._parameters):
                        found[number].append(ids)
                if _key(grain) not in kept:
                    cg.clear()
        return [
            ids[slice(*ids.searchsorted([0, table.shape[0]]))]
            for table, ids in zip(tables, map(distinct, found), strict=True)
        ]

    def run(
        self,
        examples: Selection,
        into: Destination | None,
        hooks: Sequence[Hook],
        read_out: ReadOut | None,
    ) -> Computed:
        with _collector_paused(), separate_graph() as cg:
            try:
                built = self._take_kept(examples) or self._build(cg, examples, read_out)
                cg = built.graph
                computed = self._compute(built, backward=into is not None)
            finally:
                cg.clear()  # a recursive function in the model is a cycle, which would keep it all
        if into is None:
            return computed
        declared = self._model.declarations
        program = Program()
        for name, out in declared.views(into.buffer, "dense").items():
            if into.adds:
                elementwise.add.into(program, out, out, self._parameters[name].gradient)
            else:
                out[...] = self._parameters[name].gradient
        program.run()
        for _, call in hooks:
            call()
        tables = [self._parameters[name]._row_gradient() for name in declared.of_kind("sparse")]
        return computed._replace(tables=tables)

    def _build(
        self, cg: ComputationGraph, examples: Selection, read_out: ReadOut | None = None
    ) -> _GrainGraph:
        counter = None if examples.counter is None else np.array(examples.counter)
        feed = Feed(examples.dataset, examples.chosen, self._grain, counter)
        self._stopwatch.enter("compute")
        trace = self._model.trace(feed, self._parameters, counter)
        wanted = wanted_nodes(trace, read_out)
        return _GrainGraph(cg, trace, wanted, graph.sum_batch(graph.sum(trace.terms["loss"])))

    def _compute(self, built: _GrainGraph, backward: bool) -> Computed:
        self._stopwatch.enter("compute")
        cg, program = built.graph, Program()
        if backward:
            for parameter in self._parameters.values():
                parameter.zero_gradient()
            cg.backward(built.loss)
        else:
            cg.get_value(built.loss)
        terms = [cg.get_value(term).reshape(1, -1) for term in built.trace.terms.values()]
        sums = sums_by_grain(program, terms, 1, 1)
        program.run()
        values = [cg.get_value(x).reshape(-1, *predicted_shape(x.dim)) for x in built.wanted]
        return Computed(sums, values, built.trace.moves, [])

    def _take_kept(self, examples: Selection) -> _GrainGraph | None:
        key = _key(examples)
        return next((kept.pop(key) for kept in self._kept if key in kept), None)

    def _reads(self) -> int:
        return sum(parameter._reads for parameter in self._parameters.values())
