"""The Fashion-MNIST jobs, and the ways to start a job on one machine or on several hosts."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

import singa_py
from benchmarks.harness.command import SINGA_PY
from benchmarks.harness.hosts import INTERFACE, Host, Hosts, HostsUnavailable, make_hosts
from benchmarks.harness.running import Run
from singa_py.comm.keys import make_key

Job = Sequence[str]
"""A job file and its --set flags."""

CONFIGS = Path(singa_py.__file__).parent / "configs"
MLP_BYTES = 4 * (785 * 512 + 513 * 256 + 257 * 10)

_PORT = 7000

data_folder = click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))


def fashion(name: str, data: Path, **train: object) -> Job:
    """configs/fashion-NAME.toml with these keys of its [train] table; None changes nothing."""
    settings = [f"data.root={json.dumps(str(data.resolve()))}"]
    settings += [f"train.{key}={value}" for key, value in train.items() if value is not None]
    return [str(CONFIGS / f"fashion-{name}.toml"), *(f"--set={x}" for x in settings)]


def on_one_machine(job: Job, *flags: str) -> Run:
    return Run(lambda out: [[*SINGA_PY, "train", *job, f"--out={out}", *flags]])


def mpi_command(job: Job, hosts: Hosts, servers: int = 0) -> list[str]:
    """Runs one rank of one thread on each host."""
    flags = "-n", str(len(hosts)), f"--hostfile={hosts.host_file}", "--threads=1"
    return [*hosts[0].prefix, *SINGA_PY, "mpirun", *job, f"--servers={servers}", *flags]


def over_mpi(job: Job, hosts: Hosts, servers: int = 0) -> Run:
    return Run(lambda out: [[*mpi_command(job, hosts, servers), f"--out={out}"]])


def over_zeromq(job: Job, servers: Sequence[Host], workers: Sequence[Host]) -> Run:
    """With a key, and one thread a process. A host that is listed twice gets two processes."""

    def commands(out: Path) -> Iterator[Sequence[str]]:
        make_key(key := out.with_name("key"))
        common = *job, f"--key={key}", "--threads=1"
        counts = f"--servers={len(servers)}", f"--workers={len(workers)}"
        first = f"--out={out}", f"--bind={INTERFACE}:{_PORT}", *counts
        join = f"--join={servers[0].ip}:{_PORT}"
        for number, host in enumerate(servers):
            yield *host.prefix, *SINGA_PY, "server", *common, *([join] if number else first)
        for host in dict.fromkeys(workers):
            count = f"--workers={workers.count(host)}"
            yield *host.prefix, *SINGA_PY, "worker", *common, join, count

    return Run(commands)


@contextmanager
def network(count: int, megabits: float | None = None) -> Iterator[Hosts]:
    try:
        with make_hosts(count, megabits) as hosts:
            yield hosts
    except HostsUnavailable as error:
        raise click.ClickException(str(error)) from None


def cores() -> int:
    return len(os.sched_getaffinity(0))
