"""A CSV file's dialect: its separator, where its table starts, and whether it has a header."""

import contextlib
import csv
import re
import reprlib
from collections import Counter
from collections.abc import Collection
from itertools import filterfalse, pairwise
from typing import NamedTuple

from singa_py.data.examples import Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.separators import likely_separators, most_common
from singa_py.data.formats.tables.cells import MISSING
from singa_py.data.formats.tables.fields import Spelling, folded
from singa_py.data.formats.tables.values import DATE, NUMBER_LIKE

_ONE_COLUMN = "\x1f"  # a separator that text does not hold
VALUE = re.compile(f"{NUMBER_LIKE}|{DATE}")
_TAB = re.compile(r'((?<!\S)"(?:[^"]|"")*+")|\t')
_OUTER_CELLS = 250  # a row is compared with those below it in this many cells at each side
_TOP = 12  # a header is looked for in this many rows
# In order of precedence: commas also occur in files that they do not separate.
_SEPARATORS = ";\t|,"
# The sample of lines may end inside a quoted cell.
_QUOTED = re.compile(f'(?<![^{_SEPARATORS} \n])"(?:[^"]|"")*+(?:"(?![^{_SEPARATORS} \n])|$)')


class Hints(NamedTuple):
    """What is known about a file before it is opened."""

    spelling: Spelling
    names: Collection[str]
    """Column names that a header is expected to hold."""
    is_new: bool
    """True for the first training file, which has no earlier table to match."""
    optional: Collection[str] = ()
    """Columns that count as empty in a JSON Lines file that never has their keys."""
    unit: Unit = "line"
    """What messages call a line. Those of a workbook's sheet are rows."""

    @property
    def are_tabs_blanks(self) -> bool:
        """Whether tabs and spaces may separate the cells together."""
        return "tabs" not in self.spelling.legacy


class Dialect(NamedTuple):
    separator: str
    names: list[str] | None
    width: int
    titles: int  # lines above the table
    skipped: int  # lines above the first example
    padded: int = 0  # cells in the header's line; those past `width` are a margin for notes


class SampleRow(NamedTuple):
    before: int  # lines above this row
    last_line: int
    cells: list[str]  # without trailing empty cells
    written: int  # the number of cells, with the trailing empty ones

    def count_of(self, names: Collection[str]) -> int:
        """How many of the folded `names` the row holds."""
        return len({*map(folded, filterfalse(VALUE.fullmatch, {*self.cells}))}.intersection(names))

    def outer_cells(self) -> dict[int, str]:
        places = range(len(self.cells))
        return {at: self.cells[at] for at in (*places[:_OUTER_CELLS], *places[-_OUTER_CELLS:])}


def without_tabs(line: str) -> str:
    """Where blanks separate the cells, a tab outside quotes is one more space."""
    return _TAB.sub(lambda found: found[1] or " ", line) if "\t" in line else line


def _split_rows(lines: list[str], separator: str) -> list[SampleRow]:
    reader, rows, before = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    # An error here comes up again when the rows are read, and is reported then.
    with contextlib.suppress(csv.Error):
        for written in reader:
            cells = list(map(str.strip, written))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                count = len(cells if separator == " " else written)
                rows.append(SampleRow(before, reader.line_num, cells, count))
            before = reader.line_num
    return rows


def _rows(lines: list[str], separator: str, hints: Hints) -> list[SampleRow]:
    are_tabs_blanks = separator == " " and hints.are_tabs_blanks
    return _split_rows([*map(without_tabs, lines)] if are_tabs_blanks else lines, separator)


def _is_one_column(lines: list[str], names: Collection[str], hints: Hints) -> bool:
    """Whether the whole first line is a column's name, rather than a title above the names."""
    top = [line for line in lines if line.strip()][:_TOP]
    return folded("".join(top[:1]).strip().strip('"')) in names and not any(
        row.count_of(names) > 1 for mark in _SEPARATORS + " " for row in _rows(top[1:], mark, hints)
    )


