"""`--set KEY=VALUE`: changes one key of a parsed job file."""

import re
import tomllib
from typing import Any

from singa_py.errors import JobError
from singa_py.job.spec.validate import child_key

_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[-?\d+\])*")
_POSITION = re.compile(r"-?\d{1,9}")


def apply_override(table: dict[str, Any], override: str, file: str) -> str:
    """Change `table` in place, and return the key as messages spell it."""
    try:
        path, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not _KEY.fullmatch(path):
            raise ValueError("write KEY=VALUE, as in updater.lr=0.01 or model.layers[0].units=64.")
        *parents, last = re.findall(r"[\w-]+", path)
        parent: Any = table
        key = ""
        for name in parents:
            index = _index(parent, key, name)
            key = child_key(key, index)
            parent = parent.setdefault(index, {}) if isinstance(parent, dict) else parent[index]
        index = _index(parent, key, last)
        parent[index] = _value(text)
        return child_key(key, index)
    except ValueError as error:
        raise JobError(f"{file}: --set {override}: {error}") from None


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


def _value(text: str) -> object:
    """A TOML value, or else the text itself, so that a string needs no quotes."""
    try:
        value, *others = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        if text.startswith(("{", "[", '"', "'")):
            raise ValueError(
                'the value is not valid TOML. Write it as in { type = "relu" } or [0.9, 0.99], '
                "and quote the whole argument for the shell."
            ) from None
        return text
    return text if others else value
