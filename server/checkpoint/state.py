"""A run's whole state, and its form in a checkpoint, which does not depend on the shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from singa_py.job import TrainingSpec
from singa_py.kernels import NUMERICS
from singa_py.kernels.indexing.sparse import Rows
from singa_py.nn.declarations import Declarations, Kind
from singa_py.optim.stopping import Standing
from singa_py.run import Checkpoint
from singa_py.run.rows import Chunk
from singa_py.step.gradient import NOTHING, Parameters
from singa_py.step.modes import BEST, MODEL, PAST

States = dict[str, Parameters[Rows]]
"""By the names in `modes.state_names`."""
ANY_HOST = "*"


@dataclass
class LoopState:
    """What a resumed run needs besides tensors, to end and log as an undisturbed one would."""

    unlogged: np.ndarray | None = None
    """The metric sums of the steps since the last line of metrics."""
    standing: Standing = field(default_factory=Standing)
    owed: list[int] = field(default_factory=list)
    """In mode "async": the batches that were begun and have not counted."""
    unaudited: dict[str, int] = field(default_factory=dict)
    """For each host, the last version that holds no unaudited answer of its workers."""

    def stored(self) -> dict[str, Any]:
        return {
            "unlogged": None if self.unlogged is None else self.unlogged.tolist(),
            "early_stopping": msgspec.to_builtins(self.standing),
            "async": self.owed,
            "unaudited": self.unaudited,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "LoopState":
        return cls(
            None if stored["unlogged"] is None else np.array(stored["unlogged"]),
            msgspec.convert(stored["early_stopping"], Standing),
            stored.get("async", []),
            stored.get("unaudited", {ANY_HOST: 0}),  # format 1 knew no audits
        )


def to_checkpoint(
    declared: Declarations, step: int, states: States, frozen: np.ndarray, loop: dict[str, Any]
) -> Checkpoint:
    tensors = {f"{MODEL}/{name}": x for name, x in declared.views(frozen, "frozen").items()}
    rows = {}
    for state, (dense, running, tables) in states.items():
        named = declared.views(dense, "dense")
        named |= declared.views(running, "running") if running.size else {}
        for name, (ids, values) in zip(declared.of_kind("sparse"), tables, strict=True):
            if state.startswith(PAST):
                named |= {f"{name}/ids": ids, f"{name}/rows": values}
            else:
                rows[f"{state}/{name}"] = ids, values
        tensors |= {f"{state}/{name}": tensor for name, tensor in named.items()}
    return Checkpoint(step, NUMERICS, tensors, loop, rows)


class StartState:
    """The state that a generation starts from: a checkpoint, or the initial values."""

    def __init__(self, training: TrainingSpec, checkpoint: Checkpoint | None) -> None:
        self._training, self._checkpoint = training, checkpoint
        self._tensors = checkpoint.tensors if checkpoint else {}
        self._tables = training.declarations.of_kind("sparse")
        self.step = checkpoint.step if checkpoint else 0
        self.loop = LoopState.restored(checkpoint.progress) if checkpoint else LoopState()
        self.frozen = self._flat(MODEL, "frozen")

    def pieces(self, names: list[str]) -> Iterator[tuple[States, bool]]:
        """What shards must load, a piece at a time, and whether each piece comes from row files."""
        past = {int(key.split("/")[1]) for key in self._tensors if key.startswith(PAST)}
        first = {}
        for name in (*names, *(f"{PAST}{version}" for version in sorted(past))):
            if name == MODEL or any(key.startswith(f"{name}/") for key in self._tensors):
                first[name] = self._state(name)
        if BEST in names:
            first.setdefault(BEST, first[MODEL]._replace(tables=self._rows({}, BEST)))
        yield first, False
        for chunk in self._checkpoint.row_chunks() if self._checkpoint else ():
            yield {x: Parameters(NOTHING, NOTHING, self._rows(chunk, x)) for x in names}, True

    def _state(self, state: str) -> Parameters[Rows]:
        stored, rows = self._tensors, {}
        for name, table in self._tables.items():
            key = f"{state}/{name}"
            if f"{key}/ids" in stored:
                rows[key] = stored[f"{key}/ids"], stored[f"{key}/rows"]
            elif key in stored:  # format 1 holds tables whole
                rows[key] = np.arange(table.shape[0]), stored[key]
        has_running = state in (MODEL, BEST) or state.startswith(PAST)
        running = self._flat(state, "running") if has_running else NOTHING
        return Parameters(self._flat(state, "dense"), running, self._rows(rows, state))

    def _rows(self, chunk: Chunk, state: str) -> list[Rows]:
        tables = []
        for name, table in self._tables.items():
            ids, values = chunk.get(f"{state}/{name}", Rows.none(table.columns))
            tables.append(Rows(ids, values.reshape(-1, table.columns)))
        return tables

    def _flat(self, state: str, kind: Kind) -> np.ndarray:
        declared = self._training.declarations
        flat = np.empty(declared.size(kind), np.float32)
        for name, view in declared.views(flat, kind).items():
            if self._checkpoint is None:
                view[...] = self._training.initial_value(name)
            else:
                view[...] = self._tensors[f"{state}/{name}"]
        return flat
