"""Computes nodes of the tree: the summed gradient and tally of some grains.

A tally is float64: the sums of the loss's terms, then the total weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.data.batches import Feed
from singa_py.graph import Expression
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.plan import capture, takes_many_grains
from singa_py.job import Training
from singa_py.kernels import elementwise
from singa_py.kernels.program import Arena, Program, aligned, ceil_div
from singa_py.kernels.sums import tally_grains
from singa_py.nn.weights import Weights
from singa_py.tree import Span, tree_sum
from singa_py.workers.stopwatch import Stopwatch

# A pass takes as many grains as these allow: more rows use each weight better, until the values
# no longer fit in the caches.
_MOST_ROWS = 256
_MOST_FLOATS = 2**23


class _Plan(NamedTuple):
    feed: Feed
    program: Program
    tallies: np.ndarray
    """A column for each grain."""


class Passes:
    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        self._training, self._weights, self._stopwatch = training, weights, stopwatch
        self._arena = Arena()
        self._address = np.zeros(2, np.int64)
        self._gradients: list[np.ndarray] = []
        self._feeds: dict[tuple[str, int], Feed] = {}
        self._plans: dict[tuple[str, int, int | None], _Plan] = {}
        with separate_graph():
            many = takes_many_grains(self._terms(Feed(training.data["train"], 2), learning=True), 2)
        rows = min(_MOST_ROWS, _MOST_FLOATS // training.network.floats_per_example)
        self._most_grains = max(1, rows // training.grain) if many else 1

    def train(self, step: int, node: Span, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """A node's gradient and tally. The gradient lasts until this or a lower slot is used."""
        batches = self._training.batches

        def choose(start: int, stop: int) -> np.ndarray:
            self._address[:] = step, start
            return batches.ids(step, start, stop)

        return self._gradient(slot), self._sum("train", batches.size(step), choose, node, slot)

    def evaluate(self, split: str, node: Span) -> np.ndarray:
        """The tally of a node over the split's grains, in file order."""
        return self._sum(split, len(self._training.data[split]), np.arange, node, None)

    def _sum(
        self,
        split: str,
        examples: int,
        choose: Callable[[int, int], np.ndarray],
        node: Span,
        slot: int | None,
    ) -> np.ndarray:
        if node.size > self._most_grains:
            left, right = node.halves()
            tally = self._sum(split, examples, choose, left, slot)
            tally += self._sum(split, examples, choose, right, None if slot is None else slot + 1)
            if slot is not None:
                program, total = Program(), self._gradient(slot)
                elementwise.add.into(program, total, total, self._gradient(slot + 1))
                program.run()
            return tally
        grain = self._training.grain
        start, stop = node.start * grain, min(examples, node.stop * grain)
        key = split, stop - start, slot
        if key not in self._plans:
            self._plans[key] = self._capture(*key)
        plan = self._plans[key]
        self._stopwatch.enter("input")
        plan.feed.load(choose(start, stop))
        self._stopwatch.enter("compute")
        plan.program.run()
        return np.array([tree_sum(grains) for grains in plan.tallies.tolist()])

    def _gradient(self, slot: int) -> np.ndarray:
        while len(self._gradients) <= slot:
            self._gradients.append(aligned(self._weights.trained.shape))
        return self._gradients[slot]

    def _terms(self, feed: Feed, learning: bool) -> list[Expression]:
        x, y = apply(Input(feed.x)), apply(Input(feed.y))
        address = self._address if learning else None
        output = self._training.network(x, self._weights.parameters, address)
        weight = apply(Input(np.ones((len(feed.x), 1), np.float32)))
        return [*self._training.loss.terms(output, y), weight]

    def _capture(self, split: str, rows: int, slot: int | None) -> _Plan:
        if (split, rows) not in self._feeds:
            self._feeds[split, rows] = Feed(self._training.data[split], rows)
        feed, program, grain = self._feeds[split, rows], Program(self._arena), self._training.grain
        views = {} if slot is None else self._weights.name(self._gradient(slot))
        gradients = {self._weights.parameters[name]: view for name, view in views.items()}
        with separate_graph():
            terms = capture(program, self._terms(feed, slot is not None), grain, gradients)
        tallies = np.empty((len(terms), ceil_div(rows, grain)))
        for tally, term in zip(tallies, terms, strict=True):
            tally_grains(program, tally, term, grain)
        return _Plan(feed, program, tallies)
