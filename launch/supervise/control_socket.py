"""The control socket between a supervisor and a child: a socket pair that carries JSON lines.

The supervisor sends the `ProcessSpec`, and later tells a coordinator of deaths and failures, or
gives a sweep's child its trials. The child sends a heartbeat several times a second, and a
coordinator sends events as JSON objects. A closed socket means that the other side died.
"""

import json
import os
import queue
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from singa_py.errors import RunError
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.watching.events import Event

HEARTBEAT_SECONDS = 0.2
ExitReason = Literal["done", "failed", "peer_failed", "dropped"]
"""A child is "dropped" when an audit has found that it computes wrongly."""


class ChildHeartbeat(NamedTuple):
    name: str | None = None
    step: int = 0
    frozen_after: float | None = None
    """Seconds of silence after which the child counts as frozen. None while it starts."""
    signalled: bool = False
    """A stop signal has come that the child has not passed on to the job."""
    exit_reason: ExitReason | None = None
    status: int = 0
    message: str = ""


class JsonSocket:
    def __init__(self, end: socket.socket) -> None:
        self.socket, self._unread = end, b""

    def send(self, value: object) -> None:
        with suppress(OSError):  # `receive` reports that the other side has died.
            self.socket.sendall(json.dumps(value).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """Read once. Returns the complete values, or None if the other side is gone."""
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None


class Supervised(Protocol):
    """What a control socket needs of the process's event loop."""

    @property
    def name(self) -> str | None: ...
    @property
    def step(self) -> int: ...
    def report_death(self, slot_id: str, cause: str) -> None: ...
    def abort(self, status: int, message: str) -> None: ...


class ControlSocket:
    """The child's end. If the supervisor dies, the child calls `clean_up` and exits."""

    def __init__(self, descriptor: int) -> None:
        self._connection = JsonSocket(socket.socket(fileno=descriptor))
        self.name: str | None = None
        self.signalled = False
        self.clean_up: Callable[[], None] = lambda: None
        self._loop: Supervised | None = None
        self._frozen_after: float | None = None
        self._lock = threading.Lock()
        self._unhandled: list[Any] = []
        self._requests: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        while not self._unhandled:
            self._receive()
        self.spec = ProcessSpec.from_json(self._unhandled.pop(0))
        self._thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._thread.start()

    def attach(self, loop: Supervised, frozen_after: float) -> None:
        """Call just before `loop` runs. Deaths that were reported earlier are passed on first."""
        self._loop, self._frozen_after = loop, frozen_after
        self._send_heartbeat()

    def report(self, reason: ExitReason, status: int, message: str = "") -> None:
        self._send_heartbeat(reason, status, message)

    def next_request(self) -> list[Any]:
        """Waits for what the supervisor passes to `Child.request`."""
        return self._requests.get()

    def tell(self, event: Event) -> bool:
        """Pass an event to the caller of `singa_py.train`. Returns whether to stop."""
        with self._lock:
            self._connection.send(event._asdict())
        return event.is_answered and bool(self.next_request()[0])

    def wait_to_be_killed(self) -> NoReturn:
        """Exiting before the supervisor has handled our failure would make the peers fail too."""
        self._thread.join()
        os._exit(RunError.status)

    def _send_heartbeat(self, *outcome: Any) -> None:
        with self._lock:
            loop = self._loop
            while loop and self._unhandled:
                kind, *details = self._unhandled.pop(0)
                (loop.abort if kind == "failure" else loop.report_death)(*details)
            name, step = (self.name or loop.name, loop.step) if loop else (self.name, 0)
            self._connection.send(
                ChildHeartbeat(name, step, self._frozen_after, self.signalled, *outcome)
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
        for value in values:
            if value[0] == "request":
                self._requests.put(value[1:])
            else:
                self._unhandled.append(value)
