"""The limits of this machine and of this process's cgroups."""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

LARGEST_KEPT_BUFFER = 16 << 20  # after `keep_freed_memory`, larger ones still go back to the system
NO_MORE_THREADS = (
    "cannot start enough threads and processes: `ulimit -u`, or the container's limit on them, is "
    "too low. Raise it, end other programs, or use fewer --workers and --threads."
)
_GENEROUS_THREADS = 2048


def granted_memory(root: Path = Path("/")) -> int:
    """The bytes of physical memory, capped by our cgroup, by its ancestors and by Slurm."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = group_settings("memory", ["memory.limit_in_bytes"], ["memory.max"], root)
    return min([physical, _slurm_memory() or physical, *(limit for (limit,) in limits)])


def _slurm_memory() -> int:
    """What Slurm grants on this node, which not every site enforces by a cgroup. 0 for no limit."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    return 2**20 * (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"))


def threads_left(root: Path = Path("/")) -> int:
    """How many more threads and processes `ulimit -u` and our cgroups allow."""
    names = ["pids.max", "pids.current"]
    left = [x[0] - x[1] for x in group_settings("pids", names, names, root) if len(x) == 2]
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    # The limit does not bind root. Counting is slow, so a generous limit is taken as it is.
    if os.getuid() and 0 <= most <= _GENEROUS_THREADS:
        import psutil

        everyone = (x.info for x in psutil.process_iter(["uids", "num_threads"]))
        own = (x for x in everyone if x["uids"] and x["uids"].real == os.getuid())
        left.append(most - sum(x["num_threads"] or 1 for x in own))
    return min(left, default=sys.maxsize)


def group_settings(
    controller: str, version_1: list[str], version_2: list[str], root: Path
) -> Iterator[list[int]]:
    """Yield the numbers in the named files, for each of our cgroups or their ancestors."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", version_2
        elif controller in controllers.split(","):
            mount, files = root / "sys/fs/cgroup" / controller, version_1
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            words = [word for name in files for word in read_or_empty(mount / level / name).split()]
            # No limit is "max" in version 2, and -1 or a huge number in version 1.
            if words and all(map(str.isdigit, words)):
                yield [int(word) for word in words]


def read_or_empty(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def keep_freed_memory() -> None:
    """Stop glibc from returning freed buffers to the system: the next step needs them again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, LARGEST_KEPT_BUFFER)
        mallopt(trim_threshold, 64 << 20)
