"""A table as chunks of cells, whatever its format."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.examples import Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.fields import ColumnRule, Field, rule_advice
from singa_py.errors import JobError

MISSING = frozenset(
    ("", "?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>", "\\N")
)
CHUNK_BYTES = 1 << 22
LAST_EXACT_DOUBLE = 2**53
_GROUP_CELLS = 1 << 16
MOST_COLUMNS = 1_000_000


def chunk_size(width: int, usual: int) -> int:
    """Each column of a chunk has a fixed cost, so a wide table takes larger chunks."""
    return usual * min(8, 1 + width // 4096)


def check_width(file: DataFile, width: int) -> None:
    if width > MOST_COLUMNS:
        raise file.error(
            f"has more columns than the limit of {MOST_COLUMNS:,}. Give each example a line, "
            "or save the table as LIBSVM or .npy."
        )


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
    """Columns of one type from a chunk, end to end, as text without surrounding spaces."""

    def __init__(self, sheet: Sheet, chunk: Chunk, names: dict[int, str]) -> None:
        """`names` has the name of each column, by its position."""
        self.sheet, self._names, self._places = sheet, list(names.values()), chunk.places
        self.name = name = self._names[0]
        parts = [chunk.columns[at] for at in names]
        column = pa.concat_arrays(parts) if parts[1:] else parts[0]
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
        column, row = divmod(at, len(self._places))
        place = f"{self.sheet.unit} {self._places[row]}, column {self._names[column]!r}"
        return place, reprlib.repr(self.text[at].as_py() or "")

    def error(self, wrong: pa.Array | np.ndarray, problem: str) -> JobError:
        place, cell = self.first(wrong)
        return self.sheet.file.error(f"{place}: {cell} {problem}")


def groups(chunk: Chunk, names: dict[int, str]) -> Iterator[dict[int, str]]:
    """Divide columns into groups for `Cells`. A call to Arrow costs far more than a few cells."""
    size = max(1, _GROUP_CELLS // len(chunk.places))
    for _, alike in groupby(names.items(), lambda item: chunk.columns[item[0]].type):
        while group := dict(islice(alike, size)):
            yield group


def cleaned(text: pa.Array, rule: Field | ColumnRule) -> pa.Array:
    """Apply a column's own `missing` and `strip`."""
    if rule.missing:
        text = pc.if_else(pc.is_in(text, strings(map(str, rule.missing))), "", text)
    for part in filter(None, [rule.strip] if isinstance(rule.strip, str) else rule.strip):
        text = pc.utf8_trim_whitespace(pc.replace_substring(text, part, ""))
    return text


def strings(values: Iterable[str | None]) -> pa.Array:
    return pa.array(list(values), pa.string())


def without_missing(text: pa.Array, markers: Iterable[str]) -> pa.Array:
    """Replace the usual markers of a missing value, and the given ones, by null."""
    is_missing = pc.is_in(text, strings(MISSING.union(marker.strip() for marker in markers)))
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def is_missing(column: pa.Array) -> np.ndarray:
    """For a parsed column of categories or of numbers."""
    return np.asarray(pc.equal(column, "") if column.type == pa.string() else pc.is_nan(column))
