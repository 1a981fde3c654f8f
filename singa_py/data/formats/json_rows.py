"""The objects of a JSON file, one for each example: JSON Lines, an array, or a table's document."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, Literal, TextIO

from singa_py.data.decoding import LONGEST_LINE, read_lines
from singa_py.data.files import DataFile

Block = dict[int, dict[str, Any]]
"""Objects by their line or their row, from 1."""

START = re.compile(r'\s*(?:(?:\[\s*)?\{\s*["}]|\[\s*\[|\[\s*\]\s*$)')
"""How a JSON file of examples begins."""
_NOT_BLANK = re.compile(r"\S")
_ROWS_KEYS = ("data", "rows", "records", "results")
_DAMAGE = ValueError, RecursionError


def blocks_of(
    file: DataFile, text: TextIO, decoder: json.JSONDecoder, size: int
) -> tuple[Literal["line", "row"], Iterator[Block]]:
    """What the file's places count, and its objects in blocks of about `size` characters."""
    is_array = text.read(size).lstrip().startswith("[")
    text.seek(0)
    if is_array:
        return "row", _array(file, text, decoder, size)
    if (rows := _document(file, text, decoder, size)) is not None:
        return "row", iter([{n: _object(file, n, row) for n, row in enumerate(rows, 1)}])
    text.seek(0)
    return "line", _lines(file, text, decoder, size)


def _lines(file: DataFile, text: TextIO, decoder: json.JSONDecoder, size: int) -> Iterator[Block]:
    """Arrow's JSON reader would refuse numbers mixed with "NA"."""
    first, count = 1, 0
    while lines := read_lines(text, size):
        block = {}
        for number, line in enumerate(lines, first):
            if line.isspace():
                continue
            try:
                block[number] = decoder.decode(line)
            except _DAMAGE:
                block[number] = None
            if not isinstance(block[number], dict):
                raise file.error(
                    f"line {number} ({reprlib.repr(line.strip())}) is not a JSON object. "
                    "Write one whole object on each line, or an array of objects."
                )
        first, count = first + len(lines), count + len(block)
        file.check_empty_lines(first - 1, count)
        if block:
            yield block


class _Window:
    """The part of a text that has been read and not yet parsed."""

    def __init__(self, text: TextIO, size: int) -> None:
        self._text, self._size = text, size
        self._held, self._at, self.reads = "", 0, 0

    def _widen(self) -> bool:
        rest = self._held[self._at :]
        more = "" if len(rest) > LONGEST_LINE else self._text.read(max(self._size, len(rest)))
        self._held, self._at, self.reads = rest + more, 0, self.reads + 1
        return bool(more)

    def peek(self) -> str:
        """The next character that is no blank, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._held, self._at)):
            if not self._widen():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self, decoder: json.JSONDecoder) -> Any:
        """An object or an array, which fails to parse until the window holds all of it."""
        self.peek()
        while True:
            try:
                value, self._at = decoder.raw_decode(self._held, self._at)
                return value
            except json.JSONDecodeError:
                if not self._widen():
                    raise


def _array(file: DataFile, text: TextIO, decoder: json.JSONDecoder, size: int) -> Iterator[Block]:
    window, block, number = _Window(text, size), Block(), 0
    window.take("[")
    reads, has_more = window.reads, window.peek() != "]"
    while has_more:
        number += 1
        try:
            block[number] = _object(file, number, window.value(decoder))
        except _DAMAGE as error:
            raise file.error(
                f"row {number} of its array is not valid JSON ({getattr(error, 'msg', error)}), "
                f"or is past the limit of {LONGEST_LINE:,} characters. Export the file again."
            ) from None
        has_more = window.take(",") and window.peek() != "]"
        if window.reads > reads:
            yield block
            reads, block = window.reads, {}
    if not window.take("]") or window.peek():
        raise file.error(
            f"after row {number}, its array has neither a comma nor the ] that ends the file. "
            "Export the file again, as one array of objects or as one object on each line."
        )
    if block:
        yield block


def _object(file: DataFile, number: int, row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise file.error(
            f"row {number} ({reprlib.repr(row)}) is not a JSON object. Write each example as "
            '{"name": value, ...}, as pandas does with orient="records".'
        )
    return row


def _document(
    file: DataFile, text: TextIO, decoder: json.JSONDecoder, size: int
) -> list[Any] | None:
    """The examples, if the file is one object that holds them. None for JSON Lines."""
    window = _Window(text, size)
    try:
        document = window.value(decoder)
    except _DAMAGE:
        return None
    if not isinstance(document, dict) or window.peek():
        return None
    if (rows := _rows_within(file, document)) is None:
        text.seek(0)
        is_on_one_line = "\n" not in text.read(LONGEST_LINE).strip()
        return None if is_on_one_line else [document]
    return rows


def _rows_within(file: DataFile, document: dict[str, Any]) -> list[Any] | None:
    """The rows of pandas' other orients, or of a list of objects under one key."""
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        if any(not isinstance(row, list) or len(row) != len(names) for row in rows):
            raise file.error('each row of "data" must have a value for each of "columns".')
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    members = list(document.values())
    if members and all(isinstance(member, dict) for member in members):
        if all(map(str.isdecimal, document)) and not all(map(str.isdecimal, members[0])):
            return members
        index = dict.fromkeys(key for member in members for key in member)
        if all(member.keys() == index.keys() for member in members):
            return [{name: cells[key] for name, cells in document.items()} for key in index]
    lists = [
        member
        for key, member in document.items()
        if (key in _ROWS_KEYS or len(document) == 1) and isinstance(member, list)
        if member and isinstance(member[0], dict)
        if not member[0].keys() >= {"role", "content"}  # a chat is one example
    ]
    return lists[0] if len(lists) == 1 else None
