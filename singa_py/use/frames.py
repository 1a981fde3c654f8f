"""Reads a table in memory through a temporary Parquet file, so that one reader serves all."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.data.examples import Examples
from singa_py.data.files import IN_MEMORY, DataFile
from singa_py.data.formats.images.listed import PictureTableEncoding
from singa_py.data.formats.tables.frames import write_frame
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.errors import JobError


class _Copy(DataFile):
    """The temporary file, whose path would mean nothing in a message."""

    def error(self, problem: str) -> JobError:
        return IN_MEMORY.error(problem)


def read_frame(
    encoding: TableEncoding | PictureTableEncoding, data: Any, need_targets: bool
) -> Examples:
    """`data` is named columns, or rows: dicts, or values in the training table's order."""
    table = encoding if isinstance(encoding, TableEncoding) else encoding.table
    is_named = hasattr(data, "keys") or hasattr(data, "__arrow_c_stream__")
    columns = data if is_named else _of_rows(table, data)
    with tempfile.TemporaryDirectory(prefix="singa-py-") as scratch:
        copy = _Copy(Path(scratch, "table"), IN_MEMORY.named_by)
        write_frame(columns, copy.path, IN_MEMORY.error)
        return encoding.read([copy], need_targets)


def _of_rows(table: TableEncoding, data: Any) -> dict[str, Any]:
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        return {key: [row.get(key) for row in data] for key in keys}
    rows = data if isinstance(data, np.ndarray) else np.array(data, object)
    for names in table.layouts:
        if rows.shape[1:] == (len(names),):
            return dict(zip(names, rows.T, strict=True))
    raise IN_MEMORY.error(
        f"it has shape {rows.shape}. Give rows of the table's {len(table.names)} columns, with or "
        "without the target, or a dict of named columns."
    )
