"""Opening a table file. Its first bytes show its format."""

import contextlib
import json
import reprlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from singa_py.data.decoding import open_text
from singa_py.data.files import DataFile
from singa_py.data.formats import json_rows
from singa_py.data.formats.tables.cells import (
    CHUNK_BYTES,
    Chunk,
    Sheet,
    check_width,
    chunk_size,
    strings,
)
from singa_py.data.formats.tables.fields import folded
from singa_py.data.formats.tables.readers.arff import ARFF_START, open_arff
from singa_py.data.formats.tables.readers.delimited import open_delimited
from singa_py.data.formats.tables.readers.dialect import Hints
from singa_py.data.formats.tables.readers.parquet import batches, open_parquet

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PARQUET = b"PAR1\x15"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and the container of .xls
_HEAD_CHARACTERS = 1 << 18  # an ARFF file may begin with pages of comments
_MOST_JSON_CELLS = 100_000_000  # in the first block, whose keys are the table's columns
# Numbers stay text, so that they are read exactly as those of a CSV file are.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


@contextlib.contextmanager
def open_sheet(file: DataFile, hints: Hints) -> Iterator[Sheet]:
    # The file is read in a generator, so that the caller's own errors are not blamed on it.
    with contextlib.closing(_read(file, hints)) as parts:
        sheet = next(parts)
        sheet.chunks = parts
        check_width(file, sheet.width)
        if sheet.names:
            sheet.names = [name.strip() or f"unnamed_{at}" for at, name in enumerate(sheet.names)]
            name, count = Counter(sheet.names).most_common(1)[0]
            if count > 1:
                raise file.error(
                    f"{count} columns are named {reprlib.repr(name)}. "
                    "Keep one header row, with a different name for each column."
                )
        yield _with_partition(sheet)


def _with_partition(sheet: Sheet) -> Sheet:
    """Add the columns that a part of a table has in its folders' names, and not in its rows."""
    names = sheet.names or [f"column_{at}" for at in range(sheet.width)]
    if added := {key: value for key, value in sheet.file.partition if key not in names}:
        cells = strings(None if value == _NO_PARTITION else value for value in added.values())
        sheet.names, sheet.width = sheet.names and [*names, *added], sheet.width + len(added)
        sheet.chunks = (
            Chunk([*columns, *(pa.repeat(cell, len(places)) for cell in cells)], places)
            for columns, places in sheet.chunks
        )
    return sheet


def _read(file: DataFile, hints: Hints) -> Any:
    """Yield the sheet, and then its chunks."""
    with file.open() as stream, contextlib.ExitStack() as stack:
        head = stream.read(len(_PARQUET))
        stream.seek(0)
        try:
            if head.startswith(_WORKBOOKS):
                from singa_py.data.formats.tables.readers.workbook import open_workbook

                sheet = open_workbook(file, stream, hints, stack)
            elif head == _PARQUET:
                sheet = _open_parquet(file, stream)
            else:
                sheet = _open_text(file, stream, hints)
            chunks = sheet.chunks
            yield sheet
            yield from chunks
        except UnicodeError:
            raise file.error(
                "this is neither text nor Parquet nor a workbook, or its character set changes. "
                "Save it as CSV in UTF-8, or name its code page, as in data.code_page = "
                '"cp1252". IDX and .npy files are given in pairs, as in train = { x = "x.npy", '
                'y = "y.npy" }.'
            ) from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise file.error(f"it is truncated or damaged ({error}). Export it again.") from None


def _open_text(file: DataFile, stream: Any, hints: Hints) -> Sheet:
    text = open_text(stream, hints.spelling.code_page)
    head = text.read(_HEAD_CHARACTERS)
    text.seek(0)
    if json_rows.START.match(head):
        sheet = _open_json(file, text, hints)
    elif ARFF_START.match(head):
        sheet = open_arff(file, text)
    else:
        sheet = open_delimited(file, text, hints)
        if sheet.width == 1 and file.ending in (".json", ".jsonl"):
            raise file.error(
                f"it begins with {reprlib.repr(head.strip())}, which is no JSON object or array "
                "of objects. Remove any comment or fence."
            )
    if not text.encoding.lower().startswith("utf"):
        sheet.notes.append(f"the text is read as {text.encoding}; data.code_page can name another.")
    return sheet


def _open_parquet(file: DataFile, stream: Any) -> Sheet:
    table = open_parquet(stream)
    names = table.schema_arrow.names

    def chunks() -> Iterator[Chunk]:
        first, rows = 1, max(1, chunk_size(len(names), CHUNK_BYTES) // 8 // len(names))
        for batch in batches(file, stream, table, rows):
            yield Chunk(batch.columns, np.arange(first, first + len(batch)))
            first += len(batch)

    return Sheet(file, names, len(names), "row", chunks())


def _open_json(file: DataFile, text: TextIO, hints: Hints) -> Sheet:
    unit, blocks = json_rows.blocks_of(file, text, _DECODER, CHUNK_BYTES)
    if not (opening := next(blocks, None)):
        raise file.error("it holds no examples. Export the table again.")
    keys = dict.fromkeys(chain.from_iterable(opening.values()))
    present = set(map(folded, keys))
    absent = [name for name in hints.optional if folded(name) not in present]
    if len(keys) * len(opening) > _MOST_JSON_CELLS:
        raise file.error(
            f"its first {len(opening):,} objects have {len(keys):,} different keys, which is past "
            f"the limit of {_MOST_JSON_CELLS:,} cells. Give each line the same keys, or save the "
            "table as LIBSVM."
        )
    keys |= dict.fromkeys(absent)

    def chunks() -> Iterator[Chunk]:
        for block in chain([opening], blocks):
            if unknown := set(chain.from_iterable(block.values())).difference(keys):
                key = min(unknown)
                raise file.error(
                    f"{unit} {next(n for n, row in block.items() if key in row)} has the key "
                    f"{reprlib.repr(key)}, which the first {unit}s lack. Add it there, as null."
                )
            columns = [_as_text([row.get(key) for row in block.values()]) for key in keys]
            yield Chunk(columns, np.array(list(block)))

    if not keys:
        raise file.error("its objects have no keys. Export the table again.")
    notes = [f"the first {unit}s lack the key {x!r}, which counts as missing." for x in absent]
    return Sheet(file, list(keys), len(keys), unit, chunks(), notes=notes)


def _as_text(values: list[Any]) -> pa.Array:
    try:
        return strings(values)
    except pa.ArrowTypeError:
        return strings(v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
