"""Examples that Python code made: named columns of arrays, or of any plain values."""

import hashlib
from collections.abc import Mapping

import numpy as np

from singa_py.data.examples import Column, Examples, add_to_digest
from singa_py.data.files import DataFile


def from_columns(given: object, file: DataFile) -> Examples:
    if not isinstance(given, Mapping) or not given or not all(isinstance(n, str) for n in given):
        raise file.error('a split must be a dict of named columns, such as {"x": ..., "y": ...}.')
    columns = {name: _column(name, column, file) for name, column in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise file.error(f"the columns have lengths {lengths}. Give each one entry an example.")
    places = np.arange(max(lengths.values()))
    examples = Examples(columns, dict.fromkeys(columns, file), places, "row")
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and (wrong := ~np.isfinite(column)).any():
            place = examples.place(int(np.argwhere(wrong)[0, 0]))
            raise file.error(f"{place} of the column {name!r} is not finite as a float32. Mend it.")
    return examples


def _column(name: str, column: object, file: DataFile) -> Column:
    if isinstance(column, list | tuple):
        check_plain(f"the column {name!r}", column, file)
        return list(column)
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise file.error(f"the column {name!r} must be a list, or an array of real numbers.")
    kept = (
        np.uint8 if array.dtype == np.uint8 else np.int64 if array.dtype.kind != "f" else np.float32
    )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, kept)


def check_plain(what: str, value: object, file: DataFile) -> str:
    """The fingerprint of a value, which only plain data has."""
    digest = hashlib.sha256()
    try:
        add_to_digest(digest, value)
    except TypeError as error:
        raise file.error(
            f"{what} holds a {error}, which has no fingerprint. "
            "Use numbers, strings and arrays, in lists, tuples and dicts."
        ) from None
    return digest.hexdigest()
