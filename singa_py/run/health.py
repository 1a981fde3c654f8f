"""What a run tells onlookers: that it is alive, how it fares, and its faults.

None of it is needed to resume, so a failure to write it never stops a run.
"""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from singa_py.run.durable import PARTIAL
from singa_py.run.files import ALIVE, FAULTS, PROCESSES, STATUS


class Process(msgspec.Struct):
    role: str
    rank: int | None
    host: str
    pid: int
    health: str | None = None
    grains_per_second: float | None = None


class Status(msgspec.Struct):
    step: int | None = None
    state: str | None = None
    processes: list[Process] = []
    error: str | None = None


class Fault(msgspec.Struct):
    time: str
    step: int | None
    text: str


class Health:
    def __init__(self, folder: Path) -> None:
        self._folder, self._appending = folder, threading.Lock()
        self._status: Mapping[str, object] = {}

    def begin(self, held: ExitStack) -> None:
        """Called with the run's lock held."""
        folder = self._folder
        if (folder / ALIVE).exists() or (folder / PROCESSES).exists():
            text = "The run's coordinator ended without notice: it was killed, or its host failed."
            self.log_fault(read_status(folder).step, text)
        for name in (PROCESSES, STATUS):
            (folder / name).unlink(missing_ok=True)
        # Unlike the run's flock, this kind of lock can be tested without taking it. It has its
        # name only once it is locked.
        file = held.enter_context((folder / (ALIVE + PARTIAL)).open("wb"))
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        (folder / (ALIVE + PARTIAL)).replace(folder / ALIVE)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            message = _writable(str(error) or type(error).__name__)
            self.write_status({**self._status, "error": message})
        for name in (PROCESSES, ALIVE):
            (self._folder / name).unlink(missing_ok=True)

    def write_status(self, status: Mapping[str, object]) -> None:
        """In one move, but with no wait for the disk."""
        self._status, partial = status, self._folder / (STATUS + PARTIAL)
        with suppress(OSError):
            try:
                partial.write_bytes(msgspec.json.encode(status) + b"\n")
                partial.replace(self._folder / STATUS)
            finally:
                partial.unlink(missing_ok=True)

    def log_fault(self, step: int | None, text: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        line = msgspec.json.encode(Fault(now, step, _writable(text))) + b"\n"
        with self._appending, suppress(OSError), (self._folder / FAULTS).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + line)


def is_alive(folder: Path) -> bool | None:
    """Whether the run's process lives, or None if the last one left in good order."""
    try:
        with (folder / ALIVE).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (PermissionError, BlockingIOError):
                return True
            if os.path.samestat(os.fstat(file.fileno()), (folder / ALIVE).stat()):
                return False
    except FileNotFoundError:
        return None
    return True  # a new run has just put its own file there


def read_status(folder: Path) -> Status:
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode((folder / STATUS).read_bytes(), type=Status)
    return Status()


def read_processes(folder: Path) -> list[Process]:
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode((folder / PROCESSES).read_bytes(), type=list[Process])
    return []


def read_faults(folder: Path) -> list[Fault]:
    faults = []
    with suppress(FileNotFoundError), (folder / FAULTS).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                faults.append(msgspec.json.decode(line, type=Fault))
    return faults


def _writable(text: str) -> str:
    """A message may name a file whose name is not UTF-8."""
    return text.encode(errors="replace").decode()
