"""Prepared data on disk, which a machine's processes make once, map into memory and share.

An entry is a folder. It is built under another name and has a file of checksums, so a half-written
or damaged entry is never used. Each process that uses it holds a claim, which keeps it from being
removed: on NFS, that would kill the other hosts' processes with SIGBUS.
"""

import atexit
import contextlib
import errno
import functools
import hashlib
import inspect
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

import msgspec

from singa_py import claims, data
from singa_py.data.files import DataFile
from singa_py.errors import JobError
from singa_py.kernels import NUMERICS
from singa_py.kernels.runtime import cache as kernel_cache
from singa_py.machine import read_or_empty

_CHECKSUMS = "checksums"
_KEPT_SECONDS = 14 * 24 * 3600
_KEPT_BYTES = 20 * 2**30
# A process of another host still uses an entry if it has touched its claim this recently.
_SILENT_SECONDS = 3600

_mapped: list[claims.Claim] = []
_mapped_lock = threading.Lock()
_temporary_root = ContextVar[Path | None]("temporary_root", default=None)


def _root() -> Path:
    chosen = _temporary_root.get() or os.environ.get("SINGA_PY_DATA_CACHE")
    return Path(chosen or kernel_cache._folder().with_name("data"))


@contextlib.contextmanager
def temporary() -> Iterator[Path]:
    """An empty folder, which also holds what this thread caches until it is removed."""
    with contextlib.ExitStack() as stack:
        stack.callback(_release_unless_mapped)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="singa-py-")))
        stack.callback(_temporary_root.reset, _temporary_root.set(folder.resolve() / "cache"))
        yield folder.resolve()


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
    """The folder that `build` fills for `key`. It stays while this process maps a file of it."""
    with _in_use(key) as folder:
        seen = _version(folder)
        if not _is_whole(folder):
            # The lock only saves other processes from building the same entry.
            with _locked(folder, wait=True):
                if _version(folder) in (seen, None):
                    if seen:
                        shutil.rmtree(folder, ignore_errors=True)
                    _evict(folder.parent)
                    _build(folder, build)
        yield folder


def scratch() -> contextlib.AbstractContextManager[Path]:
    """An empty folder, removed afterwards. It is in the cache, as /tmp may be held in memory."""
    return _scratch_in(_root())


@contextlib.contextmanager
def _scratch_in(root: Path) -> Iterator[Path]:
    with _in_use(f"scratch-{os.urandom(8).hex()}", root) as folder:
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove(folder)


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    with _scratch_in(folder.parent) as draft:
        build(draft)
        (draft / _CHECKSUMS).write_bytes(_checksums(draft))
        try:
            draft.rename(folder)
        except OSError:
            if not _is_whole(folder):  # without locks, another process may have been faster
                raise


@contextlib.contextmanager
def _in_use(name: str, root: Path | None = None) -> Iterator[Path]:
    """Claim an entry's path. If the cache is not writable, a temporary folder stands in."""
    with contextlib.ExitStack() as stack:
        folder = (root or _root()) / name
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            claim = claims.Claim(folder.with_suffix(f".{os.urandom(8).hex()}.claim"))
            stack.callback(_release_unless_mapped, claim)
            folder.with_suffix(".lock").touch()
            for path in _claims_on(folder):  # those of killed processes would pile up
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                        path.unlink()
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
        try:
            yield folder
        except OSError as error:
            raise JobError(
                f"{folder.parent}: the prepared data cannot be stored: {error.strerror or error}. "
                "Free some space there, or set SINGA_PY_DATA_CACHE to another folder."
            ) from None


def _release_unless_mapped(*new: claims.Claim) -> None:
    """Keep claims while their entries are mapped, or for good where the system does not tell."""
    with _mapped_lock:
        maps, earlier = read_or_empty(Path("/proc/self/maps")), [*_mapped, *new]
        _mapped.clear()
        for claim in earlier:
            folder = claim.path.with_suffix("").with_suffix("")
            if os.path.exists(folder) and (not maps or f"/{folder.name}/" in maps):
                _mapped.append(claim)
            else:
                claim.release()


@atexit.register
def _release_all() -> None:
    for claim in _mapped:
        claim.release()


def _claims_on(folder: Path) -> Iterator[Path]:
    return folder.parent.glob(f"{folder.name}.*.claim")


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    with folder.with_suffix(".lock").open("a") as lock:
        claims.lock_if_possible(lock, wait)
        yield


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def _version(folder: Path) -> tuple[int, int] | None:
    """Changes when the entry is built again."""
    with contextlib.suppress(FileNotFoundError):
        status = folder.stat()
        return status.st_ino, status.st_mtime_ns
    return None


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
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # no sign of damage
            raise
        return False


def _evict(root: Path) -> None:
    """Remove the least recently used entries, beyond an age and a total size, unless in use."""
    _release_unless_mapped()
    used = {}
    for lock in root.glob("*.lock"):
        with contextlib.suppress(OSError):
            used[lock.with_suffix("")] = lock.stat().st_mtime
    total = 0
    for folder in sorted(used, key=used.__getitem__, reverse=True):
        with contextlib.suppress(OSError), _locked(folder, wait=False):
            total += sum(path.stat().st_size for path in folder.glob("*"))
            for path in _claims_on(folder):
                if claims.read_holder(path) and not claims.is_live(path, _SILENT_SECONDS):
                    path.unlink()
            if any(_claims_on(folder)):
                continue
            is_old = time.time() - used[folder] > _KEPT_SECONDS
            if is_old or total > _KEPT_BYTES or not (folder / _CHECKSUMS).exists():
                _remove(folder)
