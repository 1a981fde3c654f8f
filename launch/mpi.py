"""Running under mpirun: detecting it, starting MPI, and reporting an error from one rank only."""

import os
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from singa_py.errors import JobError, RunError

# The variables that hold a rank and a count. MPICH's port mode gives only the node's count.
_VARIABLES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", "MPI_LOCALNRANKS"),
]
# How long a rank waits for another to report an error. That rank's abort should end it sooner.
_DEFER_SECONDS = 10.0
_NOTICE_SECONDS = 0.5


class Mpirun(NamedTuple):
    """What the launcher's environment variables say, without starting MPI."""

    rank: int
    least_size: int
    is_open_mpi: bool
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
    for rank, size in _VARIABLES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
            pmi = os.environ.get("PMI_FD", "")
            descriptors = (int(pmi),) if pmi.isdecimal() else ()
            is_open_mpi = rank.startswith("OMPI_")
            return Mpirun(int(os.environ[rank]), int(os.environ[size]), is_open_mpi, descriptors)
    return None


class World:
    """All the ranks of an mpirun. Constructing it starts MPI."""

    def __init__(self, mpirun: Mpirun) -> None:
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
                f"started by mpirun, but MPI cannot be loaded ({cause}). Run `pip install mpi4py`, "
                "and load the MPI that this mpirun belongs to or `pip install mpich`."
            ) from None
        vendor = MPI.get_vendor()[0]
        # MPICH would crash as it starts; other mismatches leave each rank believing it is alone.
        if mpirun.is_open_mpi and vendor != "Open MPI":
            raise _mismatch("Open MPI", vendor)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        self.comm = MPI.COMM_WORLD
        self.rank, self.size = self.comm.Get_rank(), self.comm.Get_size()
        self._node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._node.Barrier()
        _unlink_shared_memory()
        if self.size < mpirun.least_size:
            raise _mismatch("another MPI", vendor)

    def wait_for_all(self, timeout: float) -> None:
        """A barrier with a timeout. Call it before `exit`, where MPI would wait forever."""
        from singa_py.comm.mpi import wait_until

        if not wait_until(self.comm.Ibarrier().Test, timeout):
            raise RunError(f"some rank did not end within {timeout:g} s of this one.")

    def exit(self, status: int) -> None:
        """Finalize MPI and exit, without returning into the code that forked this process.

        This needs C's exit(): MPICH signs off there, and otherwise its launcher kills the job.
        """
        import ctypes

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


def _mismatch(launcher: str, library: str) -> JobError:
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
