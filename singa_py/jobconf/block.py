"""A parsed job.conf that knows the position of each field, and which fields have been read.

Whatever the translation leaves unread gets a notice, so that no field is ignored silently.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from singa_py.errors import JobError

Keys = dict[str, Any]
"""A table of the translated job. A value at any depth may be wrapped as Placed."""

Key = tuple[str | int, ...]
"""A field's path, with an index after each name: ("neuralnet", 0, "layer", 2, "type", 0)."""

_TOKEN = re.compile(
    r"""\#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?"""
    r"|\[\s*[A-Za-z_][\w.]*\s*\](?=\s*[:{<])|[\w.+-]+|\S"
)
_DEEPEST = 16  # no real job nests deeper, and keys of any length would take quadratic memory


@dataclass(frozen=True)
class Placed:
    """A value with its position in the job.conf, for error messages."""

    value: Any
    place: str = field(compare=False)


class FieldPosition(NamedTuple):
    key: Key
    line: int
    column: int
    value: str
    """The first token after the name and its colon."""

    @property
    def name(self) -> str:
        return str(self.key[-2])


def _outline(text: str) -> list[FieldPosition]:
    """Find the line and column of each field, which the protobuf library does not report.

    This checks nothing and accepts any text, so it also serves files that do not parse.
    """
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


class Document:
    """What all blocks of a file share: positions, the fields that were read, and notices."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.entries = file, _outline(text)
        self.read: set[Key] = set()
        self.explained: set[Key] = set()
        """The fields and blocks with a notice, which covers all their content."""
        start = FieldPosition((), 1, 1, "")
        self._by_key = {entry.key: entry for entry in (start, *self.entries)}
        self._notices: dict[tuple[str, str], dict[Key, None]] = {}

    def place(self, key: Key) -> str:
        """The start of a message, such as `job.conf:12:5: layer "ip1": param.init`."""
        entry = self._nearest(key)
        layer = []
        if key[:3] == ("neuralnet", 0, "layer"):
            name = self._by_key.get((*key[:4], "name", 0))
            layer, key = [f"layer {name.value}" if name else "layer"], key[4:]
        field = [".".join(map(str, key[::2]))] if key else []
        return ": ".join([f"{self.file}:{entry.line}:{entry.column}", *layer, *field])

    def add_notice(self, key: Key, text: str) -> None:
        self._notices.setdefault((str(key[-2]), text), {})[key] = None

    def notices(self) -> list[str]:
        """The notices in file order. Equal notices about fields of the same name are merged."""
        lines = []
        for (_, text), keys in self._notices.items():
            first, *others = keys
            more = f" (and {len(others)} more)" if others else ""
            lines.append((self._nearest(first).line, f"{self.place(first)}{more}: {text}"))
        return [line for _, line in sorted(lines)]

    def _nearest(self, key: Key) -> FieldPosition:
        """The position of the field, or of its nearest enclosing block if the file omits it."""
        while key not in self._by_key:
            key = key[:-2]
        return self._by_key[key]


@dataclass(frozen=True)
class Block:
    """One protobuf message. A block that the file leaves out has every field at its default."""

    _document: Document = field(compare=False)
    _message: Any = field(compare=False)
    _key: Key = ()

    def __getitem__(self, name: str) -> Any:
        """A value, a Block, or a list of either. An enum's value is its name."""
        self._document.read.add((*self._key, name))
        return self._peek(name)

    def __contains__(self, name: str) -> bool:
        return name in self._stated()

    def placed(self, name: str, value: Any = None) -> Placed:
        """The field's value, or a `value` derived from it, with the field's position."""
        own = self[name]
        return Placed(own if value is None else value, self.place(name))

    def renamed(self, **names: str) -> Keys:
        """A table of placed fields. Each argument maps a key of the job to a field's name."""
        return {key: self.placed(name) for key, name in names.items()}

    def require(self, name: str) -> Any:
        if name not in self:
            raise self.error(name, "missing. Add it.")
        return self[name]

    def at_least(self, name: str, least: int) -> int:
        value: int = self[name]
        if value < least:
            raise self.error(name, f"must be at least {least}, not {value}.")
        return value

    def place(self, name: str = "") -> str:
        return self._document.place((*self._key, name, 0) if name else self._key)

    def error(self, name: str, problem: str) -> JobError:
        return JobError(f"{self.place(name)}: {problem}")

    def notice(self, name: str, text: str) -> None:
        """Add a notice about the field and all its content."""
        self._document.add_notice((*self._key, name, 0), text)
        self._document.explained.add((*self._key, name))

    def leave_out(self, text: str) -> None:
        """Add a notice that the whole block is left out."""
        self._document.add_notice(self._key, text)
        self._document.explained.add(self._key)

    def ignore(self, name: str, reason: str) -> None:
        if name in self:
            self.notice(name, f"no effect, as {reason}.")

    def ignore_unread(self) -> None:
        for name in self._stated():
            key = (*self._key, name)
            if {self._key, key} & self._document.explained:
                continue
            if key in self._document.read:
                for block in self._children(name):
                    block.ignore_unread()
            else:
                self.ignore(name, "nothing in this job uses it")

    def check_required(self) -> None:
        for name, declared in self._message.DESCRIPTOR.fields_by_name.items():
            if declared.is_required and name not in self:
                raise self.error(name, "missing. Add it.")
            for block in self._children(name):
                block.check_required()

    def _stated(self) -> list[str]:
        return [declared.name for declared, _ in self._message.ListFields()]

    def _peek(self, name: str) -> Any:
        kind, stored = self._message.DESCRIPTOR.fields_by_name[name], getattr(self._message, name)
        values = list(stored) if kind.is_repeated else [stored]
        if kind.message_type:
            values = [Block(self._document, v, (*self._key, name, i)) for i, v in enumerate(values)]
        elif kind.enum_type:
            values = [kind.enum_type.values_by_number[value].name for value in values]
        return values if kind.is_repeated else values[0]

    def _children(self, name: str) -> Iterator["Block"]:
        if self._message.DESCRIPTOR.fields_by_name[name].message_type and name in self:
            value = self._peek(name)
            yield from value if isinstance(value, list) else [value]
