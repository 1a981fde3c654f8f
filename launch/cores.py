"""How many cores a job really has, and how its workers share them."""

import math
import os
import re
import secrets
import socket
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from singa_py.errors import JobError, RunError
from singa_py.machine import NO_MORE_THREADS, group_settings, read_or_empty, threads_left

# The threads that a process needs for heartbeats, checkpoints, ZeroMQ and the readers of data.
_OTHER_THREADS = 8


def allowed_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def granted_cores(cpus: int | None = None, root: Path = Path("/")) -> int:
    """The count `cpus`, or that of the allowed CPUs, capped by cgroup and Slurm limits."""
    quotas = group_settings("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"], root)
    limits = [cpus or len(allowed_cpus()), *(x[0] / x[1] for x in quotas if len(x) == 2)]
    # Slurm binds a job to its cores only if it has been set up to.
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        limits.append(int(allocated))
    return max(1, math.floor(min(limits)))


@contextmanager
def claim_cores(workers: int) -> Iterator[None]:
    """Let other singa-py commands see that `workers` workers use this process's cores.

    The claim is the name of a Linux abstract socket, which accepts no connection and vanishes with
    its process. On other systems, commands do not see each other.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        if sys.platform == "linux":
            claim.bind(f"\0{_grant_name()}-{secrets.token_hex(8)}-{workers}")
        yield


def claiming_workers() -> int:
    """Count the workers of all commands that have claimed these cores, this one included."""
    names = read_or_empty(Path("/proc/net/unix"))
    return sum(map(int, re.findall(rf"@{_grant_name()}-\w+-([0-9]{{1,4}})$", names, re.MULTILINE)))


def default_threads(cores: int, workers: int) -> int:
    return max(1, cores // workers)


def threads_within_limit(threads: int, processes: int = 1) -> int:
    """Lower the threads of each process to what the system still lets us start."""
    each = threads_left() // processes
    if processes > 1 and each < _OTHER_THREADS:  # ZeroMQ would abort, with no error to catch
        raise RunError(NO_MORE_THREADS)
    return max(1, min(threads, each - _OTHER_THREADS))


def check_count(job_file: Path, key: str, count: int, cores: int) -> None:
    """Refuse a number of processes or threads so large that it must be a typo."""
    most = max(64, 4 * cores)
    if count > most:
        raise JobError(
            f"{job_file}: {key}: {count} is too many for the {cores} core(s) granted here. "
            f"Ask for {most} at most."
        )


def fit_warning(cores: int, workers: int, servers: int, threads: int) -> str | None:
    """A warning if the layout oversubscribes the cores or leaves some idle."""
    layout = f"warning: {workers} worker(s) of {threads} thread(s)"
    if workers * threads > cores:
        return f"{layout} share {cores} core(s). Fewer workers or threads would be faster."
    if (idle := cores - workers * threads - servers) > 0:
        return f"{layout} leave {idle} of {cores} cores idle."
    return None


def _grant_name() -> str:
    grant = (sorted(allowed_cpus()), granted_cores(), os.environ.get("SLURM_JOB_ID"))
    return f"singa-py-cores-{zlib.crc32(repr(grant).encode())}"
