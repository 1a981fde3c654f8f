"""Starts child processes and watches them, so that a job ends as a whole and leaves nothing.

Each child holds one end of a socket pair. It reports its name or its failure there, a line of JSON
each, and either side learns of the other's death when the socket closes.
"""

import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from singa_py.errors import RunError
from singa_py.launch.ending import STOP_SIGNALS, STOPPED, Failure, stop_gently


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    link: socket.socket
    name: str
    unread: bytes = b""


class Supervisor:
    """A context in which stop signals go to the children, and whose end is theirs too."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._children: list[_Child] = []
        self._signal: signal.Signals | None = None

    def __enter__(self) -> Self:
        stop_gently(self._pass_on)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.wait()
            child.link.close()
        _remove_process_list(self._out, [child.process.pid for child in self._children])

    def start(self, name: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
        """Run Python with `arguments` and one more, the descriptor for the child's `Lifeline`.

        The child starts with the stop signals blocked, and unblocks them when it can answer.
        """
        link, far_end = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process = subprocess.Popen(
                # The child imports what we do, and nothing from the working folder besides.
                [sys.executable, "-P", *arguments, str(far_end.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno(), *pass_fds],
            )
            self._children.append(_Child(process, link, name))
        finally:
            far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._signal is not None:
            process.send_signal(self._signal)

    def watch(self, patience: float | None = None) -> int | Failure:
        """The first failure, or else the job's status once all have ended.

        After one child has ended well, the rest have `patience` seconds to follow it.
        """
        deadline = None
        with selectors.DefaultSelector() as running:
            for child in self._children:
                running.register(child.link, selectors.EVENT_READ, child)
            while running.get_map():
                ready = running.select(None if deadline is None else deadline - time.monotonic())
                if not ready:
                    late = next(iter(running.get_map().values())).data
                    return _lost(late, f"did not end within {patience:g} s (cluster.timeout)")
                for key, _ in ready:
                    child = key.data
                    if data := child.link.recv(1 << 16):
                        failure = _take_reports(child, data)
                    else:
                        running.unregister(child.link)
                        failure = _death(child)
                        if deadline is None and patience is not None:
                            deadline = time.monotonic() + patience
                    if failure:
                        return failure
        return max(child.process.returncode for child in self._children)

    def _pass_on(self, number: signal.Signals) -> None:
        self._signal = number
        for child in self._children:
            child.process.send_signal(number)


class Lifeline:
    """A child's end of the link. If the supervisor dies, the child tidies up for it and exits."""

    def __init__(self, descriptor: int, out: Path, sockets: str | None) -> None:
        # A bare descriptor stays open until the process is really gone.
        self._descriptor, self._out, self._sockets = descriptor, out, sockets
        # A closed terminal hangs up on all of us at once; someone must live to tidy up.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        threading.Thread(target=self._follow_supervisor, daemon=True).start()

    def introduce(self, name: str) -> None:
        self._report(name)

    def fail(self, failure: Failure) -> NoReturn:
        """Report, and wait to be ended with the rest: leaving first would make peers fail too."""
        self._report(failure)
        self._follow_supervisor()

    def _report(self, report: str | Failure) -> None:
        with suppress(OSError), open(self._descriptor, "w", closefd=False) as link:
            print(json.dumps(report), file=link)

    def _follow_supervisor(self) -> NoReturn:
        with suppress(OSError):
            os.read(self._descriptor, 1)
        if self._sockets is not None:
            shutil.rmtree(self._sockets, ignore_errors=True)
        _remove_process_list(self._out, [os.getpid()])
        os._exit(RunError.status)


def _take_reports(child: _Child, data: bytes) -> Failure | None:
    *lines, child.unread = (child.unread + data).split(b"\n")
    for report in map(json.loads, lines):
        if isinstance(report, str):
            child.name = report
        else:
            status, message = report
            return Failure(status, f"{child.name}: {message}")
    return None


def _death(child: _Child) -> Failure | None:
    status = child.process.wait()
    if status in (0, STOPPED):
        return None
    if status > 0:
        return _lost(child, f"died with exit status {status}")
    names = {number.value: number.name for number in signal.Signals}
    return _lost(child, f"was killed by {names.get(-status, f'signal {-status}')}")


def _lost(child: _Child, what: str) -> Failure:
    cure = "The same command resumes from the last checkpoint."
    return Failure(RunError.status, f"{child.name} {what}. {cure}")


def _remove_process_list(out: Path, pids: Collection[int]) -> None:
    """Only if it lists one of ours: the folder may be in use by another run."""
    path = out / "processes.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        listed = json.loads(path.read_bytes())
        if any(entry["pid"] in pids and entry["host"] == socket.gethostname() for entry in listed):
            path.unlink()
