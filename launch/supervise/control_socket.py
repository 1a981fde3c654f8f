"""The link between a supervisor and its child: a socket pair that carries lines of JSON.

Down go the child's task and then, to a coordinator, the deaths of others or the job's failure. Up
goes a `Heartbeat` several times a second. Each side learns of the other's death when the socket
closes.
"""

import json
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from singa_py.errors import RunError

HEARTBEAT_SECONDS = 0.2
ExitReason = Literal["done", "failed", "peer_failed", "dropped"]
"""The run is over; this process met an error; another one did; an audit sent it away."""


class Heartbeat(NamedTuple):
    name: str | None = None
    step: int = 0
    frozen_after: float | None = None
    """None while the child starts."""
    signalled: bool = False
    """A stop signal has come that the child has not passed on to the job."""
    exit_reason: ExitReason | None = None
    status: int = 0
    message: str = ""


class JsonSocket:
    def __init__(self, end: socket.socket) -> None:
        self.socket, self._unread = end, b""

    def send(self, value: object) -> None:
        with suppress(OSError):  # `receive` tells of the other side's death.
            self.socket.sendall(json.dumps(value).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """The values that one read completes, or None if the other side is gone."""
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None


class Supervised(Protocol):
    """What a lifeline needs of a `Host`."""

    @property
    def name(self) -> str | None: ...
    @property
    def step(self) -> int: ...
    def report_death(self, lineage: str, cause: str) -> None: ...
    def abort(self, status: int, message: str) -> None: ...


class ControlSocket:
    """A child's end. If the supervisor dies, the child calls `clean_up` in its place, and exits."""

    def __init__(self, descriptor: int) -> None:
        self._connection = JsonSocket(socket.socket(fileno=descriptor))
        self.name: str | None = None
        self.signalled = False
        self.clean_up: Callable[[], None] = lambda: None
        self._host: Supervised | None = None
        self._frozen_after: float | None = None
        self._lock = threading.Lock()
        self._unhandled: list[Any] = []
        while not self._unhandled:
            self._receive()
        self.spec = self._unhandled.pop(0)
        self._thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._thread.start()

    def attach(self, host: Supervised, frozen_after: float) -> None:
        """Call just before `host` runs. It hears first of the deaths that it has missed."""
        self._host, self._frozen_after = host, frozen_after
        self._send_heartbeat()

    def report(self, exit_reason: ExitReason, status: int, message: str = "") -> None:
        self._send_heartbeat(exit_reason=exit_reason, status=status, message=message)

    def wait_to_be_killed(self) -> NoReturn:
        """After a failure: leaving before the supervisor has seen to it would make peers fail."""
        self._thread.join()
        os._exit(RunError.status)

    def _send_heartbeat(self, **exit_reason: Any) -> None:
        with self._lock:
            host = self._host
            while host and self._unhandled:
                kind, *details = self._unhandled.pop(0)
                (host.abort if kind == "failure" else host.report_death)(*details)
            name, step = (self.name or host.name, host.step) if host else (self.name, 0)
            self._connection.send(
                Heartbeat(name, step, self._frozen_after, self.signalled, **exit_reason)
            )

    def _send_heartbeats(self) -> NoReturn:
        # Not select(), which fails on the high descriptors of a launcher with many children.
        poll = select.poll()
        poll.register(self._connection.socket, select.POLLIN)
        while True:
            self._send_heartbeat()
            if poll.poll(1000 * HEARTBEAT_SECONDS):
                self._receive()

    def _receive(self) -> None:
        if (values := self._connection.receive()) is None:
            self.clean_up()
            os._exit(RunError.status)
        self._unhandled.extend(values)
