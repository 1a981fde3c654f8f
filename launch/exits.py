"""How a command ends: stop signals, and errors turned into one message and one exit status."""

import ctypes
import errno
import io
import json
import math
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

from singa_py.errors import PeerLost, RunError, UserError
from singa_py.launch.mpi import Mpirun
from singa_py.machine import NO_MORE_THREADS

STOPPED = 75
FAULT = PeerLost.status
"""An internal exit status: a process has died or frozen, and a restart may help."""
FAILURE_PREFIX = "singa-py-failure "
"""Starts the line of standard error in which a rank sends `singa-py mpirun` a JSON `Failure`."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
BUS_ERROR_CAUSE = (
    "probably a mapped file, of the data, the data cache or init_from, was shortened or deleted, "
    "or its disk is full or out of reach"
)
_THREAD_FAILURES = "can't start new thread", "Failed to launch worker thread"  # Python's, Arrow's
_reporting_bus_error = threading.Lock()
_ONE_KEYPRESS_SECONDS = 1.0  # a rank gets Ctrl-C twice: from the terminal and from the launcher


class Failure(NamedTuple):
    status: int
    message: str


STOPPED_EARLY = Failure(STOPPED, "stopped by a signal before training. The same command resumes.")


def describe(error: Exception) -> Failure:
    """Turn an exception into a message. Only a bug in singa-py gets a traceback."""
    if limit := _limit_behind(error):
        return Failure(RunError.status, limit)
    if isinstance(error, UserError):
        return Failure(error.status, str(error))
    if isinstance(error, MemoryError):
        cause = f"out of memory ({error})" if str(error) else "out of memory"
        message = f"{cause}. Use fewer workers, a smaller train.batch or a smaller model."
    elif isinstance(error, BrokenPipeError):
        message = "the output was closed. The same command resumes."
    elif isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    else:
        message = "internal error\n" + "".join(traceback.format_exception(error)).rstrip()
    return Failure(RunError.status, message)


def _limit_behind(error: BaseException | None) -> str | None:
    """A limit can strike in any call, and its handler would blame a file or a disk."""
    while error is not None:
        number = getattr(error, "errno", None)
        if number == errno.EMFILE:
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return f"too many open files: `ulimit -n` allows {most}. Raise that limit."
        if any(words in str(error) for words in _THREAD_FAILURES):
            return NO_MORE_THREADS
        error = error.__context__
    return None


def _on_bus_error(_: int) -> None:
    if _reporting_bus_error.acquire():  # several threads may fault together
        say(f"killed by SIGBUS ({BUS_ERROR_CAUSE}). The same command resumes.")
        os._exit(RunError.status)


_bus_error_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)


def explain_bus_errors() -> None:
    """For a process with no supervisor. A Python handler would never run, as the fault repeats."""
    ctypes.CDLL(None).signal(int(signal.SIGBUS), _bus_error_handler)


def start_no_blas_threads() -> None:
    """singa-py never calls BLAS, but importing NumPy would start a BLAS thread for each core."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")


def escape_unprintable_output() -> None:
    """A label or a file's name may have characters that the locale lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


def say(message: str) -> None:
    """Print to standard error in a single write, so that lines of processes do not mix."""
    with suppress(OSError):
        os.write(2, f"singa-py: {message}\n".encode(errors="backslashreplace"))


def print_failure(failure: Failure) -> None:
    """Make `failure` the last thing that this process prints."""
    flush_output()
    say(failure.message)


def flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # Python would try again as it exits, and complain after our message.
        _discard_output()


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def on_stop_signal(action: Callable[[signal.Signals], object]) -> None:
    """Call `action` on each stop signal. Off the main thread, Python allows no handlers."""
    if threading.current_thread() is not threading.main_thread():
        return
    shows_on_terminal = os.isatty(1)

    def answer(number: int, _: object) -> None:
        if number == signal.SIGHUP and shows_on_terminal:
            _discard_output()  # Printing to the closed terminal would fail before the save.
        action(signal.Signals(number))

    for number in STOP_SIGNALS:
        # Under nohup, a hang-up is not meant for us.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, answer)


class _ForcedStop(UserError):
    status = STOPPED


def stop_gracefully(action: Callable[[signal.Signals], object]) -> None:
    """Answer stop signals with `action`, but give up at once on a second, separate Ctrl-C."""
    first_at = math.inf

    def answer(number: signal.Signals) -> None:
        nonlocal first_at
        if number == signal.SIGINT and time.monotonic() - first_at > _ONE_KEYPRESS_SECONDS:
            raise _ForcedStop("stopped at once. The same command resumes from the last checkpoint.")
        first_at = min(first_at, time.monotonic())
        action(number)

    on_stop_signal(answer)


@contextmanager
def restoring_stop_signals() -> Iterator[None]:
    """Restore the calling program's signal handlers afterwards."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def ignore_stop_signals() -> None:
    """Call when the process is about to exit, so that a late signal cannot change its status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_command(
    work: Callable[[], int | Failure], mpirun: Mpirun | None = None, is_relayed: bool = False
) -> int:
    """Call `work`, print its failure if there is one, and return the exit status.

    If `is_relayed`, the failure goes to `singa-py mpirun`, which prints it or restarts the ranks.
    """
    on_stop_signal(_stop_early)
    escape_unprintable_output()
    start_no_blas_threads()
    try:
        outcome = work()
        flush_output()
    except Exception as error:
        outcome = describe(error)
    ignore_stop_signals()
    if isinstance(outcome, int):
        return outcome
    if is_relayed:
        with suppress(OSError):
            os.write(2, f"{FAILURE_PREFIX}{json.dumps(outcome)}\n".encode())
    else:
        print_failure(outcome)
    if mpirun:
        mpirun.abort(outcome.status)
    return outcome.status


def _stop_early(_: object) -> NoReturn:
    # A running import could swallow an exception, and there is nothing to clean up yet.
    say(STOPPED_EARLY.message)
    os._exit(STOPPED_EARLY.status)
