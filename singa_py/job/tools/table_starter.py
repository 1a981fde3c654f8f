"""What `singa-py init` finds out about a table before it reads it whole."""

import contextlib
from typing import Any

from singa_py.data.files import DataFile
from singa_py.data.formats.images.listed import starter_keys
from singa_py.data.formats.tables.cells import Cells
from singa_py.data.formats.tables.fields import SPELLING_KEYS, Spelling, folded
from singa_py.data.formats.tables.readers import Hints, open_sheet
from singa_py.errors import JobError
from singa_py.job.spec.schema import Job

_ROWS, _MOST_COLUMNS = 200, 1000


def table_keys(job: Job, file: DataFile, stated: dict[str, Any]) -> dict[str, Any]:
    """Keys of [data]: the targets of `--target a,b`, and those for the pictures that it lists."""
    targets = job.data.target if isinstance(job.data.target, tuple) else (job.data.target,)
    parts = [part.strip() for target in targets for part in str(target).split(",")]
    spelling = Spelling(**{key: getattr(job.data, key) for key in SPELLING_KEYS})
    try:
        rows = _first_rows(file, Hints(spelling, [*map(str, targets), *parts], is_new=True))
    except JobError:  # reading the table for good will say what is wrong
        rows = {}
    keys: dict[str, Any] = {}
    names, wanted = set(map(folded, rows)), {folded(str(target)) for target in targets}
    if parts[len(targets) :] and not wanted <= names and names.issuperset(map(folded, parts)):
        keys["target"], wanted = parts, set(map(folded, parts))
    if stated.get("format") in (None, "picture_table"):
        inputs = {name: cells for name, cells in rows.items() if folded(name) not in wanted}
        keys |= starter_keys(file, inputs, stated)
    return keys


def _first_rows(file: DataFile, hints: Hints) -> dict[str, list[str]]:
    with open_sheet(file, hints) as sheet:
        names = sheet.names or [f"column_{at}" for at in range(sheet.width)]
        rows: dict[str, list[str]] = {name: [] for name in names}
        if len(names) <= _MOST_COLUMNS and (chunk := next(sheet.chunks, None)):
            chunk = chunk._replace(columns=[column[:_ROWS] for column in chunk.columns])
            for at, name in enumerate(names):
                with contextlib.suppress(JobError):  # such as a column of lists
                    rows[name] = Cells(sheet, chunk, {at: name}).text.drop_null().to_pylist()
    return rows
