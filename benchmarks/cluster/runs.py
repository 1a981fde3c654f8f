"""A job, started on one machine or on several hosts, and what can be seen of it while it runs."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import click
import psutil

import singa_py
from benchmarks.hosts import INTERFACE, Host, Hosts, HostsUnavailable, make_hosts
from singa_py.comm.keys import make_key

Line = dict[str, Any]
Job = Sequence[str]
"""A job file and its --set flags."""

SINGA = sys.executable, "-m", "singa_py"
CONFIGS = Path(singa_py.__file__).parent / "configs"
MLP_BYTES = 4 * (785 * 512 + 513 * 256 + 257 * 10)

_PORT = 7000
_POLL_SECONDS = 0.02

data_folder = click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))


def fashion(name: str, data: Path, **train: object) -> Job:
    """configs/fashion-NAME.toml with these keys of its [train] table; None changes nothing."""
    settings = [f"data.root={json.dumps(str(data.resolve()))}"]
    settings += [f"train.{key}={value}" for key, value in train.items() if value is not None]
    return [str(CONFIGS / f"fashion-{name}.toml"), *(f"--set={x}" for x in settings)]


class Run:
    """Leaving its `with` block kills the commands and all that they started."""

    def __init__(self, commands: Callable[[Path], Iterable[Sequence[str]]]) -> None:
        """`commands` is given the run folder, beside which it may keep files."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that nothing is left behind
        self._scratch = tempfile.TemporaryDirectory()
        self.out, self._output = (Path(self._scratch.name, x) for x in ("run", "output"))
        self.began = time.monotonic()
        with self._output.open("a") as output:
            self._started = [
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                for command in commands(self.out)
            ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        for command in self._started:
            command.wait()
        self._scratch.cleanup()

    def send(self, number: int) -> None:
        """To every process. Parents stop first and go on last, so none sees a stopped child."""
        roots = [psutil.Process(x.pid) for x in self._started if x.poll() is None]
        family = [*roots, *(child for root in roots for child in root.children(recursive=True))]
        for process in family[::-1] if number == signal.SIGCONT else family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def lines(self) -> list[Line]:
        path = self.out / "metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def pids(self, role: str) -> list[int]:
        listed = json.loads((self.out / "processes.json").read_text())
        return [entry["pid"] for entry in listed if entry["role"] == role]

    def until(self, condition: Callable[[], object]) -> float:
        """The time at which it came true."""
        while True:
            statuses = [command.poll() for command in self._started]
            if condition():
                return time.monotonic()
            if any(statuses) or None not in statuses:
                commands = "\n".join(shlex.join(map(str, x.args)) for x in self._started)  # type: ignore[arg-type]
                output = self._output.read_text(errors="replace")[-2000:]
                raise click.ClickException(f"{commands}\nended early with {statuses}:\n{output}")
            time.sleep(_POLL_SECONDS)

    def until_lines(self, count: int) -> float:
        return self.until(lambda: len(self.lines()) >= count)

    def finish(self) -> Line:
        self.until(lambda: all(command.poll() == 0 for command in self._started))
        result: Line = json.loads((self.out / "result.json").read_text())
        return result


def on_one_machine(job: Job, *flags: str) -> Run:
    return Run(lambda out: [[*SINGA, "train", *job, f"--out={out}", *flags]])


def over_mpi(job: Job, hosts: Hosts, servers: int = 0) -> Run:
    """On each host a rank of one thread."""
    flags = "-n", str(len(hosts)), f"--hostfile={hosts.host_file}", "--threads=1"
    job = [*job, f"--servers={servers}"]
    return Run(lambda out: [[*hosts[0].prefix, *SINGA, "mpirun", *job, f"--out={out}", *flags]])


def over_zeromq(job: Job, servers: Sequence[Host], workers: Sequence[Host]) -> Run:
    """With a key, and one thread a process. A host that is listed twice gets two processes."""

    def commands(out: Path) -> Iterator[Sequence[str]]:
        make_key(key := out.with_name("key"))
        common = *job, f"--key={key}", "--threads=1"
        counts = f"--servers={len(servers)}", f"--workers={len(workers)}"
        first = f"--out={out}", f"--bind={INTERFACE}:{_PORT}", *counts
        join = f"--join={servers[0].ip}:{_PORT}"
        for number, host in enumerate(servers):
            yield *host.prefix, *SINGA, "server", *common, *([join] if number else first)
        for host in dict.fromkeys(workers):
            yield *host.prefix, *SINGA, "worker", *common, join, f"--workers={workers.count(host)}"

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


def heads(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
