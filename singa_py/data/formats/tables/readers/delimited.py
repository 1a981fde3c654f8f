"""Reading the rows of a CSV file. Irregular lines are rewritten, and Arrow splits the cells."""

import csv
import functools
import re
import reprlib
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from msgspec.structs import replace

from singa_py.data.decoding import LONGEST_LINE, read_lines
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import (
    CHUNK_BYTES,
    MOST_COLUMNS,
    Chunk,
    Sheet,
    check_width,
    chunk_size,
    matches,
    strings,
)
from singa_py.data.formats.tables.readers.dialect import (
    VALUE,
    Dialect,
    Hints,
    find_dialect,
    without_tabs,
)
from singa_py.data.formats.tables.readers.totals import labelled_row, totals_row
from singa_py.errors import JobError, RunError
from singa_py.machine import NO_MORE_THREADS, threads_left
from singa_py.run.legacy import remark

_SAMPLE = 200  # the dialect is found from this many lines
_SHORTEST_SAMPLE, _SAMPLE_CHARACTERS = 16, 1 << 22  # or from fewer, if they are long
_INSIDE = '[^"]*+(?:""[^"]*+)*+'  # the text between a cell's quotes
_STILL_OPEN = re.compile(_INSIDE)
_ARROW_THREADS = 2


def open_delimited(file: DataFile, text: TextIO, hints: Hints) -> Sheet:
    _check_threads()
    lines, are_quotes_text = (
        _first_lines(file, text),
        hints.spelling.quotes is False and hints.unit == "line",
    )
    if are_quotes_text:
        mark = hints.spelling.separator or "\t"
        hints, lines = (
            hints._replace(spelling=replace(hints.spelling, separator=mark)),
            _quoted(lines, mark),
        )
    dialect = find_dialect(file, lines, hints)
    notes = []
    if any(line.strip() for line in lines[: dialect.titles]):
        notes.append(f"the table starts on {hints.unit} {dialect.titles + 1}, below a title.")
    if not hints.are_tabs_blanks and _has_tabs_among_blanks(file, lines, hints):
        notes.append(remark("tabs", "only tabs or only spaces separate the cells, not both"))
    reader = _RowReader(file, text, dialect, hints, are_quotes_text)
    chunks = reader.chunks(lines[dialect.skipped :], notes)
    return Sheet(file, dialect.names, dialect.width, hints.unit, chunks, dialect.separator, notes)


@functools.cache
def _check_threads() -> None:
    """Arrow aborts the process if it cannot start its first threads, with no error to catch."""
    if threads_left() < _ARROW_THREADS:
        raise RunError(NO_MORE_THREADS)


def _has_tabs_among_blanks(file: DataFile, lines: list[str], hints: Hints) -> bool:
    corrected = hints._replace(spelling=replace(hints.spelling, legacy=()))
    try:
        has_tabs = [*map(without_tabs, lines)] != lines
        return has_tabs and find_dialect(file, lines, corrected).separator == " "
    except JobError:
        return True


def _quoted(lines: list[str], mark: str) -> list[str]:
    """Lines whose quotes are only text, as CSV would write them."""

    def cell(text: str) -> str:
        return '"' + text.replace('"', '""') + '"' if '"' in text else text

    return [
        mark.join(map(cell, line.removesuffix("\n").split(mark))) + "\n" if '"' in line else line
        for line in lines
    ]


def _first_lines(file: DataFile, text: TextIO) -> list[str]:
    lines, size = list[str](), 0
    while len(lines) < (_SAMPLE if size < _SAMPLE_CHARACTERS else _SHORTEST_SAMPLE):
        if not (line := "".join(read_lines(text, 0))):
            break
        # Splitting the whole line might take gigabytes.
        check_width(file, max(map(line.count, ",;\t|")) or len(line.split(None, MOST_COLUMNS)))
        lines.append(line)
        size += len(line)
    return lines


