"""The values of one of a model's layers, for `predict --layer`."""

import difflib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from singa_py.data.feed import Dataset
from singa_py.errors import JobError
from singa_py.graph import Expression
from singa_py.graph.lengths import Lengths
from singa_py.nn.ensemble import member_name, within_member
from singa_py.nn.model import Term
from singa_py.nn.scope import Scope, numbered
from singa_py.step.executor import Executor
from singa_py.step.passes import ReadOut
from singa_py.tensor import Table
from singa_py.use.trained import Trained


class LayerReader:
    """A model function that calls the run's own, and in evaluation makes a layer its output."""

    def __init__(self, trained: Trained, layer: str | int | None) -> None:
        """With no `layer`, it only learns the `names`."""
        self._trained, self._layer = trained, layer
        self.names: list[str] = []
        self._wanted: list[Expression] = []
        """The layer's node in the latest graph, or that of each member of an ensemble."""
        self._stacks = False
        self._lengths: dict[int, Lengths | None] = {}
        """By the number of examples in a pass, as each such number has a graph of its own."""

    def __call__(self, batch: Table, scope: Scope) -> Term | Mapping[str, Term]:
        if scope.training:
            return self._trained.function(batch, scope)
        call = scope._call
        call.recorded = recorded = dict[str, list[Expression]]()
        returned = self._trained.function(batch, scope)
        # A value that is not one for each example, such as a tree's node, has no row to go in.
        values = {name: x for name, x in numbered(recorded) if x.dim.batch == call.inputs.rows}
        self.names = list(values)
        if self._layer is None:
            return returned
        self._wanted = [values[name] for name in self._resolved(str(self._layer))]
        self._lengths[call.inputs.rows] = self._wanted[0].dim.lengths
        terms = returned if isinstance(returned, Mapping) else {"loss": returned}
        return {**terms, "output": self._wanted[0]}

    def passes(
        self, dataset: Dataset
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """For each pass: its rows, their values, and their numbers of tokens if those differ."""
        executor = Executor(*self._trained.built_for(dataset, self), self._trained.grain)
        for rows, computed in executor.predict(dataset, ReadOut(lambda _: self._wanted, False)):
            values = np.stack(computed.values, 1) if self._stacks else computed.values[0].copy()
            lengths = self._lengths[len(rows)]
            yield rows, values, lengths.counts.copy() if lengths else None

    def _resolved(self, asked: str) -> list[str]:
        model = self._trained.job.model
        member, own = within_member(asked)
        self._stacks = bool(model.members) and not member
        members = [f"{member_name(i)}." for i in range(model.members or 0)]
        prefixes, stated = members if self._stacks else [member], model.layers or ()
        is_position = re.fullmatch(r"-?[0-9]{1,9}", own) and -len(stated) <= int(own) < len(stated)
        if is_position and prefixes[0] + own not in self.names:
            own = stated[int(own)].name or str(int(own) % len(stated))
        names = [prefix + own for prefix in prefixes]
        if names[0] not in self.names:
            raise JobError(self._unknown(asked))
        return names

    def _unknown(self, asked: str) -> str:
        folder = self._trained.folder
        if own := [name for name in self.names if name.startswith(f"{asked}#")]:
            return f"The layer {asked!r} gives several values. Name one of {', '.join(own)}."
        if not self.names:
            return (
                f"The model of {folder} has no named layer with a value for each example. In a "
                "model's own code, give a layer a name, or call scope.record(name, x)."
            )
        names = list(dict.fromkeys(within_member(name)[1] for name in self.names))
        names = names if self._trained.job.model.members else self.names
        near = "".join(
            f" (the nearest is {x!r})" for x in difflib.get_close_matches(asked, names, 1)
        )
        return f"{folder} has no layer {asked!r}{near}. Its layers are {', '.join(names)}."
