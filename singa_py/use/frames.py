"""Reads a table in memory through a temporary Parquet file, so that one reader serves all."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.data.examples import Examples
from singa_py.data.files import IN_MEMORY, DataFile
from singa_py.data.formats.images.listed import PictureTableEncoding
from singa_py.data.formats.tables.frames import write_frame
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.errors import JobError


class _Copy(DataFile):
    """The temporary file, whose path would mean nothing in a message."""

    def error(self, problem: str) -> JobError:
        return IN_MEMORY.error(problem)


def read_frame(
    encoding: TableEncoding | PictureTableEncoding | TokenEncoding, data: Any, need_targets: bool
) -> Examples:
    """`data` is named columns, or rows: dicts, or values in the training table's order."""
    is_named = hasattr(data, "keys") or hasattr(data, "__arrow_c_stream__")
    is_series = len(getattr(data, "shape", ())) == 1
    if is_named and not is_series:
        columns = data
    elif isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        columns = {key: [row.get(key) for row in data] for key in keys}
    elif isinstance(encoding, TokenEncoding):
        columns = _of_texts(encoding, data, need_targets)
    else:
        table = encoding if isinstance(encoding, TableEncoding) else encoding.table
        columns = data if is_named else _of_rows(table, data)
    with tempfile.TemporaryDirectory(prefix="singa-py-") as scratch:
        copy = _Copy(Path(scratch, "table"), IN_MEMORY.named_by)
        write_frame(columns, copy.path, IN_MEMORY.error)
        return encoding.read([copy], need_targets)


def _of_rows(table: TableEncoding, data: Any) -> dict[str, Any]:
    rows = data if isinstance(data, np.ndarray) else np.array(data, object)
    for names in table.layouts:
        if rows.shape[1:] == (len(names),):
            return dict(zip(names, rows.T, strict=True))
    raise IN_MEMORY.error(
        f"it has shape {rows.shape}. Give rows of the table's {len(table.names)} columns, with or "
        "without the target, or a dict of named columns."
    )


def _of_texts(encoding: TokenEncoding, data: Any, need_targets: bool) -> dict[str, Any]:
    """Each row is a text or a chat. Or it has the texts, and then any target."""
    task, table = encoding.task, encoding.table
    names = [
        *task.cells(need_targets),
        *([table.target_field.name] if table and need_targets else []),
    ]
    rows = [data] if isinstance(data, str) or not np.iterable(data) else list(data)
    if task.is_chat:
        chats = ([{"role": "user", "content": x}] if isinstance(x, str) else x for x in rows)
        return {names[0]: [json.dumps(chat, default=str) for chat in chats]}
    rows = [list(x) if isinstance(x, list | tuple | np.ndarray) else [x] for x in rows]
    if not rows or any(len(row) != len(names) for row in rows):
        each = f"a tuple of {', '.join(names)}" if names[1:] else "one text"
        raise IN_MEMORY.error(f"give a list with {each} for each example, or named columns.")
    return {name: [row[at] for row in rows] for at, name in enumerate(names)}
