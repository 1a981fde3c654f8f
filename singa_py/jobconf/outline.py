"""Finds the line and column of each field, which the protobuf library does not report.

This checks nothing and accepts any text, so it also serves files that do not parse.
"""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

Key = tuple[str | int, ...]
"""A field's path, with an index after each name: ("neuralnet", 0, "layer", 2, "type", 0)."""

_TOKEN = re.compile(
    r"""\#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?"""
    r"|\[\s*[A-Za-z_][\w.]*\s*\](?=\s*[:{<])|[\w.+-]+|\S"
)
_DEEPEST = 16  # no real job nests deeper, and keys of any length would take quadratic memory


class FieldPosition(NamedTuple):
    key: Key
    line: int
    column: int
    value: str
    """The first token after the name and its colon."""

    @property
    def name(self) -> str:
        return str(self.key[-2])


def outline(text: str) -> list[FieldPosition]:
    tokens = [
        (match[0], line, match.start() + 1)
        for line, content in enumerate(text.split("\n"), 1)
        for match in _TOKEN.finditer(content)
        if not match[0].startswith("#")
    ]
    words = [token[0] for token in tokens] + ["", ""]
    entries: list[FieldPosition] = []
    seen = Counter[Key]()
    inside: Key = ()
    name = ""

    def add(line: int, column: int, value: str) -> None:
        entries.append(FieldPosition((*inside, name, seen[*inside, name]), line, column, value))
        seen[*inside, name] += 1

    for index, (word, following) in enumerate(pairwise(words[:-1])):
        if word in ("{", "<"):
            if not entries or len(inside) > 2 * _DEEPEST:
                break
            if words[index - 1] == ",":  # a further item of [{ ... }, { ... }]
                add(*tokens[index][1:], word)
            inside = entries[-1].key
        elif word in ("}", ">"):
            name, inside = str(inside[-2]) if inside else "", inside[:-2]
        elif following in (":", "{", "<") and word not in (":", ",", "["):
            name = word
            add(*tokens[index][1:], words[index + 2] if following == ":" else following)
    return entries
