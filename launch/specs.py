"""Plain data: what a command is asked to do, and what each of its processes does."""

from pathlib import Path
from typing import Any, Literal, NamedTuple


def default_out(job: Path) -> Path:
    """The default run folder. SINGA's files are all job.conf, so those take their folder's name."""
    return Path("runs", (job.name == "job.conf" and job.resolve().parent.name) or job.stem)


class RunSpec(NamedTuple):
    job_file: str
    overrides: list[str]
    out: str
    """The run folder, which only the coordinator touches, or "" for a command that joins."""
    stop_at: int | None = None
    """Save and stop at this step, as if a signal had come."""
    replay: bool = False
    """In mode async, follow the order of updates that the folder records."""
    after_fault: str | None = None
    """Set under `singa-py mpirun`: the fault that ended the previous attempt, or "" at first."""
    paths_from: str | None = None
    """The folder that the job's relative paths start from, if it is not the job file's."""
    inputs: str | None = None
    """The folder in which the command has stored the job's PyTorch module, for its children."""
    is_quiet: bool = False
    """Print no progress and no results."""
    parent: str | None = None
    """The command's copy of the run that the job branches from, for its children."""
    validates_at_stop: bool = False
    """Log the validation set's scores at `stop_at`."""
    is_watched: bool = False
    """Tell the caller of `singa_py.train` each line of metrics, and stop if it says so."""
    is_in_notebook: bool = False
    """Tell that caller the progress, in place of printing it."""


class SweepSpec(NamedTuple):
    """The arguments of `singa-py sweep`."""

    job_file: str
    overrides: list[str]
    out: str
    tries: list[str]
    seeds: int = 1
    folds: int | None = None
    halving: bool = False
    metric: str | None = None
    threads: int | None = None


class NetworkFlags(NamedTuple):
    """The flags that say where a command's processes listen, and whom they join."""

    bind: str | None = None
    advertise: str | None = None
    join: str | None = None
    key_file: str | None = None


class Route(NamedTuple):
    """How a process reaches its peers: through a private folder of sockets, or else over TCP."""

    sockets: str | None = None
    bind: str | None = None
    advertise: str | None = None
    join: str | None = None
    secret: str | None = None
    join_name: str | None = None


class ProcessSpec(NamedTuple):
    """One process of a job. It is sent over the control socket, so no command line holds the key.

    Under mpirun a child gets only `run`, and works out the rest from its rank.
    """

    run: RunSpec
    job_text: str | None = None
    role: Literal["server", "worker"] = "worker"
    number: int | None = None
    slot_id: str = ""
    """An id that a process shares with its replacements."""
    layout: tuple[int, int] | None = None
    """The numbers of workers and servers to wait for. Only the coordinator's process has it."""
    threads: int = 0
    route: Route = Route()
    owns_sockets: bool = False
    may_leave: bool = False
    """A stop signal ends this process alone, instead of the job."""
    join_hint: str = ""
    """The commands that join this job, for the coordinator to print."""
    local_rank: int = 0
    """Under mpirun, the process's number among this machine's workers."""
    name: str = ""
    holds_state: bool = True
    """Whether it holds parameters, so that its death takes the run back to a checkpoint."""
    checks_data: bool = False
    """For a first server that cannot ask its command's worker 0: it reads the data itself, once."""
    command_workers: int = 1
    """For `singa-py worker`: how many workers the command starts, which share its memory."""

    @property
    def coordinates(self) -> bool:
        return self.layout is not None

    @classmethod
    def from_json(cls, fields: list[Any]) -> "ProcessSpec":
        spec = cls(*fields)
        return spec._replace(run=RunSpec(*spec.run), route=Route(*spec.route))
