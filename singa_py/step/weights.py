"""A model's tensors, laid end to end so that they can be cut into shards."""

from collections.abc import Mapping, Sequence

import numpy as np

from singa_py.graph import Parameter
from singa_py.graph.partial_table import PartialTable
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.nn.declarations import Kind
from singa_py.nn.model import Model

TRAINED: tuple[Kind, ...] = ("dense", "sparse")
Memory = tuple[np.ndarray, list[np.ndarray]]
"""For the dense parameters, and for each sparse table."""


class Weights:
    """Flat buffers, and each parameter as a view of one.

    Without `whole_tables`, a sparse table has only the rows that `hold` was last given.
    """

    def __init__(
        self, model: Model, whole_tables: bool = True, memory: Memory | None = None
    ) -> None:
        self._model, self.declarations = model, model.declarations
        size, sparse = self.declarations.size, self.declarations.of_kind("sparse")
        self.frozen, self.running = aligned((size("frozen"),)), aligned((size("running"),))
        self.dense, self.tables = memory or (
            aligned((size("dense"),)),
            [aligned((x.shape[0], x.columns)) for x in sparse.values() if whole_tables],
        )
        views = self.declarations.views
        self._whole = views(self.dense, "dense") | views(self.frozen, "frozen")
        self._whole |= views(self.running, "running")
        for name, table in zip(sparse, self.tables, strict=whole_tables):
            self._whole[name] = table.reshape(sparse[name].shape)
        self._held = {
            name: PartialTable(found.shape, number, len(sparse))
            for number, (name, found) in enumerate(sparse.items())
            if not whole_tables
        }
        self.parameters: dict[str, Parameter] = {
            name: self._held.get(name) or found.over(self._whole[name])
            for name, found in self.declarations.items()
        }
        if self._held:
            # A model may be asked for its rows before any value has come. It has seen zeros.
            self.dense[:], self.frozen[:], self.running[:] = 0, 0, 0

    def load(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Take the given tensors, and draw initial values for the other whole ones."""
        for name in self._whole:
            value = tensors[name] if name in tensors else self._model.initial_value(name)
            self.parameters[name].value = value

    def hold(self, tables: Sequence[Rows]) -> None:
        """Set the rows that look-ups read. Their values may be changed in place between passes."""
        for table, rows in zip(self._held.values(), tables, strict=True):
            table.hold(rows)

    @property
    def held(self) -> list[Rows]:
        return [table.rows for table in self._held.values()]
