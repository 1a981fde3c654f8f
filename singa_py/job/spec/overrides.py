"""`--set KEY=VALUE`: changes one key of a parsed job file."""

import re
import reprlib
from typing import Any

from singa_py.errors import JobError
from singa_py.job.spec.parsing import QUOTED_KEY, check_depth, parse
from singa_py.job.spec.validate import child_key

# A bare name may hold spaces, because a shell removes the quotes of data.columns."house style".
_NAME = rf"[\w-]++(?: [\w-]++)*+|{QUOTED_KEY}"
_OVERRIDE = re.compile(
    rf"\s*((?:[\w-]++|{QUOTED_KEY})(?: *\. *(?:{_NAME})|\[-?\d+\])*+)\s*=(.*)", re.DOTALL
)
_LONGEST_SHOWN = 200
_POSITION = re.compile(r"-?\d{1,9}")


def apply_override(table: dict[str, Any], override: str, file: str) -> str:
    """Change `table` in place, and return the key as messages spell it."""
    try:
        path, value = split_override(override)
        *parents, last = map(_unquoted, re.findall(_NAME, path))
        parent: Any = table
        key = ""
        for name in parents:
            index = _index(parent, key, name)
            key = child_key(key, index)
            parent = parent.setdefault(index, {}) if isinstance(parent, dict) else parent[index]
        index = _index(parent, key, last)
        parent[index] = parse_value(value)
        check_depth(table)
        return child_key(key, index)
    except ValueError as error:
        shown = override if len(override) <= _LONGEST_SHOWN else reprlib.repr(override)
        raise JobError(f"{file}: --set {shown}: {error}") from None


def split_override(override: str) -> tuple[str, str]:
    """The key and the value, as typed. Raises ValueError with the cure."""
    if not (parts := _OVERRIDE.fullmatch(override)):
        raise ValueError(
            "write KEY=VALUE, as in updater.lr=0.01, model.layers[0].units=64 or "
            """'data.columns."price ($)"=number'."""
        )
    return parts[1], parts[2].strip()


def _unquoted(name: str) -> str:
    return next(iter(parse(f"{name} = 0"))) if name.startswith(('"', "'")) else name


def _index(parent: object, key: str, name: str) -> str | int:
    """`name` as an index into `parent`, the table or list at the dotted `key`."""
    if isinstance(parent, dict):
        return name
    if not isinstance(parent, list):
        raise ValueError(f"{key} is a single value, with no {name} in it. Set {key} as a whole.")
    if not _POSITION.fullmatch(name) or not -len(parent) <= int(name) < len(parent):
        raise ValueError(
            f"{key} is a list of {len(parent)} item(s), with no position {name}. "
            "Positions count from 0, and -1 is the last."
        )
    return int(name) % len(parent)


def parse_value(text: str) -> object:
    """A TOML value, or else the text itself, so that a string needs no quotes."""
    try:
        value, *others = parse(f"value = {text}").values()
    except ValueError:
        if text.startswith(("{", "[", '"', "'")):
            raise ValueError(
                'the value is not valid TOML. Write it as in { type = "relu" } or [0.9, 0.99], '
                "and quote the whole argument for the shell."
            ) from None
        return text
    return text if others else value
