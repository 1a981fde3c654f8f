"""Reads a checkpoint that is named as RUN or RUN@STEP, while its run may be training.

It takes no lock and writes nothing, so the run may prune the checkpoint at any moment.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from singa_py.errors import JobError
from singa_py.run import checkpoints, files
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.files import Malformed
from singa_py.run.frozen import read_copy

T = TypeVar("T")

_AT_STEP = re.compile(r"(.+)@([0-9][0-9,_]{0,23})", re.DOTALL)
_MOST_ATTEMPTS = 100
_KEEP_MORE = "To keep more, train with train.keep_every or a higher train.keep_checkpoints."


def split_step(named: str | Path) -> tuple[Path, int | None]:
    """The folder, and the step if one is named. A run's own name may also end in @ and digits."""
    match = _AT_STEP.fullmatch(str(named))
    if match is None or os.path.exists(Path(named, files.JOB)):
        return Path(named), None
    return Path(match[1]), int(re.sub("[,_]", "", match[2]))


def read_kept(run: Path, step: int | None, read: Callable[[Path], T]) -> tuple[T, list[str]]:
    """What `read` makes of the checkpoint of `step`, or else of the newest sound one.

    Also returns a remark for each damaged one that was passed over.
    """
    damaged: dict[Path, str] = {}
    for _ in range(_MOST_ATTEMPTS):
        saved = checkpoints.newest_first(run / files.CHECKPOINTS)
        if step is not None and step not in saved:
            raise JobError(
                f"{run} has no checkpoint of step {step}. "
                f"Name one that it kept: {checkpoints.listed(saved)}. {_KEEP_MORE}"
            )
        untried = [x for at, x in saved.items() if step in (None, at) and x not in damaged]
        if not untried:
            cause = " ".join(damaged.values()) or f"The run in {run} has no checkpoint yet."
            raise JobError(
                f"{cause} Wait for one, or resume the run with the command that began it."
                if step is None
                else f"{cause} Name another step."
            )
        try:
            return read(untried[0]), list(damaged.values())
        except (Malformed, FileNotFoundError) as error:
            if untried[0].exists():  # a run prunes a checkpoint before its row files
                damaged[untried[0]] = f"Checkpoint {untried[0]} is damaged: {error}."
        except OSError as error:
            raise JobError(f"Cannot use {error.filename or run}: {error.strerror}.") from None
    raise JobError(f"{run} deletes its checkpoints faster than they can be read. {_KEEP_MORE}")


def state_of(checkpoint: Checkpoint, state: str) -> dict[str, np.ndarray]:
    """The tensors that a state such as "model" has in the main file, by their own names."""
    prefix = f"{state}/"
    return {
        k.removeprefix(prefix): x for k, x in checkpoint.tensors.items() if k.startswith(prefix)
    }


def frozen_tensors(run: Path, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Those that the checkpoint leaves out, from its run's copy."""
    if checkpoint.frozen is None:
        return {}
    try:
        copy = read_copy(run / files.FROZEN)
        if copy.digest == checkpoint.frozen:
            return copy.tensors
        problem = f"{run / files.FROZEN} is that of another run"
    except (Malformed, OSError) as error:
        problem = str(error)
    raise JobError(
        f"The checkpoint of step {checkpoint.step} needs its run's frozen tensors, and {problem}. "
        "Restore it, or repeat that run's `singa-py train` command."
    )
