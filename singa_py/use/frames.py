"""Reads a table in memory through a temporary Parquet file, so that one reader serves all."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.data.examples import Examples
from singa_py.data.files import IN_MEMORY, DataFile
from singa_py.data.formats.tables.frames import write_frame
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.errors import JobError


class _Copy(DataFile):
    """The temporary file, whose path would mean nothing in a message."""

    def error(self, problem: str) -> JobError:
        return IN_MEMORY.error(problem)


def read_frame(table: TableEncoding, data: Any, need_targets: bool) -> Examples:
    """`data` is named columns, or rows in the order of the training table's columns."""
    is_named = hasattr(data, "keys") or hasattr(data, "__arrow_c_stream__")
    columns = data if is_named else _of_rows(table, data)
    with tempfile.TemporaryDirectory(prefix="singa-py-") as scratch:
        copy = _Copy(Path(scratch, "table"), IN_MEMORY.named_by)
        write_frame(columns, copy.path, IN_MEMORY.error)
        return table.read([copy], need_targets)


def _of_rows(table: TableEncoding, data: Any) -> dict[str, Any]:
    rows = data if isinstance(data, np.ndarray) else np.array(data, object)
    inputs = [name for name in table.names if name != table.target_field.name]
    for names in (table.names, inputs):
        if rows.shape[1:] == (len(names),):
            return dict(zip(names, rows.T, strict=True))
    raise IN_MEMORY.error(
        f"it has shape {rows.shape}. Give rows of the table's {len(table.names)} columns, with or "
        "without the target, or a dict of named columns."
    )
