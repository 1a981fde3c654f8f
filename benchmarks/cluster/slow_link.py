"""Time to an accuracy on slow links: `python -m benchmarks.cluster.slow_link DATA`."""

import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.cluster.runs import Job, data_folder, fashion, network, on_one_machine, over_mpi
from benchmarks.harness.hosts import Hosts
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.run_folder import Line
from benchmarks.harness.running import Run

_HOSTS = 4
_EVAL_EVERY = 50
_BUSY = 2  # the first trainers, which need the cores to themselves


class TimeToAccuracy(NamedTuple):
    step: int
    start_seconds: float
    seconds: float
    """The time spent on training and evaluation."""
    megabytes: float
    """What the busiest host sent."""


def over_gloo(job: Job, hosts: Hosts) -> Run:
    peer = sys.executable, "-m", "benchmarks.cluster.torch_ddp", *job, f"--ranks={len(hosts)}"
    return Run(
        lambda out: [
            [*host.prefix, *peer, f"--out={out}", f"--rank={rank}"]
            for rank, host in enumerate(hosts)
        ]
    )


def up_to(lines: list[Line], accuracy: float) -> list[Line]:
    """The lines up to the first with that test accuracy, or none if there is no such line."""
    for count, line in enumerate(lines, 1):
        if "test" in line and line["test"]["accuracy"] >= accuracy:
            return lines[:count]
    return []


def time_to_accuracy(run: Run, hosts: Hosts, accuracy: float) -> TimeToAccuracy:
    elapsed = run.until("the accuracy", lambda: up_to(run.folder.metrics, accuracy)) - run.began
    sent, lines = max(host.sent_bytes() for host in hosts), up_to(run.folder.metrics, accuracy)
    run.send(signal.SIGKILL)
    seconds = sum(line["seconds"]["wall"] for line in lines)
    return TimeToAccuracy(lines[-1]["step"], elapsed - seconds, seconds, sent / 1e6)


@click.command(context_settings={"show_default": True})
@data_folder
@click.option("--megabits", type=click.FloatRange(1), default=100)
@click.option("--accuracy", type=click.FloatRange(0, 1), default=0.87)
@click.option(
    "--together",
    is_flag=True,
    help="Run the three trainers that mostly wait for links at once, each on four hosts.",
)
def main(data: Path, megabits: float, accuracy: float, together: bool) -> None:
    """Train on Fashion-MNIST in DATA, on four hosts. Leave the machine idle."""
    jobs = {x: fashion(x, data, eval_every=_EVAL_EVERY) for x in ("mlp", "stale", "local")}
    with on_one_machine(fashion("local", data, steps=4), "--threads=1") as run:
        run.finish()  # so that nobody has a kernel to compile
    trainers: dict[str, Callable[[Hosts], Run]] = {
        "`sync` in one process, no link": lambda _: on_one_machine(jobs["mlp"]),
        "`local`": lambda hosts: over_mpi(jobs["local"], hosts),
        "PyTorch DDP": lambda hosts: over_gloo(jobs["mlp"], hosts),
        "`sync`": lambda hosts: over_mpi(jobs["mlp"], hosts),
        # With two steps under way, sums go to servers while parameters come from them.
        "`stale`": lambda hosts: over_mpi(jobs["stale"], hosts, servers=2),
    }
    futures = {}
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(trainers)))
        for place, (name, start) in enumerate(trainers.items()):
            click.echo(name, err=True)
            hosts = stack.enter_context(network(_HOSTS, megabits))
            run = stack.enter_context(start(hosts))
            futures[name] = threads.submit(time_to_accuracy, run, hosts, accuracy)
            if together and place >= _BUSY:
                run.until_lines(1)  # so that starts do not slow each other
            else:
                futures[name].result()
        results = {name: future.result() for name, future in futures.items()}

    sync = results["`sync`"]
    names = "Steps", "Start, s", "Training, s", "Over `sync`", "With the start", "MB from a host"
    heads(f"To {accuracy:g} at {megabits:g} Mbit/s", *names, "Link busy")
    for name, (step, start_seconds, seconds, megabytes) in results.items():
        whole = (start_seconds + seconds) / (sync.start_seconds + sync.seconds)
        times = f"{start_seconds:.1f}", f"{seconds:.1f}", f"{seconds / sync.seconds:.3f}"
        busy = 8 * megabytes / megabits / seconds
        row(name, step, *times, f"{whole:.3f}", f"{megabytes:,.0f}", f"{busy:.0%}")


if __name__ == "__main__":
    main()
