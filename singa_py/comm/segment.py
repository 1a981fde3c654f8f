"""Memory that processes of one Linux machine share.

It has no name in any folder, so only its user's processes can open it, through the one that made
it, and it goes with the last of them however they end.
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
    pid: int
    descriptor: int
    token: str
    """Tells the region from whatever has these numbers later, or in another container."""

    @property
    def is_reachable(self) -> bool:
        try:
            return self._is_at(f"/proc/{self.pid}/fd/{self.descriptor}")
        except OSError:
            return False

    def open(self) -> mmap.mmap:
        """Raises FileNotFoundError if its maker has let go of it."""
        if self._is_at(path := f"/proc/{self.pid}/fd/{self.descriptor}"):
            with open(path, "r+b") as file:
                if self._is_at(f"/proc/self/fd/{file.fileno()}"):
                    return mmap.mmap(file.fileno(), 0)
        raise FileNotFoundError(path)

    def _is_at(self, path: str) -> bool:
        return os.readlink(path) == f"/memfd:singa-py-{self.token} (deleted)"


class SharedSegment:
    """Zeros, which others can open while this object lives. Only touched pages take memory."""

    def __init__(self, size: int) -> None:
        # A Python that was built for an old C library lacks the call, even on a new system.
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError("this Python cannot share memory")
        token = secrets.token_hex(16)
        self.handle = SegmentHandle(os.getpid(), os.memfd_create(f"singa-py-{token}"), token)
        weakref.finalize(self, os.close, self.handle.descriptor)
        os.ftruncate(self.handle.descriptor, size)


def try_segment(size: int) -> SharedSegment | None:
    """None where the system or its limits allow none so large.

    Untouched pages count against `ulimit -v`, under which most room must be left for other things.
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
