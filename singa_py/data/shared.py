"""Large arrays that each process of a machine would make alike, held once in the data cache."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from singa_py.data import cache
from singa_py.errors import JobError
from singa_py.mapped import chunks, map_file

_LEAST_SHARED_BYTES = 16 << 20
_VALUES = "values"

Pieces = Callable[[], Iterable[np.ndarray]]
"""Gives an array's values in row-major order, a few at a time. It may be called twice."""


def is_large(size: int, dtype: DTypeLike) -> bool:
    return size * np.dtype(dtype).itemsize >= _LEAST_SHARED_BYTES


def in_memory(shape: tuple[int, ...], dtype: DTypeLike, pieces: Pieces) -> np.ndarray:
    """The array that `pieces` make up, for this process alone."""
    flat, start = np.empty(math.prod(shape), dtype), 0
    for piece in pieces():
        if (stop := start + piece.size) > len(flat):
            raise _changed()
        flat[start:stop], start = piece.reshape(-1), stop
    if start != len(flat):
        raise _changed()
    return flat.reshape(shape)


def shared(shape: tuple[int, ...], dtype: DTypeLike, pieces: Pieces) -> np.ndarray:
    """The array that `pieces` make up. A large one is mapped read-only, and never held whole.

    Its entry in the cache is named by the values themselves, so it cannot be out of date.
    """
    if not is_large(size := math.prod(shape), dtype):
        return in_memory(shape, dtype, pieces)

    def digest(write: Callable[[memoryview], object]) -> str:
        hasher, count = hashlib.sha256(), 0
        for piece in pieces():
            content = np.ascontiguousarray(piece, dtype).data
            hasher.update(content)
            write(content)
            count += piece.size
        if count != size:
            raise _changed()
        return hasher.hexdigest()[:32]

    def build(folder: Path) -> None:
        with (folder / _VALUES).open("wb") as file:
            if digest(file.write) != key:
                raise _changed()

    key = digest(lambda content: None)
    with cache.entry(key, build) as folder, (folder / _VALUES).open("rb") as file:
        return np.ndarray(shape, dtype, map_file(file))


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, but a large result is `shared`."""
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    dtype = np.result_type(*{array.dtype for array in arrays})
    return shared(shape, dtype, lambda: (part for array in arrays for part in chunks(array)))


def _changed() -> JobError:
    return JobError("the data changed while it was being read. Run the command again.")
