"""A table's cells as its user wrote them, for `predict --keep` and for a report's mistakes."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from singa_py.data.encoding import Encoding
from singa_py.data.files import DataFile
from singa_py.data.formats.images.images import ENDINGS as PICTURE_ENDINGS
from singa_py.data.formats.sequences.load import SequenceEncoding
from singa_py.data.formats.tables.cells import Sheet, strings
from singa_py.data.formats.tables.fields import Spelling, TableSchema, find_columns
from singa_py.data.formats.tables.readers import Hints, open_sheet
from singa_py.data.formats.tokenized.cells import names_of, open_texts
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.errors import JobError


def table_of(encoding: Encoding) -> TableSchema | None:
    """The table that an encoding is, or through which it reads its texts or pictures' names."""
    table = getattr(encoding, "table", encoding)
    return table if isinstance(table, TableSchema) else None


@contextlib.contextmanager
def _opened(encoding: Encoding, file: DataFile) -> Iterator[tuple[Sheet, list[str]]]:
    """The file as the encoding reads it, and so with the same rows, and its columns' names."""
    if file.path.is_dir() or file.ending in PICTURE_ENDINGS:
        raise file.error(
            "--keep takes columns of a table, and these are pictures. Leave it out: the column "
            "`file` names each picture."
        )
    if table := table_of(encoding):
        optional = [f.name for f in table.inputs if f.had_gaps and table.has_header]
        with open_sheet(file, Hints(table.spelling, table.names, False, optional)) as sheet:
            yield sheet, sheet.names or _names_by_position(table, sheet.width)
    elif isinstance(encoding, TokenEncoding):
        with open_texts(file, encoding.spelling, encoding.names) as sheet:
            yield sheet, names_of(sheet)
    elif isinstance(encoding, SequenceEncoding):
        with open_sheet(file, Hints(Spelling(), (), is_new=False)) as sheet:
            yield sheet, sheet.names or []
    else:
        raise JobError(
            "--keep takes columns of a table, and this run does not read tables. Leave it out: "
            "the predictions are in the data's order."
        )


def _names_by_position(table: TableSchema, width: int) -> list[str]:
    """A file with no header has the training table's columns, with or without the target."""
    fitting = [names for names in table.layouts if len(names) == width]
    return fitting[0] if fitting else [f"column_{at}" for at in range(width)]


def _text(column: pa.Array) -> list[str]:
    try:
        column = column.cast(pa.string())
    except pa.ArrowException:  # a list, or bytes that are not text
        column = strings(cell if cell is None else str(cell) for cell in column.to_pylist())
    return list(column.fill_null("").to_pylist())


def _find(file: DataFile, names: list[str], wanted: str) -> int:
    """A column by its name or, as for data.target, by its position."""
    is_position = wanted not in names and re.fullmatch("-?[0-9]{1,9}", wanted)
    if is_position and -len(names) <= int(wanted) < len(names):
        return int(wanted) % len(names)
    return find_columns(file, names, [wanted], "--keep names")[0]


def kept_cells(
    encoding: Encoding, files: Sequence[DataFile], wanted: Sequence[str]
) -> tuple[list[str], Iterator[Sequence[str]]]:
    """The names of the wanted columns in the first file, and their cells in each row."""
    with _opened(encoding, files[0]) as (_, names):
        kept = list(dict.fromkeys(names[_find(files[0], names, name)] for name in wanted))

    def rows() -> Iterator[Sequence[str]]:
        for file in files:
            with _opened(encoding, file) as (sheet, names):
                positions = find_columns(file, names, kept, "--keep names")
                for chunk in sheet.chunks:
                    yield from zip(*(_text(chunk.columns[at]) for at in positions), strict=True)

    return kept, rows()


def cells_at(table: TableSchema, file: DataFile, places: list[int]) -> dict[int, dict[str, str]]:
    """The rows at these places of a file, each by its columns' names."""
    found: dict[int, dict[str, str]] = {}
    with _opened(table, file) as (sheet, names):
        for chunk in sheet.chunks:
            if len(rows := np.flatnonzero(np.isin(chunk.places, places))):
                columns = [_text(column.take(rows)) for column in chunk.columns]
                for at, place in enumerate(chunk.places[rows].tolist()):
                    found[place] = {n: own[at] for n, own in zip(names, columns, strict=True)}
            if len(found) == len(places):
                break
    return found
