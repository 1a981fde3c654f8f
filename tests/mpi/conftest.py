"""`make test` runs this folder on every rank of an mpiexec; a plain pytest run skips it."""

import sys
import time

import pytest


@pytest.fixture
def world():
    # Imported here because the import starts MPI, which a plain run must not do.
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """End all ranks on a failure, which would hang the others, or a skip, which would hide one."""
    report = yield
    if not report.passed and (
        item.config.getoption("only_mpi") or item.config.getoption("with_mpi")
    ):
        from mpi4py import MPI

        item.config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        where = f"{report.nodeid} {report.outcome} on rank {MPI.COMM_WORLD.Get_rank()}"
        print(where, report.longreprtext, report.capstderr, sep="\n", file=sys.stderr, flush=True)
        time.sleep(0.5)  # mpiexec drops output that it has not passed on yet.
        MPI.COMM_WORLD.Abort(1)
    return report
