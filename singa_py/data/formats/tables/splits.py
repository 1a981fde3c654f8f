"""Which rows of a parsed table each split gets."""

from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.fields import TableSchema
from singa_py.data.formats.tables.parse import ParsedTable
from singa_py.data.formats.tables.roles import role_key
from singa_py.data.loading import Request
from singa_py.data.splitting import class_numbers


def numbered(column: pa.Array, seen: dict[Hashable, int]) -> np.ndarray:
    """`class_numbers` of a column of text."""
    encoded = column.dictionary_encode()
    numbers = class_numbers(encoded.dictionary.to_pylist(), seen)
    return np.asarray(numbers[np.asarray(encoded.indices)])


def chosen_rows(
    request: Request, table: TableSchema, parsed: ParsedTable, scratch: Path
) -> dict[str, np.ndarray]:
    """For training and each of the job's shares, whether each row is its own. They are mapped."""

    def mapped(name: str, dtype: type, pieces: Iterable[np.ndarray]) -> np.ndarray:
        with (scratch / name).open("wb") as file:
            file.writelines(piece.data for piece in pieces)
        return np.asarray(np.memmap(scratch / name, dtype, "r"))

    def combinations(name: str, columns: list[str]) -> np.ndarray:
        seen: dict[Hashable, int] = {}
        parts = ([rows.columns[x] for x in columns] for rows in parsed.chunks(None))
        joined = (pc.binary_join_element_wise(*part, "\0") for part in parts)
        return mapped(name, np.int64, (numbered(column, seen) for column in joined))

    def blank(name: str, dtype: type) -> np.ndarray:
        return np.asarray(np.memmap(scratch / name, dtype, "w+", shape=parsed.count))

    classes = groups = times = None
    labels = [field.name for field in table.target_fields if not field.is_numeric]
    if request.stratify and labels:
        classes = combinations("classes", labels)
    if "group" in table.roles:
        groups = combinations("groups", [role_key("group")])
    if "time" in table.roles:
        pieces = (np.asarray(rows.columns[role_key("time")]) for rows in parsed.chunks(None))
        times = mapped("times", np.float64, pieces)
    numbers = request.mark_splits(parts := blank("parts", np.uint8), classes, groups, times)
    return {
        split: np.equal(parts, number, out=blank(f"is_{split}", np.bool_))
        for split, number in numbers.items()
    }
