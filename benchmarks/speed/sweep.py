"""What a sweep costs beyond its training: `python -m benchmarks.speed.sweep`."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.harness import markdown
from benchmarks.harness.machine import describe_machine, take_cores
from singa_py.launch.cli.commands import EXAMPLE_JOB

_TRIED = {
    "updater.lr": ("1e-3", "3e-3", "1e-2", "3e-2"),
    "model.layers[0].units": ("64", "128", "256"),
}
_COMMAND = (sys.executable, "-m", "singa_py")


def _timed(*arguments: str) -> float:
    began = time.perf_counter()
    done = subprocess.run([*_COMMAND, *arguments], check=False, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return time.perf_counter() - began


def _training_seconds(run: Path) -> float:
    """From the first step to the last evaluation, as the run's own metrics have it."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return float(sum(json.loads(line)["seconds"]["wall"] for line in lines))


def _round(folder: Path, length: str) -> tuple[float, float, float]:
    """Seconds of the sweep, of the same trials' training alone, and of their whole commands."""
    flags = [f"--try={key}={','.join(values)}" for key, values in _TRIED.items()]
    swept = _timed("sweep", str(EXAMPLE_JOB), f"--out={folder / 'sweep'}", length, *flags)
    training = commands = 0.0
    for number, values in enumerate(itertools.product(*_TRIED.values())):
        changes = [f"--set={key}={value}" for key, value in zip(_TRIED, values, strict=True)]
        out = folder / str(number)
        commands += _timed(
            "train", str(EXAMPLE_JOB), f"--out={out}", "--threads=1", length, *changes
        )
        training += _training_seconds(out)
    return swept, training, commands


@click.command()
@click.option("--cores", default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--epochs", multiple=True, type=int, default=[20, 200], show_default=True)
def main(cores: int, rounds: int, epochs: list[int]) -> None:
    """Races twelve trials of the digits job in a sweep against the same trials one by one."""
    take_cores(cores)
    print(describe_machine(), end="\n\n")
    headings = "Epochs", "Sweep, s", "Over training", "Over twelve commands"
    markdown.heads(*headings, right=range(4))
    with tempfile.TemporaryDirectory() as name:
        _timed("train", str(EXAMPLE_JOB), f"--out={name}/warm", "--threads=1")
        for count in epochs:
            length = f"--set=train.epochs={count}"
            found = [_round(Path(name, f"{count}-{i}"), length) for i in range(rounds)]
            figures = [
                (own, own * cores / steps, own * cores / whole) for own, steps, whole in found
            ]
            medians = map(statistics.median, zip(*figures, strict=True))
            markdown.row(count, *(f"{median:.2f}" for median in medians))


if __name__ == "__main__":
    main()
