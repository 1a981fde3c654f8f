"""Takes a folder for one run: never somebody else's, and never one in use."""

import fcntl
from contextlib import ExitStack
from pathlib import Path

from singa_py.errors import JobError
from singa_py.run import durable, stored_job

LOCK = ".singa-py.lock"


def claim(path: Path, job_name: str, held: ExitStack) -> None:
    """Make or recognise the folder first, so that not even the lock is left in a stranger's."""
    if path.exists() and not path.is_dir():
        raise JobError(f"{path} is not a folder. Choose a folder for the run with --out.")
    durable.make_directory(path)
    # Only these two can exist before the job's file does.
    names = {entry.name for entry in path.iterdir()} - {LOCK, job_name + durable.PARTIAL}
    if names and stored_job.read(path / job_name) is None:
        raise JobError(
            f"{path} is not empty and does not hold a singa-py run. "
            "Choose a new or empty folder with --out."
        )
    # A file open for writing, not the directory, because NFS locks nothing else across hosts.
    # It is never deleted: two runs could then each lock a file of that name.
    file = held.enter_context((path / LOCK).open("ab"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JobError(
            f"{path} is in use by another singa-py run. "
            "Wait for that run to end, or choose another folder with --out."
        ) from None
