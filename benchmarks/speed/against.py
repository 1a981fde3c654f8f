"""This checkout against another: `python -m benchmarks.speed.against CHECKOUT FOLDER`.

The two take turns on the same cores, and each round gives one ratio. Both use this Python and its
packages, so only the code of singa-py differs.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from benchmarks.harness.command import BenchmarkError, Command
from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.harness.markdown import heads, row
from benchmarks.speed.overheads import run_to_end, seconds_to_first_step, seconds_to_help
from benchmarks.speed.race import race
from benchmarks.speed.trainers import ENDLESS, Trainer, singa_command
from benchmarks.speed.workloads import GOALS, locate_job

HERE = Path(__file__).resolve().parents[2]
_PARTS = "speed", "start", "memory", "cold"
_SHORT_RUN_WINDOWS = 3
# The folders at the top of a checkout that hold code, with the packages that they become.
_PACKAGES = {"singa_py": "singa_py"} | {x: f"singa_py.{x}" for x in ("launch", "server", "workers")}
_LOCATE = "import importlib, sys; print(importlib.import_module(sys.argv[1]).__file__)"


@dataclass(frozen=True)
class Checkout:
    name: str
    path: Path
    data_cache: Path
    """Each checkout has its own. The kernel cache can be shared, as it is keyed by the source."""

    @property
    def environment(self) -> dict[str, str]:
        return {
            "PYTHONPATH": str(self.path),
            "PYTHONSAFEPATH": "1",  # keeps the working folder off the import path
            "PYTHONDONTWRITEBYTECODE": "",  # or only one checkout might have cached bytecode
            "SINGA_PY_DATA_CACHE": str(self.data_cache),
        }

    def check_imports(self) -> None:
        """Fail unless a command in `environment` imports this checkout, and no installed copy."""
        for folder, package in _PACKAGES.items():
            words = sys.executable, "-c", _LOCATE, package
            with Command(*words, environment=self.environment) as command:
                command.process.wait()
                found = command.output.strip().rpartition("\n")[2]  # a path, or else an error
            if Path(found).resolve().parent != self.path / folder:
                raise BenchmarkError(
                    f"{self.path} is not a whole checkout: importing {package} gives {found}"
                )


class Samples(NamedTuple):
    """One figure of each checkout for each round."""

    ours: list[float]
    theirs: list[float]

    def cells(self) -> list[str]:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        spread = f"{min(ratios):.3f}-{max(ratios):.3f}"
        return [*(f"{median(side):.4g}" for side in self), f"{median(ratios):.3f}", spread]


def alternate(measure: Callable[[Checkout], float], pair: list[Checkout], rounds: int) -> Samples:
    """Measure both checkouts in each round. The one that goes first changes every round."""
    samples = Samples([], [])
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):
            samples[side].append(measure(pair[side]))
    return samples


class JobComparison:
    """One job on both checkouts. A layout is a number of worker processes, and 1 is local mode."""

    def __init__(self, name: str, folder: Path, scratch: Path, pair: list[Checkout]) -> None:
        self._job_file, self._overrides = locate_job(name, folder, scratch)
        self._window, self._pair = GOALS[name].window, pair

    def have_same_digest(self, workers: int) -> bool:
        """Also fills the caches, so that no measured run compiles a kernel or parses a table."""
        return len({run_to_end(self._short_run(side, workers)).digest for side in self._pair}) == 1

    def step_ms(self, workers: int, rounds: int, turn: float) -> Samples:
        trainers = [self._trainer(side, workers, self._window) for side in self._pair]
        records = race(trainers, rounds, turn).values()
        for record in records:
            if record.failure:
                raise BenchmarkError(record.failure)
        return Samples(*([each["wall"] for each in record.turns] for record in records))

    def warm_seconds(self, rounds: int) -> Samples:
        def once(side: Checkout) -> float:
            return seconds_to_first_step(self._trainer(side, workers=1, log_every=1))

        return alternate(once, self._pair, rounds)

    def cold_seconds(self, rounds: int) -> Samples:
        def once(side: Checkout) -> float:
            with tempfile.TemporaryDirectory() as cache:
                return seconds_to_first_step(self._trainer(side, workers=1, log_every=1), cache)

        return alternate(once, self._pair, rounds)

    def megabytes(self, workers: int, rounds: int) -> Samples:
        def once(side: Checkout) -> float:
            return run_to_end(self._short_run(side, workers)).megabytes

        return alternate(once, self._pair, rounds)

    def _short_run(self, side: Checkout, workers: int) -> Trainer:
        return self._trainer(side, workers, self._window, _SHORT_RUN_WINDOWS * self._window)

    def _trainer(
        self, side: Checkout, workers: int, log_every: int, steps: int = ENDLESS
    ) -> Trainer:
        command = singa_command(self._job_file, self._overrides, log_every, steps)
        return Trainer(side.name, [*command, f"--workers={workers}"], side.environment)


@click.command(context_settings={"show_default": True})
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS))
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS[:-1])
@click.option("--rounds", type=click.IntRange(1), default=6, help="For speed and start.")
@click.option("--long-rounds", type=click.IntRange(1), default=2, help="For memory and cold.")
@click.option("--turn", type=click.FloatRange(0), default=0.5, help="The least seconds of a turn.")
@click.option("--cores", type=click.IntRange(2), default=2, help="Also the number of workers.")
def main(
    checkout: Path, folder: Path, jobs: Sequence[str], parts: Sequence[str], rounds: int,
    long_rounds: int, turn: float, cores: int,
) -> None:  # fmt: skip
    """Compare this checkout with CHECKOUT on the jobs in FOLDER. Leave the machine idle.

    FOLDER is as for benchmarks.speed.steps. The part `cold` is start-up with empty caches. Memory
    is the sum of the processes' peaks over a short run, with its test and its save.
    """
    take_cores(cores)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pair = [
            Checkout("this", HERE, scratch / "this"),
            Checkout("other", checkout.resolve(), scratch / "other"),
        ]
        for side in pair:
            side.check_imports()
        click.echo(f"{describe_machine()}\n\nThis is {HERE}, and the other is {pair[1].path}.")
        click.echo("Figures are medians over rounds. A ratio below 1 favours this checkout.\n")
        heads("Job", "Measure", "This", "Other", "Ratio", "Least-most ratio", right=range(2, 6))
        if "start" in parts:
            for side in pair:  # writes the bytecode
                seconds_to_help(side.environment)
            samples = alternate(lambda side: seconds_to_help(side.environment), pair, rounds)
            row("`--help`", "start-up, s", *samples.cells())
        for job in jobs:
            both = JobComparison(job, folder, scratch, pair)
            for workers, layout in (1, "local"), (cores, f"{cores} workers"):
                verdict = "same" if both.have_same_digest(workers) else "**differs**"
                row(job, f"digest, {layout}", "", "", verdict, "")
                if "speed" in parts:
                    row(job, f"step, {layout}, ms", *both.step_ms(workers, rounds, turn).cells())
                if "memory" in parts:
                    row(job, f"memory, {layout}, MB", *both.megabytes(workers, long_rounds).cells())
            if "start" in parts:
                row(job, "start-up, warm, s", *both.warm_seconds(rounds).cells())
            if "cold" in parts:
                row(job, "start-up, cold, s", *both.cold_seconds(long_rounds).cells())


if __name__ == "__main__":
    main()
