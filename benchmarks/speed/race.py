"""Trainers take short turns on the same cores, so that a slow period of the machine affects all.

Each is started once and is paused between its turns, so it imports and compiles only once.

A pause would make singa-py's checkpoints fall due early, so it saves none during its turns. It
saves one after them, and each turn is charged that save's share of the default interval.
"""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import click

from benchmarks.harness.command import BenchmarkError
from benchmarks.harness.run_folder import Line
from benchmarks.harness.running import Run
from benchmarks.speed.trainers import Trainer
from singa_py.server.reporting.recorder import save_interval

_WARM_UP_WINDOWS = 2
_LEAST_WINDOWS = 2  # timed in a turn


@dataclass
class Record:
    turns: list[dict[str, float]] = field(default_factory=list)
    """Milliseconds a step, for "wall" and any phases that the trainer logs."""
    losses: tuple[float, float] | None = None
    """The mean of the first window, and of the latest turn."""
    lines: list[Line] = field(default_factory=list)
    """Those of all the windows that were timed."""
    parameters: int | None = None
    """The number of parameters, which only the peers log."""
    failure: str | None = None
    timed_steps: list[tuple[int, int]] = field(default_factory=list)
    """For each turn, the first step that was timed and the first that was not, from 0."""
    save_seconds: float | None = None
    """From the signal to stop until the checkpoint was durable. The peers save nothing."""

    def charge_saves(self, seconds: float) -> None:
        """Add to every turn what saves of this length cost at their default interval."""
        self.save_seconds = seconds
        for turn in self.turns:
            turn["checkpoints"] = turn["wall"] * seconds / (save_interval(seconds) - seconds)
            turn["wall"] += turn["checkpoints"]


def step_ms(lines: Sequence[Line]) -> dict[str, float]:
    """The mean over the windows that follow the first line."""
    steps = lines[-1]["step"] - lines[0]["step"]
    return {
        phase: 1000 * sum(line["seconds"][phase] for line in lines[1:]) / steps
        for phase in lines[-1]["seconds"]
    }


def _take_turn(run: Run, record: Record, seconds: float, setups: int) -> None:
    before = run.folder.line_count
    run.send(signal.SIGCONT)
    time.sleep(seconds)
    run.until_lines(before + 1 + max(_LEAST_WINDOWS, setups))
    run.send(signal.SIGSTOP)
    lines = run.folder.metrics
    turn = lines[before:]  # its first window holds the pause, and warms the caches again
    record.turns.append(step_ms(turn))
    record.lines += turn[1:]
    record.timed_steps.append((turn[0]["step"], turn[-1]["step"]))
    record.losses = lines[0]["loss"], sum(line["loss"] for line in turn) / len(turn)
    record.parameters = lines[0].get("parameters")


def _time_a_save(run: Run, record: Record) -> None:
    """The writing counts in full, as if training made no progress meanwhile."""
    if (earlier := run.folder.checkpoints) is None:
        return
    run.send(signal.SIGTERM)
    began = time.monotonic()
    run.send(signal.SIGCONT)
    saved = run.until("its checkpoint", lambda: run.folder.checkpoints != earlier)
    record.charge_saves(saved - began)
    run.commands[0].stop()  # its exit must not disturb the next trainer's save


@contextlib.contextmanager
def _recording_failure(name: str, record: Record, run: Run) -> Iterator[None]:
    try:
        yield
    except BenchmarkError as error:
        run.send(signal.SIGSTOP)
        record.failure = str(error)
        click.echo(f"{name} drops out: {error}", err=True)


def race(trainers: Sequence[Trainer], rounds: int, seconds: float) -> dict[str, Record]:
    records = {trainer.name: Record() for trainer in trainers}
    setups = {trainer.name: trainer.setups for trainer in trainers}
    with contextlib.ExitStack() as stack:
        runs: dict[str, Run] = {}
        for trainer in trainers:
            name, start = trainer.name, time.monotonic()
            runs[name] = run = stack.enter_context(trainer.running())
            with _recording_failure(name, records[name], run):
                run.until_lines(max(_WARM_UP_WINDOWS, trainer.setups))
                run.send(signal.SIGSTOP)
                click.echo(f"  {name} is warm after {time.monotonic() - start:.1f} s", err=True)
        for number in range(1, rounds + 1):
            for name, run in runs.items():
                if not records[name].failure:
                    with _recording_failure(name, records[name], run):
                        _take_turn(run, records[name], seconds, setups[name])
            times = (f"{x.turns[-1]['wall']:.3g}" for x in records.values() if not x.failure)
            click.echo(f"  round {number}, ms a step: {', '.join(times)}", err=True)
        for name, run in runs.items():
            if not records[name].failure:
                with _recording_failure(name, records[name], run):
                    _time_a_save(run, records[name])
    return records
