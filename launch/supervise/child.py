"""One supervised process: starting it, reading its heartbeats and killing it."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from singa_py.errors import RunError
from singa_py.launch.exits import BUS_ERROR_CAUSE, STOP_SIGNALS, flush_output
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.supervise.control_socket import ChildHeartbeat, ControlSocket, JsonSocket
from singa_py.launch.watching.events import Event, tell
from singa_py.machine import NO_MORE_THREADS

Program = Callable[[ControlSocket], int]
"""A child's main function. It starts with stop signals blocked, and returns the exit status."""


class Child:
    def __init__(self, program: Program, spec: ProcessSpec, siblings: list["Child"]) -> None:
        self.spec = spec
        self.heartbeat, self.silent_seconds = ChildHeartbeat(), 0.0
        self.first_step = 0
        """The first step that the child reported. A later step shows that it made progress."""
        self._status: int | None = None
        near, far = socket.socketpair()
        self.connection = JsonSocket(near)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if _can_fork():
                self.pid = _fork(program, far, [self, *siblings])
            else:
                self.pid = _spawn(program, far)
        except BlockingIOError:
            raise RunError(NO_MORE_THREADS) from None
        finally:
            far.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.connection.send(spec)

    @property
    def name(self) -> str:
        """A process that was started without a number reports its name once it has one."""
        return (self.spec.number is None and self.heartbeat.name) or self.spec.name

    def receive(self) -> bool:
        """Take the heartbeats and events that have arrived. Returns whether the child is alive."""
        values = self.connection.receive()
        self.silent_seconds = 0.0
        for value in values or ():
            if isinstance(value, dict):
                must_stop = tell(event := Event(**value))
                if event.is_answered:
                    self.connection.send(["request", must_stop])
            elif self.heartbeat.exit_reason is None:
                heartbeat = ChildHeartbeat(*value)
                self.heartbeat, self.first_step = heartbeat, self.first_step or heartbeat.step
        return values is not None

    def request(self, fields: Sequence[object]) -> None:
        """Give a child that has reported its outcome more work, for its `next_request`."""
        self.heartbeat = ChildHeartbeat()
        self.connection.send(["request", *fields])

    def is_frozen(self, timeout: float) -> bool:
        """A starting child may be silent, since MPI or a data reader may hold the GIL."""
        if self.silent_seconds <= timeout or self.heartbeat.frozen_after is not None:
            return self.silent_seconds > timeout
        import psutil

        return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def send_signal(self, number: signal.Signals) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self) -> int:
        """Kill and reap the child. Returns its exit status, or minus the signal that ended it."""
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._status = -signal.SIGKILL  # once reaped, the pid may belong to another process
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.connection.socket.close()
        return self._status


def describe_status(status: int) -> str:
    if status >= 0:
        return f"died with exit status {status}"
    if status == -signal.SIGBUS:
        return f"was killed by SIGBUS ({BUS_ERROR_CAUSE})"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _can_fork() -> bool:
    """A fork saves a second of imports, but is unsafe with threads or a started NVIDIA driver."""
    is_single_threaded = sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    return is_single_threaded and "cuda.bindings.driver" not in sys.modules


def _fork(program: Program, far: socket.socket, children: list[Child]) -> int:
    flush_output()
    if pid := os.fork():
        return pid
    # As long as this child held the supervisor's sockets open, no child would see it die.
    for child in children:
        child.connection.socket.close()
    serve(program, far.detach())


def _spawn(program: Program, far: socket.socket) -> int:
    code = (
        f"from {__name__} import serve; from {program.__module__} import {program.__name__}; "
        f"serve({program.__name__}, {far.fileno()})"
    )
    far.set_inheritable(True)
    # The child gets our import path, and -P keeps the working folder off it.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", code], environment)


def serve(program: Program, descriptor: int) -> NoReturn:
    """Run `program` in a child and exit, so that a fork never returns into its parent's code."""
    status = RunError.status
    try:
        signal.signal(signal.SIGBUS, signal.SIG_DFL)  # the supervisor explains it
        os.set_inheritable(descriptor, False)
        status = program(ControlSocket(descriptor))
        flush_output()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
