"""A Tree-LSTM step in singa-py and PyTorch: `python -m benchmarks.speed.tree_lstm ROOT`.

Both are written node by node and train on the same treebank. They take turns, as in `steps`.
"""

import json
import sys
from pathlib import Path

import click

from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.speed.race import race
from benchmarks.speed.tables import trainers_table
from benchmarks.speed.trainers import KEEP_FREED_MEMORY, Trainer, singa_command

JOB = Path(__file__).parents[2] / "configs" / "sst-tree-lstm.toml"
WINDOW = 1  # steps from one line of metrics to the next
TURN_SECONDS = 10


def trainers(root: Path, threads: int) -> list[Trainer]:
    ours = singa_command(JOB, [f"data.root={json.dumps(str(root.resolve()))}"], WINDOW)
    theirs = [sys.executable, "-m", "benchmarks.peers.torch_tree_lstm", str(JOB), str(root)]
    theirs.append(f"--log-every={WINDOW}")
    flag = f"--threads={threads}"
    return [
        Trainer(f"singa-py, threads = {threads}", [*ours, flag]),
        Trainer(f"PyTorch, threads = {threads}", [*theirs, flag], KEEP_FREED_MEMORY),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--cores", type=click.IntRange(1), default=2)
def main(root: Path, rounds: int, cores: int) -> None:
    """Time both trainers on the treebank in ROOT. Leave the machine idle meanwhile."""
    take_cores(cores)
    click.echo(describe_machine())
    both = [one for threads in sorted({1, cores}) for one in trainers(root, threads)]
    click.echo(trainers_table(JOB.stem, race(both, rounds, TURN_SECONDS)))


if __name__ == "__main__":
    main()
