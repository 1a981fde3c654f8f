"""What separates the cells of a CSV file's first lines."""

import contextlib
import csv
import re
from collections.abc import Collection
from typing import NamedTuple

from singa_py.data.files import DataFile
from singa_py.data.formats.separators import likely_separators, most_common
from singa_py.data.formats.tables.dates import DATE
from singa_py.data.formats.tables.fields import plain
from singa_py.data.formats.tables.numbers import NUMBER_LIKE

ONE_COLUMN = "\x1f"  # a separator that text does not hold
VALUE = re.compile(f"{NUMBER_LIKE}|{DATE}")
TOP = 12  # rows among which a header is looked for by its names
# In order of precedence: commas also occur in files that they do not separate.
_SEPARATORS = ";\t|,"
# The sample of lines may end inside a quoted cell.
_QUOTED = re.compile(f'(?<![^{_SEPARATORS} \n])"(?:[^"]|"")*+(?:"(?![^{_SEPARATORS} \n])|$)')


class Row(NamedTuple):
    before: int
    last_line: int
    cells: list[str]  # without the empty ones at its end
    written: int  # how many cells the line has, those included

    def count_of(self, names: Collection[str]) -> int:
        """How many of the plain `names` it holds."""
        return len({plain(cell) for cell in self.cells if not VALUE.fullmatch(cell)} & {*names})


def cut(lines: list[str], separator: str) -> list[Row]:
    reader, rows, before = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    # Whatever stops the reader here is met again, and reported, when the rows are read.
    with contextlib.suppress(csv.Error):
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                count = len(cells if separator == " " else written)
                rows.append(Row(before, reader.line_num, cells, count))
            before = reader.line_num
    return rows


def is_one_column(lines: list[str], names: Collection[str]) -> bool:
    """Whether the whole first line is a column's name, rather than a title above the names."""
    top = [line for line in lines if line.strip()][:TOP]
    return plain("".join(top[:1]).strip().strip('"')) in names and not any(
        row.count_of(names) > 1 for mark in _SEPARATORS + " " for row in cut(top[1:], mark)
    )


def find_separator(file: DataFile, lines: list[str], names: Collection[str]) -> str:
    """Of those that cut nearly the most rows into one number of cells, the header's."""
    bare = [line + "\n" for line in _QUOTED.sub("q", "".join(lines)).split("\n")]
    if not (fitting := likely_separators(bare, _SEPARATORS)):
        return " " if most_common(row.written for row in cut(lines, " ")) > 1 else ","
    tops = {mark: cut(lines, mark)[:TOP] for mark in fitting}
    named = {m: max((row.count_of(names) for row in top), default=0) for m, top in tops.items()}
    best, *others = (mark for mark in tops if named[mark] == max(named.values()))
    start = fitting[best][0]
    above = [row for row in cut(bare, best) if row.before < start][-1:]
    for mark in others:
        if above and above[0].written == 1 and {above[0].before, start} <= {*fitting[mark]}:
            return mark
    has_values = any(VALUE.fullmatch(cell) for row in tops[best] for cell in row.cells)
    for mark in others:
        if best != "\t" and not has_values and fitting[mark] == fitting[best]:
            raise file.error(
                f"both {best!r} and {mark!r} cut every row alike. Set data.separator to the one "
                "that stands between the columns."
            )
    return best
