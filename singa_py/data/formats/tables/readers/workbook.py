"""Reading a sheet of a workbook. It is tidied once, into the data cache, and then read as CSV is.

So titles, headers, empty rows and side notes follow one set of rules.
"""

import contextlib
import csv
import itertools
import reprlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import pyarrow.compute as pc
import python_calamine as calamine
from msgspec.structs import replace

from singa_py.data import cache
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import Chunk, Sheet
from singa_py.data.formats.tables.fields import Spelling, folded
from singa_py.data.formats.tables.readers.delimited import open_delimited
from singa_py.data.formats.tables.readers.dialect import Hints
from singa_py.data.formats.tables.readers.formulas import Formulas, check_size, formulas_of
from singa_py.data.formats.tables.readers.grid import LINE_BREAK, Grid, Unreadable
from singa_py.errors import JobError

_MOST_BYTES = 1 << 30  # unzipped
_TOP = 12  # a sheet's header is looked for in this many rows that are not empty
_ROWS, _FACTS = "rows.csv", "facts.json"


class _Facts(msgspec.Struct):
    notes: list[str]
    problem: str | None
    """It counts only if this is the sheet to read."""
    top: list[list[str]]


class _InSheet(DataFile):
    def error(self, problem: str) -> JobError:
        return super().error(f"sheet {self.sheet!r}: {problem}")


def open_workbook(file: DataFile, stream: Any, hints: Hints, stack: contextlib.ExitStack) -> Sheet:
    """`stack` keeps open what the sheet's chunks are read from."""
    with _explaining(file):
        book = _Book(file, stream)

    def tidied(name: str) -> tuple[Path, _Facts]:
        spelling = hints.spelling
        key = ("sheet", name, spelling.decimal, spelling.check_totals)
        folder = stack.enter_context(
            cache.prepared([file], key, lambda folder: book.tidy(name, spelling, folder))
        )
        return folder, msgspec.json.decode((folder / _FACTS).read_bytes(), type=_Facts)

    if (name := book.stated(hints)) is None:
        name = _likely_sheet(file, {x: tidied(x)[1].top for x in book.visible}, hints)
    (folder, facts), within = tidied(name), _InSheet(file.path, file.named_by, sheet=name)
    if facts.problem or not facts.top:
        raise within.error(facts.problem or "it is empty. Name another in data.sheet.")
    text = stack.enter_context((folder / _ROWS).open(encoding="utf-8"))
    as_rows = hints._replace(spelling=replace(hints.spelling, separator=","), unit="row")
    sheet = open_delimited(within, text, as_rows)
    sheet.notes[:0] = [f"the sheet {name!r} is read."] if book.visible[1:] else []
    sheet.notes += facts.notes
    sheet.names = sheet.names and [name.replace(LINE_BREAK, " ") for name in sheet.names]
    sheet.chunks = (
        Chunk([pc.replace_substring(x, LINE_BREAK, "\n") for x in columns], places)
        for columns, places in sheet.chunks
    )
    sheet.separator = None  # every decimal mark is now a point
    return sheet


