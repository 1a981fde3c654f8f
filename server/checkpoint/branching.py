"""A branch's first checkpoint: its parent's state, in the states and tensors of its own job."""

from typing import Any

import msgspec
import numpy as np

from singa_py.halves import widened
from singa_py.job import TrainingSpec
from singa_py.job.building.branching import Branch
from singa_py.nn.declarations import TRAINED
from singa_py.optim.schedules import Plateau, PlateauState
from singa_py.optim.stopping import EarlyStopping, Standing
from singa_py.run import Checkpoint
from singa_py.run.history.kept import state_of
from singa_py.run.rows import Chunk
from singa_py.server.checkpoint.state import LoopState, past_states, progress_of
from singa_py.step.modes import AVERAGE, BEST, MODEL, PAST, state_names, updater_states


def first_checkpoint(training: TrainingSpec, branch: Branch) -> Checkpoint:
    parent, declared = branch.parent.checkpoint, training.declarations
    progress = _progress(training, branch)
    has_best = progress["early_stopping"]["score"] is not None
    tensors: dict[str, np.ndarray] = {}
    rows: Chunk = {}
    for state in (*state_names(training.job), *past_states(parent.tensors)):
        is_past = state.startswith(PAST)
        has_running = is_past or state in (MODEL, BEST)
        is_weight = has_running or state == AVERAGE
        is_merge = training.job.train.mode == "local" and state in updater_states(training.job)
        if (state == BEST and not has_best) or not (is_weight or is_merge or branch.keeps_updater):
            continue  # a shard begins these by itself
        for name, tensor in declared.of_kind(*TRAINED, "running").items():
            key, is_sparse = f"{state}/{name}", tensor.kind == "sparse"
            source = state if branch.has(state, name) else MODEL if is_weight else None
            if tensor.kind == "running" and not has_running:
                continue
            if is_sparse and state == AVERAGE:  # only train.ema averages tables
                if not training.job.train.ema:
                    continue
                source = source if "ema" in branch.parent.job["train"] else MODEL
            if is_sparse and is_past:
                undone = {} if branch.is_rearranged(name) else state_of(parent, key)
                tensors |= {f"{key}/{part}": values for part, values in undone.items()}
            elif source is None:
                tensors |= {} if is_sparse else {key: np.zeros(tensor.shape, np.float32)}
            elif is_sparse and (saved := branch.rows(source, name)) is not None:
                rows[key] = saved
            else:
                tensors[key] = widened(branch.tensor(source, name, is_weight))
    branch.forget_rows()
    progress = progress_of(training, parent.step, progress)
    return Checkpoint(
        parent.step, parent.numerics, tensors, progress, rows, frozen=training.frozen.digest
    )


def _progress(training: TrainingSpec, branch: Branch) -> dict[str, Any]:
    """The parent's scores count only if the branch measures the same thing."""
    stored = branch.parent.checkpoint.progress
    loop, rule = LoopState.restored(stored), training.job.train.early_stopping
    theirs = msgspec.convert(branch.parent.job["train"].get("early_stopping"), EarlyStopping | None)
    if not branch.has_same_task(training.record):
        loop.unlogged, loop.standing = None, Standing()
    elif not (rule and theirs and (rule.metric, rule.goal) == (theirs.metric, theirs.goal)):
        loop.standing = Standing()
    elif loop.standing.failures >= rule.patience:  # or the branch would end before its first step
        loop.standing = msgspec.structs.replace(loop.standing, failures=0)
    loop.plateau = _plateau(training, branch, loop.plateau)
    return loop.stored()


def _plateau(
    training: TrainingSpec, branch: Branch, state: PlateauState | None
) -> PlateauState | None:
    """A branch with another `lr`, or another kind of schedule, begins at its own rate."""
    ours, theirs = training.job.updater, branch.parent.job["updater"]
    if state is None or not isinstance(ours.schedule, Plateau) or ours.lr != theirs["lr"]:
        return None
    old, new = msgspec.convert(theirs["schedule"], Plateau), ours.schedule
    if branch.has_same_task(training.record) and (old.metric, old.goal) == (new.metric, new.goal):
        return state
    return PlateauState(state.lr)
