"""How a CSV file is written: its separator, where its table starts, and whether it has names."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from singa_py.data.files import DataFile
from singa_py.data.tables.cells import MISSING
from singa_py.data.tables.dates import DATE
from singa_py.data.tables.fields import plain
from singa_py.data.tables.numbers import NUMBER_LIKE

# In order of precedence: commas also occur in files that they do not separate.
_SEPARATORS = ";\t|,"
_VALUE = re.compile(f"{NUMBER_LIKE}|{DATE}")


class Layout(NamedTuple):
    separator: str
    names: list[str] | None
    width: int
    titles: int
    """How many lines stand above the table."""
    skipped: int
    """How many stand above its first example."""


class _Row(NamedTuple):
    before: int
    last_line: int
    cells: list[str]  # without the empty ones at its end
    written: int  # how many cells the line has, those included


class Hints(NamedTuple):
    """What is known of a file's first row before it is seen."""

    header: bool | None
    names: Collection[str]
    """Some that a header would hold."""
    is_new: bool
    """Whether no table has been read that this one must match."""


def find_layout(file: DataFile, lines: list[str], hints: Hints) -> Layout:
    """Find the table in a file's first lines. Nothing that could be an example is skipped."""
    separator = _separator(lines)
    rows = _rows(lines, separator)
    if not rows:
        raise file.error("the file is empty. Export the table again.")
    written = _commonest([row.written for row in rows])
    width = max(len(row.cells) for row in rows if row.written == written)
    # What stands above the table is narrower than it, and holds text.
    start = next(
        index
        for index, row in enumerate(rows)
        if len(row.cells) >= width or all(map(_VALUE.fullmatch, filter(None, row.cells)))
    )
    first, header = rows[start], hints.header
    if header or (header is None and _is_header(file, first, rows[start + 1 :], hints)):
        return Layout(separator, first.cells, len(first.cells), first.before, first.last_line)
    # With no header to mark the table's start, only a lone cell is surely a title.
    first = next((row for row in rows[:start] if len(row.cells) > 1), first)
    return Layout(separator, None, width, first.before, first.before)


def _commonest(counts: list[int]) -> int:
    seen = Counter(counts)
    return max(seen, key=lambda count: (seen[count], count), default=0)


def _separator(lines: list[str]) -> str:
    """The first that cuts nearly the most rows into one number of cells."""
    agreeing = {}
    for mark in _SEPARATORS:
        counts = [row.written for row in _rows(lines, mark)]
        if (usual := _commonest(counts)) > 1:
            agreeing[mark] = counts.count(usual)
    if agreeing:
        return next(mark for mark, n in agreeing.items() if n >= 0.9 * max(agreeing.values()))
    return " " if _commonest([len(row.cells) for row in _rows(lines, " ")]) > 1 else ","


def _rows(lines: list[str], separator: str) -> list[_Row]:
    reader, rows, before = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    # Whatever stops the reader here is met again, and reported, when the rows are read.
    with contextlib.suppress(csv.Error):
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                count = len(cells if separator == " " else written)
                rows.append(_Row(before, reader.line_num, cells, count))
            before = reader.line_num
    return rows


def _is_header(file: DataFile, first: _Row, body: list[_Row], hints: Hints) -> bool:
    words = {plain(cell) for cell in first.cells if not _VALUE.fullmatch(cell)}
    if words & {plain(name) for name in hints.names}:
        return True
    values, over_values, recurring, fresh = [], 0, 0, 0
    for at, cell in enumerate(first.cells):
        below = [row.cells[at] for row in body if at < len(row.cells)]
        below = [other for other in below if other not in MISSING]
        if _VALUE.fullmatch(cell):
            values.append(cell)
        elif cell in MISSING:
            continue
        elif 2 * sum(bool(_VALUE.fullmatch(other)) for other in below) > len(below):
            over_values += 1
        elif cell in below:
            recurring += 1
        else:
            fresh += 1
    if not values:
        return bool(over_values) or (hints.is_new and fresh > recurring)
    # Columns are also named by years, and pandas names them 0, 1, 2, ...
    counts_up = all(map(str.isdecimal, values)) and all(
        int(b) == int(a) + 1 for a, b in pairwise(values)
    )
    if counts_up and len(values) > 1 and not recurring:
        over_values += bool(fresh and body) or (len(values) > 2 and values[0] == "0")
    if over_values:
        raise file.error(
            f"line {first.before + 1} may be column names or an example. Set data.header = true "
            "or false; if it is an example, look in it for text among numbers."
        )
    return False
