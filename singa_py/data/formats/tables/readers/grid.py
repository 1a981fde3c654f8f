"""A sheet's cells as people keep them, tidied into rows like those of a CSV file."""

import datetime
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from python_calamine import CellError

from singa_py.data.formats.tables.cells import LAST_EXACT_DOUBLE
from singa_py.data.formats.tables.readers.formulas import Formulas
from singa_py.data.formats.tables.readers.totals import LABEL, LAST_ROWS
from singa_py.data.formats.tables.values import number_pattern

Merge = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of its first cell and of its last, from 0."""

LINE_BREAK = "\x1e"
"""Stands for a line break within a cell, so that a line's number is its row's."""
_TOP = 12  # a header of two rows is looked for in this many
_MOST_LABELS = 2  # the cells of a row of totals that are not formulas
_POINT, _COMMA = (re.compile(number_pattern(mark)) for mark in ".,")


class Unreadable(Exception):
    """The sheet holds no table that can be read without a guess."""


class Grid:
    """Rows of equal length from cell A1, with "" for an empty cell. No step moves a row."""

    def __init__(self, rows: list[list[Any]]) -> None:
        self._rows, self.notes = rows, list[str]()

    def _filled(self, row: int) -> list[Any]:
        return [cell for cell in self._rows[row] if cell != ""]

    def _clear(self, rows: list[int], what: str) -> None:
        for row in rows:
            self._rows[row] = [""] * len(self._rows[row])
        if rows:
            self.notes.append(f"{len(rows):,} {what} are skipped, the first on row {rows[0] + 1}.")

    def _last_rows(self) -> Iterator[int]:
        """Those that are not empty, from the bottom."""
        return filter(self._filled, reversed(range(len(self._rows))))

    def skip_footnotes(self) -> None:
        """Lone cells of text, set off from the end of a wider table by an empty row."""
        lone: list[int] = []
        for row in self._last_rows():
            first, *others = self._filled(row)
            if others[1:]:  # of two columns, a lone text may be an example without its target
                below = [at for at in lone if not self._filled(at - 1)]
                self._clear(sorted(at for at in lone if below and at >= below[-1]), "footnote(s)")
            if others or not isinstance(first, str):
                return
            lone.append(row)

    def skip_totals(self, formulas: Formulas) -> None:
        """Rows that sum the cells above them, or that end the table with other such formulas."""
        summaries = {
            row: is_sum
            for row, is_sum in formulas.summaries.items()
            if row >= len(self._rows) or self._constants(row, formulas) <= _MOST_LABELS
        }
        totals = {row for row, is_sum in summaries.items() if is_sum}
        last = [row for row, _ in zip(self._last_rows(), range(LAST_ROWS), strict=False)]
        totals.update(row for row in last if self._holds_labelled_sum(row, totals))
        end = next((x for x in self._last_rows() if x not in summaries and x not in totals), 0)
        totals.update(row for row in summaries if row > end)
        for row in totals:
            formulas.uncomputed.pop(row, None)
        self._clear(sorted(row for row in totals if row < len(self._rows)), "row(s) of totals")

    def _constants(self, row: int, formulas: Formulas) -> int:
        computed = 0 if row in formulas.uncomputed else formulas.counts[row]
        return len(self._filled(row)) - computed

    def _holds_labelled_sum(self, row: int, skipped: set[int]) -> bool:
        if not re.fullmatch(LABEL, str(self._filled(row)[0])):
            return False
        above = [cells for at, cells in enumerate(self._rows[:row]) if at not in skipped]
        for column, cell in enumerate(self._rows[row]):
            terms = [x[column] for x in above if _is_number(x[column])] if _is_number(cell) else []
            # A sum that is no larger than its terms could be any example's value.
            is_large = terms and abs(cell) > max(map(abs, terms))
            if is_large and math.isclose(sum(terms), cell, rel_tol=1e-3):
                return True
        return False

    def empty_errors(self) -> None:
        places = [
            (row, column)
            for row, cells in enumerate(self._rows)
            if CellError in map(type, cells)
            for column, cell in enumerate(cells)
            if isinstance(cell, CellError)
        ]
        for row, column in places:
            self._rows[row][column] = ""
        if places:
            self.notes.append(
                f"{len(places):,} cell(s) hold errors such as #DIV/0!, and count as missing, the "
                f"first in {_address(*places[0])}."
            )

    def unmerge(self, merges: list[Merge]) -> None:
        """A value merged down a column holds for each of its rows. Other merges keep one cell."""
        height, width = len(self._rows), len(self._rows[0])
        merges = [(first, last) for first, last in merges if first[0] < height and first[1] < width]
        own = list(filter(self._filled, range(height)))
        for row in own[:_TOP]:
            if spans := [(a[1], b[1]) for a, b in merges if a[0] == row == b[0]]:
                self._join_header(row, spans)
        has_cells = set(own)
        for (top, left), (bottom, right) in merges:
            if left == right and (value := self._rows[top][left]) != "":
                for row in filter(has_cells.__contains__, range(top + 1, min(bottom + 1, height))):
                    self._rows[row][left] = value

    def _join_header(self, row: int, spans: list[tuple[int, int]]) -> None:
        """If the row has headings that span the names of several columns, make the two rows one."""
        if row + 1 == len(self._rows):
            return
        upper, lower = self._rows[row : row + 2]
        headings = {at: upper[a] for a, b in spans for at in range(a, min(b + 1, len(upper)))}
        is_title = len(self._filled(row)) == 1 and all(lower[at] != "" for at in headings)
        others = [at for at, cell in enumerate(upper) if cell != "" and at not in headings]
        if (
            is_title
            or not all(isinstance(cell, str) for cell in lower)
            or any(lower[at] == "" for at in headings)
            or any(lower[at] != "" for at in others)
        ):
            return
        counts = Counter(lower)
        for at, heading in headings.items():
            if counts[lower[at]] > 1:
                lower[at] = f"{_text(heading)} {lower[at]}"
        for at in others:
            lower[at] = upper[at]
        upper[:] = [""] * len(upper)

    def point_decimals(self, stated: str | None) -> None:
        """Numbers that are stored as text may have a decimal comma. Give them a point."""
        marks, cells = set[str](), list[tuple[int, int, bool]]()
        for column, own in enumerate(zip(*self._rows, strict=True)):
            texts = {at: x.strip() for at, x in enumerate(own) if isinstance(x, str) and x}
            if not any("," in text or "." in text for text in texts.values()):
                continue
            fits = {at: (_POINT.fullmatch(x), _COMMA.fullmatch(x)) for at, x in texts.items()}
            if 2 * sum(not any(both) for both in fits.values()) > len(own) - own.count(""):
                continue  # no column of numbers
            for row, (as_point, as_comma) in fits.items():
                if bool(as_point) != bool(as_comma):
                    marks.add("." if as_point else ",")
                if as_comma and re.search("[.,]", texts[row]):
                    cells.append((row, column, bool(as_point)))
        mark = stated or (marks.pop() if len(marks) == 1 else None)
        for row, column, fits_both in cells:
            text = self._rows[row][column]
            if fits_both and mark is None and ("," in text or marks):
                raise Unreadable(
                    f"cell {_address(row, column)}: the text {reprlib.repr(text)} may have "
                    "decimals or thousands. Store it as a number, or set data.decimal."
                )
            if not fits_both or mark == ",":
                self._rows[row][column] = text.replace(".", "").replace(",", ".")

    def lines(self) -> Iterator[list[str]]:
        """The rows as text, within the table's columns. A lone cell outside them is a title."""
        used = set[int]()
        for cells in self._rows:
            if len(cells) - cells.count("") > 1:
                used.update(at for at, cell in enumerate(cells) if cell != "")
        if not used:
            used = {at for cells in self._rows for at, cell in enumerate(cells) if cell != ""}
        left, right = min(used, default=0), max(used, default=0) + 1
        for cells in self._rows:
            own = cells[left:right]
            yield list(map(_text, own)) if own.count("") < len(own) else []


def _is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def _text(cell: Any) -> str:
    match cell:
        case str():
            return re.sub("\r\n?|\n", LINE_BREAK, cell) if "\n" in cell or "\r" in cell else cell
        case float() if cell.is_integer() and abs(cell) < LAST_EXACT_DOUBLE:
            return str(int(cell))
        case bool():
            return str(cell).lower()
        case datetime.timedelta():
            return _text(cell.total_seconds())
    return str(cell)


def _address(row: int, column: int) -> str:
    letters = ""
    while column >= 0:
        column, letter = divmod(column, 26)
        column, letters = column - 1, chr(ord("A") + letter) + letters
    return f"{letters}{row + 1}"
