"""One digest on every layout: `python -m benchmarks.cluster.digests DATA`."""

from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.cluster.runs import (
    data_folder,
    fashion,
    network,
    on_one_machine,
    over_mpi,
    over_zeromq,
)
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.running import Run


def compare(mode: str, layouts: dict[str, Callable[[], Run]]) -> bool:
    digests = set()
    for name, start in layouts.items():
        with start() as run:
            run.finish()
            result = run.folder.result
        digests.add(result["digest"])
        row(mode, name, result["steps"], result["test"]["accuracy"], f"`{result['digest'][:16]}`")
    return len(digests) == 1


@click.command(context_settings={"show_default": True})
@data_folder
@click.option("--steps", type=click.IntRange(1), help="Steps, instead of the job's ten epochs.")
@click.option("--job", "name", type=click.Choice(["mlp", "stale", "local"]), default="mlp")
@click.option("--crowd/--no-crowd", default=True, help="Also 32 workers and 4 servers.")
def main(data: Path, steps: int | None, name: str, crowd: bool) -> None:
    """Train configs/fashion-JOB.toml on Fashion-MNIST in DATA. Fails if digests differ."""
    job, fine = fashion(name, data, steps=steps), fashion(name, data, steps=steps, grain=8)
    heads("Job", "Layout", "Steps", "Test accuracy", "Digest")
    with network(4) as hosts:
        spread: dict[str, Callable[[], Run]] = {
            "One process": lambda: on_one_machine(job),
            "4 hosts, ZeroMQ with a key": lambda: over_zeromq(job, hosts[:2], hosts[2:]),
            "4 hosts, MPI": lambda: over_mpi(job, hosts),
        }
        agree = compare(name, spread)
    if crowd:
        crowded: dict[str, Callable[[], Run]] = {
            "One process": lambda: on_one_machine(fine),
            "32 workers, 4 servers": lambda: on_one_machine(fine, "--workers=32", "--servers=4"),
        }
        agree &= compare(f"{name}, grain 8", crowded)
    if not agree:
        raise click.ClickException("the digests of one job differ")


if __name__ == "__main__":
    main()
