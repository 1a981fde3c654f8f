"""One pass of a model over some grains: by a captured plan, or by a new graph for each grain.

Only `Executor` uses these. The eager pass defines what a step means, and a plan gives its bits.
"""

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from singa_py import graph
from singa_py.data.feed import Dataset, Feed
from singa_py.graph import ComputationGraph, Expression, Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.lengths import Lengths
from singa_py.graph.partial_table import RowsMissing
from singa_py.graph.plan.capture import RowGradient, capture, nodes_for
from singa_py.graph.plan.recomputation import segments
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.arena import Arena, Placement
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import Program
from singa_py.nn.metrics import sums_by_grain
from singa_py.nn.model import Model, Trace, predicted_shape
from singa_py.nn.scope import Move
from singa_py.step.lookups import IdSources, distinct, lookups_in, static_sources
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights

_MOST_KEPT_GRAPHS = 64

Hook = tuple[slice, Callable[[], None]]
"""A range of the dense gradient, and what to call once backward has finished it."""


class Selection(NamedTuple):
    """Some consecutive grains of examples."""

    dataset: Dataset
    rows: np.ndarray | range
    counter: tuple[int, int] | None = None
    """For random draws: the step, and the first example's place in its batch. None to evaluate."""
    split: str = "train"

    def cut(self, start: int, stop: int) -> "Selection":
        counter = self.counter and (self.counter[0], self.counter[1] + start)
        return self._replace(rows=self.rows[start:stop], counter=counter)

    @property
    def chosen(self) -> np.ndarray:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


class Destination(NamedTuple):
    """Where a pass puts its dense gradient."""

    buffer: np.ndarray
    adds: bool = False
    """Whether each tensor's gradient is added to the buffer, which holds its left sibling's."""


class ReadOut(NamedTuple):
    """What to compute when predicting."""

    nodes: Callable[[Expression], list[Expression]]
    """Gives the wanted nodes from the model's output."""
    with_terms: bool
    """Whether the loss and the metrics are wanted too."""


class Computed(NamedTuple):
    """The result of a pass. Its arrays may be overwritten by the next pass."""

    sums: np.ndarray
    """(terms, grains): the sum of each of the model's terms in each grain."""
    values: list[np.ndarray]
    """Each (batch, *shape): the statistics of `moves`, or the nodes of a `ReadOut`.
    A ragged node has a row for each token instead."""
    moves: list[Move]
    tables: list[Rows]
    """In training, the gradient of each sparse table."""


def _wanted(trace: Trace, read_out: ReadOut | None) -> list[Expression]:
    """The nodes whose values a pass returns."""
    if read_out is None:
        return [move.value for move in trace.moves]
    return [] if trace.output is None else read_out.nodes(trace.output)


def _tokens_in(array: np.ndarray, lengths: Lengths) -> np.ndarray:
    return array[: lengths.tokens, 0] if array.ndim > 2 else array[: lengths.tokens]


class TracedPass:
    """The model's graph on a fixed number of rows, and the feed that refills its inputs."""

    def __init__(
        self,
        model: Model,
        parameters: dict[str, Parameter],
        grain: int,
        examples: Selection,
        read_out: ReadOut | None = None,
    ) -> None:
        self.declared, self.parameters, self.grain = model.declarations, parameters, grain
        self.counter = None if examples.counter is None else np.array(examples.counter, np.int64)
        self.feed = Feed(examples.dataset, examples.chosen, grain, self.counter, for_plan=True)
        with separate_graph():
            trace = model.trace(self.feed, parameters, self.counter)
            self.terms = [*trace.terms.values()] if read_out is None or read_out.with_terms else []
            self.outputs, self.moves = [*self.terms, *_wanted(trace, read_out)], trace.moves
        self._placements: dict[tuple[bool | None, int], Placement] = {}

    @functools.cached_property
    def segments(self) -> list[range]:
        """The ranges of nodes that a plan can recompute, in the order of forward."""
        return segments(nodes_for(self.terms[:1]))

    def placement(self, arena: Arena, into: Destination | None, recomputed: int) -> Placement:
        """Where the buffers of such a plan are to lie, as a dry run shows."""
        key = None if into is None else into.adds, recomputed
        if key not in self._placements:
            dry_run = arena.dry_run()
            _plan = Plan(self, dry_run, into, recomputed)  # what it refers to must not be shared
            self._placements[key] = dry_run.placement()
        return self._placements[key]

    def plan(self, arena: Arena, into: Destination | None, recomputed: int = 0) -> "Plan":
        return Plan(self, arena.program(self.placement(arena, into, recomputed)), into, recomputed)


