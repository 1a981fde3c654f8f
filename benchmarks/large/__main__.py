"""Models of real size beside PyTorch: `python -m benchmarks.large SENTENCES`."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from benchmarks.harness.command import BenchmarkError
from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.harness.markdown import heads, row
from benchmarks.large import jobs
from benchmarks.large.jobs import Job
from benchmarks.large.memory import Measured, measure, middle, pytorch_megabytes
from benchmarks.speed.race import race
from benchmarks.speed.steps import invalid_reason
from benchmarks.speed.tables import trainers_table
from benchmarks.speed.trainers import DDP, LOCAL, PYTORCH, Trainer, singa_command, torch_variants
from singa_py.job import load_job, prepare

_GPT2_CAP = "3.5GB"
_FROZEN_WORKERS = 2, 4, 8
_TURN_SECONDS = 1.0
# The steps of a run whose memory is measured. The frozen job's read all of its data.
_STEPS = {"gpt2": 2, "resnet18": 4, "mobilenet": 10, "sentences": 300, "frozen": 80, "text": 2000}
_RACED = "mobilenet", "sentences"


def _show(name: str, run: Measured, pytorch: float | None = None) -> None:
    beside = [f"{pytorch:.0f}", f"{run.megabytes / pytorch:.2f}"] if pytorch else ["", ""]
    expected = f"{run.expected_megabytes:.0f}", f"{run.expected_megabytes / run.megabytes:.2f}"
    rest = f"{run.checkpoint_megabytes:.1f}", f"{run.seconds:.1f}", run.digest[:8]
    row(name, f"{run.megabytes:.0f}", *beside, *expected, *rest)


def _show_memory(name: str, job: Job, cores: int, repeats: int) -> None:
    layouts: dict[str, list[str]] = {name: []}
    if name == "gpt2":
        layouts[f"{name}, held to {_GPT2_CAP}"] = [f"cluster.memory={_GPT2_CAP}"]
    elif name == "frozen":
        layouts |= {f"{name}, {n} workers": [f"cluster.workers={n}"] for n in _FROZEN_WORKERS}
    measure(job, steps=1)  # so that no measured run compiles a kernel or prepares the data
    runs: dict[str, list[Measured]] = {layout: [] for layout in layouts}
    for _ in range(repeats):
        for layout, settings in layouts.items():
            runs[layout].append(measure(job, _STEPS[name], settings))
    pytorch = pytorch_megabytes(job, _STEPS[name], cores) if job.peer_data.exists() else None
    for layout, repeated in runs.items():
        _show(layout, middle(repeated), pytorch)
    if len({run.digest for repeated in runs.values() for run in repeated}) > 1:
        raise BenchmarkError(f"the runs of {name} gave different digests")


def _show_speed(name: str, job: Job, cores: int, rounds: int) -> None:
    trainers = [
        Trainer(LOCAL, singa_command(job.job_file, [], job.window)),
        *torch_variants(job, f"{PYTORCH} threads", f"--threads={cores}"),
        *torch_variants(job, DDP, f"--processes={cores}"),
    ]
    parameters = prepare(load_job(job.job_file)).model.declarations.size("dense", "sparse")
    records = race(trainers, rounds, _TURN_SECONDS)
    for record in records.values():
        record.failure = invalid_reason(record, parameters)
    click.echo(f"\n{trainers_table(name, records)}")


@click.command(context_settings={"show_default": True})
@click.argument("sentences", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--job", "names", type=click.Choice(list(_STEPS)), multiple=True, default=[*_STEPS])
@click.option("--part", "parts", type=click.Choice(["memory", "speed"]), multiple=True)
@click.option("--repeats", type=click.IntRange(1), default=2, help="For memory.")
@click.option("--rounds", type=click.IntRange(1), default=7, help="For speed.")
@click.option("--cores", type=click.IntRange(2), default=2)
def main(
    sentences: Path, names: Sequence[str], parts: Sequence[str], repeats: int, rounds: int,
    cores: int,
) -> None:  # fmt: skip
    """SENTENCES is a CSV file with the columns sentence and label. Other data is generated.

    It needs 8 GB of memory for PyTorch's GPT-2. Leave the machine idle.
    """
    take_cores(cores)
    click.echo(f"{describe_machine()}\n")
    writers: dict[str, Callable[[Path], Job]] = {
        "gpt2": jobs.gpt2,
        "resnet18": jobs.resnet18,
        "mobilenet": jobs.mobilenet_block,
        "sentences": partial(jobs.sentences, table=sentences),
        "frozen": jobs.frozen,
        "text": jobs.text,
    }
    with tempfile.TemporaryDirectory() as scratch:
        written = {name: writers[name](Path(tempfile.mkdtemp(dir=scratch))) for name in names}
        if not parts or "memory" in parts:
            columns = "Peak MB", "PyTorch", "Ratio", "Expected", "Ratio", "Checkpoint MB", "Seconds"
            heads("Job", *columns, "Digest", right=range(1, len(columns) + 1))
            for name, job in written.items():
                _show_memory(name, job, cores, repeats)
        if not parts or "speed" in parts:
            for name in filter(_RACED.__contains__, names):
                _show_speed(name, written[name], cores, rounds)


if __name__ == "__main__":
    main()
