"""What a running job leaves on disk to be found by, and removing that when it has ended."""

import json
import os
import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from singa_py.errors import JobError
from singa_py.launch.order import Task

_ADDRESS = "address"


def write_address(task: Task) -> None:
    """For the coordinator, once it holds the run folder."""
    partial = Path(task.order.out, f"{_ADDRESS}.partial")
    partial.write_text(_address_line(task), encoding="utf-8")
    partial.replace(partial.with_name(_ADDRESS))


def names_folder(join: str) -> bool:
    """Whether the value of --join is meant as a run folder, and not as an address."""
    return "://" not in join and (os.sep in join or os.path.isdir(join))


def read_address(run: Path) -> str:
    try:
        return (run / _ADDRESS).read_text(encoding="utf-8").removesuffix("\n")
    except (OSError, ValueError):
        raise JobError(
            f"--join {run}: no job with dedicated servers is running in this folder. "
            "Start `singa-py server`, or `singa-py train --servers 1`, with it as --out."
        ) from None


def is_orphaned(task: Task) -> bool:
    """Whether the private sockets that it joined are gone, which never come back."""
    return bool(task.route.sockets) and not os.path.isdir(task.route.sockets or "")


def log_failure(task: Task, message: str) -> None:
    """In place of a coordinator that is dead."""
    from singa_py.run.health import Health

    Health(Path(task.order.out)).log_fault(None, message)


def remove(task: Task, pids: Collection[int]) -> None:
    """Only what is ours, or names one of `pids`: the folder may be in use by another run."""
    if task.owns_sockets and task.route.sockets:
        shutil.rmtree(task.route.sockets, ignore_errors=True)
    if not task.order.out:
        return
    out = Path(task.order.out)
    with suppress(OSError, JobError):
        if task.invitation and f"{read_address(out)}\n" == _address_line(task):
            (out / _ADDRESS).unlink()
    with suppress(OSError, ValueError, TypeError, KeyError):
        listed = json.loads((out / "processes.json").read_bytes())
        if any(entry["pid"] in pids and entry["host"] == socket.gethostname() for entry in listed):
            (out / "processes.json").unlink()


def _address_line(task: Task) -> str:
    route = task.route
    return f"ipc://{route.sockets}\n" if route.sockets else f"{route.advertise}\n"
