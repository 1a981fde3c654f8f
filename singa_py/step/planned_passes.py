"""Passes of a static model, whose graph is traced once and captured as a plan."""

import functools
from collections.abc import Sequence

import numpy as np

from singa_py.data.feed import Dataset, Feed
from singa_py.graph import Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.lengths import Lengths
from singa_py.graph.plan.capture import RowGradient, capture, nodes_for
from singa_py.graph.plan.recomputation import segments
from singa_py.kernels.runtime import devices, threads
from singa_py.kernels.runtime.arena import Arena, Placement
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import Program
from singa_py.nn.metrics import sums_by_grain
from singa_py.nn.model import Model
from singa_py.step.lookups import IdSources, static_sources
from singa_py.step.passes import Computed, Destination, Hook, ReadOut, Selection, wanted_nodes
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights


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
            trace = model.trace(self.feed, parameters, self.counter, grain)
            self.terms = [*trace.terms.values()] if read_out is None or read_out.with_terms else []
            self.outputs, self.moves = [*self.terms, *wanted_nodes(trace, read_out)], trace.moves
        self._placements: dict[tuple[bool | None, int, int], Placement] = {}

    @functools.cached_property
    def segments(self) -> list[range]:
        """The ranges of nodes that a plan can recompute, in the order of forward."""
        return segments(nodes_for(self.terms[:1]))

    def placement(self, arena: Arena, into: Destination | None, recomputed: int) -> Placement:
        """Where the buffers of such a plan are to lie, as a dry run shows."""
        with threads.pool_lock:
            key = None if into is None else into.adds, recomputed, threads.pool.threads
            if key not in self._placements:
                dry_run = arena.dry_run()
                _plan = Plan(self, dry_run, into, recomputed)  # what it refers to is not shared
                self._placements[key] = dry_run.placement()
            return self._placements[key]

    def plan(self, arena: Arena, into: Destination | None, recomputed: int = 0) -> "Plan":
        with threads.pool_lock:
            program = arena.program(self.placement(arena, into, recomputed))
            return Plan(self, program, into, recomputed)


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
        self.tables = [out for out in gradients.values() if isinstance(out, RowGradient)]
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
        tables = [table.total() for table in self.tables]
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
