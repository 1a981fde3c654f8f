"""The rows of a CSV file. Arrow cuts them into cells, once irregular lines have been rewritten."""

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
from singa_py.data.formats.tables.cells import CHUNK_BYTES, Chunk, Sheet, as_numpy, matches, texts
from singa_py.data.formats.tables.dialect import Hints, Layout, find_layout
from singa_py.data.formats.tables.separator import VALUE
from singa_py.data.formats.tables.totals import totals_row
from singa_py.errors import JobError

_SAMPLE = 200  # lines from which the layout is found


def open_delimited(file: DataFile, text: TextIO, hints: Hints) -> Sheet:
    lines = list(islice(text, _SAMPLE))
    layout = find_layout(file, lines, hints)
    notes: list[str] = []
    chunks = _Body(file, text, layout).chunks(lines[layout.skipped :], notes)
    sheet = Sheet(file, layout.names, layout.width, "line", chunks, layout.separator, notes)
    if any(line.strip() for line in lines[: layout.titles]):
        sheet.notes.append(f"the table starts on line {layout.titles + 1}, below a title.")
    return sheet


class _Body:
    def __init__(self, file: DataFile, text: TextIO, layout: Layout) -> None:
        self._file, self._text, self._layout = file, text, layout
        self._empty: list[np.ndarray] = []
        self._margin: set[int] = set()
        mark = layout.separator
        cell = f'(?: *|"(?:[^"]|"")*" *| *[^" {mark}][^{mark}]*)'
        if mark == " ":
            cell = '(?:"(?:[^"]|"")*"|[^" ][^ ]*)'
        self._regular = f"{cell}(?:[{mark}]{cell})*\n?"
        # A quote that closes a cell of several lines and is followed by text was meant to open one.
        self._closed = re.compile(f' *"(?:[^"]|"")*+" *(?=[{mark}\n]|$)')
        self._cell = re.compile(f'(?: *"(?:[^"\n]|"")*+"|(?! *"))[^{mark}\n]*')

    def chunks(self, lines: list[str], notes: list[str]) -> Iterator[Chunk]:
        """What was passed over is added to `notes` at the end."""
        first, last, count = self._layout.skipped + 1, None, 0
        while lines := lines + self._text.readlines(CHUNK_BYTES):
            if (chunk := self._chunk(lines, first)) is not None:
                self._refuse_second_header(chunk)
                count += 1
                yield (last := chunk)
            first, lines = first + len(lines), []
        if last is None:
            return
        if (row := totals_row(last, is_whole_table=count == 1)) is not None:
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
        names = {at: name for at, name in enumerate(self._layout.names or ()) if name}
        if all(map(VALUE.fullmatch, names.values())):
            return
        same = np.ones(len(chunk.places), np.bool_)
        for at, name in names.items():
            same &= as_numpy(pc.equal(pc.utf8_trim(chunk.columns[at], ' \t"\ufeff'), name))
            if not same.any():
                return
        raise self._file.error(
            f"line {chunk.places[same][0]} repeats the header. Remove it or, if both lines are "
            "examples, set data.header = false."
        )

    def _chunk(self, lines: list[str], first: int) -> Chunk | None:
        """`lines` grows if its last row goes on."""
        mark, array = self._layout.separator, texts(lines)
        if mark == " " or (np.frombuffer(array.buffers()[2], np.uint8) == ord('"')).any():
            irregular = np.flatnonzero(~as_numpy(matches(array, self._regular)))
            array = self._rewritten(lines, irregular, first) if len(irregular) else array
        is_kept = pc.not_equal(pc.utf8_ltrim(array, f'{mark} \t\n"\xa0\x1a'), "")
        kept = np.flatnonzero(as_numpy(is_kept))
        # The later lines of a quoted cell have no length, and are not rows.
        is_empty = ~as_numpy(is_kept) & (as_numpy(pc.binary_length(array)) > 0)
        self._empty.append(np.flatnonzero(is_empty) + first)
        if not len(kept):
            return None
        columns, misfits = self._cut(array.filter(is_kept))
        if misfits:
            columns, _ = self._cut(self._rewritten(lines, kept[misfits], first).filter(is_kept))
        return Chunk(columns, kept + first)

    def _cut(self, rows: pa.Array) -> tuple[list[pa.Array], list[int]]:
        """The columns, and which rows have another number of cells."""
        names, misfits = [str(at) for at in range(self._layout.width)], []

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
                delimiter=self._layout.separator, newlines_in_values=True, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        return [column.combine_chunks() for column in table.columns], misfits

    def _rewritten(self, lines: list[str], starts: np.ndarray, first: int) -> pa.Array:
        """Put the row that begins at each of `starts` on one line of the table's width."""
        mark, width = self._layout.separator, self._layout.width
        for start in starts.tolist():
            try:
                row = self._take_row(lines, start, first + start)
                written = next(csv.reader([row], delimiter=mark, skipinitialspace=True), [])
            except csv.Error:
                raise self._open_quote(first + start) from None
            cells = list(written)
            while cells and not cells[-1].strip():
                cells.pop()
            if len(cells) > width and len(written) == self._layout.padded:
                self._margin.add(first + start)
            elif cells and not len(cells) <= width <= len(cells if mark == " " else written):
                raise self._ragged(first + start, cells if len(written) > width else written)
            quoted = (cell.replace('"', '""') for cell in written[:width])
            lines[start] = '"' + f'"{mark}"'.join(quoted) + '"\n'
        return texts(lines)

    def _take_row(self, lines: list[str], start: int, number: int) -> str:
        """The line at `start` with those that its quoted cells run on into, which are emptied."""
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
        layout, cure = self._layout, "Correct or remove the line."
        others = f"the header on line {layout.titles + 1} has" if layout.names else "most rows have"
        if layout.separator == "," and len(cells) > layout.width:
            cure += " Cells with commas in them need quotes, or semicolons between columns."
        return self._file.error(
            f"line {line} ({reprlib.repr(layout.separator.join(cells))}) has {len(cells)} "
            f"cell(s), but {others} {layout.width}. {cure}"
        )
