"""Digests of decoded data, by which a run knows that its data is still the same."""

import hashlib

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.ragged import RaggedRows
from singa_py.data.sparse import SparseRows
from singa_py.mapped import CHUNK_VALUES, chunks


def fingerprint(examples: Examples) -> str:
    """SHA-256 of the decoded values, whatever the path, compression, byte order or dialect."""
    digest = hashlib.sha256()
    for name, column in sorted(examples.columns.items()):
        if name not in (INPUT, TARGET):
            digest.update(repr(name).encode())
        if name in examples.sources:
            digest.update(f"int64{examples.sources[name].shape}".encode())
            for chunk in chunks(examples.sources[name]):
                digest.update(np.ascontiguousarray(chunk, "<i8").data)
        elif name == TARGET and isinstance(column, np.ndarray):
            # Labels are the same whether stored as integers or floats, as (N,) or as (N, 1).
            digest.update(f"float64{len(column), column[0].size}".encode())
            for chunk in chunks(column):
                digest.update(np.ascontiguousarray(chunk, "<f8").data)
        else:
            add_to_digest(digest, column)
    if examples.groups is not None or examples.times is not None:
        add_to_digest(digest, [examples.groups, examples.times])
    return digest.hexdigest()


def add_to_digest(digest: "hashlib._Hash", value: object) -> None:
    """Raises TypeError for anything but arrays, numbers, text, and lists and dicts of them."""
    pending = [value]
    while pending:
        match pending.pop():
            case None | bool() | int() | float() | str() | bytes() as plain:
                digest.update(f"{plain!a},".encode())
            case list() | tuple() as items:
                digest.update(b"[%d" % len(items))
                pending += reversed(items)
            case dict() as entries:
                digest.update(b"{")
                pending.append(list(entries.items()))
            case RaggedRows() as sequences:
                pending += sequences.starts, sequences.values
            case SparseRows() as rows:
                pending += rows.width, rows.starts, rows.features, rows.values
            case np.ndarray() | np.generic() as array if array.dtype.kind in "biufSU":
                digest.update(f"{array.dtype.name}{array.shape}".encode())
                for part in chunks(np.asarray(array)) if array.size > CHUNK_VALUES else [array]:
                    digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
            case other:
                raise TypeError(type(other).__name__)


def plain_fingerprint(what: str, value: object, file: DataFile) -> str:
    """The fingerprint of plain data. Any other value is refused, and `what` names it."""
    digest = hashlib.sha256()
    try:
        add_to_digest(digest, value)
    except TypeError as error:
        raise file.error(
            f"{what} holds a {error}, which has no fingerprint. "
            "Use numbers, strings and arrays, in lists, tuples and dicts."
        ) from None
    return digest.hexdigest()
