"""scikit-learn's X, y and sample_weight as the rows of a table."""

import numbers
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array

from singa_py.data.formats.tables.frames import as_arrow
from singa_py.errors import JobError

_PLACE = re.compile(r"(?<=\brow )[0-9]+(?=, column |[.:])")


def is_frame(data: Any) -> bool:
    is_table = hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__")
    return is_table and len(getattr(data, "shape", ())) == 2


def table_of(data: Any, names: list[str]) -> pa.Table:
    """The columns of a data frame or of a checked array, in order, under these names."""
    if isinstance(data, np.ndarray):
        columns = [_column(cells) for cells in data.T]
    elif hasattr(data, "iloc"):  # pandas, whose index is no column
        columns = [_column(data.iloc[:, at]) for at in range(len(names))]
    else:
        columns = pa.table(data).columns
    return pa.table(columns, [name.strip() or f"unnamed_{at}" for at, name in enumerate(names)])


def _column(cells: Any) -> pa.Array:
    for cell in cells if cells.dtype == object else ():
        if isinstance(cell, dict | list | set | tuple | np.ndarray | complex):
            raise TypeError(
                f"A cell of the X argument must be a string, a date or a real number: {cell!r}."
            )
    return as_arrow("X", cells, JobError)


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}. Give one for each of {count} rows."
        )
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must have no negative weight, and at least one non-zero.")
    return np.asarray(weights)


class TrainingRows(NamedTuple):
    inputs: pa.Table
    y: np.ndarray
    weights: np.ndarray
    places: np.ndarray
    """Each row's place in the user's X, from 1."""

    def renumbered(self, message: str) -> str:
        """A message about these rows, with the numbers that they have in the user's X."""
        places = dict(enumerate(self.places.tolist(), 1)) if _PLACE.search(message) else {}
        return _PLACE.sub(lambda found: str(places.get(int(found[0]), found[0])), message)

    def merged(self) -> "TrainingRows":
        """Without the rows of weight 0, and with the copies of a row as one row of more weight.

        Copies in different folds would hide overfitting from validation. But in a table of a few
        categories equal rows are separate examples: merged, a category would be either learned
        or validated, and early stopping would end the run at once. So rows count as copies only
        if a measurement identifies them: a column of fractions with a value of its own for each
        different row. They are then sorted by it, so that their order does not matter either.
        """
        rows = self._take(np.flatnonzero(self.weights), self.weights[self.weights > 0])
        for column in rows.inputs.columns:
            if not pa.types.is_floating(column.type) or column.null_count:
                continue
            values, firsts, numbers = np.unique(column, return_index=True, return_inverse=True)
            if np.modf(values)[0].any() and rows._equal(firsts[numbers]):
                return rows._take(firsts, np.bincount(numbers, rows.weights))
        return rows

    def _take(self, rows: np.ndarray, weights: np.ndarray) -> "TrainingRows":
        return TrainingRows(self.inputs.take(rows), self.y[rows], weights, self.places[rows])

    def _equal(self, others: np.ndarray) -> bool:
        """Whether each row has the cells and the target of the row that `others` names for it."""
        return bool((self.y[others] == self.y).all()) and all(
            column.take(others).equals(column) for column in self.inputs.columns
        )

    def kinds(self) -> dict[str, str]:
        """The kinds that the columns' types state. The reader guesses those of the others."""
        types, kinds = pa.types, {}
        for name, column in zip(self.inputs.column_names, self.inputs.columns, strict=True):
            if types.is_integer(column.type) or types.is_floating(column.type):
                kinds[name] = "number"
            elif types.is_dictionary(column.type):
                kinds[name] = "category"
        return kinds
