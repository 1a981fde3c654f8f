"""The program of a supervised child: join the others, play one part, report how it ends."""

import math
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from singa_py.errors import JobError
from singa_py.launch import cores
from singa_py.launch.ending import (
    STOP_SIGNALS,
    Failure,
    describe,
    finish_output,
    ignore_stop_signals,
    on_stop_signal,
    say,
)
from singa_py.launch.mpi import Mpirun, World, find_mpirun
from singa_py.launch.order import Task
from singa_py.launch.supervise import traces
from singa_py.launch.supervise.lifeline import Ending, Lifeline

if TYPE_CHECKING:
    from singa_py.comm import Channel
    from singa_py.job import Job
    from singa_py.job.memory import Load
    from singa_py.server.runtime.event_loop import Host
    from singa_py.step.layout import Layout
    from singa_py.step.protocol import Header


def play(lifeline: Lifeline) -> int:
    return _Rank(lifeline).run()


def full_name(layout: "Layout", rank: int) -> str:
    return f"{layout.name(rank)} (rank {rank})"


class _Rank:
    """Heavy imports wait until the lifeline is held, and until their failure can be reported."""

    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline, self._task = lifeline, Task.from_json(lifeline.task)
        lifeline.tidy = lambda: traces.remove(self._task, [os.getpid()])
        self._mpirun: Mpirun | None = find_mpirun() if self._task.job_text is None else None
        self._world: World | None = None
        self._host: Host | None = None
        self._greetings: list[str] = []

    def run(self) -> int:
        try:
            if self._mpirun:
                self._world = World(self._mpirun)
            on_stop_signal(self._answer_signal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            from singa_py.job import load_job

            order, ranks = self._task.order, self._world.size if self._world else None
            job = load_job(Path(order.job_file), order.overrides, self._task.job_text, ranks)
            return self._run_on_mpi(job, self._world) if self._world else self._run_on_zeromq(job)
        except Exception as error:
            self._fail(describe(error), "failed")

    def _run_on_zeromq(self, job: "Job") -> int:
        from singa_py.comm.zeromq import ZmqChannel
        from singa_py.launch.rank.routes import endpoints
        from singa_py.step.protocol import Header

        task = self._task
        channel = ZmqChannel[Header](Header, endpoints(task.route, task.layout is not None))
        if task.route.sockets is None:
            joins = f", and joins {channel.first}" if task.layout is None else ""
            self._greetings.append(
                f"{task.role} listens on {channel.bound}, advertised as {channel.advertised}{joins}"
            )
        self._greetings += task.invitation.splitlines()
        return self._train(job, channel, _load_of(job, task))

    def _run_on_mpi(self, job: "Job", world: World) -> int:
        from singa_py.comm.mpi import MpiChannel
        from singa_py.job.memory import Load
        from singa_py.step.protocol import Header

        job_file = Path(self._task.order.job_file)
        layout = _layout_of_world(job_file, job, world.size)
        self._lifeline.name = name = full_name(layout, world.rank)
        role, number = layout.role(world.rank)
        cpus_by_rank = world.gather_on_node(cores.allowed_cpus())
        self._task = self._task._replace(
            role=role,
            number=number,
            lineage=name,
            layout=(layout.workers, layout.servers) if world.rank == 0 else None,
            threads=_threads_on_node(job_file, job, world, cpus_by_rank),
            local_rank=sum(layout.servers <= rank < world.rank for rank in cpus_by_rank),
        )
        channel = MpiChannel[Header](Header, world.comm) if world.size > 1 else None
        load = Load(int(role == "worker"), (world.rank < layout.shards) / layout.shards)
        status = self._train(job, channel, load)
        world.wait_for_all(job.cluster.timeout)
        self._lifeline.report("done", status)
        world.exit(status)
        return status

    def _train(self, job: "Job", channel: "Channel[Header] | None", load: "Load") -> int:
        from singa_py.job import prepare
        from singa_py.launch.rank.process import run_process
        from singa_py.server.coordinator.coordinator import PeerFailed
        from singa_py.server.runtime.node import Dropped

        try:
            status = run_process(
                prepare(job, load), self._task, channel, lambda host: self._attach(host, job)
            )
        except Dropped as error:
            if not self._world or channel is None:
                self._fail(describe(error), "dropped")
            # A rank cannot leave without ending the others, so it waits for their end.
            say(f"{self._lifeline.name}: {error}")
            channel.close(math.inf)
            return 0
        except PeerFailed as error:
            if self._mpirun:
                self._mpirun.defer()
            elif channel is not None:
                channel.close()
            self._lifeline.report("told", *describe(error))
            return error.status
        except Exception:
            if channel is not None and not self._world:
                channel.close()  # so that the word on our failure gets out
            raise
        ignore_stop_signals()
        finish_output()
        if not self._world:
            self._lifeline.report("done", status)
        if channel is not None:
            channel.close()
        return status

    def _attach(self, host: "Host", job: "Job") -> None:
        if self._task.invitation:
            traces.write_address(self._task)
        for line in self._greetings:
            print(line, flush=True)
        self._host = host
        if self._lifeline.signalled:
            self._answer_signal()
        self._lifeline.attach(host, job.cluster.frozen_after)

    def _answer_signal(self, _: object = None) -> None:
        """Until there is a host to tell the job, the supervisor decides what the signal ends."""
        if self._host is None or self._task.may_leave:
            self._lifeline.signalled = True
        else:
            self._host.interrupt()

    def _fail(self, failure: Failure, ending: Ending) -> NoReturn:
        ignore_stop_signals()
        if self._world:
            self._world.defer_to_lower_ranks()
        elif self._mpirun:
            self._mpirun.defer_to_rank_zero()
        self._lifeline.report(ending, *failure)
        self._lifeline.wait_to_be_ended()


def _load_of(job: "Job", task: Task) -> "Load":
    from singa_py.job.memory import Load

    if task.route.sockets and task.number is not None:  # the whole job is on this machine
        return Load(job.cluster.workers or 1, 1)
    if task.role == "worker":
        return Load(1, 0)
    # A further server knows its share only if its own job says how many there are.
    servers = task.layout[1] if task.layout else job.cluster.servers
    return Load(0, 1 / servers if servers else 0)


def _layout_of_world(job_file: Path, job: "Job", size: int) -> "Layout":
    from singa_py.step.layout import Layout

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


def _threads_on_node(
    job_file: Path, job: "Job", world: World, cpus_by_rank: dict[int, set[int]]
) -> int:
    own_cpus = cpus_by_rank[world.rank]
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
