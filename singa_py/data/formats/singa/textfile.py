"""Apache SINGA's text store: each line has an optional label, and then an example's values."""

import math
import re
import reprlib
from collections.abc import Iterator

import numpy as np

from singa_py.data.decoding import NotTextError, open_text
from singa_py.data.files import DataFile
from singa_py.data.formats.separators import likely_separators
from singa_py.data.formats.singa.records import Record, as_bytes_if_exact

_MOST_CHARACTERS_PER_VALUE = 64
_MOST_OTHER_CHARACTERS = 1 << 12
_DELIMITERS = ";,\t"
_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")


def read_records(
    file: DataFile,
    shape: tuple[int, ...],
    delimiters: str | None,
    header: bool | None,
    labelled: bool | None,
) -> Iterator[Record]:
    """Where `header` or `labelled` is None, the first line decides it."""
    count = math.prod(shape)
    for line, cells in _lines(file, shape, delimiters):
        if header is None:
            header = not any(map(_NUMBER.fullmatch, cells))
        if header:
            header = False
            continue
        if labelled is None:
            labelled = len(cells) != count
        if len(cells) != count + labelled:
            label_words = "a label and " if labelled else ""
            raise file.error(
                f"line {line}: has {len(cells):,} cell(s), but needs {label_words}"
                f"{count:,} value(s) for data.shape = {list(shape)}. Correct the line, or "
                "data.shape, data.labelled or data.delimiters."
            )
        numbers = _numbers(file, line, cells)
        label = numbers.item(0) if labelled else 0
        if label % 1 or abs(label) >= 2**31:
            raise file.error(
                f"line {line}: the label {cells[0].strip()} is not a whole number of 32 bits. "
                "Begin each line with its class number."
            )
        yield Record(as_bytes_if_exact(numbers[labelled:].astype(np.float32)), int(label), line)


def _lines(
    file: DataFile, shape: tuple[int, ...], delimiters: str | None
) -> Iterator[tuple[int, list[str]]]:
    """The number and the non-empty cells of each line that is not blank."""
    longest = _MOST_CHARACTERS_PER_VALUE * math.prod(shape) + _MOST_OTHER_CHARACTERS
    with file.open() as stream:
        try:
            text = open_text(stream, errors="replace")
        except NotTextError:
            raise file.error("this is not text. Correct the path, or data.format.") from None
        used, previous, filled = delimiters or " ", set[str](), 0
        for line, content in enumerate(iter(lambda: text.readline(longest), ""), 1):
            if len(content) == longest:
                raise file.error(
                    f"line {line}: is far too long for data.shape = {list(shape)}. Correct the "
                    "shape, or give each example a line."
                )
            content = content.replace('"', "")
            if not content.strip(_DELIMITERS + " \n"):
                file.check_empty_lines(line, filled)
                continue
            # Guess one delimiter, so that a decimal comma between semicolons splits nothing.
            # The guess can change only when a line holds other marks than the line before.
            held = {mark for mark in _DELIMITERS if mark in content}
            if not delimiters and held != previous:
                used, previous = next(iter(likely_separators([content], _DELIMITERS)), " "), held
            if cells := _cells(content, used):
                filled += 1
                yield line, cells


def _cells(content: str, delimiters: str) -> list[str]:
    for other in delimiters[1:]:
        content = content.replace(other, delimiters[0])
    return list(filter(str.strip, content.split(delimiters[0])))


def _numbers(file: DataFile, line: int, cells: list[str]) -> np.ndarray:
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        numbers = np.array([float(x) if _NUMBER.fullmatch(x) else math.nan for x in cells])
    if not (fits := abs(numbers) <= np.finfo(np.float32).max).all():
        wrong = int(fits.argmin())
        raise file.error(
            f"line {line}: cell {wrong + 1}, {reprlib.repr(cells[wrong].strip())}, is not a "
            "finite float32. Write a number such as 0.5, or remove the line."
        )
    return numbers
