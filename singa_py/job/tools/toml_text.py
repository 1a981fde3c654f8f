"""TOML that is written for people to read and edit.

A run's own job.toml is written with tomli-w instead, because tomlkit is slow to import and
`train` writes that file at every start.
"""

from typing import Any

import tomlkit
from tomlkit.items import Item


def inline(value: Any) -> Item:
    """`value` on one line. By itself, tomlkit would give each nested table a [heading]."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: inline(entry) for key, entry in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(inline, value))
        return array
    item: Item = tomlkit.item(value)
    return item
