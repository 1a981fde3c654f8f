"""The program of a supervised child: join the others, run one rank, report what goes wrong."""

import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from singa_py.errors import JobError, RunError
from singa_py.launch import cores
from singa_py.launch.ending import (
    STOP_SIGNALS,
    STOPPED_EARLY,
    Failure,
    describe,
    finish_output,
    ignore_stop_signals,
    on_stop_signal,
    say,
)
from singa_py.launch.mpi import Mpirun, World, find_mpirun
from singa_py.launch.order import Order
from singa_py.launch.supervisor import Lifeline

if TYPE_CHECKING:
    from singa_py.comm import Channel
    from singa_py.job import Job
    from singa_py.server.layout import Layout
    from singa_py.server.protocol import Header


def full_name(layout: "Layout", rank: int) -> str:
    return f"{layout.name(rank)} (rank {rank})"


class _Rank:
    """Heavy imports wait until the lifeline is held, and until their failure can be reported."""

    def __init__(self, order: Order, descriptor: int) -> None:
        self._order = order
        self._lifeline = Lifeline(descriptor, Path(order.out), order.sockets)
        self._mpirun: Mpirun | None = find_mpirun()
        self._world: World | None = None

    def run(self) -> int:
        try:
            if self._mpirun:
                self._world = World(self._mpirun)
            on_stop_signal(lambda _: self._fail(STOPPED_EARLY))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            from singa_py.job import load_job

            job = load_job(Path(self._order.job_file), self._order.overrides)
            return self._run_on_mpi(job, self._world) if self._world else self._run_on_zeromq(job)
        except Exception as error:
            self._fail(describe(error))

    def _run_on_zeromq(self, job: "Job") -> int:
        from types import SimpleNamespace

        from singa_py.comm.addresses import Endpoints, Ipc
        from singa_py.comm.zeromq import ZmqChannel
        from singa_py.server.protocol import Header

        order = self._order
        assert order.sockets is not None
        own = Ipc(Path(order.sockets, str(order.rank)))
        link = ZmqChannel[Header](Header, Endpoints(own, own, None))
        # The host still numbers its peers.
        channel = SimpleNamespace(
            me=order.rank,
            size=order.size,
            send=lambda to, message: link.send(f"ipc://{order.sockets}/{to}", message),
            receive=lambda timeout: (
                (got := link.receive(timeout))
                and (int(got[0].rpartition("/")[2].partition("#")[0]), got[1])
            ),
            close=link.close,
        )
        return self._train(job, channel, order.threads)

    def _run_on_mpi(self, job: "Job", world: World) -> int:
        from singa_py.comm.mpi import MpiChannel, wait_until
        from singa_py.server.protocol import Header

        job_file = Path(self._order.job_file)
        layout = _layout_of_world(job_file, job, world.size)
        self._lifeline.introduce(full_name(layout, world.rank))
        threads = _threads_on_node(job_file, job, world)
        channel = MpiChannel[Header](Header, world.comm) if world.size > 1 else None
        status = self._train(job, channel, threads)
        # MPI's own wait at exit has no deadline.
        if not wait_until(world.comm.Ibarrier().Test, job.cluster.timeout):
            raise RunError(f"some rank did not end within {job.cluster.timeout:g} s of this one.")
        return status

    def _train(self, job: "Job", channel: "Channel[Header] | None", threads: int) -> int:
        from singa_py.job import prepare
        from singa_py.launch.process import run_process

        status = run_process(prepare(job), Path(self._order.out), channel, threads)
        ignore_stop_signals()
        finish_output()
        if channel is not None:
            channel.close()
        return status

    def _fail(self, failure: Failure) -> NoReturn:
        ignore_stop_signals()
        if self._world:
            self._world.defer_to_lower_ranks()
        elif self._mpirun:
            self._mpirun.defer_to_rank_zero()
        self._lifeline.fail(failure)


def _layout_of_world(job_file: Path, job: "Job", size: int) -> "Layout":
    from singa_py.server.layout import Layout

    workers, servers = job.cluster.workers, job.cluster.servers
    if servers >= size:
        raise JobError(
            f"{job_file}: cluster.servers (--servers): {servers} of mpirun's {size} rank(s) leaves "
            f"no worker. Ask for fewer servers, or use mpirun -n {servers + 1} or more."
        )
    if workers not in (None, size - servers):
        raise JobError(
            f"{job_file}: cluster.workers (--workers) is {workers}, but mpirun's {size} rank(s) "
            f"with {servers} server(s) make {size - servers}. Leave it out, or change mpirun's -n."
        )
    return Layout(size - servers, servers)


def _threads_on_node(job_file: Path, job: "Job", world: World) -> int:
    own_cpus = cores.allowed_cpus()
    cpus_by_rank = world.gather_on_node(own_cpus)
    granted = cores.granted_cores(len(set().union(*cpus_by_rank.values())))
    workers = [rank for rank in cpus_by_rank if rank >= job.cluster.servers]
    share = cores.default_threads(granted, max(1, len(workers)))
    # mpirun may have bound this rank to fewer cores than its share.
    threads = job.cluster.threads or min(share, len(own_cpus))
    cores.refuse_absurd(job_file, "cluster.threads (--threads)", threads, granted)
    servers = len(cpus_by_rank) - len(workers)
    warning = cores.fit_warning(granted, len(workers), servers, threads)
    if warning and world.rank == job.cluster.servers:
        say(warning)
    return threads


def main() -> NoReturn:
    sys.exit(_Rank(Order(*json.loads(sys.argv[1])), int(sys.argv[2])).run())
