"""`singa-py train`: run the job in this process, in children over ZeroMQ, or as an MPI rank."""

import gc
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from singa_py.launch import cores
from singa_py.launch.ending import (
    STOPPED_EARLY,
    Failure,
    announce,
    describe,
    finish_output,
    ignore_stop_signals,
    on_stop_signal,
    say,
)
from singa_py.launch.mpi import Mpirun, find_mpirun
from singa_py.launch.order import Order
from singa_py.launch.rank import full_name
from singa_py.launch.supervisor import Supervisor


def train(job_file: Path, overrides: list[str], out: Path) -> int:
    """Run the job to its end, say what went wrong if anything did, and return the exit status."""
    on_stop_signal(_stop_early)
    # We never call BLAS, but it starts a thread for each core when NumPy is imported.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
    order = Order(str(job_file), overrides, str(out))
    mpirun = find_mpirun()
    try:
        outcome = run(order, mpirun)
        finish_output()
    except Exception as error:
        outcome = describe(error)
    ignore_stop_signals()
    if isinstance(outcome, int):
        return outcome
    announce(outcome)
    if mpirun:
        mpirun.abort(outcome.status)
    return outcome.status


def run(order: Order, mpirun: Mpirun | None) -> int | Failure:
    return _supervise_mpi_rank(order, mpirun) if mpirun else _run_on_this_machine(order)


def cluster_overrides(**counts: int | None) -> list[str]:
    return [f"cluster.{key}={count}" for key, count in counts.items() if count is not None]


def _stop_early(_: object) -> NoReturn:
    # An exception could be swallowed by the import under way, and there is nothing to tidy yet.
    say(STOPPED_EARLY.message)
    os._exit(STOPPED_EARLY.status)


def _supervise_mpi_rank(order: Order, mpirun: Mpirun) -> int | Failure:
    """The rank runs as our child, so that someone is left to name it if it is killed."""
    with Supervisor(Path(order.out)) as supervisor:
        supervisor.start(f"rank {mpirun.rank}", order.arguments(), mpirun.descriptors)
        return supervisor.watch()


def _run_on_this_machine(order: Order) -> int | Failure:
    from singa_py.job import load_job, prepare
    from singa_py.server.layout import Layout

    job_file, out = Path(order.job_file), Path(order.out)
    job = load_job(job_file, order.overrides)
    workers, servers = job.cluster.workers or 1, job.cluster.servers
    granted = cores.granted_cores(len(cores.allowed_cpus()))
    threads = job.cluster.threads or cores.default_threads(granted, workers)
    cores.refuse_absurd(job_file, "cluster.workers (--workers)", workers, granted)
    cores.refuse_absurd(job_file, "cluster.servers (--servers)", servers, granted)
    cores.refuse_absurd(job_file, "cluster.threads (--threads)", threads, granted)
    training = prepare(job)
    if warning := cores.fit_warning(granted, workers, servers, threads):
        say(warning)

    layout = Layout(workers, servers)
    if layout.size == 1:
        from singa_py.launch.process import run_process

        return run_process(training, out, None, threads)

    from singa_py.comm.addresses import make_socket_folder

    # The data was read only to check it; each child reads its own.
    del training
    gc.collect()
    # The folder is made once signals no longer end us, and removed after the children are gone.
    with ExitStack() as last, Supervisor(out) as supervisor:
        sockets = make_socket_folder()
        last.callback(shutil.rmtree, sockets, ignore_errors=True)
        order = order._replace(sockets=str(sockets), size=layout.size, threads=threads)
        for rank in range(layout.size):
            supervisor.start(full_name(layout, rank), order._replace(rank=rank).arguments())
        return supervisor.watch(job.cluster.timeout)
