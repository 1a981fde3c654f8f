"""A table in memory becomes a Parquet file, so that one reader serves all."""

import contextlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from singa_py.errors import JobError

Refusal = Callable[[str], JobError]


def write_frame(data: Any, path: Path, error: Refusal) -> None:
    """`data` is a dict of columns, or a data frame. A frame's index is no column."""
    if not hasattr(data, "keys"):
        data = pa.table(data)
    is_arrow = isinstance(data, pa.Table)
    keys = data.column_names if is_arrow else list(data.keys())
    if twice := [name for name, count in Counter(map(str, keys)).items() if count > 1]:
        raise error(f"several columns are named {twice[0]!r}. Give each its own name.")
    arrays = {
        str(key): data[key] if is_arrow else as_arrow(str(key), data[key], error) for key in keys
    }
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        raise error(f"the columns have lengths {lengths}. Give each one entry per row.")
    try:
        pyarrow.parquet.write_table(pa.table({x: _storable(arrays[x]) for x in arrays}), path)
    except pa.ArrowException as failure:
        raise error(f"a column cannot be stored ({failure}). Make it numbers or text.") from None


def _storable(column: Any) -> Any:
    """polars gives a category's names as views, which Arrow cannot write as Parquet."""
    if pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
        return column.cast(pa.dictionary(column.type.index_type, pa.large_string()))
    return column


def as_arrow(name: str, column: Any, error: Refusal) -> pa.Array:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise error(f"the column {name!r} is one value. Make it a list.")
    if hasattr(column, "detach"):  # a tensor
        column = column.tolist()
    # Numbers with a "?" among them, and pandas' periods and intervals, are read as they print.
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(column, from_pandas=True)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array
    cells = (None if cell is None else str(cell) for cell in column)
    return pa.array([None if cell == "NaT" else cell for cell in cells], pa.string())
