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
from singa_py.launch.ending import Failure, say
from singa_py.launch.order import Network, Order, Route, Task
from singa_py.launch.rank import routes
from singa_py.launch.rank.rank import full_name, play
from singa_py.launch.supervise.restarts import Restarts
from singa_py.launch.supervise.supervisor import Place, Supervisor
from singa_py.step.layout import Layout

_COUNTS = ("cluster.workers=", "cluster.servers=", "cluster.threads=")


def train_in_children(job: Job, first: Task, network: Network | None) -> int | Failure:
    """Start every process of the layout of `first`, which is the coordinator's task."""
    assert first.layout is not None
    layout = Layout(*first.layout)
    if network:
        first = _listening(first, network)
    with Supervisor(play, Restarts(job.cluster.max_restarts)) as supervisor:
        route = Route(join=first.route.advertise, secret=first.route.secret)
        if not network:
            # The folder is made once signals no longer end us.
            route = Route(sockets=str(make_socket_folder()))
            invitation = (
                f"more workers may join: singa-py worker --join {shlex.quote(first.order.out)}"
            )
            first = first._replace(
                route=route, owns_sockets=True, invitation=invitation if layout.servers else ""
            )
        for rank in range(layout.size):
            role, number = layout.role(rank)
            task = first._replace(layout=None, route=route, invitation="") if rank else first
            task = task._replace(role=role, number=number)
            supervisor.start(_place(full_name(layout, rank), task, rank < layout.shards))
        return supervisor.watch()


def serve(order: Order, network: Network) -> int | Failure:
    """`singa-py server`: the coordinator with the first shard, or with --join a further shard."""
    job, task = _read(order, sharers=cores.claiming_workers() + 1)
    task = task._replace(role="server")
    if network.join is not None:
        task = task._replace(route=routes.to_join(network))
        return _run(job, [_place("server", task, holds_state=True)])
    layout = (job.cluster.workers or 0, job.cluster.servers or 1)
    task = _listening(task._replace(number=0, layout=layout), network)
    return _run(job, [_place("server 0 (rank 0)", task, holds_state=True)])


def work(order: Order, network: Network, workers: int, may_leave: bool) -> int | Failure:
    """`singa-py worker`: processes that hold nothing, and so may come and go."""
    route, granted = routes.to_join(network), cores.granted_cores()
    sharers = max(workers, cores.claiming_workers())
    job, task = _read(order, sharers)
    cores.refuse_absurd(Path(order.job_file), "--workers", workers, granted)
    others = f", shared with {sharers - workers} of other commands" if sharers > workers else ""
    print(
        f"{workers} worker(s) of {task.threads} thread(s) on {granted} core(s){others}", flush=True
    )
    if warning := cores.fit_warning(granted, sharers, 0, task.threads):
        say(warning)
    task = task._replace(route=route, may_leave=may_leave)
    return _run(job, [_place("worker", task, holds_state=False) for _ in range(workers)])


def _read(order: Order, sharers: int) -> tuple[Job, Task]:
    job_file, granted = Path(order.job_file), cores.granted_cores()
    text = read_job(job_file)
    job = load_job(job_file, order.overrides, text)
    threads = job.cluster.threads or cores.default_threads(granted, sharers)
    cores.refuse_absurd(job_file, "cluster.threads (--threads)", threads, granted)
    return job, Task(order, text, threads=threads)


def _listening(first: Task, network: Network) -> Task:
    """The coordinator's task over TCP, with the command lines that others need."""
    assert first.layout is not None
    route, order = routes.to_listen(network), first.order
    words = [order.job_file, "--join", str(route.advertise).removeprefix("tcp://")]
    words += ["--key", network.key_file] if network.key_file else []
    words += [f"--set={item}" for item in order.overrides if not item.startswith(_COUNTS)]
    invitation = f"workers join with: singa-py worker {shlex.join(words)}"
    if first.role == "server" and (further := first.layout[1] - 1):
        words.append(f"--set=cluster.servers={further + 1}")  # tells it its share of the memory
        invitation += f"\n{further} more server(s) must: singa-py server {shlex.join(words)}"
    return first._replace(route=route, invitation=invitation)


def _place(name: str, task: Task, holds_state: bool) -> Place:
    return Place(name, task._replace(lineage=secrets.token_hex(8)), holds_state)


def _run(job: Job, places: list[Place]) -> int | Failure:
    with Supervisor(play, Restarts(job.cluster.max_restarts)) as supervisor:
        for place in places:
            supervisor.start(place)
        return supervisor.watch()
