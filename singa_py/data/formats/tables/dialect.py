"""How a CSV file is laid out: where its table starts, and whether it has names."""

import contextlib
import re
import reprlib
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from singa_py.data.files import DataFile
from singa_py.data.formats.separators import most_common
from singa_py.data.formats.tables.cells import MISSING
from singa_py.data.formats.tables.dates import DATE
from singa_py.data.formats.tables.fields import Spelling, plain
from singa_py.data.formats.tables.separator import (
    ONE_COLUMN,
    TOP,
    VALUE,
    Row,
    cut,
    find_separator,
    is_one_column,
)


class Layout(NamedTuple):
    separator: str
    names: list[str] | None
    width: int
    titles: int
    """How many lines stand above the table."""
    skipped: int
    """How many stand above its first example."""
    padded: int = 0
    """How many cells the header is written with. Those past its names are a margin."""


class Hints(NamedTuple):
    """What is known of a file before it is seen."""

    spelling: Spelling
    names: Collection[str]
    """Some that a header would hold."""
    is_new: bool
    """Whether no table has been read that this one must match."""


def find_layout(file: DataFile, lines: list[str], hints: Hints) -> Layout:
    """Find the table in a file's first lines. Nothing that could be an example is skipped."""
    names, header = {plain(name) for name in hints.names}, hints.spelling.header
    if not hints.is_new and is_one_column(lines, names):
        separator = ONE_COLUMN
    else:
        separator = hints.spelling.separator or find_separator(file, lines, names)
    rows = cut(lines, separator)
    if not rows:
        raise file.error("the file is empty. Export the table again.")
    written = most_common(row.written for row in rows)
    width = max(len(row.cells) for row in rows if row.written == written)
    filled = most_common(len(row.cells) for row in rows)

    def headed(at: int) -> Layout:
        row, body = rows[at], rows[at + 1 :]
        cells = row.cells + [""] * (min(filled, row.written) - len(row.cells))
        if _lacks_row_names(row, body, lines):
            cells = ["", *cells]
        return Layout(separator, cells, len(cells), row.before, row.last_line, row.written)

    if header is not False or not hints.is_new:
        named = _named_row(rows, names, filled, hints.is_new)
        if named is not None:
            return headed(named)
    start = next(
        at
        for at, row in enumerate(rows)
        if len(row.cells) >= width
        or (len(row.cells) > 1 and row.written >= width)
        or _is_all_values(row)
    )
    if header is not False:
        start = _below_padded_titles(file, rows, start, filled)
        first, body = rows[start], rows[start + 1 :]
        if start and len((short := rows[start - 1]).cells) > 1:
            signs = _signs(first, body)
            if signs["value"] or (signs["recurring"] and not signs["over values"]):
                if _lacks_row_names(short, rows[start:], lines):
                    return headed(start - 1)
                raise file.error(
                    f"line {short.before + 1} ({reprlib.repr(separator.join(short.cells))}) has "
                    f"{short.written} cell(s), but most rows have {width}. Give each column a "
                    "name or, if the line is a title, remove it."
                )
        if header or first.count_of(names) or _is_header(file, first, body, hints.is_new):
            return headed(start)
    # With no header to mark the table's start, only a lone cell is surely a title.
    first = next((row for row in rows[:start] if len(row.cells) > 1), rows[start])
    return Layout(separator, None, width, first.before, first.before)


def _is_all_values(row: Row) -> bool:
    return all(map(VALUE.fullmatch, filter(None, row.cells)))


def _named_row(rows: list[Row], names: set[str], filled: int, is_new: bool) -> int | None:
    """The row near the top that holds the most of the names, and is not like the rows below."""
    ranks = {}
    for at, row in enumerate(rows[:TOP]):
        if _is_all_values(row):
            break
        # A lone cell may be a title, and one name of several a coincidence.
        count = row.count_of(names)
        if count >= (1 if is_new else min(2, filled)) and len(row.cells) >= min(2, filled):
            signs = _signs(row, rows[at + 1 :])
            if signs["over values"] or not signs["recurring"]:
                is_text = not any(map(VALUE.fullmatch, row.cells))
                ranks[at] = (count, min(len(row.cells), filled), is_text)
    return max(ranks, key=ranks.__getitem__, default=None)


