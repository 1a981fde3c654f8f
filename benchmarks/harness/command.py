"""A command that a benchmark starts, watches, pauses and ends. Linux only."""

import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self, TypeVar

import click
import psutil

SINGA_PY = sys.executable, "-m", "singa_py"
TIMEOUT_SECONDS = 120.0
"""A wait that takes longer than this counts as a hang."""

_SECONDS_TO_STOP = 10
_MARK = "SINGA_PY_BENCHMARK"
_Value = TypeVar("_Value")


class BenchmarkError(click.ClickException):
    """A command ended, hung, or gave a wrong result."""


def wait_for(
    what: str,
    condition: Callable[[], _Value | None],
    pause: float = 0.01,
    timeout: float = TIMEOUT_SECONDS,
) -> _Value:
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
    return value


def resident_megabytes(pid: int, kind: Literal["VmHWM", "RssAnon"] = "VmHWM") -> float:
    """The peak so far, with mapped files, or what is private now. 0 once the process has ended.

    `wait4` would not do for the peak: its figure is never below the memory of the parent.
    """
    with suppress(OSError):
        if size := re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(size[1]) * 1024 / 1e6
    return 0.0


def proportional_megabytes(pid: int) -> float:
    """What is resident now, with each page divided among the processes that share it (PSS)."""
    with suppress(psutil.Error):
        return float(psutil.Process(pid).memory_full_info().pss / 1e6)
    return 0.0


class Command:
    """Leaving its `with` block kills it and all that it started."""

    def __init__(self, *words: str | Path, environment: Mapping[str, str] | None = None) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `__exit__` runs
        self._words, self._mark = shlex.join(map(str, words)), secrets.token_hex(8)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            words,
            env={**os.environ, **(environment or {}), _MARK: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        _send(self.pids(), signal.SIGKILL)
        self.process.wait()
        self._output.close()

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def output(self) -> str:
        file = self._output.fileno()  # a seek would also move the place where the command writes
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    @property
    def summary(self) -> str:
        """The command line, its state, and the end of its output."""
        state = f"ended with status {self.process.returncode}" if self.has_ended else "still runs"
        return f"{self._words} {state}:\n{self.output[-2000:]}"

    def pids(self) -> list[int]:
        """All its processes. An inherited environment variable identifies orphans too."""
        processes = psutil.process_iter(["environ"])
        return [x.pid for x in processes if (x.info["environ"] or {}).get(_MARK) == self._mark]

    def send(self, number: int) -> None:
        """Signal descendants too. Parents stop first and resume last, to see no frozen child."""
        if not self.has_ended:
            children = psutil.Process(self.process.pid).children(recursive=True)
            family = [self.process.pid, *(child.pid for child in children)]
            _send(family[::-1] if number == signal.SIGCONT else family, number)

    def stop(self) -> None:
        """Stop the command gracefully, even if it is paused."""
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_STOP)

    def finish(self, *statuses: int) -> None:
        """Wait until it has ended with one of `statuses`, and nothing of it is left."""
        wait_for("the command to end", lambda: self.has_ended)
        wait_for("its processes to end", lambda: not self.pids(), pause=0.1)
        if self.process.returncode not in statuses or "Traceback" in self.output:
            raise BenchmarkError(
                f"a command ended with status {self.process.returncode}:\n{self.output}"
            )


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
