"""The cells of a table's columns of text, exactly as they are written."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import pyarrow as pa

from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import Sheet
from singa_py.data.formats.tables.fields import Spelling, find_columns, folded
from singa_py.data.formats.tables.readers import Hints, open_sheet


def open_texts(
    file: DataFile, spelling: Spelling, names: Sequence[str]
) -> AbstractContextManager[Sheet]:
    """`names` are the columns that a header may hold. A table may have just one of them."""
    return open_sheet(file, Hints(spelling, names, is_new=False))


def names_of(sheet: Sheet) -> list[str]:
    return sheet.names or [f"column_{at}" for at in range(sheet.width)]


def find_texts(sheet: Sheet, known: list[str], wanted: Sequence[str]) -> list[int]:
    """The positions of the `wanted` columns. `known` are those of the training table."""
    if sheet.names is None and sheet.width == len(known):
        return [known.index(name) for name in wanted]
    if sheet.names is None and sheet.width == len(wanted) and "column_0" in known:
        return list(range(sheet.width))
    if sheet.names is None:
        raise sheet.file.error(
            f"no header was found that names the column {wanted[0]!r}. Put the names of the "
            "columns on the first line."
        )
    return find_columns(sheet.file, sheet.names, list(wanted), "the job reads")


def has_column(sheet: Sheet, name: str) -> bool:
    return folded(name) in map(folded, names_of(sheet))


def rows_of(sheet: Sheet, positions: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
    """Each row's place and cells. A list, such as a chat, is given as JSON."""
    for columns, places in sheet.chunks:
        own = [_texts(sheet, columns[at], names_of(sheet)[at]) for at in positions]
        for place, *cells in zip(places.tolist(), *own, strict=True):
            yield place, cells


def _texts(sheet: Sheet, column: pa.Array, name: str) -> list[str]:
    try:
        if pa.types.is_nested(column.type):
            return ["" if cell is None else json.dumps(cell) for cell in column.to_pylist()]
        return [cell or "" for cell in column.cast(pa.large_string()).to_pylist()]
    except (pa.ArrowException, TypeError, ValueError):
        problem = f"the column {name!r} holds {column.type}, which is not text. Name another."
        raise sheet.file.error(problem) from None
