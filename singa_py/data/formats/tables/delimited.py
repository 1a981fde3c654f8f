"""Reading the rows of a CSV file. Irregular lines are rewritten, and Arrow splits the cells."""

import csv
import re
import reprlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import CHUNK_BYTES, Chunk, Sheet, matches, strings
from singa_py.data.formats.tables.dialect import VALUE, Dialect, Hints, find_dialect
from singa_py.errors import JobError

_SAMPLE = 200  # the dialect is found from this many lines
_LABEL = "(?i: *(?:grand )?(?:totals?|sum):? *)"
_LAST_ROWS = 4
_OUTER_COLUMNS = 8  # totals are checked in this many columns at each side


def open_delimited(file: DataFile, text: TextIO, hints: Hints) -> Sheet:
    lines = list(islice(text, _SAMPLE))
    dialect = find_dialect(file, lines, hints)
    notes = []
    if any(line.strip() for line in lines[: dialect.titles]):
        notes.append(f"the table starts on line {dialect.titles + 1}, below a title.")
    chunks = _RowReader(file, text, dialect).chunks(lines[dialect.skipped :], notes)
    return Sheet(file, dialect.names, dialect.width, "line", chunks, dialect.separator, notes)


class _RowReader:
    def __init__(self, file: DataFile, text: TextIO, dialect: Dialect) -> None:
        self._file, self._text, self._dialect = file, text, dialect
        self._empty: list[np.ndarray] = []
        self._margin: set[int] = set()
        mark = dialect.separator
        cell = f'(?: *|"(?:[^"]|"")*" *| *[^" {mark}][^{mark}]*)'
        if mark == " ":
            cell = '(?:"(?:[^"]|"")*"|[^" ][^ ]*)'
        self._regular = f"{cell}(?:[{mark}]{cell})*\n?"
        # A quote that closes a cell of several lines and is followed by text was meant to open one.
        self._closed = re.compile(f' *"(?:[^"]|"")*+" *(?=[{mark}\n]|$)')
        self._cell = re.compile(f'(?: *"(?:[^"\n]|"")*+"|(?! *"))[^{mark}\n]*')

    def chunks(self, lines: list[str], notes: list[str]) -> Iterator[Chunk]:
        """Yield `lines` and the rest of the file. Then add what was skipped to `notes`."""
        first, last, count = self._dialect.skipped + 1, None, 0
        while lines := lines + self._text.readlines(CHUNK_BYTES):
            if (chunk := self._chunk(lines, first)) is not None:
                self._refuse_second_header(chunk)
                count += 1
                yield (last := chunk)
            first, lines = first + len(lines), []
        if last is None:
            return
        if (row := _totals_row(last, is_whole_table=count == 1)) is not None:
            cell = last.columns[0][row].as_py()
            raise self._file.error(
                f"line {last.places[row]} ({reprlib.repr(cell)}) looks like a row of totals. "
                "Remove it or, if it is an example, move it up."
            )
        empty = np.concatenate(self._empty)
        if len(empty := empty[empty < last.places[-1]]):
            notes.append(f"{len(empty):,} empty row(s) are skipped, the first on line {empty[0]}.")
        if self._margin:
            notes.append(
                f"{len(self._margin):,} row(s) have cells to the right of the named columns, which "
                f"are not read, the first on line {min(self._margin)}."
            )

    def _refuse_second_header(self, chunk: Chunk) -> None:
        names = {at: name for at, name in enumerate(self._dialect.names or ()) if name}
        if all(map(VALUE.fullmatch, names.values())):
            return
        same = np.ones(len(chunk.places), np.bool_)
        for at, name in names.items():
            same &= np.asarray(pc.equal(pc.utf8_trim(chunk.columns[at], ' \t"\ufeff'), name))
            if not same.any():
                return
        raise self._file.error(
            f"line {chunk.places[same][0]} repeats the header. Remove it or, if both lines are "
            "examples, set data.header = false."
        )

    def _chunk(self, lines: list[str], first: int) -> Chunk | None:
        """Split `lines` into columns. The list grows if a quoted cell continues past its end."""
        mark, array = self._dialect.separator, strings(lines)
        if mark == " " or (np.frombuffer(array.buffers()[2], np.uint8) == ord('"')).any():
            irregular = np.flatnonzero(~np.asarray(matches(array, self._regular)))
            array = self._rewritten(lines, irregular, first) if len(irregular) else array
        is_kept = pc.not_equal(pc.utf8_ltrim(array, f'{mark} \t\n"\xa0\x1a'), "")
        kept = np.flatnonzero(np.asarray(is_kept))
        # The later lines of a quoted cell have no length, and are not rows.
        is_empty = ~np.asarray(is_kept) & (np.asarray(pc.binary_length(array)) > 0)
        self._empty.append(np.flatnonzero(is_empty) + first)
        if not len(kept):
            return None
        columns, misfits = self._split(array.filter(is_kept))
        if misfits:
            columns, _ = self._split(self._rewritten(lines, kept[misfits], first).filter(is_kept))
        return Chunk(columns, kept + first)

    def _split(self, rows: pa.Array) -> tuple[list[pa.Array], list[int]]:
        """The columns, and the indices of the rows that have the wrong number of cells."""
        names, misfits = [str(at) for at in range(self._dialect.width)], []

        def note(row: Any) -> str:
            misfits.append(row.number - 1)
            return "skip"

        data = rows.buffers()[2][: pc.sum(pc.binary_length(rows)).as_py()]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator, newlines_in_values=True, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        return [column.combine_chunks() for column in table.columns], misfits

    def _rewritten(self, lines: list[str], starts: np.ndarray, first: int) -> pa.Array:
        """Put the row that begins at each of `starts` on one line of the table's width."""
        mark, width = self._dialect.separator, self._dialect.width
        for start in starts.tolist():
            try:
                row = self._take_row(lines, start, first + start)
                written = next(csv.reader([row], delimiter=mark, skipinitialspace=True), [])
            except csv.Error:
                raise self._open_quote(first + start) from None
            cells = list(written)
            while cells and not cells[-1].strip():
                cells.pop()
            if len(cells) > width and len(written) == self._dialect.padded:
                self._margin.add(first + start)
            elif cells and not len(cells) <= width <= len(cells if mark == " " else written):
                raise self._ragged(first + start, cells if len(written) > width else written)
            quoted = (cell.replace('"', '""') for cell in written[:width])
            lines[start] = '"' + f'"{mark}"'.join(quoted) + '"\n'
        return strings(lines)

    def _take_row(self, lines: list[str], start: int, number: int) -> str:
        """Join the line at `start` and the lines that continue its quotes, and empty those."""
        row, at, last = lines[start], 0, start
        while row.find('"', at) >= 0:
            while not (cell := self._closed.match(row, at) or self._cell.match(row, at)):
                if (last := last + 1) == len(lines):
                    lines.append(self._text.readline())
                if not lines[last] or len(row) > csv.field_size_limit():
                    raise self._open_quote(number)
                row, lines[last] = row + lines[last], ""
            at = cell.end() + 1
        return row

    def _open_quote(self, line: int) -> JobError:
        return self._file.error(
            f"line {line}: a cell is far too long, or its quote is never closed. "
            'Close the quote, and write a quote inside a cell as "".'
        )

    def _ragged(self, line: int, cells: list[str]) -> JobError:
        dialect, advice = self._dialect, "Correct or remove the line."
        others = (
            f"the header on line {dialect.titles + 1} has" if dialect.names else "most rows have"
        )
        if dialect.separator == "," and len(cells) > dialect.width:
            advice += " Cells with commas in them need quotes, or semicolons between columns."
        return self._file.error(
            f"line {line} ({reprlib.repr(dialect.separator.join(cells))}) has {len(cells)} "
            f"cell(s), but {others} {dialect.width}. {advice}"
        )