def _find_separator(file: DataFile, lines: list[str], names: Collection[str], hints: Hints) -> str:
    """Choose among the likely separators. One that splits the header into known names wins."""
    bare = [line + "\n" for line in _QUOTED.sub("q", "".join(lines)).split("\n")]
    if not (fitting := likely_separators(bare, _SEPARATORS)):
        return " " if most_common(row.written for row in _rows(lines, " ", hints)) > 1 else ","
    if len(fitting) == 1 and "\t" not in fitting:  # splitting wide rows again takes long
        return next(iter(fitting))
    tops = {mark: _split_rows(lines, mark)[:_TOP] for mark in fitting}
    named = {m: max((row.count_of(names) for row in top), default=0) for m, top in tops.items()}
    best, *others = (mark for mark in tops if named[mark] == max(named.values()))
    start = fitting[best][0]
    if best == "\t" and hints.are_tabs_blanks and _are_blanks_separators(bare[start:]):
        return " "
    above = [row for row in _split_rows(bare, best) if row.before < start][-1:]
    # A line that `best` leaves whole, just above its rows, may be another separator's header.
    for mark in others:
        if above and above[0].written == 1 and {above[0].before, start} <= {*fitting[mark]}:
            return mark
    has_values = any(VALUE.fullmatch(cell) for row in tops[best] for cell in row.cells)
    for mark in others:
        if best != "\t" and not has_values and fitting[mark] == fitting[best]:
            raise file.error(
                f"both {best!r} and {mark!r} split every row evenly. Set data.separator to the "
                "one that stands between the columns."
            )
    return best


def _are_blanks_separators(lines: list[str]) -> bool:
    """Whether the tabs in these lines only align the columns, as their spaces do."""
    if len({len(line.split()) for line in lines if line.strip()}) > 1:
        return False
    rows = _split_rows(lines, "\t")
    if len({row.written for row in rows}) > 1 and len({len(row.cells) for row in rows}) > 1:
        return True

    def holds_several_values(cell: str) -> bool:
        words = cell.split()
        values = sum(bool(VALUE.fullmatch(word)) for word in words)
        return values > max(1, len(words) / 2) and not VALUE.fullmatch(cell)

    joined = sum(any(map(holds_several_values, row.outer_cells().values())) for row in rows)
    return 2 * joined > len(rows)


def find_dialect(file: DataFile, lines: list[str], hints: Hints) -> Dialect:
    """Find the table in a file's first lines. Nothing that could be an example is skipped."""
    names, header = {folded(name) for name in hints.names}, hints.spelling.header
    if not hints.is_new and _is_one_column(lines, names, hints):
        separator = _ONE_COLUMN
    else:
        separator = hints.spelling.separator or _find_separator(file, lines, names, hints)
    rows = _rows(lines, separator, hints)
    if not rows:
        raise file.error("the file is empty. Export the table again.")
    written = most_common(row.written for row in rows)
    width = max(len(row.cells) for row in rows if row.written == written)
    filled = most_common(len(row.cells) for row in rows)

    def headed(at: int) -> Dialect:
        row, body = rows[at], rows[at + 1 :]
        cells = row.cells + [""] * (min(filled, row.written) - len(row.cells))
        if _lacks_row_names(row, body, lines):
            cells = ["", *cells]
        return Dialect(separator, cells, len(cells), row.before, row.last_line, row.written)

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
        start = _below_padded_titles(file, rows, start, filled, hints.unit)
        first, body = rows[start], rows[start + 1 :]
        if start and len((short := rows[start - 1]).cells) > 1:
            evidence = _evidence(first, body)
            if evidence["value"] or (evidence["recurring"] and not evidence["over values"]):
                if _lacks_row_names(short, rows[start:], lines):
                    return headed(start - 1)
                raise file.error(
                    f"line {short.before + 1} ({reprlib.repr(separator.join(short.cells))}) has "
                    f"{short.written} cell(s), but most rows have {width}. Give each column a "
                    "name or, if the line is a title, remove it."
                )
        if header or first.count_of(names) or _is_header(file, first, body, names, hints):
            return headed(start)
    # With no header to mark the table's start, only a lone cell is surely a title.
    first = next((row for row in rows[:start] if len(row.cells) > 1), rows[start])
    return Dialect(separator, None, width, first.before, first.before)


def _is_all_values(row: SampleRow) -> bool:
    cells = row.cells[-_OUTER_CELLS:] + row.cells  # a wide row's only text is often at its end
    return all(map(VALUE.fullmatch, filter(None, cells)))


def _named_row(rows: list[SampleRow], names: set[str], filled: int, is_new: bool) -> int | None:
    """The index of the top row that holds most of `names` and differs from the rows below it."""
    ranks = {}
    for at, row in enumerate(rows[:_TOP]):
        if _is_all_values(row):
            break
        # A lone cell may be a title, and one matching name may be a coincidence.
        count = row.count_of(names)
        if count >= (1 if is_new else min(2, filled)) and len(row.cells) >= min(2, filled):
            evidence = _evidence(row, rows[at + 1 :])
            if evidence["over values"] or not evidence["recurring"]:
                is_text = not any(map(VALUE.fullmatch, row.cells))
                ranks[at] = (count, min(len(row.cells), filled), is_text)
    return max(ranks, key=ranks.__getitem__, default=None)


