"""`--set KEY=VALUE`: one change to a parsed job file."""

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
        holder: Any = table
        key = ""
        for name in parents:
            part = _part(holder, key, name)
            key = child_key(key, part)
            holder = holder.setdefault(part, {}) if isinstance(holder, dict) else holder[part]
        part = _part(holder, key, last)
        holder[part] = _value(text)
        return child_key(key, part)
    except ValueError as error:
        raise JobError(f"{file}: --set {override}: {error}") from None


def _part(holder: object, key: str, name: str) -> str | int:
    """What indexes `holder`, which stands at `key`, for the next name of a path."""
    if isinstance(holder, dict):
        return name
    if not isinstance(holder, list):
        raise ValueError(f"{key} is a single value, with no {name} in it. Set {key} as a whole.")
    if not _POSITION.fullmatch(name) or not -len(holder) <= int(name) < len(holder):
        raise ValueError(
            f"{key} is a list of {len(holder)} item(s), with no position {name}. "
            "Positions count from 0, and -1 is the last."
        )
    return int(name) % len(holder)


def _value(text: str) -> object:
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
