"""Whether a job of another length can go on from a run's checkpoints, and from what state.

It can if a run of that length would have passed through the same state.
"""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from singa_py.errors import JobError
from singa_py.run import checkpoints, files, metrics
from singa_py.run.checkpoints import Checkpoint, Heading

STEPS = "train.steps"
ENDING = "ending"
"""The key of an `Ending` in the progress of a run's last checkpoint."""


class Ending(msgspec.Struct, frozen=True):
    """What a run did at its last step only because it was the last."""

    line: dict[str, Any]
    """The last line of metrics."""
    usual_line: dict[str, Any] | None
    """The line that a longer run writes at this step, if any."""
    usual_progress: dict[str, Any]
    """The entries of a longer run's progress that differ."""
    has_short_round: bool


def ending_of(progress: dict[str, Any]) -> Ending | None:
    return msgspec.convert(progress.get(ENDING), Ending | None)


def going_on(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as a longer run would have written it."""
    if (ending := ending_of(checkpoint.progress)) is None:
        return checkpoint
    progress = {key: value for key, value in checkpoint.progress.items() if key != ENDING}
    return dataclasses.replace(checkpoint, progress=progress | ending.usual_progress)


def metrics_until(path: Path, checkpoint: Checkpoint, goes_on: bool) -> bytes:
    """The lines that a run has written by this checkpoint, if it ends there or if it goes on."""
    if (ending := ending_of(checkpoint.progress)) is None:
        return metrics.until(path, checkpoint.step)
    last = ending.usual_line if goes_on else ending.line
    return metrics.until(path, checkpoint.step - 1) + (metrics.encode(last) if last else b"")


def has_short_round(saved: Heading) -> bool:
    """Whether this is the end of a run in mode "local" whose last round was cut short."""
    if ending := ending_of(saved.progress):
        return ending.has_short_round
    return saved.step == saved.steps and saved.step % round_steps(saved) != 0


def round_steps(saved: Heading) -> int:
    train = saved.job.get("train", {})
    return int(train["groups"] * train["period"]) if train.get("mode") == "local" else 1


class Length(NamedTuple):
    """The length of the job that opens a run's folder, and what depends on it."""

    steps: int
    equal_rates: Callable[[int, int], int]
    """Given another length and a step: how many steps up to that one have this job's rates."""
    check_every: int | None
    """The interval of early stopping."""

    def dead_end(self, saved: Heading) -> str | None:
        """Why this job does not pass through the checkpoint, although it has the same rates."""
        if saved.step != saved.steps or self.steps <= saved.steps:
            return None
        if has_short_round(saved):
            return "its last round was cut short"
        if ENDING not in saved.progress and self.check_every and saved.step % self.check_every:
            return "an earlier release kept no state from before its last check for early stopping"
        return None

    def require_fit(self, run: Path, saved: Heading) -> None:
        """Raises JobError unless the steps up to the checkpoint are this job's too."""
        if saved.steps == self.steps:
            return
        kept = sorted(checkpoints.newest_first(run / files.CHECKPOINTS))
        if saved.step + max(1, len(saved.progress.get("async", ()))) > self.steps:
            raise JobError(
                f"{run} has reached step {saved.step:,}, and {STEPS} was {saved.steps}, now "
                f"{self.steps}. Ask for more steps, or choose another folder with --out. To use or "
                f"branch from an earlier model, name it as {run}@STEP. It has kept the steps "
                f"{checkpoints.listed(kept)}."
            )
        if (equal := self.equal_rates(saved.steps, saved.step)) < saved.step:
            shared = max((step for step in kept if step <= equal), default=None)
            straight = f" From {run}@{shared}, it would equal a straight run." if shared else ""
            why = f"its schedule depends on the length, so step {equal + 1:,} would have had "
            raise self._refusal(run, saved.steps, f"{why}another rate", straight)

    def require_start(self, run: Path, old_steps: int) -> None:
        """Raises JobError unless the run in this folder can go on to this length."""
        why = "it has no checkpoint" if (run / files.RESULT).exists() else None
        for path in checkpoints.newest_first(run / files.CHECKPOINTS).values():
            if (saved := checkpoints.read_heading(path)) is None:
                continue
            self.require_fit(run, saved)
            if (dead_end := self.dead_end(saved)) is None or saved.step < round_steps(saved):
                return
            why = f"{dead_end}, and it has no checkpoint before that"
        if why and not checkpoints.newest_first(run / files.CHECKPOINTS):
            raise JobError(
                f"{run} cannot go on to {self.steps:,} steps ({STEPS} was {old_steps}), as {why}. "
                "Choose another folder with --out. model.init_from can name this run's model."
            )
        if why:
            raise self._refusal(run, old_steps, why)

    def _refusal(self, run: Path, old_steps: int, why: str, more: str = "") -> JobError:
        return JobError(
            f"{run} cannot go on to another length ({STEPS}: was {old_steps}, now {self.steps}), "
            f"as {why}. To go on from its checkpoint all the same, make a branch: add "
            f"--from {shlex.quote(str(run))} and choose another folder with --out.{more}"
        )
