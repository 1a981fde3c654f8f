"""The files that `singa-py status` reads: whether a run is alive, its status and its faults.

A run resumes without these files, so a failure to write them never stops it.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from singa_py import claims
from singa_py.run.durable import PARTIAL
from singa_py.run.files import ALIVE, FAULTS, PROCESSES, STATUS, read_json, read_lines
from singa_py.run.lock import SILENT_SECONDS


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
    waiting_for: str | None = None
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

    def begin(self, was_abandoned: bool) -> None:
        """The caller holds the run's lock."""
        folder = self._folder
        if was_abandoned or (folder / PROCESSES).exists():
            text = "The run's coordinator ended without notice: it was killed, or its host failed."
            self.log_fault(read_status(folder).step, text)
        for name in (PROCESSES, STATUS):
            (folder / name).unlink(missing_ok=True)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            message = _writable(str(error) or type(error).__name__)
            self.write_status({**self._status, "error": message})
        (self._folder / PROCESSES).unlink(missing_ok=True)

    def write_status(self, status: Mapping[str, object]) -> None:
        """Replace the file atomically, but without fsync."""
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
            is_torn = file.read(1) not in (b"", b"\n")  # by a kill during the last write
            file.write(b"\n" + line if is_torn else line)


def is_alive(folder: Path) -> bool | None:
    """Whether the run's process is alive, or None if it exited cleanly."""
    if claims.is_live(folder / ALIVE, SILENT_SECONDS):
        return True
    return False if (folder / ALIVE).exists() else None


def read_status(folder: Path) -> Status:
    return read_json(folder / STATUS, Status) or Status()


def read_processes(folder: Path) -> list[Process]:
    return read_json(folder / PROCESSES, list[Process]) or []


def read_faults(folder: Path) -> list[Fault]:
    return [fault for fault, _ in read_lines(folder / FAULTS, Fault)]


def _writable(text: str) -> str:
    """Replace what JSON cannot hold, such as a file name that is not UTF-8."""
    return text.encode(errors="replace").decode()
