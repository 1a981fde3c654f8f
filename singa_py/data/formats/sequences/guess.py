"""Which fields of a file are the sequences and their targets, if the job does not say."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from singa_py.column_names import INPUT, TARGET
from singa_py.data.files import DataFile
from singa_py.data.formats.sequences.records import has_records, records

ATTENTION_MASK = "attention_mask"
"""The key of data.fields for the field that is 0 at padding, and that field's usual name."""
_TOKEN_IDS = "input_ids"
_USUAL_INPUTS = (INPUT, _TOKEN_IDS)
_USUAL_TARGETS = (TARGET, "label", "labels")
_SAMPLED_RECORDS = 100


class Guess(NamedTuple):
    fields: dict[str, str]
    is_table: bool
    """Whether the file looks more like a table in which a column happens to hold lists."""


def usual_fields(names: Collection[str]) -> dict[str, str]:
    """The fields among `names` that need not be named. x is always in the result."""
    fields = {INPUT: next((name for name in _USUAL_INPUTS if name in names), INPUT)}
    if target := next((name for name in _USUAL_TARGETS if name in names), None):
        fields[TARGET] = target
    if fields[INPUT] == _TOKEN_IDS and ATTENTION_MASK in names:
        fields[ATTENTION_MASK] = ATTENTION_MASK
    return fields


def guess_fields(file: DataFile, target: str | None) -> Guess | None:
    """None if no field of the file could be a sequence of inputs."""
    if not has_records(file):
        return None
    sample = [record for _, record in itertools.islice(records(file), _SAMPLED_RECORDS)]
    first = sample[0] if sample else {}
    y = target or usual_fields(first).get(TARGET, TARGET)
    lists = [
        name
        for name, cell in first.items()
        if name != y and isinstance(cell, list) and cell and not isinstance(cell[0], str)
    ]
    if not lists:
        return None
    fields = usual_fields(lists) | {TARGET: y}
    if fields[INPUT] not in lists:
        fields[INPUT] = lists[0]
    is_evident = target is None or _TOKEN_IDS in lists or isinstance(first.get(y), list)
    others = [name for name, cell in first.items() if name != y and not isinstance(cell, list)]
    has_features = not all(_names_rows([row.get(name) for row in sample]) for name in others)
    return Guess(fields, has_features and not is_evident)


def _names_rows(cells: list[Any]) -> bool:
    """Whether a field only counts the examples, or is a text that never repeats."""
    if all(isinstance(cell, str) for cell in cells):
        return len(set(cells)) == len(cells)
    is_whole = all(isinstance(cell, int) for cell in cells)
    return is_whole and all(a < b for a, b in itertools.pairwise(cells))
