"""A segment of memory that the processes of one Linux machine share.

It is a memfd, with no name in the file system. Processes of the same user open it through its
creator's /proc entry, and it is freed with the last of them, even after a SIGKILL.
"""

import mmap
import os
import resource
import secrets
import sys
import weakref
from typing import NamedTuple

_SHARE_OF_ADDRESSES = 1 / 8


class SegmentHandle(NamedTuple):
    """What another process needs in order to open a segment."""

    pid: int
    descriptor: int
    token: str
    """Guards against a pid and descriptor that were reused, or belong to another container."""

    @property
    def is_reachable(self) -> bool:
        try:
            return self._is_at(f"/proc/{self.pid}/fd/{self.descriptor}")
        except OSError:
            return False

    def open(self) -> mmap.mmap:
        """Map the segment. Raises FileNotFoundError if its creator has closed it."""
        if self._is_at(path := f"/proc/{self.pid}/fd/{self.descriptor}"):
            with open(path, "r+b") as file:
                if self._is_at(f"/proc/self/fd/{file.fileno()}"):
                    return mmap.mmap(file.fileno(), 0)
        raise FileNotFoundError(path)

    def _is_at(self, path: str) -> bool:
        return os.readlink(path) == f"/memfd:singa-py-{self.token} (deleted)"


class SharedSegment:
    """Zeroed memory that others can open while this object lives. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        # A Python that was built for an old C library lacks the call, even on a new system.
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError("this Python cannot share memory")
        token = secrets.token_hex(16)
        self.handle = SegmentHandle(os.getpid(), os.memfd_create(f"singa-py-{token}"), token)
        weakref.finalize(self, os.close, self.handle.descriptor)
        os.ftruncate(self.handle.descriptor, size)


def try_segment(size: int) -> SharedSegment | None:
    """A new segment, or None if the system or its limits do not allow one of this size.

    Untouched pages count against `ulimit -v`, so a segment may take only a part of that limit.
    """
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    if addresses != resource.RLIM_INFINITY and size > _SHARE_OF_ADDRESSES * addresses:
        return None
    try:
        segment = SharedSegment(size)
        segment.handle.open().close()
    except OSError:
        return None
    return segment