def _totals_row(last: Chunk, is_whole_table: bool) -> int | None:
    """Find a row near the end that is the only one labelled "total", or holds column sums."""
    labels = last.columns[0]
    ends = range(max(0, len(labels) - _LAST_ROWS), len(labels))
    if matches(labels, _LABEL).true_count == 1:
        for row in ends:
            if re.fullmatch(_LABEL, labels[row].as_py()):
                return row
    if not is_whole_table:
        return None
    columns = last.columns[:_OUTER_COLUMNS] + last.columns[_OUTER_COLUMNS:][-_OUTER_COLUMNS:]
    for mark in ".,":
        numbers = [_numbers(column, mark) for column in columns]
        for row in ends:
            if _holds_sums(numbers, row):
                return row
    return None


def _numbers(column: pa.Array, mark: str) -> np.ndarray:
    """The column's numbers under a decimal mark, with 0 for other cells."""
    text = pc.replace_substring_regex(column, "[ '\xa0%s]" % ("," if mark == "." else "."), "")
    text = pc.replace_substring(text, ",", ".")
    is_number = matches(text, r"-?[0-9]{1,30}(?:\.[0-9]+)?")
    return np.asarray(pc.if_else(is_number, text, "0").cast(pa.float64()))


def _holds_sums(columns: list[np.ndarray], row: int) -> bool:
    terms = 0
    for column in columns:
        above = column[:row]
        total, count = above.sum(), np.count_nonzero(above)
        # A cell may equal the sum by chance, if the sum is small or has few terms.
        if count > 2 and abs(total) > 2 * abs(above).max():
            terms += count * (abs(column[row] - total) <= 1e-5 * abs(total))
    return terms >= 8
