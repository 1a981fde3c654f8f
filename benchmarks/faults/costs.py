"""What faults and the defences against them cost: `python -m benchmarks.faults.costs`.

Every figure is taken from outside, by the lines of a running job's metrics. Leave the machine idle.
"""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from benchmarks.harness.command import SINGA_PY, TIMEOUT_SECONDS, BenchmarkError, Command, wait_for
from benchmarks.harness.machine import describe_machine
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.running import Run
from benchmarks.harness.synthetic_jobs import (
    dense_job,
    reference_run,
    require_same_bits,
    sparse_job,
)
from singa_py.server.reporting.recorder import LEAST_SAVE_INTERVAL

BATCH, EXAMPLES = 256, {"dense": 10_240, "sparse": 64_000}
WARM_UP_STEPS = 30
_NO_SAVES = "--set=train.checkpoint_seconds=1000000"
_ONE_THREAD = "--threads=1"


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""
    is_met: bool | None = None


class TimedRun(Run):
    def __init__(self, job: Path, *flags: str) -> None:
        super().__init__(
            lambda out: [[*SINGA_PY, "train", job, "--out", out, *flags]],
            within=job.parent,
            timeout=TIMEOUT_SECONDS,
        )
        (self.command,) = self.commands

    def advance(self, steps: int) -> None:
        goal = self.folder.step + steps
        self.until(f"step {goal}", lambda: self.folder.step >= goal)

    def step_seconds(self, seconds: float) -> float:
        """The mean time of a step, so that every stall counts."""
        first, start = self.folder.step, time.monotonic()
        time.sleep(seconds)
        self.until("a step", lambda: self.folder.step > first)
        return (time.monotonic() - start) / (self.folder.step - first)

    @contextmanager
    def joiner(self, program: tuple[str, ...] = SINGA_PY) -> Iterator[tuple[Command, int]]:
        """A worker that another command starts, and its process id."""
        before = set(self.folder.pids.values())
        with Command(*program, "worker", "--join", self.folder.path, _ONE_THREAD) as command:
            self.until("a worker to join", lambda: set(self.folder.pids.values()) - before)
            (pid,) = set(self.folder.pids.values()) - before
            yield command, pid

    def stall(self, inject: Callable[[], object]) -> tuple[float, int]:
        """Inject a fault. Returns the longest time without a new step, and the steps lost."""
        lowest = last = start = self.folder.step
        longest, injected_at = 0.0, time.monotonic()
        risen_at = injected_at
        inject()

        def is_past() -> bool:
            nonlocal lowest, last, longest, risen_at
            step, now = self.folder.step, time.monotonic()
            if step > last:
                longest, risen_at = max(longest, now - risen_at), now
            lowest, last = min(lowest, step), step
            return step > start + WARM_UP_STEPS and now > injected_at + 1

        wait_for("training to go on", is_past, pause=0.005)
        return longest, start - lowest


@contextmanager
def running(job: Path, *flags: str) -> Iterator[TimedRun]:
    with TimedRun(job, *flags) as run:
        run.advance(WARM_UP_STEPS)
        yield run
        run.command.process.kill()
        run.command.finish(-signal.SIGKILL, 0)


def stalls(jobs: dict[str, Path], rounds: int) -> Iterator[Row]:
    flags = ["--set=train.checkpoint_seconds=1", "--set=cluster.max_restarts=1000"]
    with running(jobs["dense"], "--servers=2", "--workers=2", _ONE_THREAD, *flags) as run:

        def inject(name: str, number: signal.Signals) -> tuple[float, int]:
            pid = run.folder.pids[name]
            stall = run.stall(lambda: os.kill(pid, number))
            if number == signal.SIGSTOP:
                os.kill(pid, signal.SIGKILL)
            run.until("a replacement", lambda: run.folder.pids.get(name, pid) != pid)
            run.advance(WARM_UP_STEPS)
            return stall

        def lose_a_joiner() -> tuple[float, int]:
            with run.joiner() as (command, _):
                run.advance(WARM_UP_STEPS)
                return run.stall(lambda: os.killpg(command.process.pid, signal.SIGKILL))

        faults: list[tuple[str, int, Callable[[], tuple[float, int]]]] = [
            ("a killed worker", 2, lambda: inject("worker 1", signal.SIGKILL)),
            ("a frozen worker", 2, lambda: inject("worker 1", signal.SIGSTOP)),
            ("a killed server", 10, lambda: inject("server 1", signal.SIGKILL)),
            ("a killed coordinator", 10, lambda: inject("server 0", signal.SIGKILL)),
            ("a killed worker that nobody reports", 2, lose_a_joiner),
        ]
        for what, limit, fault in faults:
            seconds, lost = zip(*(fault() for _ in range(rounds)), strict=True)
            again = f", then up to {max(lost)} steps again" if any(lost) else ""
            measured = f"{median(seconds):.2f} s (worst {max(seconds):.2f}){again}"
            yield Row(f"Stall from {what}", measured, f"under {limit} s", max(seconds) < limit)


