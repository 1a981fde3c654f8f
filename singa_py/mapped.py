"""Files mapped read-only, so that a machine holds their content once, and only while it is used."""

import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

_LEAST_MAPPED_BYTES = 1 << 20
CHUNK_VALUES = 1 << 20


class FileWatch:
    """Tells whether a file is written in place, under any name. Deleting or replacing it is not."""

    def __init__(self, path: str, status: os.stat_result | None = None) -> None:
        """`status` is that of the content to compare with, by default the present one."""
        self.path = path
        self._seen: tuple[os.stat_result, bool] | None = None
        """The status, and whether `path` named the file. Threads replace both at once."""
        with suppress(OSError):  # a file that is gone or replaced can no longer be written
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor)
            now = os.fstat(self._descriptor)
            if status is None or os.path.samestat(status, now):
                self._seen = status or now, True

    @property
    def has_changed(self) -> bool:
        if self._seen is None:
            return False
        then, was_named = self._seen
        try:
            now = os.fstat(self._descriptor)
        except OSError:  # deleted on another host
            return False
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        if now.st_ctime_ns == then.st_ctime_ns:
            return False
        # `cp -p` sets the time of modification back. Only the time of the last change is left,
        # which a new name, link, mode or owner also moves.
        is_named = False
        with suppress(OSError):
            is_named = os.path.samestat(os.stat(self.path), now)
        if (is_named, _attributes(now)) == (was_named, _attributes(then)):
            return True
        self._seen = now, is_named
        return False

    @property
    def problem(self) -> str:
        """What a run says once the file of its weights has changed."""
        return (
            f"{self.path} was changed while the run was reading weights from it. "
            "Restore it, then run the same command to resume."
        )


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class FileMapping(mmap.mmap):
    path: str | None
    """None for a file that has no name."""
    status: os.stat_result

    @functools.cached_property
    def watch(self) -> FileWatch:
        """Made on first use, as it takes a file descriptor."""
        return FileWatch(self.path or "", self.status)

    @property
    def has_changed(self) -> bool:
        return self.watch.has_changed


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


def chunk_rows(array: np.ndarray) -> int:
    return max(1, CHUNK_VALUES // math.prod(array.shape[1:]))


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive slices, so that a mapped array is never copied or resident whole."""
    step = chunk_rows(array)
    for start in range(0, len(array), step):
        yield array[start : start + step]
        release(array)
