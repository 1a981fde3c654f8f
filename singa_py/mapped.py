"""Files mapped read-only, so that a machine holds their content once, and only while it is used."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

_LEAST_MAPPED_BYTES = 1 << 20
_CHUNK_VALUES = 1 << 20


class FileMapping(mmap.mmap):
    path: str | None
    """None for a file that has no name."""
    status: os.stat_result

    @property
    def has_changed(self) -> bool:
        """Whether the file was written in place. Deleting or replacing it does no harm."""
        with suppress(OSError):
            if self.path and os.path.samestat(now := os.stat(self.path), then := self.status):
                return (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        return False


def map_file(file: IO[bytes]) -> FileMapping | bytes:
    """The whole content. A small file is read instead, and so may change or go afterwards."""
    status = os.fstat(file.fileno())
    if status.st_size < _LEAST_MAPPED_BYTES:
        file.seek(0)
        return file.read()
    mapping = FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.path = None if isinstance(file.name, int) else os.path.abspath(file.name)
    mapping.status = status
    return mapping


def owner_of(array: np.ndarray) -> mmap.mmap | np.ndarray:
    """The read-only mapping that an array is a view of, or else the widest array."""
    base: Any = array
    while base is not None and not isinstance(base, mmap.mmap):
        array = base if isinstance(base, np.ndarray) else array
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    # A writable mapping may hold changes that its file lacks.
    return base if isinstance(base, mmap.mmap) and memoryview(base).readonly else array


def mapping_of(array: np.ndarray) -> FileMapping | None:
    """The result of `map_file` that an array is a view of, if any."""
    return owner if isinstance(owner := owner_of(array), FileMapping) else None


def release(array: np.ndarray) -> None:
    """Drop the pages of a mapped array's file from this process. They return when they are read."""
    if isinstance(owner := owner_of(array), mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)


def flat_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The values in row-major order. A mapped array is released after each chunk."""
    flat = array.reshape(-1)
    for start in range(0, len(flat), _CHUNK_VALUES):
        yield flat[start : start + _CHUNK_VALUES]
        release(flat)
