"""Atomic, durable writes: after a kill or a power cut, a file is either old or new."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from singa_py.errors import RunError

PARTIAL = ".partial"
Content = bytes | Iterable[bytes | memoryview]
"""A file's bytes, whole or in pieces."""
Check = Callable[[], None]
"""Raises if the folder is no longer ours to write in."""


def unchecked() -> None:
    """The check for a file outside a run folder."""


def sync(path: Path) -> None:
    """Wait until a file's content, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def replace(path: Path, content: Content, check: Check = unchecked) -> None:
    """Replace `path` atomically. Under the run's lock, nobody else uses the temporary name."""
    partial = path.with_name(path.name + PARTIAL)
    check()
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(partial)
        check()
        partial.replace(path)
    except OSError:
        check()
        with suppress(OSError):  # the first failure is the one to report
            partial.unlink()
        raise
    sync(path.parent)


def set_aside(path: Path, reason: str) -> Path:
    """Rename a file so that no run reads it, and return its new path."""
    aside = path.replace(path.with_name(f"{path.name}.{reason}"))
    sync(path.parent)
    return aside


@contextmanager
def failure_stops_run(action: str, path: Path) -> Iterator[None]:
    """Turn a failure of the disk into a message for the user."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot {action} {path}: {error.strerror or error}. "
            "Fix that, then run the same command to resume."
        ) from error