class _RowReader:
    def __init__(
        self, file: DataFile, text: TextIO, dialect: Dialect, hints: Hints, are_quotes_text: bool
    ) -> None:
        self._are_quotes_text = are_quotes_text
        self._check_totals = hints.spelling.check_totals is not False
        self._are_tabs_blanks, self._unit = hints.are_tabs_blanks, hints.unit
        self._file, self._text, self._dialect = file, text, dialect
        self._rows = self._first_empty = 0
        self._empty = self._empty_above = 0  # all the empty rows, and those above the last row
        self._margin: set[int] = set()
        mark = dialect.separator
        cell = f'(?: *|"(?:[^"]|"")*" *| *[^" {mark}][^{mark}]*)'
        if mark == " ":
            cell = '(?:"(?:[^"]|"")*"|[^" ][^ ]*)'
        self._regular = f"{cell}(?:[{mark}]{cell})*\n?"
        # A quote that closes a cell of several lines and is followed by text was meant to open one.
        self._closing = re.compile(f'{_INSIDE}" *(?=[{mark}\n]|$)')
        self._cell = re.compile(f'(?: *"{_INSIDE}"|(?! *"))[^{mark}\n]*')

    def chunks(self, lines: list[str], notes: list[str]) -> Iterator[Chunk]:
        """Yield `lines` and the rest of the file. Then add what was skipped to `notes`."""
        first, opening, last = self._dialect.skipped + 1, None, None
        size = chunk_size(self._dialect.width, CHUNK_BYTES)
        while lines := lines + self._more_lines(size):
            if (chunk := self._chunk(lines, first)) is not None:
                self._refuse_second_header(chunk)
                opening = opening or chunk
                yield (last := chunk)
            first, lines = first + len(lines), []
        if opening is None or last is None:
            return
        if self._check_totals:
            self._refuse_totals(opening, last, notes)
        if count := self._empty_above:
            place = f"{self._unit} {self._first_empty}"
            notes.append(f"{count:,} empty row(s) are skipped, the first on {place}.")
        if self._margin:
            notes.append(
                f"{len(self._margin):,} row(s) have cells to the right of the named columns, which "
                f"are not read, the first on {self._unit} {min(self._margin)}."
            )

    def _more_lines(self, size: int) -> list[str]:
        lines = read_lines(self._text, size)
        return _quoted(lines, self._dialect.separator) if self._are_quotes_text else lines

    def _refuse_totals(self, opening: Chunk, last: Chunk, notes: list[str]) -> None:
        def shown(row: int) -> str:
            return f"{self._unit} {last.places[row]} ({reprlib.repr(last.columns[0][row].as_py())})"

        if (row := totals_row(opening, last)) is not None:
            raise self._file.error(
                f"{shown(row)} looks like a row of totals. Remove it or, if it is an example, "
                "set data.check_totals = false."
            )
        if (row := labelled_row(last)) is not None:
            notes.append(f"{shown(row)} holds no totals, and is read as an example.")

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
            f"{self._unit} {chunk.places[same][0]} repeats the header. Remove it or, if both "
            f"{self._unit}s are examples, set data.header = false."
        )

    def _chunk(self, lines: list[str], first: int) -> Chunk | None:
        """Split `lines` into columns. The list grows if a quoted cell continues past its end."""
        if (mark := self._dialect.separator) == " " and self._are_tabs_blanks:
            lines[:] = map(without_tabs, lines)
        array = strings(lines)
        if mark == " " or (np.frombuffer(array.buffers()[2], np.uint8) == ord('"')).any():
            irregular = np.flatnonzero(~np.asarray(matches(array, self._regular)))
            array = self._rewritten(lines, irregular, first) if len(irregular) else array
        is_kept = pc.not_equal(pc.utf8_ltrim(array, f'{mark} \t\n"\xa0\x1a'), "")
        kept = np.flatnonzero(np.asarray(is_kept))
        # The later lines of a quoted cell have no length, and are not rows.
        is_empty = ~np.asarray(is_kept) & (np.asarray(pc.binary_length(array)) > 0)
        self._count_rows(kept, is_empty, first)
        if not len(kept):
            return None
        columns, misfits = self._split(array.filter(is_kept))
        if misfits:
            columns, _ = self._split(self._rewritten(lines, kept[misfits], first).filter(is_kept))
        return Chunk(columns, kept + first)

    def _count_rows(self, kept: np.ndarray, is_empty: np.ndarray, first: int) -> None:
        if not self._empty:
            self._first_empty = first + int(is_empty.argmax())
        if len(kept):
            self._empty_above = self._empty + int(is_empty[: kept[-1]].sum())
        self._rows, self._empty = self._rows + len(kept), self._empty + int(is_empty.sum())
        self._file.check_empty_lines(self._rows + self._empty, self._rows)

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
        return [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table], misfits

    def _rewritten(self, lines: list[str], starts: np.ndarray, first: int) -> pa.Array:
        """Put the row that begins at each of `starts` on one line of the table's width."""
        mark, width = self._dialect.separator, self._dialect.width
        for start in starts.tolist():
            if not lines[start]:  # it continued a cell of an earlier line
                continue
            check_width(self._file, lines[start].count(mark))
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
        at, last, size = 0, start, 0
        last_quote = lines[last].rfind('"')
        while at <= last_quote:
            if not (cell := self._cell.match(lines[last], at)):
                opened, last = last, self._closing_line(lines, last, at, number)
                size += sum(map(len, lines[opened:last]))
                if size > LONGEST_LINE or not (cell := self._closing.match(lines[last])):
                    raise self._open_quote(number)
                last_quote = lines[last].rfind('"')
            at = cell.end() + 1
        row = "".join(lines[start : last + 1])
        lines[start + 1 : last + 1] = [""] * (last - start)
        return row

    def _closing_line(self, lines: list[str], last: int, at: int, number: int) -> int:
        """The index of the next line with a lone quote, for a cell that opens at `at` of `last`."""
        size = len(lines[last]) - at
        while size <= csv.field_size_limit():
            if (last := last + 1) == len(lines):
                lines.append("".join(read_lines(self._text, 0)))
            if not lines[last]:
                break
            if not _STILL_OPEN.fullmatch(lines[last]):
                return last
            size += len(lines[last]) - lines[last].count('""')
        raise self._open_quote(number)

    def _open_quote(self, line: int) -> JobError:
        return self._file.error(
            f"line {line}: a quote is never closed, or a cell is longer than the limit of "
            f"{csv.field_size_limit():,} characters. Close the quote, and write a quote inside a "
            'cell as "". If no cell is in quotes, set data.quotes = false.'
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
