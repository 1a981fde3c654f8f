"""What a command is asked to do, and what it asks of each child."""

from pathlib import Path
from typing import Any, Literal, NamedTuple


def default_out(job: Path) -> Path:
    """SINGA's files are nearly all named job.conf, so their folders tell them apart."""
    return Path("runs", (job.name == "job.conf" and job.resolve().parent.name) or job.stem)


class RunSpec(NamedTuple):
    job_file: str
    overrides: list[str]
    out: str
    """The run folder, which only the coordinator touches, or "" for a command that joins."""
    stop_at: int | None = None
    """Save and stop at this step, as for a signal."""
    replay: bool = False
    """In mode async, follow the order of updates that the folder records."""
    after_fault: str | None = None
    """Set when `singa-py mpirun` will start us again: what ended the attempt before, or ""."""


class NetworkFlags(NamedTuple):
    """The flags that say where a command's processes listen, and whom they join."""

    bind: str | None = None
    advertise: str | None = None
    join: str | None = None
    key_file: str | None = None


class Route(NamedTuple):
    """How a child reaches the others: through a private folder, or else over TCP."""

    sockets: str | None = None
    bind: str | None = None
    advertise: str | None = None
    join: str | None = None
    secret: str | None = None


class ProcessSpec(NamedTuple):
    """All that a child needs. It travels over the lifeline, so the key is on no command line.

    Under mpirun a child gets the order alone, and finds the rest for itself.
    """

    run: RunSpec
    job_text: str | None = None
    role: Literal["server", "worker"] = "worker"
    number: int | None = None
    lineage: str = ""
    layout: tuple[int, int] | None = None
    """The workers and servers to wait for, on the coordinator's process alone."""
    threads: int = 0
    route: Route = Route()
    owns_sockets: bool = False
    may_leave: bool = False
    """A stop signal ends this process alone, instead of the job."""
    join_hint: str = ""
    """For the coordinator to print: how to join it."""
    local_rank: int = 0
    """Under mpirun, its number among this machine's workers."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "ProcessSpec":
        spec = cls(*fields)
        return spec._replace(run=RunSpec(*spec.run), route=Route(*spec.route))
