"""Reading Weka's ARFF, dense or sparse. Cells stay text, so they mean what a CSV file's would.

SciPy's reader lacks text and sparse rows, and liac-arff lacks dates and rounds "integer" cells.
"""

import re
import reprlib
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from singa_py.data.decoding import read_lines
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import CHUNK_BYTES, Chunk, Sheet, check_width, strings

ARFF_START = re.compile(r"(?:\s++|%[^\n]*+)*+@relation\s", re.IGNORECASE)
_QUOTED = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_PLAIN_TYPE = re.compile(r"(?:numeric|real|integer|string|date)\b", re.IGNORECASE)
# An optional index, as a sparse row has; a value; and a comma, or the end with any comment.
_CELL = rf"\s*+({_QUOTED}|[^,'\"{{}}%][^,{{}}%]*+|)\s*+"
_DENSE = re.compile(rf"()(?:{_CELL})(,|%.*|$)")
_SPARSE = re.compile(rf"\s*+([0-9]{{1,9}})\s(?:{_CELL})(,|\}}\s*(?:%.*)?$)")
_NOMINAL = re.compile(rf"\{{{_CELL}[,}}]")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_CHUNK_CELLS = 1 << 19


def open_arff(file: DataFile, text: TextIO) -> Sheet:
    lines, names, zeros = _numbered(file, text), [], []
    for number, line in lines:
        if line[:5].lower() == "@data":
            break
        if line[:9].lower() == "@relation":
            continue
        found = _ATTRIBUTE.fullmatch(line)
        first = found and _NOMINAL.match(found[2])
        if not found or not (first or _PLAIN_TYPE.match(found[2])):
            raise file.error(
                f"line {number} ({reprlib.repr(line)}) is no @attribute of numbers, text, dates "
                "or listed values. Correct it, or put @data above the examples."
            )
        names.append(_unquoted(found[1]))
        zeros.append(_unquoted(first[1]) if first else "0")  # what a sparse row leaves out
        check_width(file, len(names))
    if not names:
        raise file.error("it has no @attribute. Export the table again.")

    def chunks() -> Iterator[Chunk]:
        rows, size = dict[int, list[str]](), 0
        for number, line in lines:
            rows[number], size = _row(file, number, line, zeros), size + len(line)
            if size > CHUNK_BYTES or len(rows) * len(names) > _CHUNK_CELLS:
                yield _chunk(rows)
                rows, size = {}, 0
        if rows:
            yield _chunk(rows)

    return Sheet(file, names, len(names), "line", chunks())


def _numbered(file: DataFile, text: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are neither empty nor comments."""
    number = count = 0
    while lines := read_lines(text, CHUNK_BYTES):
        for line in map(str.strip, lines):
            number += 1
            if line and not line.startswith("%"):
                count += 1
                yield number, line
        file.check_empty_lines(number, count)


def _chunk(rows: dict[int, list[str]]) -> Chunk:
    return Chunk([strings(cells) for cells in zip(*rows.values(), strict=True)], np.array([*rows]))


def _unquoted(cell: str) -> str:
    if not cell.startswith(("'", '"')):
        return cell.strip()
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), cell[1:-1])


def _row(file: DataFile, number: int, line: str, zeros: list[str]) -> list[str]:
    def refusal(problem: str) -> Exception:
        return file.error(f"line {number} ({reprlib.repr(line)}) {problem}")

    def entries(pattern: re.Pattern[str], at: int) -> Iterator[tuple[str, str]]:
        while found := pattern.match(line, at):
            yield found[1], _unquoted(found[2])
            if found[3] != ",":
                return
            at = found.end()
        raise refusal(
            "is not a row of ARFF. Close its quotes, and give weights such as {2} a column of "
            "their own, for data.weight."
        )

    if line.startswith("{"):
        cells = list(zeros)
        for index, cell in () if re.fullmatch(r"\{\s*\}", line) else entries(_SPARSE, 1):
            if int(index) >= len(cells):
                raise refusal(f"has the index {index}, past its {len(cells)} attributes.")
            cells[int(index)] = cell
        return cells
    is_plain = not re.search(r"""['"{}%]""", line)
    cells = line.split(",") if is_plain else [cell for _, cell in entries(_DENSE, 0)]
    if len(cells) != len(zeros):
        raise refusal(
            f"has {len(cells)} cell(s), but there are {len(zeros)} attributes. Correct or remove "
            "the line."
        )
    return cells
