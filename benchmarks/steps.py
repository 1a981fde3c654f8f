"""The time of a training step in singa-py and in PyTorch: `python -m benchmarks.steps JOB...`.

Each contestant is a fresh command that runs alone and logs its time to a metrics.jsonl. They take
turns, round after round, so that a slow spell of the machine falls on all of them.
"""

import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import click

WINDOW = 20  # steps from one line of metrics to the next
WARM_UP_WINDOWS = 2

# Stops glibc from handing PyTorch's activations back to the system, and faulting them in again,
# on every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


@dataclass(frozen=True)
class Contestant:
    name: str
    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    may_fail: bool = False


@dataclass(frozen=True)
class Timing:
    """One command: milliseconds a step for "wall" and each phase, and its seconds beside steps."""

    step_ms: dict[str, float]
    start_up_s: float


def singa_contestants(job: Path, steps: int, cores: int) -> list[Contestant]:
    train = [sys.executable, "-m", "singa_py", "train", str(job)]
    train += ["--set", f"train.steps={steps}", "--set", f"train.log_every={WINDOW}"]
    # The mpich wheel puts mpirun beside Python, which need not be on the path.
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    return [
        Contestant("singa-py local", train),
        Contestant("singa-py ZeroMQ", [*train, "--workers", str(cores)]),
        Contestant("singa-py MPI", ["mpirun", "-n", str(cores), *train], path),
    ]


def torch_contestants(job: Path, steps: int, cores: int) -> list[Contestant]:
    train = [sys.executable, "-m", "benchmarks.torch_peer", str(job)]
    train += ["--steps", str(steps), "--log-every", str(WINDOW)]
    layers = tomllib.loads(job.read_text())["model"]["layers"]
    convolves = any(layer["type"] == "conv2d" for layer in layers)
    layouts = [[], ["channels-last"]] if convolves else [[]]
    return [
        Contestant(
            " ".join(["PyTorch", kind, *layout, *compiler]),
            [*train, flag, str(cores), *(f"--{word}" for word in layout + compiler)],
            KEEP_FREED_MEMORY,
            may_fail=bool(compiler),  # torch.compile needs a C++ compiler
        )
        for kind, flag in [("threads", "--threads"), ("DDP", "--processes")]
        for layout in layouts
        for compiler in ([], ["compiled"])
    ]


def summarise(lines: Sequence[dict[str, Any]], command_seconds: float) -> Timing:
    """Take the median over the windows that follow the warm-up."""
    windows = list(itertools.pairwise(lines[WARM_UP_WINDOWS - 1 :]))
    step_ms = {
        phase: median(
            1000 * line["seconds"][phase] / (line["step"] - before["step"])
            for before, line in windows
        )
        for phase in lines[-1]["seconds"]
    }
    timed = sum(line["seconds"]["wall"] for _, line in windows)
    warm_up_at_full_speed = lines[WARM_UP_WINDOWS - 1]["step"] * step_ms["wall"] / 1000
    return Timing(step_ms, command_seconds - timed - warm_up_at_full_speed)


def measure(contestant: Contestant) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        command = [*contestant.command, "--out", out]
        start = time.perf_counter()
        process = subprocess.run(
            command,
            env={**os.environ, **contestant.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if process.returncode:
            raise click.ClickException(f"{shlex.join(command)} failed:\n{process.stderr}")
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return summarise([json.loads(line) for line in lines], seconds)


def race(contestants: Sequence[Contestant], rounds: int) -> dict[str, list[Timing]]:
    timings = defaultdict(list)
    running = list(contestants)
    for number in range(1, rounds + 1):
        for contestant in list(running):
            try:
                timing = measure(contestant)
            except click.ClickException as failure:
                if not contestant.may_fail:
                    raise
                click.echo(f"{contestant.name} drops out: {failure.message}")
                running.remove(contestant)
                continue
            timings[contestant.name].append(timing)
            step_ms = timing.step_ms["wall"]
            click.echo(f"round {number}: {contestant.name}: {step_ms:.2f} ms", err=True)
    return timings


def report(timings: Mapping[str, Sequence[Timing]]) -> str:
    """A Markdown table of medians over the rounds, then where singa-py's time went."""
    walls = {name: [run.step_ms["wall"] for run in runs] for name, runs in timings.items()}

    def speed(name: str, rivals: str) -> str:
        times = [median(wall) for rival, wall in walls.items() if rival.startswith(rivals)]
        return f"{min(times) / median(walls[name]):.2f}x" if times else "-"

    rows = [
        "| | ms a step | speed / best PyTorch | speed / best DDP | start-up, s |",
        "|---|---|---|---|---|",
    ]
    splits = []
    for name, runs in timings.items():
        rows.append(
            f"| {name} | {_spread(walls[name])} | {speed(name, 'PyTorch')} "
            f"| {speed(name, 'PyTorch DDP')} | {_spread([run.start_up_s for run in runs])} |"
        )
        if phases := [phase for phase in runs[0].step_ms if phase != "wall"]:
            parts = (f"{p} {median(run.step_ms[p] for run in runs):.2f}" for p in phases)
            splits.append(f"- {name}, ms a step: {', '.join(parts)}")
    return "\n".join([*rows, "", *splits]).rstrip()


def _spread(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def describe_machine(cores: Sequence[int]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", "torch"))
    return (
        f"{model[1] if model else platform.machine()}, cores {', '.join(map(str, cores))}; "
        f"Python {platform.python_version()}, {packages}"
    )


@click.command(context_settings={"show_default": True})
@click.argument(
    "jobs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option(
    "--steps",
    type=click.IntRange((WARM_UP_WINDOWS + 1) * WINDOW),
    default=200,
    help="Steps in each command, warm-up included.",
)
@click.option("--cores", type=click.IntRange(2), default=2, help="Also the number of workers.")
@click.option("--only", multiple=True, help="Run just the contestants with this in their name.")
def main(jobs: Sequence[Path], rounds: int, steps: int, cores: int, only: Sequence[str]) -> None:
    """Time the training steps of JOBS in singa-py and PyTorch. Leave the machine idle meanwhile."""
    granted = sorted(os.sched_getaffinity(0))[:cores]
    if len(granted) < cores:
        raise click.UsageError(f"--cores is {cores}, but only {len(granted)} are granted.")
    os.sched_setaffinity(0, granted)
    click.echo(describe_machine(granted))
    click.echo(
        f"Median (least-most) of {rounds} rounds of {steps} steps; the first "
        f"{WARM_UP_WINDOWS * WINDOW} are warm-up.\nStart-up is the whole command less its steps: "
        "imports, data, compiling and, for singa-py alone, the final test and save."
    )
    for job in jobs:
        everyone = singa_contestants(job, steps, cores) + torch_contestants(job, steps, cores)
        chosen = [one for one in everyone if not only or any(text in one.name for text in only)]
        click.echo(f"\n{job.name}\n")
        click.echo(report(race(chosen, rounds)))


if __name__ == "__main__":
    main()
