"""Writes a file's fields into the data cache, a chunk at a time."""

import array
import itertools
import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.files import DataFile
from singa_py.data.formats.sequences.records import records, unit_of
from singa_py.data.ragged import joined

_CHUNK_CELLS, _CHUNK_VALUES = 1 << 12, 1 << 19


class _Writer:
    """Stores one column. Its type is known only at the end, so its chunks wait in a file."""

    def __init__(self, file: DataFile, unit: str, name: str, stem: Path) -> None:
        self._file, self._unit, self._name, self._stem = file, unit, name, stem
        self._waiting: dict[int, Any] = {}
        self._waiting_values = 0
        self._dtypes: list[np.dtype[Any]] = []
        self._token: tuple[int, ...] | None = None
        self._starts = array.array("q", [0])

    def add(self, place: int, cell: list[Any]) -> None:
        if len(self._waiting) >= _CHUNK_CELLS or self._waiting_values >= _CHUNK_VALUES:
            self._flush()
        self._waiting[place] = compact = _compact(cell)
        self._waiting_values += getattr(compact, "size", len(cell))

    def _flush(self) -> None:
        def error(example: int, problem: str) -> Exception:
            place = list(self._waiting)[example]
            return self._file.error(f"{self._unit} {place}: {self._name}: {problem}.")

        rows = joined(self._waiting.values(), error, self._token)
        with self._stem.open("ab") as chunks:
            np.save(chunks, rows.values)
        self._dtypes.append(rows.dtype)
        self._starts.extend((self._starts[-1] + rows.starts[1:]).tolist())
        self._token, self._waiting, self._waiting_values = rows.shape[1:], {}, 0

    def finish(self) -> None:
        self._flush()
        dtype = np.result_type(*set(self._dtypes))
        shape = self._starts[-1], *(self._token or ())
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        with self._stem.open("rb") as chunks, Path(f"{self._stem}.values.npy").open("wb") as out:
            np.lib.format.write_array_header_1_0(out, header)
            for _ in self._dtypes:
                out.write(np.ascontiguousarray(np.load(chunks), dtype).data)
        self._stem.unlink()
        np.save(f"{self._stem}.starts.npy", np.frombuffer(self._starts, np.int64))


def _compact(cell: list[Any]) -> Any:
    """Numbers take less memory as an array. Anything else is kept for the message."""
    try:
        array = np.array(cell)
    except ValueError:
        return cell
    return array if array.dtype.kind in "biuf" else cell


def parse(
    file: DataFile, fields: Mapping[str, str], attention_mask: str | None, folder: Path
) -> None:
    """Stores each column as sequences, in which a single value has the length 1."""
    unit = unit_of(file)
    labels: dict[str, int] = {}
    places = array.array("q")
    writers = {
        column: _Writer(file, unit, name, folder / str(number))
        for number, (column, name) in enumerate(fields.items())
    }
    kinds: dict[str, tuple[bool, bool]] = {}
    for place, record in records(file, [*fields.values(), attention_mask or fields[INPUT]]):
        places.append(place)
        marks = record.get(attention_mask) if attention_mask else None
        if marks is not None and not _marks_tokens(marks, record.get(fields[INPUT])):
            raise file.error(
                f"{unit} {place}: {attention_mask} is {reprlib.repr(marks)}. Give it a 1 for each "
                f"token of {fields[INPUT]}, of which there must be one, and a 0 for each pad."
            )
        for column, name in fields.items():
            if name not in record:
                raise file.error(
                    f"{unit} {place} has no {name!r}, only {reprlib.repr(list(record))}. "
                    f"Add it, or name the field of {column} in data.fields."
                )
            if (cell := record[name]) is None:
                raise file.error(
                    f"{unit} {place}: {name} is null. Give it a value, or remove the example."
                )
            is_list = isinstance(cell, list)
            cell = cell if is_list else [cell]
            if marks and len(cell) == len(marks):
                cell = list(itertools.compress(cell, marks))
            is_text = column == TARGET and bool(cell) and all(isinstance(x, str) for x in cell)
            if cell and kinds.setdefault(column, (is_list, is_text)) != (is_list, is_text):
                raise file.error(
                    f"{unit} {place}: {name} is {reprlib.repr(record[name])}, which is another "
                    f"kind of value than on {unit} {places[0]}. Write all alike."
                )
            if is_text:
                cell = [labels.setdefault(label, len(labels)) for label in cell]
            writers[column].add(place, cell)
    for writer in writers.values():
        writer.finish()
    np.save(folder / "places.npy", np.frombuffer(places, np.int64))
    lists = [column for column, (is_list, _) in kinds.items() if is_list]
    (folder / "facts.json").write_text(json.dumps([unit, lists, list(labels)]))


def _marks_tokens(marks: Any, x: Any) -> bool:
    if not isinstance(marks, list) or (isinstance(x, list) and len(x) != len(marks)):
        return False
    return 0 < marks.count(1) == len(marks) - marks.count(0)
