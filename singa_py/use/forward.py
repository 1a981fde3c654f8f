"""Runs a trained model over a data set, a bounded number of rows at a time.

Grains are taken as evaluation in training takes them, so the bits are the same.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from singa_py import graph
from singa_py.data.feed import Dataset, Feed
from singa_py.graph import Expression
from singa_py.graph.computation import separate_graph
from singa_py.graph.plan import capture
from singa_py.kernels.program import Arena, Program
from singa_py.nn.model import Model
from singa_py.nn.tally import sums_by_grain
from singa_py.nn.weights import Weights


class Batch(NamedTuple):
    """Its arrays last until the next batch is computed."""

    rows: np.ndarray
    outputs: list[np.ndarray]
    sums: np.ndarray
    """For each of the model's terms, if they were asked for, its sum in each grain."""


class _Plan(NamedTuple):
    feed: Feed
    program: Program
    outputs: list[np.ndarray]
    sums: np.ndarray


class Forward:
    """`read_out` gives the nodes that are wanted of the model's output, if it has one."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        dataset: Dataset,
        grain: int,
        read_out: Callable[[Expression], list[Expression]],
        with_terms: bool,
    ) -> None:
        self._model, self._weights, self._dataset = model, weights, dataset
        self._grain, self._read_out, self._with_terms = grain, read_out, with_terms
        self._plans: dict[int, _Plan] = {}
        self._arena = Arena()

    def __iter__(self) -> Iterator[Batch]:
        model, count = self._model, len(self._dataset)
        size = self._grain * model.grains_per_pass(self._grain)
        for start in range(0, count, size):
            rows = np.arange(start, min(count, start + size))
            yield self._by_plan(rows) if model.is_static else self._eagerly(rows)

    def _trace(self, feed: Feed) -> tuple[list[Expression], list[Expression]]:
        trace = self._model.trace(feed, self._weights.parameters, None)
        outputs = [] if trace.output is None else self._read_out(trace.output)
        return [*trace.terms.values()], outputs

    def _by_plan(self, rows: np.ndarray) -> Batch:
        if len(rows) not in self._plans:
            self._plans[len(rows)] = self._capture(rows)
        plan = self._plans[len(rows)]
        plan.feed.load(rows)
        plan.program.run()
        return Batch(rows, plan.outputs, plan.sums)

    def _capture(self, rows: np.ndarray) -> _Plan:
        feed, program = Feed(self._dataset, rows, self._grain), Program(self._arena)
        grain = self._grain if len(rows) > self._grain else None
        with separate_graph():
            terms, outputs = self._trace(feed)
            terms = terms if self._with_terms else []
            values = capture(program, [*terms, *outputs], grain, {})
        sums = sums_by_grain(program, values[: len(terms)], len(rows), self._grain)
        return _Plan(feed, program, values[len(terms) :], sums)

    def _eagerly(self, rows: np.ndarray) -> Batch:
        with separate_graph() as cg:
            terms, nodes = self._trace(Feed(self._dataset, rows, self._grain))
            # Nothing comes after the total, so one evaluation batches the whole graph.
            cg.get_value(graph.sum_batch(graph.sum(terms[0])))
            values = [cg.get_value(term).reshape(1, -1) for term in terms]
            outputs = [cg.get_value(node).reshape(len(rows), *node.dim.shape) for node in nodes]
        program = Program()
        sums = sums_by_grain(program, values, 1, 1)
        program.run()
        return Batch(rows, outputs, sums)
