"""A step's time as a user would find it: the difference between a long and a short command.

Nothing is paused, no setting but the length is changed, and only this process's clock is read.
Unlike a race's turns, it counts all that grows with a run, such as the rows in its last checkpoint.
"""

import time
from dataclasses import dataclass
from statistics import median

from benchmarks.harness.command import SINGA_PY
from benchmarks.speed.trainers import LOCAL, Trainer
from benchmarks.speed.workloads import Workload

_REPEATS = 3
_SHORT_RUNS_IN_LONG = 10


@dataclass
class WholeCommand:
    short_steps: int
    long_steps: int
    peer: str
    ours_ms: list[float]
    peer_ms: list[float]
    """A step's time in each repeat."""
    other_seconds: list[float]
    """What our short command took besides its steps: its start, test, checkpoint and model."""

    @property
    def speed(self) -> float:
        return median(self.peer_ms) / median(self.ours_ms)


def _command_seconds(workload: Workload, steps: int) -> float:
    settings = (f"--set={x}" for x in [*workload.overrides, f"train.steps={steps}"])
    with Trainer(LOCAL, [*SINGA_PY, "train", str(workload.job_file), *settings]).running() as run:
        run.commands[0].process.wait()  # looking at the folder would take a core from it
        seconds = time.monotonic() - run.began
        run.commands[0].finish(0)
        return seconds


def _peer_step_ms(peer: Trainer, first_line: int, seconds: float) -> float:
    """A peer saves nothing and never ends, so it is timed between two of its lines."""
    with peer.running() as run:
        began, first = run.until_lines(first_line), run.folder.step
        time.sleep(seconds)
        ended = run.until_lines(run.folder.line_count + 1)
        return 1000 * (ended - began) / (run.folder.step - first)


def measure_whole_command(
    workload: Workload, peer: Trainer, step_ms: float, seconds: float
) -> WholeCommand:
    """The long command has the steps that fill `seconds`, at `step_ms` each."""
    windows = max(1, round(1000 * seconds / step_ms / _SHORT_RUNS_IN_LONG / workload.window))
    short = windows * workload.window
    long = _SHORT_RUNS_IN_LONG * short
    result = WholeCommand(short, long, peer.name, [], [], [])
    _command_seconds(workload, 1)  # so that no timed command has a kernel to compile
    for _ in range(_REPEATS):
        short_seconds = _command_seconds(workload, short)
        step_seconds = (_command_seconds(workload, long) - short_seconds) / (long - short)
        result.ours_ms.append(1000 * step_seconds)
        result.other_seconds.append(short_seconds - short * step_seconds)
        result.peer_ms.append(_peer_step_ms(peer, windows, seconds))
    return result
