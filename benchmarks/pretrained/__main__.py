"""Fine-tuning beside transformers: `python -m benchmarks.pretrained FOLDER`."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import click

from benchmarks.harness.command import BenchmarkError, resident_megabytes
from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.harness.markdown import table
from benchmarks.large.jobs import Job
from benchmarks.large.memory import measure
from benchmarks.pretrained.workloads import GROUPED, JOBS, LARGEST, RANDOM, Workload, make_workload
from benchmarks.speed.race import Record, race
from benchmarks.speed.trainers import LOCAL, PEER_SETTINGS, Trainer, peer_command, singa_command

_PARTS = "speed", "memory"
_MEMORY_STEPS = 4
_PEER_MEMORY_STEPS = 2  # the second is the first that has the updater's state

Row = list[str]


def _peer(workload: Workload, order: str, cores: int, is_compiled: bool = False) -> Trainer:
    flags = [f"--threads={cores}", f"--batches={order}", *(["--compiled"] if is_compiled else [])]
    name = f"transformers, {order} batches{', compiled' if is_compiled else ''}"
    return Trainer(name, [*peer_command("transformers_peer", workload), *flags], PEER_SETTINGS)


def mean_step_ms(workload: Workload, order: str | None, record: Record) -> list[float]:
    """For each turn, its time for the real tokens of a mean batch."""
    turns = zip(record.turns, record.timed_steps, strict=True)
    return [turn["wall"] / workload.share_of_mean(order, *steps) for turn, steps in turns]


def _speed(workload: Workload, cores: int, rounds: int, turn: float, compiles: bool) -> list[Row]:
    trainers = [Trainer(LOCAL, singa_command(workload.job_file, [], workload.window))]
    orders: dict[str, str | None] = {LOCAL: None}
    for order in (x for x in (GROUPED, RANDOM) if x in workload.orders):
        for is_compiled in (False, True) if compiles else (False,):
            trainers.append(_peer(workload, order, cores, is_compiled))
            orders[trainers[-1].name] = order
    times = {}
    for name, record in race(trainers, rounds, turn).items():
        if record.failure or not record.losses or not math.isfinite(record.losses[1]):
            raise BenchmarkError(f"{name} failed: {record.failure or 'its loss is not finite'}")
        if record.parameters not in (None, workload.parameters):
            counts = f"{record.parameters:,} parameters, and the job {workload.parameters:,}"
            raise BenchmarkError(f"{name} trains {counts}")
        times[name] = mean_step_ms(workload, orders[name], record)
    ours = median(times[LOCAL])
    return [
        [name, f"{median(ms):.0f} ({min(ms):.0f}-{max(ms):.0f})", f"{median(ms) / ours:.2f}"]
        for name, ms in times.items()
    ]


def _memory(workload: Workload, cores: int, is_whole: bool) -> Row:
    job = Job(workload.job_file, workload.peer_data)
    ours = measure(job, workload.steps if is_whole else _MEMORY_STEPS)
    # With glibc's default settings, the peer gives freed memory back.
    with replace(_peer(workload, LARGEST, cores), environment={}).running() as run:
        run.until_lines(_PEER_MEMORY_STEPS)
        theirs = resident_megabytes(run.commands[0].process.pid)
    sizes = ours.megabytes, ours.expected_megabytes, theirs
    return [*(f"{size:.0f}" for size in sizes), f"{ours.megabytes / theirs:.2f}"]


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", multiple=True, default=JOBS, help="A file of FOLDER, less .toml.")
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--turn", type=click.FloatRange(0), default=2.5, help="The least seconds of a turn.")
@click.option("--compiled", is_flag=True, help="Also race torch.compile, which takes minutes.")
@click.option("--whole", is_flag=True, help="Measure our memory over all of a job's steps.")
@click.option("--cores", type=click.IntRange(1), default=2)
def main(
    folder: Path, jobs: Sequence[str], parts: Sequence[str], rounds: int, turn: float,
    compiled: bool, whole: bool, cores: int,
) -> None:  # fmt: skip
    """Measure the jobs in FOLDER, which classify or generate, with AdamW.

    It needs 8 GB of memory. Leave the machine idle.
    """
    take_cores(cores)
    click.echo(describe_machine())
    for job in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            workload = make_workload(folder / f"{job}.toml", Path(scratch))
            if "speed" in parts:
                heads = job, "ms a step: median (least-most)", "Our speed over it"
                rows = _speed(workload, cores, rounds, turn, compiled)
                click.echo(f"\n{table(heads, rows, right=(1, 2))}")
            if "memory" in parts:
                names = "Peak MB", "singa-py", "Expected", "transformers", "Over transformers'"
                row = [job, *_memory(workload, cores, whole)]
                click.echo(f"\n{table(names, [row], right=range(1, 5))}")


if __name__ == "__main__":
    main()
