"""Parsing TOML within a limit on its depth, and saying where it is wrong."""

import re
import reprlib
import tomllib
import unicodedata
from typing import Any

DEEPEST = 100
QUOTED_KEY = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:[\w-]++|{QUOTED_KEY})[ \t]*+){{{DEEPEST}}}")
_TOO_DEEP = f"its keys, tables or lists nest deeper than the limit of {DEEPEST} levels"
_PLACE = re.compile(r"\(at line (\d+), column (\d+)\)$")


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(_TOO_DEEP)


def parse(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _LONG_KEY.search(text):
        raise TooDeepError
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise TooDeepError from None


def check_depth(table: dict[str, Any]) -> None:
    level: list[Any] = [table]
    for _ in range(DEEPEST):
        entries = (e for each in level for e in (each.values() if isinstance(each, dict) else each))
        level = [entry for entry in entries if isinstance(entry, dict | list)]
    if level:
        raise TooDeepError


def explain(error: ValueError, text: str) -> str:
    """tomllib's message, with the line that it blames and the likely cure."""
    cure = "Correct it there: write key = value, each key once, with strings in quotes."
    if not (place := _PLACE.search(str(error))):
        return f"{error}. {cure}"
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    if not character.isascii():  # such as a curly quote or a no-break space, from a web page
        name = unicodedata.name(character, ascii(character)).lower()
        cure = f"The character there is a {name}. Type a plain one, or put the text in quotes."
    elif "\\" in line:
        cure = "If the backslashes are a path's, write them as /, or use 'single quotes'."
    return f"{error}, in {reprlib.repr(line.strip())}. {cure}"
