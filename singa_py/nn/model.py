"""A model is a function of (batch, scope) that adds one grain's losses to the current graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singa_py import graph
from singa_py.graph import Expression, Parameter, algorithms
from singa_py.graph.computation import separate_graph
from singa_py.graph.op import Dim, Shape
from singa_py.graph.ops.nn.batch_norm import keeps_grains_apart
from singa_py.graph.plan.capture import parameter_views, takes_many_grains
from singa_py.graph.plan.costs import floats_for_each_grain, rows_of_products
from singa_py.kernels.runtime import ceil_div
from singa_py.nn.declarations import Declarations
from singa_py.nn.metrics import MetricLayout
from singa_py.nn.scope import Inputs, ModelCall, Move, Scope
from singa_py.random import Stream
from singa_py.run.legacy import Legacy
from singa_py.tensor import Table

Term = Expression | Sequence[Expression]
Function = Callable[[Table, Scope], Term | Mapping[str, Term]]
# A pass takes as many grains as these allow: more rows use each weight better, until the values
# no longer fit in the caches. Weights that do not fit either are fetched again for each pass, so
# then the values may grow with the weights, until the products have _ENOUGH_ROWS.
_MOST_ROWS, _ENOUGH_ROWS = 512, 1024
_MOST_FLOATS = 2**24
_FLOATS_PER_WEIGHT = 3


class Trace(NamedTuple):
    terms: dict[str, Expression]
    """The loss, then its weight and the metrics. Each counts as the sum of its elements."""
    moves: list[Move]
    output: Expression | None
    """What the model predicts for each example, if it returns an "output"."""


class _Unreadable(Table):
    def __getitem__(self, key: Any) -> Any:
        raise RuntimeError(
            "a static model is called once: read columns by scope.input or scope.ids"
        )


def _over_tokens(term: Expression) -> Expression:
    """A ragged term as its sum in each example."""
    return graph.sum(term) if term.dim.lengths else term


def _as_one(name: str, term: Term) -> Expression:
    if isinstance(term, Expression):
        return term
    if (
        not isinstance(term, Sequence)
        or not term
        or not all(isinstance(x, Expression) for x in term)
    ):
        raise TypeError(
            f"a model returns {name!r} as an Expression or a list of them, not {term!r}"
        )
    term = [*map(_over_tokens, term)]
    dims = [x.dim for x in term]
    if dims[0].batch == 1 and dims.count(dims[0]) == len(dims):
        return graph.as_batch(term)
    if all(len(dim.shape) == 1 and dim.batch == dims[0].batch for dim in dims):
        return graph.concat(term)
    return functools.reduce(graph.add, [graph.sum_batch(graph.sum(x)) for x in term])


def predicted_shape(output: Dim) -> Shape:
    """The shape of one example's prediction, or of one token's if the output is ragged."""
    return output.shape[1:] or (1,) if output.lengths else output.shape


class Model:
    """Calls the function on `sample` to learn its tensors, and again as in evaluation.

    A static function builds the same graph for any examples, so it is captured into a plan.
    """

    def __init__(
        self,
        function: Function,
        is_static: bool,
        seed: int,
        facts: Mapping[str, Any],
        sample: Inputs,
        legacy: Sequence[Legacy] = (),
        fast_algorithms: bool = False,
    ) -> None:
        self._fast_algorithms = fast_algorithms
        self._function, self.is_static = function, is_static
        self._stream, self._facts = Stream(seed), facts
        self._first_use_freezes = "first_use_freezes" in legacy
        self.declarations = Declarations()
        self.steps_taken = np.zeros(1, np.int64)
        """What `scope.step` reads in evaluation."""
        counter = np.zeros(2, np.int64)
        self.stand_ins: dict[str, Parameter] = {}
        """Parameters to trace with when no weights are at hand: zeros that take no memory."""
        call = ModelCall(sample, self.declarations, self.stand_ins, facts, counter, is_static, True)
        with separate_graph() as self.sample_graph:
            terms, output = self._terms(call)
            call.freeze()
            self.frozen_first = sorted(call.frozen_first)
            self.output_shape = None if output is None else predicted_shape(output.dim)
            self.output_lengths = None if output is None else output.dim.lengths
            self.sample_output = None if output is None else output._number
            self.output_dim = terms["loss"].dim
            terms = {name: _over_tokens(term) for name, term in terms.items()}
            self.visits, self.sample_rows = call.visits, sample.rows
            moved = [move.value._number for move in call.moves]
            many = is_static and takes_many_grains([*terms.values()], sample.rows)
            many &= all(keeps_grains_apart(self.sample_graph._nodes, x) for x in moved)
            self.has_moves = bool(moved)
        self.metric_layout = MetricLayout(list(terms), self.declarations)
        with separate_graph():
            evaluated = [*self.trace(sample, self.stand_ins, None).terms.values()]
            self.takes_many_grains = many and takes_many_grains(evaluated, sample.rows)
        nodes = self.sample_graph._nodes
        self.sample_lengths = {node.dim.lengths for node in nodes if node.dim.lengths}
        """Those of the sequences on which `floats_per_example` is counted."""
        views = parameter_views(nodes)
        values = [node for number, node in enumerate(nodes) if number not in views]
        dims = [node.dim for node in values if node.inputs or node.dim.batch > 1]
        self.floats_per_example = max(1, sum(dim.floats for dim in dims) // sample.rows)
        self._floats_for_each_grain = floats_for_each_grain(nodes)
        self._rows_per_example = max(1, rows_of_products(nodes) // sample.rows)

    def grains_per_pass(self, grain: int) -> int:
        if not self.takes_many_grains:
            return 1
        floats, weights = grain * self.floats_per_example, self.declarations.size("dense", "frozen")
        for_weights = min(
            _FLOATS_PER_WEIGHT * weights // (floats + self._floats_for_each_grain),
            ceil_div(_ENOUGH_ROWS, grain * self._rows_per_example),
        )
        return max(1, for_weights, min(_MOST_ROWS // grain, _MOST_FLOATS // floats))

    def trace(
        self,
        inputs: Inputs,
        parameters: dict[str, Parameter],
        counter: np.ndarray | None,
        grain: int | None = None,
    ) -> Trace:
        """Add the model to the current graph. `counter` is None in evaluation; see `ModelCall`."""
        call = ModelCall(
            inputs, self.declarations, parameters, self._facts, counter, self.is_static, False
        )
        call.grain, call.steps_taken = grain, self.steps_taken
        terms, output = self._terms(call)
        if terms.keys() != set(self.metric_layout.names):
            raise ValueError(
                f"the model returned {list(terms)}, and before {self.metric_layout.names}. "
                "Return the same keys in training and evaluation, for any examples"
            )
        summed = {name: _over_tokens(terms[name]) for name in self.metric_layout.names}
        return Trace(summed, call.moves, output)

    def _terms(self, call: ModelCall) -> tuple[dict[str, Expression], Expression | None]:
        call.first_use_freezes = self._first_use_freezes
        batch = _Unreadable() if self.is_static else call.inputs.table()
        with algorithms.fast_algorithms(self._fast_algorithms):
            returned = self._function(batch, Scope(call, self._stream.split("layers")))
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in named:
            raise ValueError(f"the model returned {list(named)}, with no 'loss'")
        if taken := [name for name in named if not isinstance(name, str)]:
            raise ValueError(f"a metric cannot be named {taken[0]!r}. Give it another name")
        terms = {name: _as_one(name, named[name]) for name in dict.fromkeys(["loss", *named])}
        if "weight" not in terms:
            terms["weight"] = call.data_node(np.ones((call.inputs.rows, 1), np.float32))
        output = terms.pop("output", None)
        if output is not None and output.dim.batch != call.inputs.rows:
            raise ValueError(f"'output' is {output.dim}, not a value of one shape for each example")
        if output is not None and output.dim.lengths and len(output.dim.shape) == 1:
            output = output[:, None]  # so that its last axis is not time
        return terms, output
