"""A contestant's command while it runs: its lines of metrics, its memory, and a way to pause it."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.contestants import Contestant

Line = dict[str, Any]

_POLL_SECONDS = 0.01
_PATIENCE_SECONDS = 600  # torch.compile can take minutes with an empty cache
_SECONDS_TO_END = 10


class ContestantError(Exception):
    """A command ended, fell silent or did not train as it should."""


class Running:
    """Leaving its `with` block ends the command and all that it started."""

    def __init__(self, contestant: Contestant) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._output, out = Path(self._scratch.name, "output"), Path(self._scratch.name, "run")
        self._metrics, self._command = out / "metrics.jsonl", [*contestant.command, f"--out={out}"]
        self._paused: list[psutil.Process] = []
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                self._command,
                env={**os.environ, **contestant.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        family = self._family()
        _send(family, signal.SIGTERM)
        self.resume()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)
        _send(family, signal.SIGKILL)
        self._process.wait()
        self._scratch.cleanup()

    def pause(self) -> None:
        """Parents stop first and go on last, so that none sees its children stopped."""
        self._paused = self._family()
        _send(self._paused, signal.SIGSTOP)

    def resume(self) -> None:
        _send(self._paused[::-1], signal.SIGCONT)
        self._paused = []

    def lines(self) -> list[Line]:
        text = self._metrics.read_text() if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def wait_for_lines(self, count: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._metrics.exists() or self._metrics.read_bytes().count(b"\n") < count:
            if self._process.poll() is not None:
                raise self._error(f"ended with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._error(f"logged too little in {_PATIENCE_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def peak_megabytes(self) -> float:
        """The first process's resident memory at its highest so far; 0 once it has ended.

        `wait4` would not do: its figure is never below the memory of the parent.
        """
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        peak = re.search(r"VmHWM:\s*(\d+) kB", status)
        return int(peak[1]) * 1024 / 1e6 if peak else 0.0

    def peak_megabytes_at_end(self) -> float:
        peak = 0.0
        while self._process.poll() is None:
            peak = max(peak, self.peak_megabytes())
            time.sleep(_POLL_SECONDS)
        if self._process.returncode:
            raise self._error(f"ended with status {self._process.returncode}")
        return peak

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def _error(self, what: str) -> ContestantError:
        output = self._output.read_text(errors="replace")[-2000:]
        return ContestantError(f"{shlex.join(self._command)} {what}:\n{output}")


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
