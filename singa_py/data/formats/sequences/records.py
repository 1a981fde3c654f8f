"""The objects of JSON and the rows of Parquet, as Python values."""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from singa_py.data.decoding import open_text
from singa_py.data.examples import Unit
from singa_py.data.files import DataFile
from singa_py.data.formats import json_rows

_PARQUET = b"PAR1\x15"  # the fifth byte tells it from a CSV file whose first column is PAR1
_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 20, 1024

Record = tuple[int, dict[str, Any]]
"""A line's or a row's number, from 1, and its fields."""


def has_records(file: DataFile) -> bool:
    """Whether the file begins as JSON or Parquet do."""
    with file.open() as stream:
        head = stream.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n")
    return head.startswith((_PARQUET, b"{")) or bool(json_rows.START.match(head.decode("latin-1")))


def _is_parquet(file: DataFile) -> bool:
    with file.open() as stream:
        return stream.read(len(_PARQUET)) == _PARQUET


def records(file: DataFile, names: Collection[str] | None = None) -> Iterator[Record]:
    """With `names`, Parquet's other columns are not read, and their cells are None."""
    return _rows(file, names) if _is_parquet(file) else _objects(file)


def field_names(file: DataFile) -> list[str]:
    """Those of the first example. A file without one is refused."""
    for _, record in records(file, ()):
        return list(record)
    raise file.error("it holds no examples. Name another file.")


def unit_of(file: DataFile) -> Unit:
    """What the numbers of its records count."""
    if _is_parquet(file):
        return "row"
    with _opened_json(file) as (unit, _):
        return unit


@contextlib.contextmanager
def _opened_json(file: DataFile) -> Iterator[tuple[Unit, Iterator[json_rows.Block]]]:
    with file.open() as stream:
        text = open_text(stream, encoding="utf-8-sig", errors="replace")
        yield json_rows.blocks_of(file, text, json.JSONDecoder(), _BLOCK_CHARACTERS)


def _objects(file: DataFile) -> Iterator[Record]:
    with _opened_json(file) as (_, blocks):
        for block in blocks:
            yield from block.items()


def _rows(file: DataFile, names: Collection[str] | None) -> Iterator[Record]:
    import pyarrow as pa

    from singa_py.data.formats.tables.readers import parquet

    with file.open() as stream:
        try:
            table, number = parquet.open_parquet(stream), 0
            blank = dict.fromkeys(table.schema_arrow.names)
            read = [name for name in blank if names is None or name in names]
            for batch in parquet.batches(file, stream, table, _BLOCK_ROWS, read):
                columns = dict(zip(batch.schema.names, map(_cells, batch.columns), strict=True))
                for row in range(len(batch)):
                    number += 1
                    yield number, blank | {name: cells[row] for name, cells in columns.items()}
        except pa.ArrowException as error:
            raise file.error(f"it is truncated or damaged ({error}). Export it again.") from None


def _cells(column: Any) -> list[Any]:
    """Where Python cannot hold the values, as with some times, their type stands in for them."""
    with contextlib.suppress(ValueError, OverflowError, KeyError, ImportError):
        return list(column.to_pylist())
    return [column.type] * len(column)
