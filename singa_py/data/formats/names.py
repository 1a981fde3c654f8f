"""Matching the classes or categories of two data sets."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?")


def _meaning(name: Hashable) -> Hashable:
    """Equal for the spellings that formats give one value, such as +1 and 1.0, or TRUE and true."""
    if isinstance(name, tuple):
        return name[0], *map(_meaning, name[1:])  # a column's name, and then a value of it
    if not isinstance(name, str):
        return name
    if _NUMBER.fullmatch(name):
        return Decimal(name)
    return name.lower() if name.lower() in ("true", "false") else unicodedata.normalize("NFC", name)


def places(
    names: Sequence[Hashable], among: Sequence[Hashable], key: Callable[[Any], Hashable] = _meaning
) -> list[int]:
    """Where each of `names` is in `among`, or -1. Those that are left over are matched by `key`."""
    unused = {name: place for place, name in enumerate(among)}
    found = [unused.pop(name, -1) for name in names]
    alike = {key(name): place for name, place in unused.items()}
    return [
        alike.pop(key(name), -1) if place < 0 and alike else place
        for name, place in zip(names, found, strict=True)
    ]
