"""A Tree-LSTM's training step in singa-py and in PyTorch: `python -m benchmarks.tree_lstm ROOT`.

Both are written node by node and train on the same trees. They take turns, as in `steps`.
"""

import json
import os
import sys
from pathlib import Path

import click

from benchmarks.steps import KEEP_FREED_MEMORY, Contestant, describe_machine, race, report

JOB = Path(__file__).parent.parent / "configs" / "sst-tree-lstm.toml"
WINDOW = 4  # steps from one line of metrics to the next
STEPS = 10 * WINDOW


def contestants(root: Path, threads: int) -> list[Contestant]:
    ours = [sys.executable, "-m", "singa_py", "train", str(JOB), "--threads", str(threads)]
    settings = {
        "data.root": str(root.resolve()),
        "train.shuffle": False,
        "train.steps": STEPS,
        "train.log_every": WINDOW,
    }
    for key, value in settings.items():
        ours += ["--set", f"{key}={json.dumps(value)}"]
    theirs = [sys.executable, "-m", "benchmarks.torch_tree_lstm", str(JOB), str(root)]
    theirs += ["--steps", str(STEPS), "--log-every", str(WINDOW), "--threads", str(threads)]
    return [
        Contestant(f"singa-py, threads = {threads}", ours),
        Contestant(f"PyTorch, threads = {threads}", theirs, KEEP_FREED_MEMORY),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--cores", type=click.IntRange(1), default=2)
def main(root: Path, rounds: int, cores: int) -> None:
    """Time both trainers on the treebank in ROOT. Leave the machine idle meanwhile."""
    granted = sorted(os.sched_getaffinity(0))[:cores]
    os.sched_setaffinity(0, granted)
    click.echo(describe_machine(granted))
    everyone = [one for threads in sorted({1, len(granted)}) for one in contestants(root, threads)]
    click.echo(report(race(everyone, rounds)))


if __name__ == "__main__":
    main()
