"""Examples from a CSV file of numbers: one column is the target, the others are the inputs."""

import io
import math
import reprlib
from array import array
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from singa_py.data.dialect import DecimalMark, Layout, Row, find_layout, is_number
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.errors import JobError

_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}


@dataclass(frozen=True)
class Columns:
    """The training table's columns, which the other tables must match."""

    names: tuple[str, ...] | None
    width: int
    target: int


def read_table(
    file: DataFile,
    *,
    target: str | int = -1,
    header: bool | None = None,
    decimal: str | None = None,
    like: Columns | None = None,
) -> tuple[Examples, Columns]:
    """Read a table; with `like`, take those columns, in that order, and that target."""
    with file.open() as stream, io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as text:
        try:
            table = _Table(file, find_layout(file, text, header))
            columns = like or Columns(table.names, table.width, table.find_target(target))
            return table.read(columns, decimal), columns
        except UnicodeDecodeError:
            raise file.error(
                "this is not UTF-8 text. Save the table as CSV in UTF-8; IDX and .npy files "
                'are given in pairs, as in train = { x = "x.npy", y = "y.npy" }.'
            ) from None


class _Table:
    def __init__(self, file: DataFile, layout: Layout) -> None:
        self.file = file
        self.layout = layout
        self.width = layout.width
        if self.width < 2:
            raise file.error(
                "found one column, but a table needs inputs and a target. Separate the columns "
                "with commas, semicolons, tabs, pipes or spaces."
            )
        self.names = self._names(layout.header) if layout.header else None

    def _names(self, header: Row) -> tuple[str, ...]:
        names = tuple(cell.strip() for cell in header.cells)
        if "" in names:
            raise self.file.error(
                f"line {header.line}: column {names.index('') + 1} has no name. Name it, or, if "
                "it only numbers the rows, remove it (in pandas, save with index=False)."
            )
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise self.file.error(
                f"line {header.line}: {count} columns are named {reprlib.repr(name)}. "
                "Keep one header row, with a different name for each column."
            )
        return names

    def find_target(self, target: str | int) -> int:
        if isinstance(target, int):
            if not -self.width <= target < self.width:
                raise self.file.error(
                    f"data.target is {target}, but the table has {self.width} columns. "
                    f"Give a position from 0 to {self.width - 1}, or -1 for the last."
                )
            return target % self.width
        if self.names is None:
            raise self.file.error(
                f"data.target names the column {target!r}, but no header was found. Give the "
                "column's position, or set data.header = true if the first row holds names."
            )
        return self._find(self.names, target, "data.target names")

    def _find(self, names: tuple[str, ...], name: str, wanted_by: str) -> int:
        if name in names:
            return names.index(name)
        alike = [index for index, other in enumerate(names) if _plain(other) == _plain(name)]
        if len(alike) == 1:
            return alike[0]
        nearest = get_close_matches(name, names, n=1, cutoff=0)[0]
        raise self.file.error(
            f"{wanted_by} the column {name!r}, which this table lacks; the nearest is "
            f"{nearest!r}. Correct the name, or add the column."
        )

    def _positions(self, columns: Columns) -> list[int]:
        """Where each of `columns` stands in this table."""
        if self.names and columns.names and self.names != columns.names:
            found = [self._find(self.names, name, "data.train has") for name in columns.names]
            if len(set(found)) == len(found):
                return found
        elif self.width == columns.width:
            return list(range(self.width))
        raise self.file.error(
            f"has {self.width} columns that do not match the {columns.width} of data.train. "
            "Give both tables the same columns."
        )

    def read(self, columns: Columns, decimal: str | None) -> Examples:
        positions = self._positions(columns)
        positions.append(positions.pop(columns.target))
        mark = DecimalMark(self.file, self.layout.separator, decimal)
        x, y, lines = array("f"), array("f"), array("q")
        for row in self.layout.body:
            if not len(row.cells) <= self.width <= row.written:
                raise self._ragged(row)
            row.cells.extend([""] * (self.width - len(row.cells)))
            try:
                values = array("f", mark.numbers(row.line, [row.cells[at] for at in positions]))
            except ValueError:
                raise self._bad_cell(row, positions, first=not lines) from None
            if not all(map(math.isfinite, values)):
                raise self._bad_cell(row, positions, first=not lines)
            y.append(values.pop())
            x.extend(values)
            lines.append(row.line)
        if not lines:
            raise self.file.error("has a header but no examples. Export the table again.")
        mark.check_settled()
        return Examples(
            {
                "x": np.frombuffer(x, np.float32).reshape(len(lines), -1),
                "y": np.frombuffer(y, np.float32),
            },
            {"x": self.file, "y": self.file},
            np.frombuffer(lines, np.int64),
            "line",
        )

    def _ragged(self, row: Row) -> JobError:
        header = self.layout.header
        others = f"the header on line {header.line} has" if header else "most rows have"
        cure = "Correct or remove the line."
        if self.layout.separator == "," and len(row.cells) > self.width:
            cure += " Numbers with commas in them need quotes, or semicolons between columns."
        shown = reprlib.repr(self.layout.separator.join(row.cells))
        return self.file.error(
            f"line {row.line} ({shown}) has {len(row.cells)} cell(s), "
            f"but {others} {self.width}. {cure}"
        )

    def _bad_cell(self, row: Row, positions: list[int], first: bool) -> JobError:
        problems = ((at, _problem(row.cells[at].strip())) for at in sorted(positions))
        at, problem = next((at, problem) for at, problem in problems if problem)
        column = f"column {at + 1}" + (f" ({self.names[at]})" if self.names else "")
        if first and not self.names:
            problem += " If this line names the columns, set data.header = true."
        return self.file.error(f"line {row.line}, {column}: {problem}")


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _problem(cell: str) -> str:
    """Why a cell cannot be used, or "" if it can."""
    shown = reprlib.repr(cell)
    if cell.casefold() in _MISSING:
        return f"the value is missing ({shown}). Fill it in or remove the row."
    if not is_number(cell):
        return (
            f"{shown} is not a number. Below the header, every cell must be a plain number: "
            "encode categories and dates, and remove units, totals and thousands separators."
        )
    if not math.isfinite(array("f", [float(cell.replace(",", "."))])[0]):
        return f"{shown} is not a finite float32. Replace the value or remove the row."
    return ""
