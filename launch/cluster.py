"""Which child processes `train`, `server` and `worker` start for a job over ZeroMQ."""

import json
import secrets
import shlex
from pathlib import Path

# Imported before the children are forked, so that they inherit the modules.
import singa_py.comm.zeromq
import singa_py.launch.rank.process  # noqa: F401
from singa_py.comm.addresses import make_socket_folder
from singa_py.job import Job, load_job
from singa_py.job.spec.load import read_job, resuming
from singa_py.launch import cores
from singa_py.launch.exits import Failure, say
from singa_py.launch.rank import routes
from singa_py.launch.rank.modules import with_stored_module
from singa_py.launch.rank.parents import with_copied_parent
from singa_py.launch.rank.rank import full_name, run_rank
from singa_py.launch.specs import NetworkFlags, ProcessSpec, Route, RunSpec
from singa_py.launch.supervise.supervisor import Restarts, Supervisor
from singa_py.mapped import FileWatch
from singa_py.run.files import MODEL
from singa_py.step.layout import Layout

_COUNTS = ("cluster.workers=", "cluster.servers=", "cluster.threads=")


def train_in_children(job: Job, first: ProcessSpec, network: NetworkFlags | None) -> int | Failure:
    """Start and supervise every process of the job. `first` is the coordinator's spec."""
    assert first.layout is not None
    layout = Layout(*first.layout)
    if network:
        first = _listening(job, first, network)
    with Supervisor(run_rank, _restarts(job)) as supervisor:
        route = Route(join=first.route.advertise, secret=first.route.secret)
        if not network:
            # Made inside the supervisor's block, so that a signal cannot leave the folder behind.
            route = Route(sockets=str(make_socket_folder()))
            first = first._replace(route=route, owns_sockets=True)
            if layout.servers:
                command = f"singa-py worker --join {shlex.quote(first.run.out)}"
                first = first._replace(join_hint=f"more workers may join: {command}")
        for rank in range(layout.size):
            role, number = layout.role(rank)
            spec = first._replace(layout=None, route=route, join_hint="") if rank else first
            spec = spec._replace(role=role, number=number)
            supervisor.start(_named(spec, full_name(layout, rank), rank < layout.shards))
        return supervisor.watch()


def serve(run_spec: RunSpec, network: NetworkFlags) -> int | Failure:
    """`singa-py server`: the coordinator with the first shard, or with --join a further shard."""
    job, spec = _read(run_spec, sharers=cores.claiming_workers() + 1)
    spec = spec._replace(role="server")
    if network.join is not None:
        spec = spec._replace(route=routes.to_join(network))
        return _run(job, [_named(spec, "server", holds_state=True)])
    layout = (job.cluster.workers or 0, job.cluster.servers or 1)
    spec = _listening(job, spec._replace(number=0, layout=layout, checks_data=True), network)
    with with_copied_parent(job, spec) as (job, spec), with_stored_module(job, spec) as (job, spec):
        return _run(job, [_named(spec, "server 0 (rank 0)", holds_state=True)])


def work(run_spec: RunSpec, network: NetworkFlags, workers: int, may_leave: bool) -> int | Failure:
    """`singa-py worker`: workers that hold no state, and so may join and leave."""
    route, granted = routes.to_join(network), cores.granted_cores()
    sharers = max(workers, cores.claiming_workers())
    job, spec = _read(run_spec, sharers)
    cores.check_count(Path(run_spec.job_file), "--workers", workers, granted)
    others = f", shared with {sharers - workers} of other commands" if sharers > workers else ""
    summary = f"{workers} worker(s) of {spec.threads} thread(s) on {granted} core(s){others}"
    print(summary, flush=True)
    if warning := cores.fit_warning(granted, sharers, 0, spec.threads):
        say(warning)
    spec = spec._replace(route=route, may_leave=may_leave, command_workers=workers)
    return _run(job, [_named(spec, "worker", holds_state=False) for _ in range(workers)])


def _read(run_spec: RunSpec, sharers: int) -> tuple[Job, ProcessSpec]:
    job_file, granted = Path(run_spec.job_file), cores.granted_cores()
    text = read_job(job_file)
    job = load_job(job_file, run_spec.overrides, text)
    threads = job.cluster.threads or cores.default_threads(granted, sharers)
    cores.check_count(job_file, "cluster.threads (--threads)", threads, granted)
    return job, ProcessSpec(run_spec, text, threads=cores.threads_within_limit(threads, sharers))


def _listening(job: Job, first: ProcessSpec, network: NetworkFlags) -> ProcessSpec:
    """Give the coordinator's spec a TCP address, and the command lines that join it."""
    assert first.layout is not None
    route, run_spec = routes.to_listen(network), first.run
    words = [run_spec.job_file, "--join", str(route.advertise).removeprefix("tcp://")]
    words += ["--key", network.key_file] if network.key_file else []
    words += [f"--set={item}" for item in run_spec.overrides if not item.startswith(_COUNTS)]
    if (legacy := resuming(job, Path(run_spec.out)).legacy) != job.legacy:
        words.append(f"--set=legacy={json.dumps(legacy)}")  # they do not see the run's folder
    join_hint = f"workers join with: singa-py worker {shlex.join(words)}"
    if first.role == "server" and (further := first.layout[1] - 1):
        words.append(f"--set=cluster.servers={further + 1}")  # for a server's estimate of memory
        join_hint += f"\n{further} more server(s) must join: singa-py server {shlex.join(words)}"
    return first._replace(route=route, join_hint=join_hint)


def _restarts(job: Job) -> Restarts:
    paths = [path / MODEL if path.is_dir() else path for path in map(Path, job.model.initial_paths)]
    return Restarts(job.cluster.max_restarts, [FileWatch(str(path)) for path in paths])


def _named(spec: ProcessSpec, name: str, holds_state: bool) -> ProcessSpec:
    return spec._replace(name=name, holds_state=holds_state, slot_id=secrets.token_hex(8))


def _run(job: Job, specs: list[ProcessSpec]) -> int | Failure:
    with Supervisor(run_rank, _restarts(job)) as supervisor:
        for spec in specs:
            supervisor.start(spec)
        return supervisor.watch()
