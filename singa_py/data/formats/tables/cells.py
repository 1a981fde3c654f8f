"""A table as chunks of cells, whatever its format."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.examples import Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.fields import rule_advice
from singa_py.errors import JobError

MISSING = frozenset(
    ("", "?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>", "\\N")
)
CHUNK_BYTES = 1 << 22
LAST_EXACT_DOUBLE = 2**53


class Chunk(NamedTuple):
    columns: list[pa.Array]
    places: np.ndarray
    """Each row's line number or row number, from 1."""


@dataclass
class Sheet:
    """An open table file. `names` is None if it has no header."""

    file: DataFile
    names: list[str] | None
    width: int
    unit: Unit
    chunks: Iterator[Chunk]
    separator: str | None = None
    notes: list[str] = field(default_factory=list)


class Cells:
    """One column of a chunk as text, without surrounding spaces."""

    def __init__(self, sheet: Sheet, chunk: Chunk, position: int, name: str) -> None:
        self.sheet, self.name, self._places = sheet, name, chunk.places
        column = chunk.columns[position]
        try:
            self.text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        except pa.ArrowException:
            raise sheet.file.error(
                f"the column {name!r} holds {column.type}, which is not a number, text or a date. "
                f"Make plain columns of it, or {rule_advice(name, 'ignore')}."
            ) from None
        if pa.types.is_floating(column.type) and pc.match_substring(self.text, "e+").true_count:
            # Arrow writes 12345678901.0 with an exponent, which would change an id.
            numbers = np.asarray(column).astype(np.float64)
            is_whole = (np.floor(numbers) == numbers) & (abs(numbers) < LAST_EXACT_DOUBLE)
            digits = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
            self.text = pc.if_else(is_whole, digits, self.text)

    def first(self, wrong: pa.Array | np.ndarray) -> tuple[str, str]:
        """The place and the text of the first cell that is `wrong`."""
        at = pc.index(pa.array(wrong), True).as_py()
        place = f"{self.sheet.unit} {self._places[at]}, column {self.name!r}"
        return place, reprlib.repr(self.text[at].as_py() or "")

    def error(self, wrong: pa.Array | np.ndarray, problem: str) -> JobError:
        place, cell = self.first(wrong)
        return self.sheet.file.error(f"{place}: {cell} {problem}")


def strings(values: Iterable[str | None]) -> pa.Array:
    return pa.array(list(values), pa.string())


def without_missing(text: pa.Array, markers: Iterable[str]) -> pa.Array:
    """Replace the usual markers of a missing value, and the given ones, by null."""
    is_missing = pc.is_in(text, strings(MISSING.union(marker.strip() for marker in markers)))
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")