@contextmanager
def slowed_tenfold(pid: int) -> Iterator[None]:
    """Lets the process run for 2 ms in every 20."""
    is_over = threading.Event()

    def throttle() -> None:
        while not is_over.is_set():
            start = time.monotonic()
            time.sleep(0.002)
            os.kill(pid, signal.SIGSTOP)
            time.sleep(9 * min(time.monotonic() - start, 0.004))
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def straggler(jobs: dict[str, Path], rounds: int) -> Iterator[Row]:
    """The slowing begins in mid-run, so the time to notice it counts too."""
    ratios = []
    for _ in range(rounds):
        with running(jobs["dense"], "--servers=1", "--workers=1", _ONE_THREAD, _NO_SAVES) as run:
            alone, fast = run.step_seconds(3), run.folder.pids["worker 0"]
            with run.joiner() as (_, slow):
                run.advance(WARM_UP_STEPS)
                with slowed_tenfold(slow):
                    both = run.step_seconds(5)
                    os.kill(fast, signal.SIGSTOP)
                    run.advance(5)
                    ratios.append((both / alone, run.step_seconds(1) / alone, alone))
                    os.kill(fast, signal.SIGCONT)
    both, slow_alone, alone = map(median, zip(*ratios, strict=True))
    measured = (
        f"{both:.2f} times the fast one's {1000 * alone:.1f} ms "
        f"(worst {max(ratios)[0]:.2f}; the slow one alone, {slow_alone:.1f})"
    )
    yield Row("A step with one of two workers slowed tenfold", measured, "at most 1.2", both <= 1.2)


def checkpoints(jobs: dict[str, Path], rounds: int) -> Iterator[Row]:
    """An epoch changes every row that ever changes, so a save after one is as large as any.

    Saving every epoch thus costs the same per save as the default, and stands out from the noise.
    """
    saves = 4
    for name, job in jobs.items():
        every = max(EXAMPLES[name] // BATCH, 60)
        costs = []
        for _ in range(rounds):
            seconds = []
            for flag in (f"--set=train.checkpoint_every={every}", _NO_SAVES):
                with running(job, flag) as run:
                    run.advance((saves + 1) * every - run.folder.step)
                    lines = run.folder.metrics[every - 1 : (saves + 1) * every - 1]
                    seconds.append(sum(line["seconds"]["wall"] for line in lines))
            costs.append((seconds[0] - seconds[1]) / saves)
        share = median(costs) / LEAST_SAVE_INTERVAL
        measured = (
            f"{share:.2%}: {1000 * median(costs):.0f} ms a save (worst {1000 * max(costs):.0f})"
            f", when {seconds[1] / saves:.1f} s apart"
        )
        what = f"A checkpoint every {LEAST_SAVE_INTERVAL:g} s, {name} job"
        yield Row(what, measured, "under 2%", share < 0.02)


def audits(jobs: dict[str, Path], rounds: int) -> Iterator[Row]:
    layout, seconds = ["--servers=1", "--workers=2", _ONE_THREAD], {}
    for share in (0, 0.05, 1):
        with running(jobs["dense"], *layout, _NO_SAVES, f"--set=cluster.audit={share}") as run:
            seconds[share] = median(run.step_seconds(1.5) for _ in range(rounds))
        if share:
            measured = f"{seconds[share] / seconds[0]:.2f} times {1000 * seconds[0]:.1f} ms"
            yield Row(f"A step with `cluster.audit` = {share}", measured)


def faulty_worker(jobs: dict[str, Path], _: int) -> Iterator[Row]:
    flags = ["--set=train.steps=400", "--set=train.checkpoint_every=20"]
    flags += ["--set=train.keep_checkpoints=10"]
    reference = reference_run(jobs["dense"], *flags)
    layout = ["--servers=1", "--workers=2", _ONE_THREAD, "--set=cluster.audit=0.05"]
    with running(jobs["dense"], *layout, *flags) as run:
        with run.joiner((sys.executable, "-m", "benchmarks.faults.faulty_worker")) as (command, _):
            joined = run.folder.step
            run.command.finish(0)
            command.finish(1)
        require_same_bits(run.folder, reference)
        caught = re.search(r"step (\d+): worker 2 .* computes wrongly", run.command.output)
        if caught is None:
            raise BenchmarkError(f"the wrong worker was not named:\n{run.command.output}")
    measured = f"named {int(caught[1]) - joined} steps after it joined; the undisturbed digest"
    what = "A worker that flips one bit of each answer, with `cluster.audit` = 0.05"
    yield Row(what, measured, "caught", True)


PARTS = {part.__name__: part for part in (stalls, straggler, checkpoints, audits, faulty_worker)}


@click.command(context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--only", multiple=True, type=click.Choice(list(PARTS)))
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    help="A folder on the disk that checkpoints should go to.",
)
def main(rounds: int, only: tuple[str, ...], folder: str) -> None:
    click.echo(describe_machine())
    click.echo(f"Medians of {rounds} rounds.\n")
    heads("What", "Measured", "Target", "Met")
    with tempfile.TemporaryDirectory(prefix="fault-costs-", dir=folder) as name:
        scratch, train = Path(name).resolve(), {"batch": BATCH, "steps": 10**8}
        jobs = {
            "dense": dense_job(scratch, [784, 512, 256], EXAMPLES["dense"], **train),
            "sparse": sparse_job(scratch, 500_000, EXAMPLES["sparse"], **train),
        }
        for part in only or PARTS:
            for what, measured, target, is_met in PARTS[part](jobs, rounds):
                verdict = {True: "yes", False: "NO", None: ""}[is_met]
                row(what, measured, target, verdict)


if __name__ == "__main__":
    main()