class Plan:
    """A traced pass as one program, which recomputes its first `recomputed` segments."""

    def __init__(
        self, traced: TracedPass, program: Program, into: Destination | None, recomputed: int
    ) -> None:
        declared, parameters, grain = traced.declared, traced.parameters, traced.grain
        self.program, self.feed, self.counter = program, traced.feed, traced.counter
        rows, terms = traced.feed.rows, len(traced.terms)
        gradients: dict[str, np.ndarray | RowGradient] = {}
        if into is not None:
            gradients |= declared.views(into.buffer, "dense")
            for name, table in declared.of_kind("sparse").items():
                gradients[name] = RowGradient(table.columns)
        self._tables = [out for out in gradients.values() if isinstance(out, RowGradient)]
        finished_at: dict[Parameter, int] = {}
        values = capture(
            program,
            traced.outputs,
            grain if rows > grain else None,
            {parameters[name]: out for name, out in gradients.items()},
            lambda parameter: finished_at.update({parameter: program.position}),
            adds=into is not None and into.adds,
            recomputed=traced.segments[:recomputed] if gradients and recomputed else (),
        )
        self.sums = sums_by_grain(program, values[:terms], rows, grain)
        self._values, self._moves = values[terms:], traced.moves
        self._lengths = [x._group.dim.lengths for x in traced.outputs[terms:]]
        spans = declared.spans("dense") if gradients else {}
        self._finished_at = [(span, finished_at[parameters[name]]) for name, span in spans.items()]

    def run(self, hooks: Sequence[Hook]) -> Computed:
        self.program.run([(self._position_after(bucket), call) for bucket, call in hooks])
        tables = [table.total() for table in self._tables]
        values = self._values
        if any(self._lengths):
            pairs = zip(values, self._lengths, strict=True)
            values = [_tokens_in(x, lengths) if lengths else x for x, lengths in pairs]
        return Computed(self.sums, values, self._moves, tables)

    def _position_after(self, bucket: slice) -> int:
        """The place in the program from which this range of the gradient is final."""
        positions = (
            position
            for tensor, position in self._finished_at
            if tensor.start < bucket.stop and bucket.start < tensor.stop
        )
        return max(positions, default=self.program.position)


class PlannedPasses:
    """Keeps a graph for each data set and number of rows, and a plan of it for each destination."""

    def __init__(
        self, model: Model, weights: Weights, grain: int, stopwatch: Stopwatch, recomputed: int = 0
    ) -> None:
        self._model, self._weights, self._grain = model, weights, grain
        self._stopwatch, self._arena, self._recomputed = stopwatch, devices.arena(), recomputed
        self._traced: dict[tuple[Dataset, int, bool, ReadOut | None], TracedPass] = {}
        self._plans: dict[tuple[TracedPass, tuple[int, bool] | None], Plan] = {}
        self._sources: dict[bool, list[IdSources]] = {}

    def rows_needed(self, examples: Selection) -> list[np.ndarray]:
        dataset, is_training = examples.dataset, examples.counter is not None
        if is_training not in self._sources:
            self._sources[is_training] = static_sources(self._model, dataset, is_training)
        return [table.ids(dataset, examples.chosen) for table in self._sources[is_training]]

    def plan(
        self, examples: Selection, into: Destination | None, read_out: ReadOut | None = None
    ) -> Plan:
        kind = examples.dataset, len(examples.rows), examples.counter is None, read_out
        if (traced := self._traced.get(kind)) is None:
            traced = self._traced[kind] = TracedPass(
                self._model, self._weights.parameters, self._grain, examples, read_out
            )
        key = traced, None if into is None else (address(into.buffer), into.adds)
        if key not in self._plans:
            if self._arena.is_too_small_for(traced.placement(self._arena, into, self._recomputed)):
                self._plans.clear()  # they would keep the old memory beside the new
            self._plans[key] = traced.plan(self._arena, into, self._recomputed)
        return self._plans[key]

    def run(
        self,
        examples: Selection,
        into: Destination | None,
        hooks: Sequence[Hook],
        read_out: ReadOut | None,
    ) -> Computed:
        plan = self.plan(examples, into, read_out)
        if plan.counter is not None and examples.counter is not None:
            plan.counter[:] = examples.counter
        plan.feed.load(examples.chosen)
        self._stopwatch.enter("compute")
        return plan.run(hooks)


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
    return examples.dataset, examples.counter, examples.chosen.tobytes()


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
        wanted = _wanted(trace, read_out)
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
