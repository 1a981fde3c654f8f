"""How each command that trains begins and ends."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from singa_py.launch.exits import (
    FAILURE_PREFIX,
    STOPPED_EARLY,
    Failure,
    print_failure,
    describe,
    flush_output,
    ignore_stop_signals,
    on_stop_signal,
    say,
)
from singa_py.launch.mpi import Mpirun


def run_command(
    work: Callable[[], int | Failure], mpirun: Mpirun | None = None, is_relayed: bool = False
) -> int:
    """Do `work`, say what went wrong if anything did, and return the exit status.

    If `is_relayed`, the message is for `singa-py mpirun` to print, or to start us again.
    """
    on_stop_signal(_stop_early)
    # We never call BLAS, but it starts a thread for each core when NumPy is imported.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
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
    # An exception could be swallowed by the import under way, and there is nothing to tidy yet.
    say(STOPPED_EARLY.message)
    os._exit(STOPPED_EARLY.status)
