"""The files by which other commands find a running job, and their removal when it ends."""

import json
import os
import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from singa_py import claims
from singa_py.errors import JobError
from singa_py.launch.specs import ProcessSpec

_ADDRESS = "address"


def write_address(spec: ProcessSpec) -> None:
    """The coordinator calls this once it has locked the run folder."""
    if not _is_claimed_by(spec, [os.getpid()]):
        return
    partial = Path(spec.run.out, f"{_ADDRESS}.partial")
    partial.write_text(_address_line(spec), encoding="utf-8")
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


def is_orphaned(spec: ProcessSpec) -> bool:
    """Whether the job that this process joined has removed its socket folder, and so has ended."""
    return bool(spec.route.sockets) and not os.path.isdir(spec.route.sockets or "")


def log_failure(spec: ProcessSpec, message: str, pids: Collection[int]) -> None:
    """Record the failure in the run folder, when the coordinator is dead and cannot."""
    from singa_py.run.health import Health

    if _is_claimed_by(spec, pids):
        Health(Path(spec.run.out)).log_fault(None, message)


def clean_up(spec: ProcessSpec, pids: Collection[int]) -> None:
    """Remove only the files that name this job or `pids`: another run may be using the folder."""
    if spec.owns_sockets and spec.route.sockets:
        shutil.rmtree(spec.route.sockets, ignore_errors=True)
    if not spec.run.out:
        return
    out = Path(spec.run.out)
    with suppress(OSError, JobError):
        if spec.join_hint and f"{read_address(out)}\n" == _address_line(spec):
            (out / _ADDRESS).unlink()
    with suppress(OSError, ValueError, TypeError, KeyError):
        listed = json.loads((out / "processes.json").read_bytes())
        if any(entry["pid"] in pids and entry["host"] == socket.gethostname() for entry in listed):
            (out / "processes.json").unlink()


def _is_claimed_by(spec: ProcessSpec, pids: Collection[int]) -> bool:
    """False if the run folder has been deleted, or has passed to another run."""
    from singa_py.run.files import ALIVE

    holder = claims.read_holder(Path(spec.run.out, ALIVE))
    return holder is not None and claims.is_local(holder) and holder.pid in pids


def _address_line(spec: ProcessSpec) -> str:
    route = spec.route
    return f"ipc://{route.sockets}\n" if route.sockets else f"{route.advertise}\n"
