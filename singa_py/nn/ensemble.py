"""Several copies of a list of layers, trained side by side and averaged as one model."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Final

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.ops.nn.custom_gradients import scale_gradient
from singa_py.nn.layer import Layer
from singa_py.nn.layer_list import LayerList, LayerMisfit
from singa_py.nn.losses import Loss, Net, Terms
from singa_py.nn.scope import LayerTrace, Scope
from singa_py.tensor import Table

FOLD: Final = " fold"
"""The column that has each training example's fold, from 1, and 0 for any other example.

No name of a table's column begins with a space."""


def member_name(number: int) -> str:
    """Begins the names of a member's tensors, as in a PyTorch `ModuleList` named members."""
    return f"members.{number}"


def within_member(name: str) -> tuple[str, str]:
    """A layer's or a tensor's name as its member's prefix, if it has one, and the rest."""
    found = re.match(r"members\.[0-9]+\.", name)
    return (found[0], name[found.end() :]) if found else ("", name)


class Ensemble(LayerList):
    """Each member learns from its own loss, and the output is the mean of their scores.

    With `folds`, the members take turns at leaving a fold out. A training example is then scored,
    in evaluation, only by the members that have not learned from it.
    """

    def __init__(
        self,
        stated: Sequence[Layer],
        loss: Loss,
        columns: Collection[str],
        embeddings: Mapping[str, Layer],
        members: int,
        folds: int | None,
    ) -> None:
        super().__init__(stated, loss, columns, embeddings)
        self._members, self._folds = members, folds
        if not loss.reads or any(source in self.layers for source in loss.reads):
            problem = "with model.members, the loss must compare the output with a column"
            raise LayerMisfit(self._last, problem)
        for position, layer in enumerate(stated):
            if any(settings.name for settings in (layer.tensors or {}).values()):
                problem = "a tensor with a `name` would be shared by all of model.members"
                raise LayerMisfit(position, problem)

    def output(self, batch: Table, scope: Scope) -> Expression:
        return _total([output for output, _ in self._each(scope)]) / self._members

    def __call__(self, batch: Table, scope: Scope) -> Terms:
        each = self._each(scope)
        outputs = [output for output, _ in each]
        fold = scope.input(FOLD) if self._folds else None
        terms = self._trained(scope, each, fold) if scope.training else None
        mean = _total(outputs) / self._members
        if terms is None:
            scored = mean if fold is None else self._out_of_fold(outputs, fold)
            terms = self._terms(scored, scope, each[0][1])
        return terms | {"output": mean}

    def _each(self, scope: Scope) -> list[tuple[Expression, Net]]:
        each, call = [], scope._call
        for number in range(self._members):
            first = len(graph.current_graph()._nodes)
            each.append(self._forward(scope.child(member_name(number))))
            if number and call.may_declare:  # tables of layers show only the first in detail
                nodes = range(first, len(graph.current_graph()._nodes))
                call.visits.append(
                    LayerTrace(member_name(number), "member", nodes, each[-1][0].dim, [])
                )
        return each

    def _left_out_by(self, number: int) -> int:
        return 1 + number % (self._folds or 1)

    def _trained(
        self, scope: Scope, each: list[tuple[Expression, Net]], fold: Expression | None
    ) -> Terms:
        """The members' terms, added up. So is the weight, and the loss shown is thus their mean."""
        by_member = []
        for number, (output, net) in enumerate(each):
            # This undoes the mean, so that a member's gradient is what it would be alone.
            terms = self._terms(scale_gradient(output, self._members), scope, net)
            if fold is not None:
                learns = graph.not_equal(fold, self._left_out_by(number))
                terms = {name: term * learns for name, term in terms.items()}
            by_member.append(terms)
        return {name: _total([terms[name] for terms in by_member]) for name in by_member[0]}

    def _out_of_fold(self, outputs: list[Expression], fold: Expression) -> Expression:
        """For an example in no fold, this has the bits of the plain mean."""
        is_new = graph.equal(fold, 0)
        votes = [is_new + graph.equal(fold, self._left_out_by(n)) for n in range(self._members)]
        return _total([x * vote for x, vote in zip(outputs, votes, strict=True)]) / _total(votes)


def _total(terms: list[Expression]) -> Expression:
    return functools.reduce(graph.add, terms)
