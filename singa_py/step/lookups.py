"""Which rows of the sparse tables a model looks up for some examples."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from singa_py.data.feed import Dataset, Feed
from singa_py.data.ragged import RaggedRows
from singa_py.graph import ComputationGraph, Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Learned
from singa_py.nn.model import Model

_SAMPLE = np.zeros(2, np.int64)


def distinct(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The ids in all the parts, sorted and each once. `np.unique` takes several times as long."""
    ids = np.concatenate([np.empty(0, np.int64), *parts], None, dtype=np.int64, casting="unsafe")
    ids.sort()
    is_first = np.ones(len(ids), bool)
    np.not_equal(ids[1:], ids[:-1], out=is_first[1:])
    return ids.compress(is_first)


def lookups_in(
    cg: ComputationGraph, model: Model, parameters: Mapping[str, Parameter]
) -> Iterator[tuple[int, np.ndarray]]:
    """For each node that reads a sparse table: the table's number, and the ids."""
    numbers = {parameters[name]: i for i, name in enumerate(model.declarations.of_kind("sparse"))}
    for op in cg._nodes.ops:
        if op.is_learned and isinstance(op, Learned) and op.parameter in numbers:
            yield numbers[op.parameter], op.rows_read()


class _WatchedFeed(Feed):
    """Notes which column each buffer of ids comes from."""

    def __init__(self, dataset: Dataset, counter: np.ndarray | None) -> None:
        super().__init__(dataset, _SAMPLE, 1, counter)
        self.id_buffers: list[tuple[str, np.ndarray]] = []

    def ids(self, column: str) -> Ids:
        ids = super().ids(column)
        self.id_buffers.append((column, ids.array))
        return ids


class IdSources(NamedTuple):
    """Where a static model's ids for one table come from."""

    columns: set[str]
    constants: list[np.ndarray]

    def ids(self, dataset: Dataset, chosen: np.ndarray) -> np.ndarray:
        picked = [
            x.tokens_of(chosen) if isinstance(x, RaggedRows) else np.asarray(x)[chosen]
            for x in map(dataset.columns.__getitem__, self.columns)
        ]
        return distinct([*self.constants, *picked])


def static_sources(model: Model, dataset: Dataset, is_training: bool) -> list[IdSources]:
    counter = np.zeros(2, np.int64) if is_training else None
    feed = _WatchedFeed(dataset, counter)
    tables = [IdSources(set(), []) for _ in model.declarations.of_kind("sparse")]
    with separate_graph() as cg:
        model.trace(feed, model.stand_ins, counter)
    for number, ids in lookups_in(cg, model, model.stand_ins):
        if columns := {name for name, x in feed.id_buffers if np.may_share_memory(x, ids)}:
            tables[number].columns.update(columns)
        else:
            tables[number].constants.append(ids)
    return tables
