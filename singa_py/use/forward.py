"""Runs a trained model over a data set, a bounded number of rows at a time.

Grains are taken as evaluation in training takes them, so the bits are the same.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from singa_py.data.feed import Dataset, Feed
from singa_py.graph import Expression
from singa_py.graph.computation import separate_graph
from singa_py.kernels.runtime.program import Arena
from singa_py.nn.model import Model
from singa_py.nn.passes import Computed, EagerPass, PlannedPass
from singa_py.step.weights import Weights


class Batch(NamedTuple):
    """Its arrays last until the next batch is computed."""

    rows: np.ndarray
    outputs: list[np.ndarray]
    sums: np.ndarray
    """For each of the model's terms, if they were asked for, its sum in each grain."""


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
        self._plans: dict[int, tuple[Feed, PlannedPass]] = {}
        self._arena = Arena()

    def __iter__(self) -> Iterator[Batch]:
        model, count = self._model, len(self._dataset)
        size = self._grain * model.grains_per_pass(self._grain)
        for start in range(0, count, size):
            rows = np.arange(start, min(count, start + size))
            sums, outputs = self._by_plan(rows) if model.is_static else self._eagerly(rows)
            yield Batch(rows, outputs, sums)

    def _trace(self, feed: Feed) -> tuple[list[Expression], list[Expression]]:
        trace = self._model.trace(feed, self._weights.parameters, None)
        outputs = [] if trace.output is None else self._read_out(trace.output)
        return [*trace.terms.values()], outputs

    def _by_plan(self, rows: np.ndarray) -> Computed:
        if len(rows) not in self._plans:
            feed = Feed(self._dataset, rows, self._grain)
            with separate_graph():
                terms, outputs = self._trace(feed)
                terms = terms if self._with_terms else []
                plan = PlannedPass(terms, outputs, len(rows), self._grain, self._arena, {})
            self._plans[len(rows)] = feed, plan
        feed, plan = self._plans[len(rows)]
        feed.load(rows)
        plan.program.run()
        return plan.computed

    def _eagerly(self, rows: np.ndarray) -> Computed:
        with separate_graph():
            traced = self._trace(Feed(self._dataset, rows, self._grain))
            return EagerPass(*traced).run(backward=False)
