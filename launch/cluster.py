"""The commands that run a job's processes over ZeroMQ: which children each of them starts."""

import secrets
import shlex
from pathlib import Path

# Imported before any child is forked, so that none has to.
import singa_py.comm.zeromq
import singa_py.launch.rank.process  # noqa: F401
from singa_py.comm.addresses import make_socket_folder
from singa_py.job import Job, load_job
from singa_py.job.spec.load import read_job
from singa_py.launch import cores
from singa_py.launch.exits import Failure, say
from singa_py.launch.rank import routes
from singa_py.launch.rank.rank import full_name, run_rank
from singa_py.launch.specs import NetworkFlags, ProcessSpec, Route, RunSpec
from singa_py.launch.supervise.supervisor import Place, Restarts, Supervisor
from singa_py.step.layout import Layout

_COUNTS = ("cluster.workers=", "cluster.servers=", "cluster.threads=")


def train_in_children(job: Job, first: ProcessSpec, network: NetworkFlags | None) -> int | Failure:
    """Start every process of the layout of `first`, which is the coordinator's task."""
    assert first.layout is not None
    layout = Layout(*first.layout)
    if network:
        first = _listening(first, network)
    with Supervisor(run_rank, Restarts(job.cluster.max_restarts)) as supervisor:
        route = Route(join=first.route.advertise, secret=first.route.secret)
        if not network:
            # The folder is made once signals no longer end us.
            route = Route(sockets=str(make_socket_folder()))
            join_hint = (
                f"more workers may join: singa-py worker --join {shlex.quote(first.run.out)}"
            )
            first = first._replace(
                route=route, owns_sockets=True, join_hint=join_hint if layout.servers else ""
            )
        for rank in range(layout.size):
            role, number = layout.role(rank)
            spec = first._replace(layout=None, route=route, join_hint="") if rank else first
            spec = spec._replace(role=role, number=number)
            supervisor.start(_place(full_name(layout, rank), spec, rank < layout.shards))
        return supervisor.watch()


def serve(run_spec: RunSpec, network: NetworkFlags) -> int | Failure:
    """`singa-py server`: the coordinator with the first shard, or with --join a further shard."""
    job, spec = _read(run_spec, sharers=cores.claiming_workers() + 1)
    spec = spec._replace(role="server")
    if network.join is not None:
        spec = spec._replace(route=routes.to_join(network))
        return _run(job, [_place("server", spec, holds_state=True)])
    layout = (job.cluster.workers or 0, job.cluster.servers or 1)
    spec = _listening(spec._replace(number=0, layout=layout), network)
    return _run(job, [_place("server 0 (rank 0)", spec, holds_state=True)])


def work(run_spec: RunSpec, network: NetworkFlags, workers: int, may_leave: bool) -> int | Failure:
    """`singa-py worker`: processes that hold nothing, and so may come and go."""
    route, granted = routes.to_join(network), cores.granted_cores()
    sharers = max(workers, cores.claiming_workers())
    job, spec = _read(run_spec, sharers)
    cores.check_count(Path(run_spec.job_file), "--workers", workers, granted)
    others = f", shared with {sharers - workers} of other commands" if sharers > workers else ""
    print(
        f"{workers} worker(s) of {spec.threads} thread(s) on {granted} core(s){others}", flush=True
    )
    if warning := cores.fit_warning(granted, sharers, 0, spec.threads):
        say(warning)
    spec = spec._replace(route=route, may_leave=may_leave)
    return _run(job, [_place("worker", spec, holds_state=False) for _ in range(workers)])


def _read(run_spec: RunSpec, sharers: int) -> tuple[Job, ProcessSpec]:
    job_file, granted = Path(run_spec.job_file), cores.granted_cores()
    text = read_job(job_file)
    job = load_job(job_file, run_spec.overrides, text)
    threads = job.cluster.threads or cores.default_threads(granted, sharers)
    cores.check_count(job_file, "cluster.threads (--threads)", threads, granted)
    return job, ProcessSpec(run_spec, text, threads=threads)


def _listening(first: ProcessSpec, network: NetworkFlags) -> ProcessSpec:
    """The coordinator's task over TCP, with the command lines that others need."""
    assert first.layout is not None
    route, run_spec = routes.to_listen(network), first.run
    words = [run_spec.job_file, "--join", str(route.advertise).removeprefix("tcp://")]
    words += ["--key", network.key_file] if network.key_file else []
    words += [f"--set={item}" for item in run_spec.overrides if not item.startswith(_COUNTS)]
    join_hint = f"workers join with: singa-py worker {shlex.join(words)}"
    if first.role == "server" and (further := first.layout[1] - 1):
        words.append(f"--set=cluster.servers={further + 1}")  # tells it its share of the memory
        join_hint += f"\n{further} more server(s) must: singa-py server {shlex.join(words)}"
    return first._replace(route=route, join_hint=join_hint)


def _place(name: str, spec: ProcessSpec, holds_state: bool) -> Place:
    return Place(name, spec._replace(lineage=secrets.token_hex(8)), holds_state)


def _run(job: Job, places: list[Place]) -> int | Failure:
    with Supervisor(run_rank, Restarts(job.cluster.max_restarts)) as supervisor:
        for place in places:
            supervisor.start(place)
        return supervisor.watch()
