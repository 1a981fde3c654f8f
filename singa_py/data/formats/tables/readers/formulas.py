"""What calamine does not tell of an .xlsx file's sheet: its formulas, and its size beforehand."""

import posixpath
import re
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from xml.etree import ElementTree

from singa_py.data.files import DataFile

MOST_CELLS = 25_000_000
_BLOCK_BYTES = 1 << 22
_CELL = rb'<(?:\w+:)?c [^<>]*?(?<= )r="([A-Z]{1,3})([0-9]{1,7})"[^<>]*+(?<!/)>'
_FILLED = re.compile(_CELL)
_FORMULA = re.compile(
    rb"(%s)\s*<(?:\w+:)?f\b[^<>]*>(?:([^<]*)</(?:\w+:)?f>)?\s*(<(?:\w+:)?v>[^<])?" % _CELL
)
# Over a range of one column, or over a column of an Excel table, whose totals are SUBTOTALs.
_SUMMARY = re.compile(
    rb"(SUM|SUBTOTAL|AVERAGE|MEDIAN|MIN|MAX|COUNTA?)\((?:[0-9]+, ?)?"
    rb"(?:\$?([A-Z]+)\$?[0-9]+:\$?\2\$?([0-9]+)|\w*\[[^][@]+\])\)",
)


@dataclass
class Formulas:
    """Rows count from 0."""

    counts: Counter[int] = field(default_factory=Counter)
    """By row."""
    summaries: dict[int, bool] = field(default_factory=dict)
    """The rows with a formula over the cells above it, and whether that is a sum."""
    uncomputed: dict[int, str] = field(default_factory=dict)
    """By row, the first cell whose formula has no saved value, such as "C2"."""


def check_size(file: DataFile, sheet: str, rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise file.error(
            f"the sheet {sheet!r} reaches row {rows:,} and column {columns:,}, which is past the "
            f"limit of {MOST_CELLS:,} cells. Delete stray cells, save the table as CSV, or name "
            "another sheet in data.sheet."
        )


def formulas_of(file: DataFile, archive: zipfile.ZipFile, sheet: str) -> Formulas:
    """Also refuses a sheet that is too large: calamine takes memory for its empty cells too."""
    formulas, rest, rows, columns = Formulas(), b"", 0, 0
    with archive.open(_path_of(archive, sheet)) as stream:
        while block := rest + (more := stream.read(_BLOCK_BYTES)):
            end = block.rfind(b"c>") + 2 if more and b"c>" in block else len(block)
            block, rest = block[:end], block[end:]
            if cells := _FILLED.findall(block):
                letters, numbers = map(set, zip(*cells, strict=True))
                rows, columns = max(rows, *map(int, numbers)), max(columns, *map(_number, letters))
                check_size(file, sheet, rows, columns)
            for tag, column, number, formula, value in _formulas_in(block):
                formulas.counts[row := int(number) - 1] += 1
                if not value and b't="str"' not in tag:
                    formulas.uncomputed.setdefault(row, (column + number).decode())
                found = _SUMMARY.fullmatch(formula.upper())
                is_above = found and found[2] == column and int(found[3]) <= row
                if found and (is_above or (not found[2] and found[1] == b"SUBTOTAL")):
                    is_sum = found[1] in (b"SUM", b"SUBTOTAL")
                    formulas.summaries[row] = formulas.summaries.get(row, False) or is_sum
    return formulas


def _formulas_in(block: bytes) -> list[tuple[bytes, ...]]:
    return _FORMULA.findall(block) if b"<f" in block or b":f" in block else []


def _number(letters: bytes) -> int:
    """Of a column, from 1."""
    return sum((letter - ord("A") + 1) * 26**at for at, letter in enumerate(reversed(letters)))


def _path_of(archive: zipfile.ZipFile, sheet: str) -> str:
    """The package names its workbook, and the workbook's links name the sheets."""
    members = {"/" + name.replace("\\", "/").lower(): name for name in archive.namelist()}

    def parsed(path: str) -> ElementTree.Element:
        return ElementTree.fromstring(archive.read(members[path]))

    def links(source: str, by: str) -> dict[str, str]:
        folder, name = posixpath.split(source)
        found = parsed(posixpath.join(folder, "_rels", f"{name}.rels"))
        paths = (posixpath.join(folder, link.get("Target", "")).lower() for link in found)
        keys = (link.get(by, "").rpartition("/")[2] for link in found)
        return dict(zip(keys, map(posixpath.normpath, paths), strict=True))

    book = links("/", "Type")["officeDocument"]
    ids = {
        entry.get("name"): value
        for entry in parsed(book).iterfind(".//{*}sheet")
        for name, value in entry.items()
        if name.endswith("}id")
    }
    return members[links(book, "Id")[ids[sheet]]]
