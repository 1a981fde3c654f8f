"""A run's whole state, and its form in a checkpoint, which knows nothing of shards."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from singa_py.job import Training
from singa_py.kernels import NUMERICS
from singa_py.nn.weights import TRAINED, Weights
from singa_py.optim.stopping import Standing
from singa_py.run import Checkpoint


class Snapshot(NamedTuple):
    """The flat buffers after `step` steps."""

    step: int
    trained: np.ndarray
    running: np.ndarray
    states: list[np.ndarray]


@dataclass
class History:
    """What else a resumed run needs, to end and log as an undisturbed one would."""

    unlogged: np.ndarray | None = None
    """The tally of the steps since the last line of metrics."""
    standing: Standing = field(default_factory=Standing)
    best: Snapshot | None = None
    """Under early stopping. It has no updater state."""


def _views(
    training: Training, weights: Weights, last: Snapshot, best: Snapshot | None
) -> dict[str, np.ndarray]:
    views = weights.declarations.views
    groups = {"model": weights.tensors(last.trained, last.running)}
    for name, state in zip(training.job.updater.rule.states, last.states, strict=True):
        groups[f"updater/{name}"] = views(state, *TRAINED)
    if best is not None:
        groups["best"] = views(best.trained, *TRAINED) | views(best.running, "running")
    return {
        f"{group}/{name}": view for group, named in groups.items() for name, view in named.items()
    }


def to_checkpoint(
    training: Training, weights: Weights, last: Snapshot, history: History
) -> Checkpoint:
    progress: dict[str, Any] = {
        "unlogged": None if history.unlogged is None else history.unlogged.tolist(),
        "early_stopping": msgspec.to_builtins(history.standing),
    }
    return Checkpoint(last.step, NUMERICS, _views(training, weights, last, history.best), progress)


def from_checkpoint(
    training: Training, weights: Weights, checkpoint: Checkpoint | None
) -> tuple[Snapshot, History]:
    """Fills `weights`, with the initial values if there is no checkpoint."""
    states = [np.zeros_like(weights.trained) for _ in training.job.updater.rule.states]
    last = Snapshot(checkpoint.step if checkpoint else 0, weights.trained, weights.running, states)
    if checkpoint is None:
        weights.load(training.initial)
        return last, History()
    unlogged = checkpoint.progress["unlogged"]
    standing, best = msgspec.convert(checkpoint.progress["early_stopping"], Standing), None
    if standing.score is not None:
        best = Snapshot(standing.step, np.empty_like(last.trained), np.empty_like(last.running), [])
    for name, view in _views(training, weights, last, best).items():
        view[...] = checkpoint.tensors[name]
    return last, History(None if unlogged is None else np.array(unlogged), standing, best)
