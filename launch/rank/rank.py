"""The main function of a supervised child: connect to the peers, train, and report the outcome."""

import math
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from singa_py.errors import JobError
from singa_py.launch import cores
from singa_py.launch.exits import (
    STOP_SIGNALS,
    Failure,
    describe,
    flush_output,
    ignore_stop_signals,
    on_stop_signal,
    say,
)
from singa_py.launch.mpi import Mpirun, World, find_mpirun
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.supervise import discovery
from singa_py.launch.supervise.control_socket import ControlSocket, ExitReason
from singa_py.launch.watching.events import LISTENER

if TYPE_CHECKING:
    from singa_py.comm import Channel
    from singa_py.job import Job
    from singa_py.server.runtime.event_loop import EventLoop
    from singa_py.step.footprint import Load
    from singa_py.step.layout import Layout
    from singa_py.step.protocol import Header


def run_rank(control: ControlSocket) -> int:
    return _Rank(control).run()


def full_name(layout: "Layout", rank: int) -> str:
    return f"{layout.name(rank)} (rank {rank})"


class _Rank:
    """Heavy imports are made inside methods, once heartbeats run and errors can be reported."""

    def __init__(self, control: ControlSocket) -> None:
        self._control, self._spec = control, control.spec
        control.clean_up = lambda: discovery.clean_up(self._spec, [os.getpid()])
        self._mpirun: Mpirun | None = find_mpirun() if self._spec.job_text is None else None
        self._world: World | None = None
        self._loop: EventLoop | None = None
        self._banner: list[str] = []

    def run(self) -> int:
        LISTENER.set(self._control.tell)
        try:
            if self._mpirun:
                self._world = World(self._mpirun)
            on_stop_signal(self._answer_signal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            from singa_py.job import load_job

            run_spec, ranks = self._spec.run, self._world.size if self._world else None
            job = load_job(
                Path(run_spec.job_file),
                run_spec.overrides,
                self._spec.job_text,
                ranks,
                run_spec.paths_from,
            )
            return self._run_on_mpi(job, self._world) if self._world else self._run_on_zeromq(job)
        except Exception as error:
            self._fail(describe(error), "failed")

    def _run_on_zeromq(self, job: "Job") -> int:
        from singa_py.comm.zeromq import ZmqChannel
        from singa_py.launch.rank.routes import endpoints
        from singa_py.step.protocol import Header

        spec = self._spec
        channel = ZmqChannel[Header](Header, endpoints(spec.route, spec.layout is not None))
        if spec.route.sockets is None:
            joins = f", and joins {channel.first}" if spec.layout is None else ""
            self._banner.append(
                f"{spec.role} listens on {channel.bound}, advertised as {channel.advertised}{joins}"
            )
        self._banner += spec.join_hint.splitlines()
        return self._train(job, channel, _load_of(job, spec))

    def _run_on_mpi(self, job: "Job", world: World) -> int:
        from singa_py.comm.mpi import MpiChannel
        from singa_py.step.footprint import Load
        from singa_py.step.protocol import Header

        job_file = Path(self._spec.run.job_file)
        layout = _layout_of_world(job_file, job, world.size)
        self._control.name = name = full_name(layout, world.rank)
        role, number = layout.role(world.rank)
        cpus_by_rank = world.gather_on_node(cores.allowed_cpus())
        self._spec = self._spec._replace(
            role=role,
            number=number,
            slot_id=name,
            layout=(layout.workers, layout.servers) if world.rank == 0 else None,
            threads=_threads_on_node(job_file, job, world, cpus_by_rank),
            local_rank=sum(layout.servers <= rank < world.rank for rank in cpus_by_rank),
        )
        channel = MpiChannel[Header](Header, world.comm) if world.size > 1 else None
        servers = sum(rank < layout.servers for rank in cpus_by_rank)
        shards = sum(rank < layout.shards for rank in cpus_by_rank) / layout.shards
        load = Load(len(cpus_by_rank) - servers, servers, shards, layout.workers, are_ranks=True)
        status = self._train(job, channel, load)
        world.wait_for_all(job.cluster.timeout)
        self._control.report("done", status)
        world.exit(status)
        return status

    def _train(self, job: "Job", channel: "Channel[Header] | None", load: "Load") -> int:
        from singa_py.launch.rank.modules import with_stored_module
        from singa_py.launch.rank.parents import with_copied_parent
        from singa_py.launch.rank.process import load_training, run_process
        from singa_py.server.coordinator.coordinator import PeerFailed
        from singa_py.server.runtime.node import Dropped

        try:
            with (
                with_copied_parent(job, self._spec) as (job, spec),
                with_stored_module(job, spec, channel) as (stored, spec),
            ):
                training = load_training(stored, spec, channel)
                status = run_process(training, load, spec, channel, lambda x: self._attach(x, job))
        except Dropped as error:
            if not self._world or channel is None:
                self._fail(describe(error), "dropped")
            # A rank cannot leave without ending the others, so it waits for their end.
            say(f"{self._control.name}: {error}")
            channel.close(math.inf)
            return 0
        except PeerFailed as error:
            if self._mpirun:
                self._mpirun.defer()
            elif channel is not None:
                channel.close()
            self._control.report("peer_failed", *describe(error))
            return error.status
        except Exception:
            if channel is not None and not self._world:
                channel.close()  # delivers the message that tells the peers of this failure
            raise
        ignore_stop_signals()
        flush_output()
        if not self._world:
            self._control.report("done", status)
        if channel is not None:
            channel.close()
        return status

    def _attach(self, loop: "EventLoop", job: "Job") -> None:
        if self._spec.join_hint:
            discovery.write_address(self._spec)
        for line in self._banner:
            print(line, flush=True)
        self._loop = loop
        if self._control.signalled:
            self._answer_signal()
        self._control.attach(loop, job.cluster.frozen_after)

    def _answer_signal(self, _: object = None) -> None:
        """Before the event loop exists to stop the job, the supervisor handles the signal."""
        if self._loop is None or self._spec.may_leave:
            self._control.signalled = True
        else:
            self._loop.interrupt()

    def _fail(self, failure: Failure, exit_reason: ExitReason) -> NoReturn:
        ignore_stop_signals()
        if self._world:
            self._world.defer_to_lower_ranks()
        elif self._mpirun:
            self._mpirun.defer_to_rank_zero()
        self._control.report(exit_reason, *failure)
        self._control.wait_to_be_killed()


def _load_of(job: "Job", spec: ProcessSpec) -> "Load":
    from singa_py.step.footprint import Load

    if spec.number is not None and not spec.checks_data:  # a child of `singa-py train`
        return Load.whole(job)
    workers = job.cluster.workers or 1
    if spec.role == "worker":
        return Load(spec.command_workers, 0, 0, max(workers, spec.command_workers))
    # A server that joins knows its share only if its own job gives the number of servers.
    servers = spec.layout[1] if spec.layout else job.cluster.servers
    return Load(0, 1, 1 / servers if servers else 0, workers)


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
    cores.check_count(job_file, "cluster.threads (--threads)", threads, granted)
    threads = cores.threads_within_limit(threads, len(cpus_by_rank))
    servers = len(cpus_by_rank) - len(workers)
    warning = cores.fit_warning(granted, len(workers), servers, threads)
    if warning and world.rank == job.cluster.servers:
        say(warning)
    return threads
