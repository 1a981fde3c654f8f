"""singa-py beside PyTorch and JAX on six jobs: `python -m benchmarks.speed.steps FOLDER`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.harness.command import BenchmarkError
from benchmarks.harness.machine import describe_machine, peak_multiply_adds, take_cores
from benchmarks.speed.chart import svg
from benchmarks.speed.overheads import help_seconds, measure_memory, measure_start
from benchmarks.speed.race import Record, race
from benchmarks.speed.results import Speeds, load_results
from benchmarks.speed.tables import markdown
from benchmarks.speed.trainers import LOCAL, PYTORCH, Trainer, all_trainers
from benchmarks.speed.whole_command import measure_whole_command
from benchmarks.speed.workloads import GOALS, Workload, make_workload
from singa_py.errors import JobError

_PARTS = "speed", "command", "start", "memory"


def invalid_reason(record: Record, parameters: int | None) -> str | None:
    """Why a trainer's times do not count, if they do not."""
    if parameters and record.parameters not in (None, parameters):
        return f"it has {record.parameters:,} parameters, and the job {parameters:,}"
    if record.losses and not record.losses[1] < record.losses[0]:
        return "its loss went from {:.4f} to {:.4f}".format(*record.losses)
    return record.failure


def measure_speeds(
    workload: Workload, trainers: Sequence[Trainer], rounds: int, turn: float
) -> Speeds:
    peak = peak_multiply_adds()
    records = race(trainers, rounds, turn)
    for record in records.values():
        record.failure = invalid_reason(record, workload.parameters)
    return Speeds(records, workload.multiply_adds, max(peak, peak_multiply_adds()))


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmark")
@click.option("--job", "jobs", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS))
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--only", multiple=True, help="Race just the trainers with this in their name.")
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--turn", type=click.FloatRange(0), default=0.6, help="The least seconds of a turn.")
@click.option("--seconds", type=click.FloatRange(0), default=10, help="Of a long command's steps.")
@click.option("--cores", type=click.IntRange(2), default=2, help="Also the number of workers.")
def main(
    folder: Path, out: Path, jobs: Sequence[str], parts: Sequence[str], only: Sequence[str],
    rounds: int, turn: float, seconds: float, cores: int,
) -> None:  # fmt: skip
    """Measure the jobs whose files, named as under --job, are in FOLDER. Leave the machine idle.

    The transformer is that of configs/, on the LSTM's text, and the data of clicks is generated.
    Each measurement replaces the earlier one in OUT's results.json, tables.md and chart.svg.
    """
    take_cores(cores)
    out.mkdir(parents=True, exist_ok=True)
    results = load_results(out / "results.json", describe_machine())
    failures: list[str] = []
    if results.machine != describe_machine():
        raise click.UsageError(f"{out} holds results from {results.machine}. Give another --out.")

    def measure(part: str, job: str, workload: Workload) -> None:
        if part == "speed":
            chosen = [x for x in all_trainers(workload, cores) if _is_among(x.name, only)]
            results.speeds[job] = speeds = measure_speeds(workload, chosen, rounds, turn)
            records = speeds.records.items()
            failures.extend(f"{job}, {name}: {x.failure}" for name, x in records if x.failure)
        elif part == "command":
            raced = results.speeds.get(job)
            if not (raced and (step_ms := raced.best_ms(LOCAL)) and (best := raced.best(PYTORCH))):
                raise BenchmarkError("run --part speed first, which finds the best PyTorch")
            peer = next(x for x in all_trainers(workload, cores) if x.name == best)
            results.commands[job] = measure_whole_command(workload, peer, step_ms, seconds)
        elif part == "start":
            results.starts[job], results.help_seconds = measure_start(workload), help_seconds()
        else:
            results.memory[job] = measure_memory(workload, cores)

    for part in parts:
        for job in jobs:
            click.echo(f"{job}: {part}", err=True)
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    measure(part, job, make_workload(job, folder, Path(scratch)))
            except (BenchmarkError, JobError, OSError) as error:
                failures.append(f"{job}, {part}: {error}")
            results.save(out / "results.json")
            (out / "tables.md").write_text(markdown(results))
            (out / "chart.svg").write_text(svg(results.speeds))
    click.echo(markdown(results))
    if failures:
        raise click.ClickException("\n".join(["these are missing from the figures:", *failures]))


def _is_among(name: str, only: Sequence[str]) -> bool:
    return not only or any(text in name for text in only)


if __name__ == "__main__":
    main()
