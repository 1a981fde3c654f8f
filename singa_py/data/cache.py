"""Prepared data on disk, which a machine's processes make once, map into memory and share.

An entry is a folder. Its file of checksums is written last, so a half-written or damaged entry is
never used, and is made again.
"""

import contextlib
import fcntl
import functools
import hashlib
import inspect
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import msgspec

from singa_py import data
from singa_py.data.files import DataFile
from singa_py.errors import JobError
from singa_py.kernels import NUMERICS
from singa_py.kernels.runtime import cache as kernel_cache

_CHECKSUMS = "checksums"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 20 * 2**30


def _root() -> Path:
    return Path(os.environ.get("SINGA_PY_DATA_CACHE") or kernel_cache._folder().with_name("data"))


@contextlib.contextmanager
def prepared(
    files: Sequence[DataFile],
    settings: object,
    build: Callable[[Path], None],
    modules: Sequence[ModuleType] = (),
) -> Iterator[Path]:
    """The folder that `build` fills from `files`. It is built again only if its key changes.

    The key covers the files' contents, `settings` (anything that msgspec encodes), the numerics
    version, all source code of `singa_py.data`, and that of any further `modules`.
    """
    digest = hashlib.sha256(msgspec.json.encode([NUMERICS, settings, _code_digest(*modules)]))
    modified = {}
    for file in files:
        # The stored bytes are hashed, since a small gzip file may take long to unzip.
        with file.open(), file.path.open("rb") as stream:
            modified[file] = file.path.stat().st_mtime_ns
            digest.update(hashlib.file_digest(stream, "sha256").digest())

    def build_and_check(folder: Path) -> None:
        build(folder)
        for file, before in modified.items():
            if file.path.stat().st_mtime_ns != before:
                raise file.error("it changed while it was being read. Run the command again.")

    with entry(digest.hexdigest()[:32], build_and_check) as folder:
        yield folder


@functools.cache
def _code_digest(*modules: ModuleType) -> str:
    sources = sorted(Path(data.__file__).parent.rglob("*.py"))
    sources += [Path(inspect.getfile(module)) for module in modules]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


@contextlib.contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The folder that `build` fills for `key`. Memory maps of it stay valid afterwards."""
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
    """Lock an entry's path. If the cache is not writable, a temporary folder stands in."""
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
            # The previous holder of the lock may have removed the entry and this lock file.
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
    """Remove the least recently used entries, beyond an age and a total size, unless in use."""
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
