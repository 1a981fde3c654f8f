"""Opening a table file. Its first bytes show whether it is Parquet, JSON Lines or CSV."""

import contextlib
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from singa_py.data.decoding import open_text, read_lines
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import (
    CHUNK_BYTES,
    Chunk,
    Sheet,
    check_width,
    chunk_size,
    strings,
)
from singa_py.data.formats.tables.fields import folded
from singa_py.data.formats.tables.readers.delimited import open_delimited
from singa_py.data.formats.tables.readers.dialect import Hints
from singa_py.data.formats.tables.readers.parquet import batches, open_parquet
from singa_py.errors import JobError

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_JSON = re.compile(r'[\s\[]*\{\s*["}]')
_ARFF = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s++|%[^\r\n]*+)*+@relation\s", re.IGNORECASE)
_ARFF_HEAD_BYTES = 1 << 16
_MOST_JSON_CELLS = 100_000_000  # in the first block, whose keys are the table's columns
# Numbers stay text, so that they are read exactly as those of a CSV file are.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


@contextlib.contextmanager
def open_sheet(file: DataFile, hints: Hints) -> Iterator[Sheet]:
    # The file is read in a generator, so that the caller's own errors are not blamed on it.
    with _naming_arff(file), contextlib.closing(_read(file, hints)) as parts:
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


@contextlib.contextmanager
def _naming_arff(file: DataFile) -> Iterator[None]:
    """Some ARFF files pass for CSV below a title. For the others, give the real cause."""
    try:
        yield
    except JobError:
        with file.open() as stream:
            if not _ARFF.match(stream.read(_ARFF_HEAD_BYTES)):
                raise
        raise file.error(
            "this is ARFF, which is not read. Save it as CSV: the attributes' names on one "
            "line, and then the lines below @data."
        ) from None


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
    with file.open() as stream:
        is_parquet = stream.read(5) == b"PAR1\x15"
        stream.seek(0)
        try:
            sheet = _open_parquet(file, stream) if is_parquet else _open_text(file, stream, hints)
            chunks = sheet.chunks
            yield sheet
            yield from chunks
        except UnicodeError:
            raise file.error(
                "this is neither text nor Parquet, or its character set changes. Save a "
                "spreadsheet as CSV in UTF-8, or name its code page, as in data.code_page = "
                '"cp1252". IDX and .npy files are given in pairs, as in train = { x = "x.npy", '
                'y = "y.npy" }.'
            ) from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise file.error(f"it is truncated or damaged ({error}). Export it again.") from None


def _open_text(file: DataFile, stream: Any, hints: Hints) -> Sheet:
    text = open_text(stream, hints.spelling.code_page)
    is_json = _JSON.match(text.read(1000))
    text.seek(0)
    sheet = _open_json(file, text, hints) if is_json else open_delimited(file, text, hints)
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
    blocks = _objects(file, text)
    opening = next(blocks)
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
                    f"line {next(n for n, row in block.items() if key in row)} has the key "
                    f"{reprlib.repr(key)}, which the first lines lack. Add it there, as null."
                )
            columns = [_as_text([row.get(key) for row in block.values()]) for key in keys]
            yield Chunk(columns, np.array(list(block)))

    if not keys:
        raise file.error("its objects have no keys. Export the table again.")
    notes = [f"the first lines lack the key {name!r}, which counts as missing." for name in absent]
    return Sheet(file, list(keys), len(keys), "line", chunks(), notes=notes)


def _objects(file: DataFile, text: TextIO) -> Iterator[dict[int, dict[str, Any]]]:
    """Blocks of objects, keyed by line. Arrow's JSON reader refuses numbers mixed with "NA"."""
    first, count = 1, 0
    while lines := read_lines(text, CHUNK_BYTES):
        block = {}
        for number, line in enumerate(lines, first):
            if not line.isspace():
                with contextlib.suppress(ValueError, RecursionError):
                    block[number] = _DECODER.decode(line)
                if not isinstance(block.get(number), dict):
                    raise file.error(
                        f"line {number} ({reprlib.repr(line.strip())}) is not a JSON object. "
                        "Write one whole object on each line, with no brackets or commas between."
                    )
        first, count = first + len(lines), count + len(block)
        file.check_empty_lines(first - 1, count)
        if block:
            yield block


def _as_text(values: list[Any]) -> pa.Array:
    try:
        return strings(values)
    except pa.ArrowTypeError:
        return strings(v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