def _below_padded_titles(file: DataFile, rows: list[Row], start: int, filled: int) -> int:
    """A spreadsheet pads titles to the table's width, so only a sure header below shows them."""
    full = next(at for at, row in enumerate(rows) if len(row.cells) >= filled)
    if not start < full < TOP or any(map(_is_all_values, rows[start:full])):
        return start
    signs = _signs(rows[full], rows[full + 1 :])
    if signs["value"] or (signs["recurring"] and not signs["over values"]):
        return start
    if not signs["over values"] and signs["new class"]:
        raise file.error(
            f"the column names may be on line {rows[start].before + 1} or on line "
            f"{rows[full].before + 1}. Remove any title, and give each column a name."
        )
    return full if signs["over values"] else start


def _lacks_row_names(header: Row, body: list[Row], lines: list[str]) -> bool:
    """R's write.table begins each row with a quoted name, for which the header has no cell."""
    return (
        most_common(row.written for row in body) == header.written + 1
        and all(lines[row.before].startswith('"') for row in [header, *body])
        and len({row.cells[0] for row in body}) == len(body)
    )


def _below(body: list[Row], at: int) -> list[str]:
    return [row.cells[at] for row in body if at < len(row.cells) and row.cells[at] not in MISSING]


def _signs(first: Row, body: list[Row]) -> Counter[str]:
    """How the cells of a row compare with the columns below them."""
    # Files that were joined repeat their header now and then.
    others = [row for row in body if row.cells != first.cells]
    body = others if len(others) >= 0.9 * len(body) else body
    signs: Counter[str] = Counter()
    for at, cell in enumerate(first.cells):
        if VALUE.fullmatch(cell):
            signs["value"] += 1
        elif cell not in MISSING:
            below = _below(body, at)
            if 2 * sum(bool(VALUE.fullmatch(other)) for other in below) > len(below):
                signs["over values"] += 1
            elif cell in below:
                signs["recurring"] += 1
            else:
                signs["fresh"] += 1
                signs["new class"] += 2 * len(set(below)) <= len(below)
    return signs


def _is_header(file: DataFile, first: Row, body: list[Row], is_new: bool) -> bool:
    signs = _signs(first, body)
    if not signs["value"]:
        return bool(signs["over values"]) or (is_new and signs["fresh"] > signs["recurring"])
    if signs["over values"] or (
        not signs["recurring"] and _values_look_like_names(first, body, signs, is_new)
    ):
        raise file.error(
            f"line {first.before + 1} may be column names or an example. Set data.header = true "
            "or false; if it is an example, look in it for text among numbers."
        )
    return False


def _values_look_like_names(first: Row, body: list[Row], signs: Counter[str], is_new: bool) -> bool:
    """Columns are also named by years, wavelengths and dates, and by pandas 0, 1, 2, ..."""
    values = {at: cell for at, cell in enumerate(first.cells) if VALUE.fullmatch(cell)}
    cells = list(values.values())
    counts_up = all(map(str.isdecimal, cells)) and all(
        int(b) == int(a) + 1 for a, b in pairwise(cells)
    )
    if counts_up and cells[1:] and ((signs["fresh"] and body) or (cells[2:] and cells[0] == "0")):
        return True
    if not is_new:
        return False
    numbers, gaps = [], []  # a gap is how far outside its column's range, less the range
    is_outside = True
    for at, cell in values.items():
        below = _below(body, at)
        if (own := _numbers([cell])) and (column := _numbers(below)):
            low, high = min(column), max(column)
            numbers += own
            is_outside &= not low <= own[0] <= high
            gaps.append(max(low - own[0], own[0] - high) - (high - low))
        elif re.fullmatch(DATE, cell) and below and len(_numbers(below)) == len(below):
            return True
    increase = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    if signs["new class"]:
        return increase or (is_outside and bool(numbers))
    return increase and len(body) >= TOP and min(gaps) > 0


def _numbers(cells: list[str]) -> list[float]:
    numbers = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            numbers.append(float(cell.replace(",", ".")))
    return numbers
