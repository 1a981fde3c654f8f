"""Files by which a process shows that it uses something, on file systems with or without locks.

A claim names its process, which others on the same machine look up. Other machines cannot, so a
thread also touches the file every second.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

_TOUCH_SECONDS = 1.0


class Holder(NamedTuple):
    machine: str
    pid: int
    since: float
    inode: int
    """Of the claim's file. A copy of the file has another, and claims nothing."""


class Claim:
    """Creates the file `path`, which must not exist."""

    def __init__(self, path: Path) -> None:
        self.path, self._released = path, threading.Event()
        with path.open("xb", buffering=0) as file:
            inode = os.fstat(file.fileno()).st_ino
            self._holder = Holder(_machine(), os.getpid(), time.time(), inode)
            try:
                file.write(json.dumps(self._holder).encode())
            except OSError:
                path.unlink()
                raise
        self._thread = threading.Thread(target=self._keep_touching, daemon=True)
        self._thread.start()

    @property
    def is_held(self) -> bool:
        """False once the file has been deleted or replaced, and in a forked child."""
        return self._holder.pid == os.getpid() and read_holder(self.path) == self._holder

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(OSError):
            if self.is_held:
                self.path.unlink()

    def _keep_touching(self) -> None:
        while not self._released.wait(_TOUCH_SECONDS):
            with suppress(OSError):
                if self.is_held:
                    os.utime(self.path)


def read_holder(path: Path) -> Holder | None:
    try:
        return Holder(*json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def is_local(holder: Holder) -> bool:
    return holder.machine == _machine()


def is_live(path: Path, patience: float) -> bool:
    """Whether the claim's process lives. Elsewhere, it must have touched the file that recently."""
    if (holder := read_holder(path)) is None:
        return False
    import psutil

    with suppress(FileNotFoundError, psutil.NoSuchProcess, psutil.AccessDenied):
        status = path.stat()
        if not is_local(holder):
            return time.time() - status.st_mtime < patience
        process = psutil.Process(holder.pid)
        # A younger process has only inherited the pid. Its start is known to about a second.
        is_same = process.create_time() < holder.since + 2 and status.st_ino == holder.inode
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    return False


def lock_if_possible(file: IO[Any], wait: bool) -> None:
    """Take an flock where the file system has them. Raises BlockingIOError if it is taken."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise


def _machine() -> str:
    """Names the processes that can see each other. Containers may share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
