"""How examples get into a model's buffers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from singa_py.data.examples import Column, pick
from singa_py.data.normalize import Scaling
from singa_py.graph.ids import Ids
from singa_py.kernels.program import Program, aligned
from singa_py.kernels.rows import gather_scaled
from singa_py.tensor import SelectTensor, Table, Tensor, TensorContainer


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split, as stored. Column x is scaled as it is used, unless it holds ids."""

    columns: dict[str, Column]
    scaling: Scaling | None
    extremes: dict[str, tuple[int, ...]]
    """Of each column of whole numbers, over all splits."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


class Feed:
    """Some examples of a data set. Each buffer that it has handed out follows `load`."""

    def __init__(self, dataset: Dataset, chosen: np.ndarray, grain: int) -> None:
        self.rows = len(chosen)
        self._dataset, self._chosen, self._grain = dataset, np.array(chosen, np.int64), grain
        self._refills: list[Callable[[], object]] = []

    def load(self, chosen: np.ndarray) -> None:
        self._chosen[:] = chosen
        for refill in self._refills:
            refill()

    def floats(self, column: str | SelectTensor) -> np.ndarray:
        """(rows, *shape), where one number an example has shape (1,)."""
        if isinstance(column, SelectTensor):
            buffer = self._selected(column)
        elif column == "x" and self._dataset.scaling is not None:
            buffer = self._scaled(self._array(column), self._dataset.scaling)
        else:
            buffer = self._copied(self._array(column), np.float32)
        return buffer if buffer.ndim > 1 else buffer[:, None]

    def ids(self, column: str) -> Ids:
        array = self._array(column)
        if column not in self._dataset.extremes:
            raise ValueError(f"the column {column!r} does not hold whole numbers, so it has no ids")
        return Ids(self._copied(array, np.int64), self._dataset.extremes[column])

    def table(self) -> Table:
        """A copy of the columns: a Tensor for an array, and a list for a list."""
        table, scaling = Table(), self._dataset.scaling
        for name, column in self._dataset.columns.items():
            if name == "x" and scaling is not None:
                table[name] = Tensor(self.floats(name))
            else:
                picked = pick(column, self._chosen)
                table[name] = picked if isinstance(picked, list) else Tensor(picked)
        return table

    def _array(self, name: str) -> np.ndarray:
        columns = self._dataset.columns
        if not isinstance(column := columns.get(name), np.ndarray):
            arrays = [name for name in columns if isinstance(columns[name], np.ndarray)]
            raise ValueError(f"the data has no array column {name!r}; it has {arrays}")
        return column

    def _keep_filled(self, refill: Callable[[], object]) -> None:
        refill()
        self._refills.append(refill)

    def _copied(self, column: np.ndarray, dtype: type) -> np.ndarray:
        buffer = aligned((self.rows, *column.shape[1:]), dtype)
        self._keep_filled(lambda: np.copyto(buffer, column[self._chosen], "unsafe"))
        return buffer

    def _scaled(self, column: np.ndarray, scaling: Scaling) -> np.ndarray:
        buffer, program = aligned((self.rows, *column.shape[1:])), Program()
        gather_scaled(program, buffer, column, self._chosen, *scaling.spread(column.shape[1:]))
        self._keep_filled(program.run)
        return buffer

    def _selected(self, selector: SelectTensor) -> np.ndarray:
        container = TensorContainer(pad=False)

        def refill() -> None:
            # A transformer sees one grain at a time, however many are in hand.
            for start in range(0, self.rows, self._grain):
                grain = Feed(self._dataset, self._chosen[start : start + self._grain], self._grain)
                values = np.asarray(selector.forward(grain.table()))
                if not container.n_element:
                    container.resize((self.rows, *values.shape[1:]))
                if values.shape != (grain.rows, *container.shape[1:]):
                    raise ValueError(f"a transformer made {values.shape} of {grain.rows} examples")
                np.asarray(container)[start : start + grain.rows] = values

        self._keep_filled(refill)
        return np.asarray(container)
