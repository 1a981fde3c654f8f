"""Running under mpirun or srun: detecting it, starting MPI, and reporting an error only once."""

import ctypes
import os
import re
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from singa_py.errors import JobError, RunError

Interface = Literal["Open MPI", "PMI", "PMIx", "none"]
"""How a launcher lets its ranks find each other."""

# The variables that hold a rank and a count. An mpirun inside a Slurm step passes on the step's
# variables, so its own come first. A batch script has SLURM_NTASKS, but no SLURM_STEP_NUM_TASKS.
_VARIABLES: list[tuple[Interface, str, str]] = [
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI", "PMI_RANK", "PMI_SIZE"),
    ("PMI", "PMI_ID", ""),  # MPICH's port mode
    ("PMIx", "PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("PMIx", "PMIX_RANK", "SLURM_NTASKS"),
    ("PMIx", "PMIX_RANK", ""),
    ("none", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
_MPICH, _OPEN_MPI = "libmpi.so.12", "libmpi.so.40"
_LIBRARIES = {"Open MPI": [_OPEN_MPI], "PMI": [_MPICH], "PMIx": [_OPEN_MPI, _MPICH]}
SRUN_CURE = (
    "Use `srun --mpi=pmi2` with MPICH, `srun --mpi=pmix` with Open MPI, or `srun --ntasks=1`."
)
# How long a rank waits for another to report an error. That rank's abort should end it sooner.
_DEFER_SECONDS = 10.0
_NOTICE_SECONDS = 0.5


class Mpirun(NamedTuple):
    """What the launcher's environment variables say, without starting MPI."""

    rank: int
    least_size: int
    interface: Interface
    is_srun: bool
    # The connection to an MPICH-style launcher, which the process that starts MPI must inherit.
    descriptors: tuple[int, ...]

    def defer_to_rank_zero(self) -> None:
        """Before MPI has started, let rank 0 report an error that all ranks probably share."""
        if self.rank != 0:
            self.defer()

    def defer(self) -> None:
        """Wait for another rank to report its error and abort the job."""
        time.sleep(_DEFER_SECONDS)

    def abort(self, status: int) -> None:
        """Make mpirun end all ranks and exit with `status`. The caller must then exit with it too.

        That exit is enough for Open MPI. MPICH would print a banner and exit with the signal that
        it sent the other ranks, so it is given the abort command of its PMI protocol.
        """
        for descriptor in self.descriptors:
            time.sleep(0.2)  # On an abort, MPICH drops output that it has not yet forwarded.
            with suppress(OSError):
                os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())
                time.sleep(_DEFER_SECONDS)


def find_mpirun() -> Mpirun | None:
    """The launcher that started this process as one of several, if any.

    A launcher of one task may have started a shell, whose commands are ordinary ones: MPI could be
    started only once there, and an abort would kill the shell.
    """
    for interface, rank_variable, size_variable in _VARIABLES:
        rank, size = _number(rank_variable), _number(size_variable)
        if rank is None or (size_variable and size is None):
            continue
        is_mpirun = interface == "Open MPI" or "MPI_LOCALNRANKS" in os.environ
        is_srun = "SLURM_PROCID" in os.environ and not is_mpirun
        # With `srun --pty`, only the first task reads what is typed.
        if size == 1 or (is_srun and "SLURM_PTY_PORT" in os.environ):
            return None
        descriptor = _number("PMI_FD") if interface == "PMI" else None
        descriptors = () if descriptor is None else (descriptor,)
        least_size = size or max(rank + 1, _number("MPI_LOCALNRANKS") or 1)
        return Mpirun(rank, least_size, interface, is_srun, descriptors)
    return None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def find_mpiexec() -> str | None:
    """The launcher that MPIEXEC names, or the site's, or else the one that pip has installed."""
    if chosen := os.environ.get("MPIEXEC"):
        return shutil.which(chosen)
    own = os.path.realpath(os.path.dirname(sys.executable))
    others = [folder for folder in os.get_exec_path() if os.path.realpath(folder) != own]
    return shutil.which("mpiexec", path=os.pathsep.join([*others, own]))


class World:
    """All the ranks of an mpirun. Constructing it starts MPI."""

    def __init__(self, mpirun: Mpirun) -> None:
        _prefer_site_library(mpirun.interface)
        try:
            with warnings.catch_warnings():
                # mpi4py only warns of a foreign mpirun, which is refused below.
                warnings.simplefilter("ignore", RuntimeWarning)
                import mpi4py

                mpi4py.rc(initialize=False, finalize=False)
                from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise JobError(
                f"started as one of several ranks, but MPI cannot be loaded ({cause}). Run "
                "`pip install mpi4py`, and load your cluster's MPI or `pip install mpich`."
            ) from None
        vendor = MPI.get_vendor()[0]
        # MPICH would crash as it starts; other mismatches leave each rank believing it is alone.
        if mpirun.interface == "Open MPI" and vendor != "Open MPI":
            raise _mismatch(mpirun, vendor)
        if mpirun.interface == "PMIx" and mpirun.is_srun and vendor == "MPICH":
            build = MPI.Get_library_version()  # lists the options that it was configured with
            if "pmix" not in build.lower():
                raise _mismatch(mpirun, vendor)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        self.comm = MPI.COMM_WORLD
        self.rank, self.size = self.comm.Get_rank(), self.comm.Get_size()
        self._node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._node.Barrier()
        _unlink_shared_memory()
        if self.size < mpirun.least_size:
            raise _mismatch(mpirun, vendor)

    def wait_for_all(self, timeout: float) -> None:
        """A barrier with a timeout. Call it before `exit`, where MPI would wait forever."""
        from singa_py.comm.mpi import wait_until

        if not wait_until(self.comm.Ibarrier().Test, timeout):
            raise RunError(f"some rank did not end within {timeout:g} s of this one.")

    def exit(self, status: int) -> None:
        """Finalize MPI and exit, without returning into the code that forked this process.

        This needs C's exit(): MPICH signs off there, and otherwise its launcher kills the job.
        """
        from mpi4py import MPI

        MPI.Finalize()
        ctypes.PyDLL(None).exit(status)

    def gather_on_node(self, cpus: set[int]) -> dict[int, set[int]]:
        """The `cpus` of every rank on this machine. All ranks call it."""
        import numpy as np

        mine = np.array([self.rank, *cpus], np.int64)
        counts = np.empty(self._node.Get_size(), np.int64)
        self._node.Allgather(np.array([mine.size], np.int64), counts)
        gathered = np.empty(counts.sum(), np.int64)
        self._node.Allgatherv(mine, (gathered, counts.tolist()))
        parts = np.split(gathered, counts.cumsum()[:-1])
        return {int(part[0]): set(part[1:].tolist()) for part in parts}

    def defer_to_lower_ranks(self) -> None:
        """Call before reporting a failure, so that only the lowest failing rank reports it."""
        from singa_py.comm.mpi import wait_until

        for rank in range(self.rank + 1, self.size):
            self.comm.Isend(b"", rank).Free()
        if wait_until(self.comm.Iprobe, _NOTICE_SECONDS):
            time.sleep(_DEFER_SECONDS)


def _prefer_site_library(interface: Interface) -> None:
    """mpi4py would take an MPI that pip has installed, whatever the launcher and the modules."""
    if "MPI4PY_LIBMPI" in os.environ:
        return
    prefix = Path(find_mpiexec() or sys.executable).resolve().parent.parent
    for name in _LIBRARIES[interface]:
        # A bare name is looked up in LD_LIBRARY_PATH and in the system's folders.
        for library in (f"{prefix}/lib/{name}", f"{prefix}/lib64/{name}", name):
            with suppress(OSError):
                ctypes.CDLL(library)
                os.environ["MPI4PY_LIBMPI"] = library
                return


def _mismatch(mpirun: Mpirun, library: str) -> JobError:
    if mpirun.is_srun:
        return JobError(
            f"srun started {mpirun.least_size} tasks, but with its {mpirun.interface} they cannot "
            f"find each other through {library}, which mpi4py loaded. {SRUN_CURE}"
        )
    launcher = "Open MPI" if mpirun.interface == "Open MPI" else "another MPI"
    return JobError(
        f"this mpirun belongs to {launcher}, but mpi4py loaded {library}, so the ranks cannot find "
        f"each other. Use the mpirun of that {library}, or set MPI4PY_LIBMPI to the path of this "
        "mpirun's libmpi."
    )


def _unlink_shared_memory() -> None:
    """MPICH removes its file only on a clean exit. Once all have mapped it, it needs no name."""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes()
        for path in re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps, re.MULTILINE):
            os.unlink(path)
