"""A run's whole state, and its form in a checkpoint, which knows nothing of shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from singa_py.job import Training
from singa_py.kernels import NUMERICS
from singa_py.kernels.indexing.sparse import Rows
from singa_py.nn.declarations import Kind
from singa_py.optim.stopping import Standing
from singa_py.run import Checkpoint
from singa_py.run.rows import Chunk
from singa_py.step.modes import BEST, MODEL, PAST
from singa_py.step.partition import NOTHING, Slab

Planes = dict[str, Slab]
ANY_HOST = "*"


@dataclass
class LoopState:
    """What else a resumed run needs, to end and log as an undisturbed one would."""

    unlogged: np.ndarray | None = None
    """The tally of the steps since the last line of metrics."""
    standing: Standing = field(default_factory=Standing)
    owed: list[int] = field(default_factory=list)
    """In mode "async": batches that were begun and have not counted."""
    unaudited: dict[str, int] = field(default_factory=dict)
    """For each host, the last version without an unaudited answer of its workers."""

    def progress(self) -> dict[str, Any]:
        return {
            "unlogged": None if self.unlogged is None else self.unlogged.tolist(),
            "early_stopping": msgspec.to_builtins(self.standing),
            "async": self.owed,
            "unaudited": self.unaudited,
        }


def to_checkpoint(
    training: Training, step: int, planes: Planes, frozen: np.ndarray, progress: dict[str, Any]
) -> Checkpoint:
    declared, rows = training.model.declarations, {}
    tensors = {f"{MODEL}/{name}": x for name, x in declared.views(frozen, "frozen").items()}
    for plane, (dense, running, tables) in planes.items():
        named = declared.views(dense, "dense")
        named |= declared.views(running, "running") if running.size else {}
        for name, (ids, values) in zip(declared.of_kind("sparse"), tables, strict=True):
            if plane.startswith(PAST):
                named |= {f"{name}/ids": ids, f"{name}/rows": values}
            else:
                rows[f"{plane}/{name}"] = ids, values
        tensors |= {f"{plane}/{name}": tensor for name, tensor in named.items()}
    return Checkpoint(step, NUMERICS, tensors, progress, rows)


class StartState:
    """The state to go on from: a checkpoint, or the initial values."""

    def __init__(self, training: Training, checkpoint: Checkpoint | None) -> None:
        self._training, self._checkpoint = training, checkpoint
        self._declared = training.model.declarations
        self._tables = self._declared.of_kind("sparse")
        self.step, self.history = 0, LoopState()
        if checkpoint is not None:
            progress, unlogged = checkpoint.progress, checkpoint.progress["unlogged"]
            standing = msgspec.convert(progress["early_stopping"], Standing)
            self.step = checkpoint.step
            self.history = LoopState(
                None if unlogged is None else np.array(unlogged),
                standing,
                progress.get("async", []),
                progress.get("unaudited", {ANY_HOST: 0}),
            )
        self.frozen = self._flat(MODEL, "frozen")

    def loads(self, planes: list[str]) -> Iterator[tuple[Planes, bool]]:
        """For shards that hold `planes`: what to take in turn, and whether row files have it."""
        stored = self._checkpoint.tensors if self._checkpoint else {}
        past = {int(key.split("/")[1]) for key in stored if key.startswith(PAST)}
        first = {}
        for plane in (*planes, *(f"{PAST}{version}" for version in sorted(past))):
            if plane == MODEL or any(key.startswith(f"{plane}/") for key in stored):
                first[plane] = self._slab(plane)
        if BEST in planes:
            first.setdefault(BEST, first[MODEL]._replace(tables=self._rows({}, BEST)))
        yield first, False
        for chunk in self._checkpoint.row_chunks() if self._checkpoint else ():
            slabs = {x: Slab(NOTHING, NOTHING, self._rows(chunk, x)) for x in planes}
            yield slabs, True

    def _slab(self, plane: str) -> Slab:
        stored, rows = self._checkpoint.tensors if self._checkpoint else {}, {}
        for name, table in self._tables.items():
            key = f"{plane}/{name}"
            if f"{key}/ids" in stored:
                rows[key] = stored[f"{key}/ids"], stored[f"{key}/rows"]
            elif key in stored:  # format 1 holds tables whole
                rows[key] = np.arange(table.shape[0]), stored[key]
        has_running = plane in (MODEL, BEST) or plane.startswith(PAST)
        running = self._flat(plane, "running") if has_running else NOTHING
        return Slab(self._flat(plane, "dense"), running, self._rows(rows, plane))

    def _rows(self, given: Chunk, plane: str) -> list[Rows]:
        tables = []
        for name, table in self._tables.items():
            ids, values = given.get(f"{plane}/{name}", Rows.none(table.columns))
            tables.append(Rows(ids, values.reshape(-1, table.columns)))
        return tables

    def _flat(self, plane: str, kind: Kind) -> np.ndarray:
        training, flat = self._training, np.empty(self._declared.size(kind), np.float32)
        for name, view in self._declared.views(flat, kind).items():
            if self._checkpoint is not None:
                view[...] = self._checkpoint.tensors[f"{plane}/{name}"]
            elif name in training.initial:
                view[...] = training.initial[name]
            else:
                view[...] = training.model.initial_value(name)
        return flat
