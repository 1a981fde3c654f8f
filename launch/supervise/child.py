"""One supervised process: starting it, hearing it and ending it."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

from singa_py.errors import RunError
from singa_py.launch.ending import STOP_SIGNALS, finish_output
from singa_py.launch.supervise.lifeline import Beat, Lifeline, Link

Program = Callable[[Lifeline], int]
"""A module's function, which gives the exit status. It starts with the stop signals blocked."""


class Child:
    def __init__(self, program: Program, task: object, siblings: Iterable["Child"]) -> None:
        self.beat, self.silent_seconds = Beat(), 0.0
        self.first_step = 0
        """The first step that it heard of, so a later one shows that it took part."""
        self._status: int | None = None
        near, far = socket.socketpair()
        self.link = Link(near)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if _is_single_threaded() and not _may_hold_a_gpu():
                self.pid = _fork(program, far, [self, *siblings])
            else:
                self.pid = _spawn(program, far)
        finally:
            far.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.link.send(task)

    def listen(self) -> bool:
        """Take in what it has sent, and say whether it is still there."""
        values = self.link.receive()
        self.silent_seconds = 0.0
        for beat in map(Beat._make, values or ()):
            if self.beat.ending is None:
                self.beat, self.first_step = beat, self.first_step or beat.step
        return values is not None

    def is_frozen(self, patience: float) -> bool:
        """Silence proves nothing while it starts: MPI or a reader may hold the interpreter."""
        if self.silent_seconds <= patience or self.beat.frozen_after is not None:
            return self.silent_seconds > patience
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
            self.link.socket.close()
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
    finish_output()
    if pid := os.fork():
        return pid
    # While we held these, no child would see the supervisor die.
    for child in children:
        child.link.socket.close()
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
        status = program(Lifeline(descriptor))
        finish_output()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
