"""Fits the checkpoint that `train.branch_from` names to the job that goes on from it."""

import functools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from singa_py.data.batches import Batches, Place, Shifted
from singa_py.data.encoding import Quantity
from singa_py.errors import JobError
from singa_py.halves import widened
from singa_py.job.building.batches import batches_of
from singa_py.job.building.description import Description
from singa_py.job.building.earlier import Match, Matching, earlier_run
from singa_py.job.building.initial import (
    GIVEN_VALUES,
    Tensors,
    drawn_rows,
    has_given_values,
    rearranged,
)
from singa_py.job.building.summary import Summary
from singa_py.job.spec.identity import identity
from singa_py.job.spec.schema import Job
from singa_py.nn.initial import Constant
from singa_py.optim import AnyUpdater
from singa_py.optim.updaters import Adam, Sgd, Updater
from singa_py.run.history.kept import frozen_tensors, split_step, state_of
from singa_py.run.history.parent import FINGERPRINT, read_parent
from singa_py.run.rows import Chunk

PLACE, UPDATER_SINCE = "place", "updater_since"
"""Keys of the progress in a checkpoint. See docs/reference/run-folder.md."""
_MODEL = "model"
_FIXED_KEYS = ("mode", "staleness", "groups")


class Branch:
    """Raises JobError unless the job can go on from the checkpoint."""

    def __init__(self, job: Job, summary: Summary) -> None:
        assert job.train.branch_from is not None
        run, step = split_step(job.train.branch_from)
        self._job, self._summary, self._declared = job, summary, summary.declarations
        self.parent = parent = read_parent(Path(job.origin.parent or run), step)
        self.step, self._theirs = parent.checkpoint.step, parent.job.get("fingerprints", {})
        self.name, self.remarks = f"{run}@{self.step}", list[str]()
        for key in _FIXED_KEYS:
            old, new = parent.job["train"].get(key), getattr(job.train, key)
            if new != (old or "sync" if key == "mode" else old):
                problem = f"{self.name} has {old!r}, and a branch cannot change it."
                raise job.origin.error(f"train.{key}", f"{problem} Or use model.init_from.")
        old_updater = msgspec.convert(parent.job["updater"], AnyUpdater)
        self.keeps_updater = _kind_of(old_updater) == _kind_of(job.updater)
        since: int = parent.checkpoint.progress.get(UPDATER_SINCE, 0)
        self.updater_since = since if self.keeps_updater else self.step
        if not self.keeps_updater and job.updater.rule.states:
            self.remarks.append("The updater is of another kind, so its state starts from zero.")
        self._matching = self._match_names()
        self._given: Tensors = {}
        self._states: dict[str, Tensors] = {}

    def _error(self, problem: str) -> JobError:
        return JobError(f"{self._job.origin.file}: cannot branch from {self.name}: {problem}")

    def _match_names(self) -> Matching | None:
        job, ours = self._job, self._summary.fingerprints
        if any(ours.get(split) != self._theirs.get(split) for split in job.data.shares):
            self.remarks.append("Other examples are held out, which it may have trained on.")
        if (earlier := earlier_run(self.parent.folder)) is None:
            if ours["train"] != self._theirs.get("train"):
                raise self._error("it has no model.json, so the data must be its own.")
            return None
        old, new = earlier.description, msgspec.convert(self._summary.describe(), Description)
        matching = Matching(old, new, self._summary.axes)
        if matching.is_by_position:
            raise self._error(
                "its classes or columns differ from this data's, and the model does not show "
                "which weights are theirs. Give data with the same ones."
            )
        self.remarks += matching.remarks(list(self._declared))
        self.remarks += earlier.scaling_remarks(job, "scaling" in ours)
        if isinstance(old.encoding.target, Quantity) and old.encoding.target != new.encoding.target:
            self.remarks.append("The target is scaled otherwise than it was there.")
        return matching

    def going_on(self, batches: Batches) -> Batches:
        """The job's batches, from the epoch and the share of it that the parent had reached."""
        if (stored := self.parent.checkpoint.progress.get(PLACE)) is not None:
            place = Place(*stored)
        elif self._summary.fingerprints["train"] == self._theirs.get("train"):
            train = replace(self._job.train, batch=self.parent.job["train"]["batch"])
            place = batches_of(replace(self._job, train=train), batches.examples).place(self.step)
        else:  # an earlier release did not record it
            return batches
        shift = batches.step_at(place) - self.step
        return Shifted(batches, self.step, shift) if shift else batches

    def require_room(self, steps: int) -> None:
        if steps < self.step + max(1, len(self.parent.checkpoint.progress.get("async", ()))):
            train = self._job.train
            both = " train.epochs has no effect, because the job has train.steps."
            raise self._job.origin.error(
                "train.steps" if train.steps else "train.epochs",
                f"{self.name} has trained that long already. A branch counts from its parent's "
                "beginning, so ask for more, or branch from an earlier step."
                + (both if train.steps and train.epochs else ""),
            )

    @property
    def needs_given_values(self) -> bool:
        """Whether rows of sparse tables that no step has changed came from files."""
        return bool(self.parent.checkpoint.chain.deltas) and has_given_values(self._theirs)

    def fit(self, given: Tensors, fingerprints: dict[str, str]) -> Tensors:
        """Check every tensor. Returns the initial values of frozen tensors and sparse tables.

        `given` are those of the job's own files, if `needs_given_values` or they are pretrained.
        """
        theirs, ours = (
            {key: x for key, x in known.items() if has_given_values([key])}
            for known in (self._theirs, fingerprints)
        )
        if not self.needs_given_values:
            theirs = {key: x for key, x in theirs.items() if key not in GIVEN_VALUES}
        if theirs != ours:
            raise self._error(
                "its checkpoint leaves out values that came from its pretrained model, module or "
                "model.init_from, and this job has other ones. Start the job from the same."
            )
        self._given, declared = given, self._declared
        held = self._weights.keys() | self._rows_of(_MODEL).keys()
        if odd := sorted(held ^ declared.keys()):
            owner, other = ("it", "this model") if odd[0] in held else ("this model", "it")
            raise self._error(
                f"{owner} has the tensor {odd[0]!r}, and {other} does not. A branch needs the same "
                "tensors. To take only some, use model.init_from."
            )
        for name in declared:
            self._matches(name)
        frozen = declared.of_kind("frozen")
        if self._job.model.pretrained:
            if trained := sorted(frozen.keys() & state_of(self.parent.checkpoint, _MODEL)):
                raise self._error(f"it has trained {trained[0]!r}, which this job freezes.")
            return given
        tables = {name: given[name] for name in declared.of_kind("sparse") if name in given}
        return tables | {name: self.tensor(_MODEL, name, is_weight=True) for name in frozen}

    def has_same_task(self, record: dict[str, Any]) -> bool:
        """Whether the model and the data are the parent's, so that its scores still hold."""
        apart = {f"fingerprints.{key}" for key in (FINGERPRINT, *GIVEN_VALUES)}
        old, new = (
            {
                key: value
                for key, value in identity(job).items()
                if key.startswith(("model.", "data.", "fingerprints.")) and key not in apart
            }
            for job in (self.parent.job, record)
        )
        return old == new

    def has(self, state: str, name: str) -> bool:
        return name in self._tensors_of(state) or name in self._rows_of(state)

    def is_rearranged(self, name: str) -> bool:
        return bool(self._matches(name))

    def rows(self, state: str, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """A table's saved rows, or None unless its other rows start alike in both runs."""
        is_drawn_alike = self._job.seed == self.parent.job.get("seed", 0)
        if self._matches(name) or not (name in self._given or is_drawn_alike):
            return None
        return self._rows_of(state).get(name)

    def tensor(self, state: str, name: str, is_weight: bool) -> np.ndarray:
        """A whole tensor of one of the parent's states, in the order of this data's names."""
        declared, matches = self._declared[name], self._matches(name)
        stored = self._tensors_of(state).get(name)
        if stored is None:
            shape, seed = self._stored_shape(name), self.parent.job.get("seed", 0)
            if not is_weight:
                stored = np.zeros(shape, np.float32)
            elif name in self._given:
                stored = np.array(widened(self._given[name]))
            else:
                drawn = drawn_rows(seed, name, declared._replace(shape=shape), range(shape[0]))
                stored = np.array(drawn, np.float32).reshape(shape)
            ids, values = self._rows_of(state)[name]
            stored[ids] = values.reshape(-1, *shape[1:])
        if matches and not is_weight:
            declared = declared._replace(initial=Constant(0.0))
            # A square would not change its sign with its weight, so such a state starts again.
            stored = stored * all(match.sign > 0 for match in matches)
            matches = [match._replace(sign=1) for match in matches]
        if matches:
            return rearranged(widened(stored), matches, self._job.seed, name, declared)
        return stored

    def _matches(self, name: str) -> list[Match]:
        stored = self._stored_shape(name)
        matches = self._matching.matches(name, stored) if self._matching else []
        shape = list(stored)
        for match in matches:
            shape[match.axis] = len(match.places)
        if tuple(shape) != self._declared[name].shape:
            raise self._error(
                f"its {name!r} has the shape {stored}, but this model's has "
                f"{self._declared[name].shape}. A branch needs the same shapes."
            )
        if any((match.places < 0).all() for match in matches):
            raise self._error(f"its {name!r} is about other classes or columns than this data's.")
        return matches

    def _stored_shape(self, name: str) -> tuple[int, ...]:
        """A checkpoint does not say how many rows a sparse table has after its last changed one."""
        if name in self._weights:
            return self._weights[name].shape
        (ids, values), table = self._rows_of(_MODEL)[name], self._declared[name]
        row = table.shape[1:] if values[0].size == table.columns else values.shape[1:]
        return (max(table.shape[0], int(ids[-1]) + 1), *row)

    @functools.cached_property
    def _weights(self) -> Tensors:
        """All of the parent's model but its sparse tables."""
        checkpoint = self.parent.checkpoint
        if not self._job.model.pretrained:
            frozen = frozen_tensors(self.parent.folder, checkpoint)
        else:
            names = checkpoint.frozen.names if checkpoint.frozen else ()
            frozen = {name: self._original(name) for name in names if name in self._declared}
        return self._renamed(frozen | state_of(checkpoint, _MODEL))

    def _original(self, name: str) -> np.ndarray:
        if name in self._given:
            return self._given[name]
        declared = self._declared[name]
        return drawn_rows(self.parent.job.get("seed", 0), name, declared, range(declared.shape[0]))

    def _tensors_of(self, state: str) -> Tensors:
        if state == _MODEL:
            return self._weights
        if state not in self._states:
            self._states[state] = self._renamed(state_of(self.parent.checkpoint, state))
        return self._states[state]

    @functools.cached_property
    def _rows(self) -> Chunk:
        parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        for key, ids, values in self.parent.checkpoint.chain.merged():
            parts.setdefault(key, []).append((ids, values))
        return {
            key: (np.concatenate([x for x, _ in own]), np.concatenate([x for _, x in own]))
            for key, own in parts.items()
        }

    def _rows_of(self, state: str) -> Chunk:
        prefix = f"{state}/"
        rows = {k.removeprefix(prefix): x for k, x in self._rows.items() if k.startswith(prefix)}
        return self._renamed(rows)

    def _renamed(self, by_name: dict[str, Any]) -> dict[str, Any]:
        return self._matching.renamed(by_name) if self._matching else by_name

    def forget_rows(self) -> None:
        """They can be large, and are read again if they are needed."""
        self.__dict__.pop("_rows", None)


def _kind_of(updater: Updater) -> object:
    """Updaters of one kind give their states the same meaning."""
    if isinstance(updater, Sgd):
        return Sgd, bool(updater.rule.states), updater.rate_in_momentum
    return Adam if isinstance(updater, Adam) else type(updater)