def _below_padded_titles(
    file: DataFile, rows: list[SampleRow], start: int, filled: int, unit: Unit
) -> int:
    """Skip titles that a spreadsheet padded to the table's width, if a header clearly follows."""
    full = next(at for at, row in enumerate(rows) if len(row.cells) >= filled)
    if not start < full < _TOP or any(map(_is_all_values, rows[start:full])):
        return start
    evidence = _evidence(rows[full], rows[full + 1 :])
    if evidence["value"] or (evidence["recurring"] and not evidence["over values"]):
        return start
    if not evidence["over values"] and evidence["new class"]:
        raise file.error(
            f"the column names may be on {unit} {rows[start].before + 1} or on {unit} "
            f"{rows[full].before + 1}. Remove any title, and give each column a name."
        )
    return full if evidence["over values"] else start


def _lacks_row_names(header: SampleRow, body: list[SampleRow], lines: list[str]) -> bool:
    """R's write.table begins each row with a quoted name, for which the header has no cell."""
    return (
        most_common(row.written for row in body) == header.written + 1
        and all(lines[row.before].startswith('"') for row in [header, *body])
        and len({row.cells[0] for row in body}) == len(body)
    )


def _below(body: list[SampleRow], at: int) -> list[str]:
    return [row.cells[at] for row in body if at < len(row.cells) and row.cells[at] not in MISSING]


def _evidence(first: SampleRow, body: list[SampleRow]) -> Counter[str]:
    """Count a row's cells by how they compare with the columns below them.

    A number or date is a "value". Text is "over values", "recurring" in its column, or "fresh".
    Fresh text above a column of few distinct values is also a "new class".
    """
    # Files that were joined repeat their header now and then.
    others = [row for row in body if row.cells != first.cells]
    body = others if len(others) >= 0.9 * len(body) else body
    evidence: Counter[str] = Counter()
    for at, cell in first.outer_cells().items():
        if VALUE.fullmatch(cell):
            evidence["value"] += 1
        elif cell not in MISSING:
            below = _below(body, at)
            if 2 * sum(bool(VALUE.fullmatch(other)) for other in below) > len(below):
                evidence["over values"] += 1
            elif cell in below:
                evidence["recurring"] += 1
            else:
                evidence["fresh"] += 1
                evidence["new class"] += 2 * len(set(below)) <= len(below)
    return evidence


def _is_header(
    file: DataFile, first: SampleRow, body: list[SampleRow], names: set[str], hints: Hints
) -> bool:
    is_new = hints.is_new
    if not is_new and first.cells[1:] and names.issuperset(map(folded, first.cells)):
        return True
    evidence = _evidence(first, body)
    if not evidence["value"]:
        return bool(evidence["over values"]) or (
            is_new and evidence["fresh"] > evidence["recurring"]
        )
    if evidence["over values"] or (
        not evidence["recurring"] and _values_look_like_names(first, body, evidence, is_new)
    ):
        # An expected name such as 2014 settles the doubt, unless it may mean a position.
        width = len(first.cells)
        named = names.intersection(map(folded, first.cells)) - {*map(str, range(-width, width))}
        if len(named) >= (1 if is_new else 2):
            return True
        raise file.error(
            f"{hints.unit} {first.before + 1} may be column names or an example. Set data.header "
            "= true or false; if it is an example, look in it for text among numbers."
        )
    return False


def _values_look_like_names(
    first: SampleRow, body: list[SampleRow], evidence: Counter[str], is_new: bool
) -> bool:
    """Whether the row's values may be column names: years, wavelengths, dates, or 0, 1, 2, ..."""
    values = {at: cell for at, cell in enumerate(first.cells) if VALUE.fullmatch(cell)}
    cells = list(values.values())
    counts_up = all(map(str.isdecimal, cells)) and all(
        int(b) == int(a) + 1 for a, b in pairwise(cells)
    )
    if (
        counts_up
        and cells[1:]
        and ((evidence["fresh"] and body) or (cells[2:] and cells[0] == "0"))
    ):
        return True
    if not is_new:
        return False
    numbers, gaps = [], []  # a gap is the distance from the column's range, minus its width
    is_outside = True
    for at, cell in first.outer_cells().items():
        if at not in values:
            continue
        below = _below(body, at)
        if (own := _numbers([cell])) and (column := _numbers(below)):
            low, high = min(column), max(column)
            numbers += own
            is_outside &= not low <= own[0] <= high
            gaps.append(max(low - own[0], own[0] - high) - (high - low))
        elif re.fullmatch(DATE, cell) and below and len(_numbers(below)) == len(below):
            return True
    increase = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    if evidence["new class"]:
        return increase or (is_outside and bool(numbers))
    return increase and len(body) >= _TOP and min(gaps) > 0


def _numbers(cells: list[str]) -> list[float]:
    numbers = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            numbers.append(float(cell.replace(",", ".")))
    return numbers
