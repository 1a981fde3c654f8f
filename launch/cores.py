"""How many cores a job really has, and how its workers share them."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from singa_py.errors import JobError


def allowed_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def granted_cores(cpus: int, root: Path = Path("/")) -> int:
    """`cpus`, cut down to the CPU quota of this process's control group and of those above it."""
    return max(1, math.floor(min([cpus, *_quotas(root)])))


def default_threads(cores: int, workers: int) -> int:
    return max(1, cores // workers)


def refuse_absurd(job_file: Path, key: str, count: int, cores: int) -> None:
    """A slip of the finger must not fill the machine's memory with processes or threads."""
    most = max(64, 4 * cores)
    if count > most:
        raise JobError(
            f"{job_file}: {key}: {count} is too many for the {cores} core(s) granted here. "
            f"Ask for {most} at most."
        )


def fit_warning(cores: int, workers: int, servers: int, threads: int) -> str | None:
    """What is wrong with running these on one machine, if anything. Servers mostly wait."""
    layout = f"warning: {workers} worker(s) of {threads} thread(s)"
    if workers * threads > cores:
        return f"{layout} share {cores} core(s). Fewer workers or threads would be faster."
    if (idle := cores - workers * threads - servers) > 0:
        return f"{layout} leave {idle} of {cores} cores idle."
    return None


def _quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            words = [word for name in files for word in _read(root / mount / level / name).split()]
            # No quota is "max" in version 2 of control groups, and -1 in version 1.
            if len(words) == 2 and words[0].isdigit():
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
