"""A table in memory becomes a Parquet file, so that one reader serves all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from singa_py.errors import JobError

Refusal = Callable[[str], JobError]


def write_frame(data: Any, path: Path, error: Refusal) -> None:
    """`data` is a dict of columns, or a data frame. A frame's index is no column."""
    if hasattr(data, "keys"):
        names = list(data.keys())
        if twice := [name for name in names if names.count(name) > 1]:
            raise error(f"several columns are named {twice[0]!r}. Give each its own name.")
        arrays = {str(name): _arrow(str(name), data[name], error) for name in names}
    else:
        table = pa.table(data)
        arrays = dict(zip(table.column_names, table.columns, strict=True))
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        raise error(f"the columns have lengths {lengths}. Give each one entry per row.")
    pyarrow.parquet.write_table(pa.table(arrays), path)


def _arrow(name: str, column: Any, error: Refusal) -> pa.Array:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise error(f"the column {name!r} is one value. Make it a list.")
    if hasattr(column, "detach"):  # a tensor
        column = column.tolist()
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # such as numbers with a "?" among them
        return pa.array([None if cell is None else str(cell) for cell in column], pa.string())
