"""The weights that a process computes with, as parameters of the graph."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from singa_py.graph import Parameter
from singa_py.graph.partial_table import PartialTable
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.nn.declarations import Declarations
from singa_py.step.gradient import Parameters


class Weights:
    """Flat buffers, and each of the model's tensors as a view of one of them.

    Without `whole_tables`, a sparse table has only the rows that `hold` was last given.
    """

    def __init__(
        self,
        declared: Declarations,
        whole_tables: bool = True,
        memory: Parameters[np.ndarray] | None = None,
        frozen: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`memory` is where the weights lie, if that is shared with other processes.

        The `frozen` tensors are used where they lie. Without them, `load` sets those too.
        """
        sparse = declared.of_kind("sparse")
        self.memory = memory or Parameters(
            aligned((declared.size("dense"),)),
            aligned((declared.size("running"),)),
            [aligned((x.shape[0], x.columns)) for x in sparse.values() if whole_tables],
        )
        self.dense, self.running, self.tables = self.memory
        self._whole = declared.views(self.dense, "dense") | declared.views(self.running, "running")
        if frozen is None:
            self._whole |= declared.views(np.zeros(declared.size("frozen"), np.float32), "frozen")
        for name, table in zip(sparse, self.tables, strict=whole_tables):
            self._whole[name] = table.reshape(sparse[name].shape)
        self._held = {
            name: PartialTable(table.shape, number, len(sparse))
            for number, (name, table) in enumerate(sparse.items())
            if not whole_tables
        }
        arrays = {**(frozen or {}), **self._whole}
        self.parameters: dict[str, Parameter] = {
            name: self._held.get(name) or tensor.over(arrays[name])
            for name, tensor in declared.items()
        }
        if self._held:
            # The model may be asked which rows it needs before any weights have arrived.
            self.dense[:], self.running[:] = 0, 0

    def load(self, value_of: Callable[[str], np.ndarray]) -> None:
        """Set every tensor that is held whole, by its name."""
        for name in self._whole:
            self.parameters[name].value = value_of(name)

    def hold(self, tables: Sequence[Rows]) -> None:
        """Set the rows that look-ups read. Their values may be changed in place between passes."""
        for table, rows in zip(self._held.values(), tables, strict=True):
            table.hold(rows)

    @property
    def held(self) -> list[Rows]:
        return [table.rows for table in self._held.values()]
