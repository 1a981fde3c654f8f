"""A parsed job.conf that knows the position of each field, and which fields have been read.

Whatever the translation leaves unread gets a notice, so that no field is ignored silently.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from singa_py.errors import JobError
from singa_py.jobconf.outline import FieldPosition, Key, outline

Keys = dict[str, Any]
"""A table of the translated job. A value at any depth may be wrapped as Placed."""


@dataclass(frozen=True)
class Placed:
    """A value with its position in the job.conf, for error messages."""

    value: Any
    place: str = field(compare=False)


class Document:
    """What all blocks of a file share: positions, the fields that were read, and notices."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.entries = file, outline(text)
        self.read: set[Key] = set()
        self._by_key = {entry.key: entry for entry in self.entries}
        self._notices: dict[tuple[str, str], dict[Key, None]] = {}

    def place(self, key: Key) -> str:
        """The start of a message, such as `job.conf:12:5: layer "ip1": param.init`."""
        entry = self._nearest(key)
        start = f"{self.file}:{entry.line}:{entry.column}" if entry else f"{self.file}:1:1"
        layer = []
        if key[:3] == ("neuralnet", 0, "layer"):
            name = self._by_key.get((*key[:4], "name", 0))
            layer, key = [f"layer {name.value}" if name else "layer"], key[4:]
        field = [".".join(map(str, key[::2]))] if key else []
        return ": ".join([start, *layer, *field])

    def add_notice(self, key: Key, text: str) -> None:
        self._notices.setdefault((str(key[-2]), text), {})[key] = None

    def notices(self) -> list[str]:
        """The notices in file order. Equal notices about fields of the same name are merged."""
        lines = []
        for (_, text), keys in self._notices.items():
            first, *others = keys
            entry = self._nearest(first)
            more = f" (and {len(others)} more)" if others else ""
            lines.append((entry.line if entry else 0, f"{self.place(first)}{more}: {text}"))
        return [line for _, line in sorted(lines)]

    def _nearest(self, key: Key) -> FieldPosition | None:
        """The position of the field, or of its nearest enclosing block if the file omits it."""
        while key and key not in self._by_key:
            key = key[:-2]
        return self._by_key.get(key)


class Block:
    """One protobuf message. A block that the file leaves out has every field at its default."""

    def __init__(self, document: Document, message: Any, key: Key = ()) -> None:
        self._document, self._message, self._key = document, message, key

    def __getitem__(self, name: str) -> Any:
        """A value, a Block, or a list of either. An enum's value is its name."""
        self._document.read.add((*self._key, name))
        return self._peek(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __contains__(self, name: str) -> bool:
        return name in self._stated()

    def placed(self, name: str, value: Any = None) -> Placed:
        """The field's value, or a `value` derived from it, with the field's position."""
        own = self[name]
        return Placed(own if value is None else value, self.place(name))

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
        """Add a notice about the field, and mark it and all its content as read."""
        self._document.add_notice((*self._key, name, 0), text)
        self._document.read.add((*self._key, name))
        for block in self._children(name):
            block._read_all()

    def leave_out(self, text: str) -> None:
        """Add a notice that the whole block is left out, and mark it as read."""
        self._document.add_notice(self._key, text)
        self._read_all()

    def ignore(self, name: str, reason: str) -> None:
        if name in self:
            self.notice(name, f"no effect, as {reason}.")

    def ignore_unread(self) -> None:
        for name in self._stated():
            if (*self._key, name) not in self._document.read:
                self.ignore(name, "nothing in this job uses it")
            for block in self._children(name):
                block.ignore_unread()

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

    def _read_all(self) -> None:
        for name in self._stated():
            self._document.read.add((*self._key, name))
            for block in self._children(name):
                block._read_all()
