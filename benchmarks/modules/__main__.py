"""Imported modules beside layer lists and PyTorch: `python -m benchmarks.modules FOLDER`."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.harness.markdown import table
from benchmarks.modules.jobs import MODELS, WRITERS
from benchmarks.speed.race import Record, race
from benchmarks.speed.results import Speeds
from benchmarks.speed.steps import invalid_reason
from benchmarks.speed.tables import figure, trainers_table
from benchmarks.speed.trainers import (
    DDP,
    LOCAL,
    PYTORCH,
    Trainer,
    singa_command,
    torch_trainer,
)
from benchmarks.speed.workloads import GOALS
from singa_py.job import load_job

_AS_MODULES = {
    "adult": "adult",
    "fashion-mlp": "FashionMlp",
    "fashion-cnn": "FashionCnn",
    "shakespeare-lstm": "CharacterLstm",
}
_JOBS = [*_AS_MODULES, *WRITERS]
_LAYERS = "singa-py, as layers"
_OVER_LAYERS, _OVER_PYTORCH = 0.95, 1.2
_TURN_SECONDS = 0.4


def _beside_layers(name: str, folder: Path) -> list[Trainer]:
    job_file, window = folder / f"{name}.toml", GOALS[name].window
    module = json.dumps(f"{MODELS}:{_AS_MODULES[name]}")
    overrides = [
        f'model={{ torch = {module}, loss = "cross_entropy" }}',
        f"data.normalize={load_job(job_file).data.normalize}",  # a module's default is "none"
    ]
    return [
        Trainer(LOCAL, singa_command(job_file, overrides, window)),
        Trainer(_LAYERS, singa_command(job_file, [], window)),
    ]


def _beside_pytorch(name: str, scratch: Path, cores: int, every_setup: bool) -> list[Trainer]:
    job = WRITERS[name](scratch)
    layouts = [[], ["channels-last"]] if name in ("mobilenet", "unet") else [[]]
    threads, ddp = (f"{PYTORCH} threads", f"--threads={cores}"), (DDP, f"--processes={cores}")
    setups = [(*threads, layout) for layout in layouts]
    setups += [(*threads, [*layouts[-1], "compiled"]), (*ddp, layouts[-1])]
    if every_setup:
        setups = [
            (*how, [*layout, *compiled])
            for how in (threads, ddp)
            for compiled in ([], ["compiled"])
            for layout in layouts
        ]
    ours = Trainer(LOCAL, singa_command(job.job_file, [], job.window))
    peers = [torch_trainer(job, *setup) for setup in setups]
    # These models have many kernels to compile, and the other trainers are paused meanwhile.
    compilers = {"TORCHINDUCTOR_COMPILE_THREADS": str(cores)}
    return [ours, *(replace(peer, environment={**peer.environment, **compilers}) for peer in peers)]


def _row(name: str, records: dict[str, Record]) -> list[str]:
    speeds = Speeds(records, multiply_adds=0, peak=0)
    peer, target = (_LAYERS, _OVER_LAYERS) if name in _AS_MODULES else (PYTORCH, _OVER_PYTORCH)
    times = [figure(speeds.best_ms(kind)) for kind in (LOCAL, peer)]
    against = "its layer list" if name in _AS_MODULES else "the best PyTorch"
    return [name, against, *times, figure(speeds.speed(LOCAL, peer), target)]


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "names", type=click.Choice(_JOBS), multiple=True, default=_JOBS)
@click.option("--rounds", type=click.IntRange(1), default=5, help="Thrice as many for layer lists.")
@click.option("--every-setup", is_flag=True, help="Also compile under DDP, and in both layouts.")
@click.option("--cores", type=click.IntRange(2), default=2)
def main(folder: Path, names: Sequence[str], rounds: int, every_setup: bool, cores: int) -> None:
    """FOLDER holds the layer lists' job files, named as under --job. Leave the machine idle."""
    take_cores(cores)
    click.echo(describe_machine())
    rows, failures = [], []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            if name in _AS_MODULES:
                records = race(_beside_layers(name, folder), 3 * rounds, _TURN_SECONDS / 2)
            else:
                trainers = _beside_pytorch(name, Path(scratch), cores, every_setup)
                records = race(trainers, rounds, _TURN_SECONDS)
        for trainer, record in records.items():
            record.failure = invalid_reason(record, parameters=None)
            failures += [f"{name}, {trainer}: {record.failure}"] if record.failure else []
        click.echo(f"\n{trainers_table(name, records)}")
        rows.append(_row(name, records))
    heads = ["Module", "Against", "ms a step", "Theirs", "Our speed over theirs (target)"]
    click.echo(f"\n{table(heads, rows)}")
    if failures:
        raise click.ClickException("\n".join(["these are missing from the figures:", *failures]))


if __name__ == "__main__":
    main()
