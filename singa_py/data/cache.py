"""Prepared data on disk, which a machine's processes make once, map into memory and share.

An entry is a folder, whose file of checksums is written last. So one that is half-written or
damaged is never used, and is made again.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from singa_py.errors import JobError
from singa_py.kernels.runtime import cache as kernel_cache

_CHECKSUMS = "checksums"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 20 * 2**30


def _root() -> Path:
    return Path(os.environ.get("SINGA_PY_DATA_CACHE") or kernel_cache._folder().with_name("data"))


@contextlib.contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The folder that `build` fills for `key`. What is mapped from it stays valid afterwards."""
    with _held(key) as folder:
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            _evict(folder.parent)
            folder.mkdir()
            try:
                build(folder)
                (folder / _CHECKSUMS).write_bytes(_checksums(folder))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        yield folder


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder, removed afterwards. It is in the cache, as /tmp may be held in memory."""
    with _held(f"scratch-{os.urandom(8).hex()}") as folder:
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove(folder)


@contextlib.contextmanager
def _held(name: str) -> Iterator[Path]:
    """A path that no other process uses meanwhile. An unwritable cache only costs time."""
    with contextlib.ExitStack() as stack:
        folder = _root() / name
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            os.utime(folder.with_suffix(".lock"))
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
        try:
            yield folder
        except OSError as error:
            raise JobError(
                f"{folder.parent}: the prepared data cannot be stored: {error.strerror or error}. "
                "Free some space there, or set SINGA_PY_DATA_CACHE to another folder."
            ) from None


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    path = folder.with_suffix(".lock")
    while True:
        with path.open("a") as lock:
            fcntl.flock(lock, mode)
            # Its last holder may have removed the entry, and this file with it.
            if os.fstat(lock.fileno()).st_nlink:
                yield
                return


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def _checksums(folder: Path) -> bytes:
    lines = []
    for path in sorted(folder.iterdir()):
        if path.name != _CHECKSUMS:
            with path.open("rb") as file:
                lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    return "".join(lines).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return b"" != (folder / _CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _evict(root: Path) -> None:
    """Keep the entries that were used last, up to an age and a size, and all that are in use."""
    used = {}
    for lock in root.glob("*.lock"):
        with contextlib.suppress(OSError):
            used[lock.with_suffix("")] = lock.stat().st_mtime
    total = 0
    for folder in sorted(used, key=used.__getitem__, reverse=True):
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            total += sum(path.stat().st_size for path in folder.glob("*"))
            is_old = time.time() - used[folder] > _KEPT_SECONDS
            if is_old or total > _KEPT_BYTES or not (folder / _CHECKSUMS).exists():
                _remove(folder)