@contextlib.contextmanager
def _explaining(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise file.error(
            f"it is no workbook, or a damaged one, or has a password ({error}). Save it again as "
            ".xlsx without one or, if it is an archive, unzip it."
        ) from None


class _Book:
    def __init__(self, file: DataFile, stream: Any) -> None:
        self._file = file
        self._archive = zipfile.ZipFile(stream) if stream.read(2) == b"PK" else None
        members = self._archive.infolist() if self._archive else []
        self._members = {member.filename for member in members}
        if "xl/workbook.bin" in self._members:
            raise file.error("binary workbooks (.xlsb) are not read. Save it as .xlsx.")
        if sum(member.file_size for member in members) > _MOST_BYTES:
            raise file.error(
                f"unzipped, it is past the limit of {_MOST_BYTES >> 30} GiB for a workbook. Save "
                "the table as CSV or Parquet."
            )
        stream.seek(0)
        self._book = calamine.CalamineWorkbook.from_filelike(stream)
        sheets = [
            x for x in self._book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        self.names = [sheet.name for sheet in sheets]
        self.visible = [x.name for x in sheets if x.visible == calamine.SheetVisibleEnum.Visible]

    def stated(self, hints: Hints) -> str | None:
        """The sheet of data.sheet. A later workbook of one sheet may give it any name."""
        is_own = self._file.sheet is not None
        stated = self._file.sheet if is_own else hints.spelling.sheet
        if stated is None or isinstance(stated, dict):
            return None
        named = [name for name in self.names if folded(name) == folded(str(stated))]
        named = [str(stated)] if stated in named else named
        is_position = str(stated).isdecimal() and int(stated) < len(self.names)
        if is_position and (isinstance(stated, int) or not named):
            return self.names[int(stated)]
        if named:
            return named[0]
        if len(self.visible) == 1 and not hints.is_new and not is_own:
            return self.visible[0]
        raise self._file.error(
            f"it has no sheet {stated!r}, only {_listed(self.names)}. Correct data.sheet."
        )

    def tidy(self, name: str, spelling: Spelling, folder: Path) -> None:
        formulas, merges = Formulas(), []
        is_ods = "content.xml" in self._members
        with _explaining(self._file):
            if self._archive and not is_ods:
                formulas = formulas_of(self._file, self._archive, name)
            sheet = self._book.get_sheet_by_name(name, load_merged_cells=not is_ods)
            merges = [] if is_ods else sheet.merged_cell_ranges
        last_row, last_column = sheet.end or (0, 0)
        check_size(self._file, name, last_row + 1, last_column + 1)
        grid = Grid(sheet.to_python(skip_empty_area=False, preserve_errors=True) or [[""]])
        problem = None
        grid.skip_footnotes()
        if spelling.check_totals is not False:
            grid.skip_totals(formulas)
        grid.unmerge(merges)
        grid.empty_errors()
        try:
            grid.point_decimals(spelling.decimal)
        except Unreadable as error:
            problem = str(error)
        for cell in itertools.islice(formulas.uncomputed.values(), 1):
            problem = (
                f"cell {cell} has a formula, but the file does not hold its value. Open the "
                "workbook in a spreadsheet program, and save it again."
            )
        top = list[list[str]]()
        with (folder / _ROWS).open("w", encoding="utf-8") as out:
            writer = csv.writer(out, lineterminator="\n")
            for cells in grid.lines():
                writer.writerow(cells)
                top += [cells] if cells and len(top) < _TOP else []
        (folder / _FACTS).write_bytes(msgspec.json.encode(_Facts(grid.notes, problem, top)))


def _likely_sheet(file: DataFile, tops: dict[str, list[list[str]]], hints: Hints) -> str:
    """The only sheet with cells, or else the only one whose header has most of the known names."""
    names = set(map(folded, hints.names))
    ranks = {sheet: _rank(top, names) for sheet, top in tops.items() if top}
    if not ranks:
        raise file.error("its sheets are empty or hidden. Name one in data.sheet.")
    best, *others = (sheet for sheet, rank in ranks.items() if rank == max(ranks.values()))
    if others:
        raise file.error(
            f"the table may be on any of the sheets {_listed([best, *others])}. Name one in "
            "data.sheet, or with init's --sheet."
        )
    return best


def _rank(top: list[list[str]], names: set[str]) -> tuple[int, bool]:
    """The most names in one row, and whether that row is no entry in a list of the columns."""
    rows = [row for row in top if len(row) - row.count("") > 1]  # a lone cell is a title
    counts = [len(names.intersection(map(folded, row))) for row in rows]
    if not (most := max(counts, default=0)):
        return 0, False
    header = rows[at := counts.index(most)]
    return most, all(row.count("") > header.count("") for row in rows[:at])


def _listed(names: list[str]) -> str:
    return ", ".join(map(reprlib.repr, names[:20])) + ", ..." * (len(names) > 20)
