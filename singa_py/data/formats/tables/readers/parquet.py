"""Reading a Parquet file in batches of a bounded size.

A few KB may unzip to gigabytes. Arrow unzips a page whole, and does not tell its size beforehand,
so the headers of the pages of text are read here first.
"""

import contextlib
import os
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from singa_py.data.decoding import LONGEST_LINE
from singa_py.data.files import DataFile
from singa_py.errors import JobError

_LARGEST_PAGE = 1 << 27
_SHORT_CELL = 1 << 10  # a page of such cells may be larger: some writers make a column one page
_INTEGER, _BINARY, _STRUCT = 5, 8, 12  # Thrift's types
_SIZE, _STORED_SIZE, _CONTENTS, _COUNT = 2, 3, (5, 7, 8), 1  # the fields of a page's header
_DAMAGE = LookupError, TypeError, ValueError, RecursionError  # Arrow finds it too, and reports it


def open_parquet(stream: BufferedIOBase) -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)


def batches(
    file: DataFile,
    stream: BufferedIOBase,
    table: pyarrow.parquet.ParquetFile,
    most_rows: int,
    names: list[str] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Of the named columns, or all. Batches have fewer than `most_rows` if the cells are long."""
    paths = ("",) if names is None else tuple(f"{name}." for name in names)
    texts = [
        at
        for at, x in enumerate(table.schema)
        if x.physical_type == "BYTE_ARRAY" and f"{x.path}.".startswith(paths)
    ]
    row_bytes = sum(_cell_bytes(file, stream, table.metadata, at) for at in texts)
    rows = max(1, min(most_rows, LONGEST_LINE // max(1, row_bytes)))
    for batch in table.iter_batches(rows, columns=names, use_threads=False):
        if batch.nbytes > LONGEST_LINE:
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if _longest(column) > LONGEST_LINE:
                    raise _long_cell(file, name)
        yield batch


def _cell_bytes(file: DataFile, stream: BufferedIOBase, metadata: Any, column: int) -> int:
    """The mean size of the cells in the page that has the longest."""
    name, largest = metadata.schema.column(column).path, 0
    for group in range(metadata.num_row_groups):
        for size, count in _pages(stream, metadata.row_group(group).column(column)):
            if size > max(_LARGEST_PAGE, count * _SHORT_CELL):
                raise _long_cell(file, name)
            largest = max(largest, size // max(1, count))
    return largest


def _pages(stream: BufferedIOBase, chunk: Any) -> Iterator[tuple[int, int]]:
    """The unzipped size of each page of a column in a row group, and its number of cells."""
    at = chunk.dictionary_page_offset or chunk.data_page_offset
    end = at + chunk.total_compressed_size
    with contextlib.suppress(*_DAMAGE):
        while at < end:
            stream.seek(at)
            header = _thrift_struct(stream)
            at = stream.tell() + header[_STORED_SIZE]
            for contents in filter(None, map(header.get, _CONTENTS)):
                yield int(header[_SIZE]), int(contents[_COUNT])


def _thrift_struct(stream: BufferedIOBase) -> dict[int, Any]:
    """By their numbers, the fields of a struct that are structs or 32-bit counts."""
    fields, number = dict[int, Any](), 0
    while head := stream.read(1)[0]:
        step, kind = divmod(head, 16)
        number += step
        if kind == _STRUCT:
            fields[number] = _thrift_struct(stream)
        elif kind == _INTEGER:
            fields[number] = _varint(stream) // 2  # the lowest bit is the sign
        elif kind == _BINARY:
            stream.seek(_varint(stream) % 2**31, os.SEEK_CUR)
        elif kind > 2:  # 1 and 2 are true and false, and a header's other fields are integers
            _varint(stream)
    return fields


def _varint(stream: BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 64, 7):
        has_more, bits = divmod(stream.read(1)[0], 128)
        value |= bits << shift
        if not has_more:
            break
    return value


def _longest(column: pa.Array) -> int:
    is_text = column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return (pc.max(pc.binary_length(column)).as_py() or 0) if is_text else 0


def _long_cell(file: DataFile, name: str) -> JobError:
    return file.error(
        f"the column {name!r} is past the limit of {LONGEST_LINE >> 20} MiB for a cell, or of "
        f"{_LARGEST_PAGE >> 20} MiB for a page of long cells. Shorten them, or remove the column."
    )
