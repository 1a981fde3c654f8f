"""The two ways to compute what a model has traced. Training and prediction both use them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from singa_py import graph
from singa_py.graph import Expression, Parameter
from singa_py.graph.plan.capture import RowGradient, capture
from singa_py.kernels.runtime.program import Arena, Program
from singa_py.nn.metrics import sums_by_grain


class Computed(NamedTuple):
    sums: np.ndarray
    """(terms, grains): each term's sum in each grain."""
    values: list[np.ndarray]
    """Of the other nodes that were asked for, each as (batch, *shape)."""


class PlannedPass:
    """The current graph, over `rows` examples, as a program that fills `computed` at each run."""

    def __init__(
        self,
        terms: Sequence[Expression],
        others: Sequence[Expression],
        rows: int,
        grain: int,
        arena: Arena,
        gradients: Mapping[Parameter, np.ndarray | RowGradient],
    ) -> None:
        self.program = program = arena.program()
        self.finals: dict[Parameter, int] = {}
        """The position in the program from which each gradient is final."""
        values = capture(
            program,
            [*terms, *others],
            grain if rows > grain else None,
            gradients,
            lambda parameter: self.finals.update({parameter: program.position}),
        )
        sums = sums_by_grain(program, values[: len(terms)], rows, grain)
        self.computed = Computed(sums, values[len(terms) :])


class EagerPass:
    """The current graph, which is one grain's. The first of `terms` is the loss."""

    def __init__(self, terms: Sequence[Expression], others: Sequence[Expression]) -> None:
        self._graph, self._terms, self._others = graph.current_graph(), terms, others
        # Nothing comes after the total, so one evaluation batches the whole graph.
        self._total = graph.sum_batch(graph.sum(terms[0]))

    def run(self, backward: bool) -> Computed:
        cg, program = self._graph, Program()
        (cg.backward if backward else cg.get_value)(self._total)
        terms = [cg.get_value(term).reshape(1, -1) for term in self._terms]
        sums = sums_by_grain(program, terms, 1, 1)
        program.run()
        values = [cg.get_value(x).reshape(x.dim.batch, *x.dim.shape) for x in self._others]
        return Computed(sums, values)
