"""One supervised process: starting it, hearing it and ending it."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

from singa_py.errors import RunError
from singa_py.launch.exits import STOP_SIGNALS, flush_output
from singa_py.launch.supervise.control_socket import ControlSocket, Heartbeat, JsonSocket

Program = Callable[[ControlSocket], int]
"""A module's function, which gives the exit status. It starts with the stop signals blocked."""


class Child:
    def __init__(self, program: Program, spec: object, siblings: Iterable["Child"]) -> None:
        self.heartbeat, self.silent_seconds = Heartbeat(), 0.0
        self.first_step = 0
        """The first step that it heard of, so a later one shows that it took part."""
        self._status: int | None = None
        near, far = socket.socketpair()
        self.connection = JsonSocket(near)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if _is_single_threaded() and not _may_hold_a_gpu():
                self.pid = _fork(program, far, [self, *siblings])
            else:
                self.pid = _spawn(program, far)
        finally:
            far.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.connection.send(spec)

    def listen(self) -> bool:
        """Take in what it has sent, and say whether it is still there."""
        values = self.connection.receive()
        self.silent_seconds = 0.0
        for heartbeat in map(Heartbeat._make, values or ()):
            if self.heartbeat.exit_reason is None:
                self.heartbeat, self.first_step = heartbeat, self.first_step or heartbeat.step
        return values is not None

    def is_frozen(self, timeout: float) -> bool:
        """Silence proves nothing while it starts: MPI or a reader may hold the interpreter."""
        if self.silent_seconds <= timeout or self.heartbeat.frozen_after is not None:
            return self.silent_seconds > timeout
        import psutil

        return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def send_signal(self, number: signal.Signals) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def end(self) -> int:
        """Kill it, unless it is dying already. Returns its exit status, or minus its signal."""
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._status = -signal.SIGKILL  # from here on the pid may be somebody else's
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.connection.socket.close()
        return self._status


def describe_status(status: int) -> str:
    if status >= 0:
        return f"died with exit status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _is_single_threaded() -> bool:
    """Only then is a fork safe. It spares each child, and each replacement, a second of imports."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def _may_hold_a_gpu() -> bool:
    """Once NVIDIA's driver has started, it refuses a forked child."""
    return "cuda.bindings.driver" in sys.modules


def _fork(program: Program, far: socket.socket, children: list[Child]) -> int:
    flush_output()
    if pid := os.fork():
        return pid
    # While we held these, no child would see the supervisor die.
    for child in children:
        child.connection.socket.close()
    serve(program, far.detach())


def _spawn(program: Program, far: socket.socket) -> int:
    code = (
        f"from {__name__} import serve; from {program.__module__} import {program.__name__}; "
        f"serve({program.__name__}, {far.fileno()})"
    )
    far.set_inheritable(True)
    # The child imports what we do, and nothing from the working folder besides.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", code], environment)


def serve(program: Program, descriptor: int) -> NoReturn:
    """The whole life of a child. It never returns into the code of the parent that forked it."""
    status = RunError.status
    try:
        os.set_inheritable(descriptor, False)
        status = program(ControlSocket(descriptor))
        flush_output()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
