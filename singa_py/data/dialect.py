"""How a CSV file is written: its separator, where its table starts, and its decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple, TextIO

from singa_py.data.files import DataFile

# In order of precedence: commas and spaces also occur in files that they do not separate.
_SEPARATORS = ";\t|, "
_SAMPLE = 100  # rows from which the separator and the header are found
_WORD = re.compile(r"[^\W\d_eE]")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at its end
    written: int  # how many cells the line has, those included


class Layout(NamedTuple):
    separator: str
    header: Row | None
    width: int
    body: Iterator[Row]


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell  # float() would take the code 2024_01 for a number


def find_layout(file: DataFile, text: TextIO, has_header: bool | None) -> Layout:
    """Find the table in `text`. Nothing that could be an example is skipped."""
    lines = list(islice(text, _SAMPLE))
    numeric = [line for line in lines if line.strip() and not _WORD.search(line)] or lines
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line.strip() for line in numeric))
    rows = _rows(file, chain(lines, text), separator)
    sample = list(islice(rows, _SAMPLE))
    if not sample:
        raise file.error("the file is empty. Export the table again.")

    widths = Counter(len(row.cells) for row in sample)
    width = max(widths, key=lambda cells: (widths[cells], cells))
    # What stands above the table is narrower than it, and holds text.
    start = next(
        index
        for index, row in enumerate(sample)
        if len(row.cells) >= width or all(map(is_number, filter(None, row.cells)))
    )
    first = sample[start]
    if has_header or (has_header is None and _is_header(file, first)):
        return Layout(separator, first, len(first.cells), chain(sample[start + 1 :], rows))
    # With no header to mark the table's start, only a lone cell is surely a title.
    start = next((index for index in range(start) if len(sample[index].cells) > 1), start)
    return Layout(separator, None, width, chain(sample[start:], rows))


def _rows(file: DataFile, lines: Iterator[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            written = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, cells, written)
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.error(f"line {line}: {error}. Look for a quote that is never closed.") from None


def _is_header(file: DataFile, row: Row) -> bool:
    cells = [cell.strip() for cell in row.cells]
    # pandas names the columns 0, 1, 2, ... when it is given no names.
    if len(cells) > 2 and cells == [str(position) for position in range(len(cells))]:
        raise file.error(
            f"line {row.line} counts 0, 1, 2, ..., and may be column names or an example. "
            "Set data.header = true or false."
        )
    return not any(map(is_number, cells))


class DecimalMark:
    """Reads a file's numbers, all of which must use one decimal mark that is beyond doubt."""

    def __init__(self, file: DataFile, separator: str, stated: str | None) -> None:
        self._file = file
        self._mark = stated
        self._evidence = f'data.decimal is "{stated}"'
        self._settled = stated is not None
        # Files that group digits with points are those that are separated by semicolons.
        self._may_group = ",." if separator == ";" else ","

    def numbers(self, line: int, cells: list[str]) -> list[float]:
        """The cells' values; ValueError if one is not a number."""
        text = "".join(cells)
        if "_" in text:
            raise ValueError(text)
        with_points = [cell.replace(",", ".") for cell in cells] if "," in text else cells
        values = list(map(float, with_points))
        for mark in ".,":
            if mark in text and not (self._settled and mark == self._mark):
                self._note(mark, line, [cell.strip() for cell in cells if mark in cell])
        return values

    def _note(self, mark: str, line: int, cells: list[str]) -> None:
        if self._mark is None:
            self._mark, self._evidence = mark, f"line {line} has {cells[0]!r}"
        if mark != self._mark:
            raise self._file.error(
                f"line {line} has {cells[0]!r}, but {self._evidence}. Save the numbers with "
                "one decimal mark and no thousands separators."
            )
        self._settled = mark not in self._may_group or not all(map(_GROUPED.fullmatch, cells))

    def check_settled(self) -> None:
        """Call after the last row: any number in the file may settle what 1,234 means."""
        if self._mark and not self._settled:
            raise self._file.error(
                f'{self._evidence}, where "{self._mark}" may mark decimals or thousands. Set '
                f'data.decimal = "{self._mark}", or save the file with no thousands separators.'
            )
