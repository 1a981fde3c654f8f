"""Pretrained models beside their peers: `python -m benchmarks.pretrained FOLDER`."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import click

from benchmarks.cluster.runs import network, on_one_machine
from benchmarks.harness.command import BenchmarkError, resident_megabytes
from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.harness.markdown import table
from benchmarks.harness.running import Run
from benchmarks.large import memory
from benchmarks.large.jobs import Job
from benchmarks.pretrained import steps
from benchmarks.pretrained.workloads import JOBS, LARGEST, Workload, make_workload, shortened
from benchmarks.speed.trainers import LOCAL, Trainer, singa_command

_BANKING, _E2E = "banking-minilm", "e2e-smollm2"
_USUAL_JOBS = {
    "speed": JOBS,
    "workers": (_BANKING, _E2E),
    "hosts": (_BANKING, _E2E),
    "start": JOBS,
    "predict": (_BANKING,),
    "sample": (_E2E,),
    "memory": JOBS,
}
_MEGABITS = 1000
_STARTS = 3
_MEMORY_STEPS = 4
_PEER_MEMORY_STEPS = 2  # the second is the first that has the updater's state


@dataclass
class _Benchmark:
    """The parts, for one job. Each prints its table."""

    job_file: Path
    scratch: Path
    cores: int
    rounds: int
    turn: float
    compiles: bool

    @cached_property
    def _workload(self) -> Workload:
        return make_workload(self.job_file, self.scratch)

    def chosen(self, parts: Sequence[str], is_whole: bool) -> dict[str, Callable[[], None]]:
        raced = [part for part in parts if part in ("speed", "workers")]
        others: dict[str, Callable[[], None]] = {
            "hosts": self._hosts,
            "start": self._start,
            "predict": self._predict,
            "sample": self._sample,
            "memory": partial(self._memory, is_whole),
        }
        first = {" and ".join(raced): partial(self._one_machine, raced)} if raced else {}
        return {**first, **{part: others[part] for part in parts if part in others}}

    def _one_machine(self, parts: Sequence[str]) -> None:
        """The parts share a race, since DDP may be the best PyTorch."""
        makers = {"speed": steps.on_threads, "workers": steps.on_workers}
        settings = self._workload, self.cores, self.compiles
        self._race("one machine", [x for part in parts for x in makers[part](*settings)])

    def _hosts(self) -> None:
        with network(self.cores, _MEGABITS) as hosts:
            entrants = steps.across_hosts(self._workload, hosts, self.compiles)
            self._race(f"{len(hosts)} hosts at {_MEGABITS:,} Mbit/s", entrants)

    def _race(self, where: str, entrants: Sequence[steps.Entrant]) -> None:
        if not self.rounds:
            for trainer, _ in entrants:
                with trainer.running() as run:
                    run.until_lines(trainer.setups)
                click.echo(f"  {trainer.name} is ready for {self.job_file.stem}", err=True)
            return
        times = steps.measure(self._workload, entrants, self.rounds, self.turn)
        rows = [[k, f"{median(x):.0f} ({min(x):.0f}-{max(x):.0f})"] for k, x in times.items()]
        rows += [[f"**{name}**", f"**{x:.2f}**"] for name, x in steps.ratios(times).items()]
        heads = f"{self.job_file.stem}, {where}", "ms a step: median (least-most)"
        click.echo(f"\n{table(heads, rows, right=[1])}")

    def _start(self) -> None:
        trainer = Trainer(LOCAL, singa_command(self.job_file, [], self._workload.window))
        seconds = []
        for _ in range(_STARTS):
            with trainer.running() as run:
                ended = run.until_lines(1) - run.began
                run.until_lines(2)
                run.commands[0].process.kill()  # a graceful stop would save
                # The first step's own time includes its planning, so the second stands for it.
                step = run.folder.metrics[1]["seconds"]["wall"]
            step *= self._workload.share_of_mean(0, 1) / self._workload.share_of_mean(1, 2)
            seconds.append((ended, ended - step))
        heads = "Seconds from the command", "To the end of the first step", "Less that step"
        row = self.job_file.stem, *(f"{median(x):.2f}" for x in zip(*seconds, strict=True))
        click.echo(f"\n{table(heads, [row], right=(1, 2))}")

    def _short_run(self) -> Run:
        return on_one_machine([str(self.job_file), *shortened(self.job_file, 1, self.scratch)])

    def _predict(self) -> None:
        from benchmarks.pretrained.prediction import race_predictions, spread_texts

        with self._short_run() as run:
            run.finish()
            texts, rounds = spread_texts(self.job_file), max(1, self.rounds)
            click.echo()
            race_predictions(run.folder.path, texts, self.scratch, self.cores, rounds)

    def _sample(self) -> None:
        from benchmarks.pretrained.generation import race_generation

        with self._short_run() as run:
            run.finish()
            click.echo()
            race_generation(run.folder.path, self.scratch, self.cores, max(1, self.rounds))

    def _memory(self, is_whole: bool) -> None:
        workload = self._workload
        job = Job(workload.job_file, workload.peer_data)
        ours = memory.measure(job, workload.steps if is_whole else _MEMORY_STEPS)
        flags = [f"--threads={self.cores}"]
        peer, _ = steps.peer(steps.THREADS, workload, [steps.Setup(LARGEST)], flags)
        # With glibc's default settings, the peer gives freed memory back.
        with replace(peer, environment={}).running() as run:
            run.until_lines(_PEER_MEMORY_STEPS)
            theirs = resident_megabytes(run.commands[0].process.pid)
        sizes = (f"{size:.0f}" for size in (ours.megabytes, ours.expected_megabytes, theirs))
        heads = "Peak MB", "singa-py", "Expected", "transformers", "Over transformers'"
        row = self.job_file.stem, *sizes, f"{ours.megabytes / theirs:.2f}"
        click.echo(f"\n{table(heads, [row], right=range(1, 5))}")


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", multiple=True, help="A file of FOLDER, less .toml, for every part.")
@click.option(
    "--part", "parts", type=click.Choice([*_USUAL_JOBS]), multiple=True, default=[*_USUAL_JOBS]
)
@click.option("--rounds", type=click.IntRange(0), default=3, help="0 only fills the races' caches.")
@click.option("--turn", type=click.FloatRange(0), default=2.5, help="The least seconds of a turn.")
@click.option("--compiled/--no-compiled", default=True, help="Also race torch.compile.")
@click.option("--whole", is_flag=True, help="Measure our memory over all of a job's steps.")
@click.option("--cores", type=click.IntRange(1), default=2, help="Also the workers and the hosts.")
def main(
    folder: Path, jobs: Sequence[str], parts: Sequence[str], rounds: int, turn: float,
    compiled: bool, whole: bool, cores: int,
) -> None:  # fmt: skip
    """Measure the jobs in FOLDER, which classify or generate, with AdamW.

    It needs 16 GB of memory, and root for the hosts. Leave the machine idle.
    """
    take_cores(cores)
    click.echo(describe_machine())
    failures = []
    for job in jobs or JOBS:
        own = [part for part in _USUAL_JOBS if part in parts and (jobs or job in _USUAL_JOBS[part])]
        with tempfile.TemporaryDirectory() as scratch:
            job_file = folder.resolve() / f"{job}.toml"
            benchmark = _Benchmark(job_file, Path(scratch), cores, rounds, turn, compiled)
            for name, measure in benchmark.chosen(own, whole).items():
                try:
                    measure()
                except click.ClickException as error:  # the other figures are still of use
                    click.echo(f"{job}, {name}: {error.message}", err=True)
                    failures.append(f"{job}, {name}")
    if failures:
        raise BenchmarkError(f"these failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
