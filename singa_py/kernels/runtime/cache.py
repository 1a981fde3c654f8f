"""Machine code on disk, so that a kernel is compiled once for each source and CPU.

numba's own cache misses changes in callees, has no lock or checksum and holds pickles. An entry
here is a SHA-256 followed by an object file, put in place by a rename. So any number of processes
may share the folder, a damaged entry is rebuilt, and code for another CPU is never loaded.
"""

import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite

from singa_py.kernels.lang import target

_CHECKSUM_BYTES = 32
_SOURCES = Path(__file__).parents[1]  # the whole package, since kernels inline each other's code


@functools.cache
def _fingerprint() -> str:
    """A hash of all that the machine code depends on: the CPU, the compilers and the source."""
    settings = (
        (target.TRIPLE, target.CPU, target.FEATURES, target.WIDTH),
        (importlib.metadata.version("numba"), llvmlite.__version__, os.environ.get("NUMBA_OPT")),
    )
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(_SOURCES.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SINGA_PY_CACHE") or Path(caches, "singa-py"), _fingerprint())


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(hashlib.sha256(code).digest() + code)
    os.replace(draft.name, path)


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `name`, built if need be. An unwritable cache only costs time."""
    path = _folder() / f"{name}.o"
    if code := _read(path):
        return code
    with contextlib.ExitStack() as stack:
        # The lock only saves the other ranks from compiling the same kernel.
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        if code := _read(path):
            return code
        code = build()
        with contextlib.suppress(OSError):
            _write(path, code)
        return code
