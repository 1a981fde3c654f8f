"""Records of one shape as arrays: in memory, or mapped from the cache if their files are large."""

import array
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data import cache
from singa_py.data.examples import Column, Examples, Unit
from singa_py.data.files import DataFile

_MOST_UNCACHED_BYTES = 8 * 2**20


class Record(NamedTuple):
    values: np.ndarray
    """A flat array of uint8 or float32."""
    label: int
    place: int
    """The record's row or line in its file."""


Reader = Callable[[DataFile], Iterator[Record]]


def as_bytes_if_exact(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.uint8)
    return narrow if (narrow == values).all() else values


def collect(
    files: Sequence[DataFile], read: Reader, settings: object, shape: tuple[int, ...], unit: Unit
) -> Examples:
    """`settings` is for the cache's key, and holds all that changes what `read` returns."""
    if sum(map(_size, files)) <= _MOST_UNCACHED_BYTES:
        index = _write(memory := io.BytesIO(), files, read)
        content = np.frombuffer(memory.getbuffer(), np.uint8)
    else:

        def build(folder: Path) -> None:
            with (folder / "values").open("wb") as out:
                np.save(folder / "index.npy", _write(out, files, read))

        with cache.prepared(files, settings, build) as folder:
            content = np.asarray(np.memmap(folder / "values", np.uint8, "r"))
            index = np.load(folder / "index.npy")
    labels, places, sources = index.T.copy()
    is_bytes = len(content) == len(labels) * np.prod(shape)
    x = content.view(np.uint8 if is_bytes else np.float32).reshape(-1, *shape)
    columns: dict[str, Column] = {INPUT: x, TARGET: labels}
    starts = [(int(sources.searchsorted(number)), file) for number, file in enumerate(files)]
    return Examples(columns, dict.fromkeys(columns, files[0]), places, unit, starts=starts)


def _size(file: DataFile) -> float:
    """Infinite for a gzipped file, whose unzipped size is unknown."""
    with file.open() as stream:
        is_plain = isinstance(stream, io.BufferedReader)
        return file.path.stat().st_size if is_plain else float("inf")


def _write(out: BinaryIO, files: Sequence[DataFile], read: Reader, dtype: str = "u1") -> np.ndarray:
    """Writes the values, and returns each record's label, place and file.

    Values are written as bytes. If a record needs floats, everything is written again as floats.
    """
    index = array.array("q")
    for number, file in enumerate(files):
        before = len(index)
        for values, label, place in read(file):
            if values.itemsize > 1 and dtype == "u1":
                out.seek(0)
                return _write(out, files, read, "f4")
            out.write(values.astype(dtype, copy=False).data)
            index.extend((label, place, number))
        if len(index) == before:
            raise file.error("holds no records. Copy or make it again.")
    return np.frombuffer(index, np.int64).reshape(-1, 3)
