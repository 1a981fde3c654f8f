"""A run's whole state, and its form in a checkpoint, which does not depend on the shards."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from singa_py.errors import JobError
from singa_py.job import TrainingSpec
from singa_py.job.building.branching import PLACE, UPDATER_SINCE
from singa_py.kernels import NUMERICS
from singa_py.kernels.indexing.sparse import Rows
from singa_py.mapped import release
from singa_py.nn.declarations import Kind
from singa_py.optim.schedules import PlateauState
from singa_py.optim.stopping import Standing
from singa_py.run import Checkpoint
from singa_py.run.history.lengthening import ENDING, Ending
from singa_py.run.rows import Chunk
from singa_py.step.gradient import NOTHING, Parameters
from singa_py.step.modes import BEST, MODEL, PAST

States = dict[str, Parameters[Rows]]
"""By the names in `modes.state_names`."""
ANY_HOST = "*"
PIECE_FLOATS = 1 << 21
"""A larger state is loaded and saved in pieces of this size, and so is never held twice."""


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
    usual: dict[str, Any] = field(default_factory=dict)
    """At the last step: what `stored` would give for the entries that ending the run changed."""
    ending: Ending | None = None
    plateau: PlateauState | None = None
    """None before a plateau schedule's first check."""

    @property
    def lr(self) -> float | None:
        return self.plateau.lr if self.plateau else None

    def stored(self) -> dict[str, Any]:
        return {
            "unlogged": None if self.unlogged is None else self.unlogged.tolist(),
            "early_stopping": msgspec.to_builtins(self.standing),
            "async": self.owed,
            "unaudited": self.unaudited,
            **({"plateau": msgspec.to_builtins(self.plateau)} if self.plateau else {}),
            **({ENDING: msgspec.to_builtins(self.ending)} if self.ending else {}),
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "LoopState":
        return cls(
            None if stored["unlogged"] is None else np.array(stored["unlogged"]),
            msgspec.convert(stored["early_stopping"], Standing),
            stored.get("async", []),
            stored.get("unaudited", {ANY_HOST: 0}),  # format 1 knew no audits
            plateau=msgspec.convert(stored.get("plateau"), PlateauState | None),
        )


def progress_of(training: TrainingSpec, step: int, loop: dict[str, Any]) -> dict[str, Any]:
    """`loop`, with what a branch needs to know of the job that it goes on from."""
    return loop | {PLACE: [*training.batches.place(step)], UPDATER_SINCE: training.updater_since}


def past_states(keys: Iterable[str]) -> list[str]:
    """The past versions among a checkpoint's tensors, oldest first."""
    versions = {int(key.split("/")[1]) for key in keys if key.startswith(PAST)}
    return [f"{PAST}{version}" for version in sorted(versions)]


def to_checkpoint(
    training: TrainingSpec, step: int, states: States, loop: dict[str, Any]
) -> Checkpoint:
    declared, tensors, rows = training.declarations, dict[str, np.ndarray](), {}
    for state, (dense, running, tables) in states.items():
        named = declared.views(dense, "dense")
        named |= declared.views(running, "running") if running.size else {}
        for name, (ids, values) in zip(declared.of_kind("sparse"), tables, strict=True):
            if state.startswith(PAST):
                named |= {f"{name}/ids": ids, f"{name}/rows": values}
            else:
                rows[f"{state}/{name}"] = ids, values
        tensors |= {f"{state}/{name}": tensor for name, tensor in named.items()}
    progress = progress_of(training, step, loop)
    return Checkpoint(step, NUMERICS, tensors, progress, rows, frozen=training.frozen.digest)


class Piece(NamedTuple):
    """Some of what the shards must load. The fields are as in `LoadState`."""

    states: States
    is_saved: bool
    start: int


class StartState:
    """The state that a generation starts from: a checkpoint, or the initial values."""

    def __init__(self, training: TrainingSpec, checkpoint: Checkpoint | None) -> None:
        self._training, self._checkpoint = training, checkpoint
        self._tensors = checkpoint.tensors if checkpoint else {}
        self._tables = training.declarations.of_kind("sparse")
        # A tensor may span many pieces, and one that must be drawn whole is drawn once.
        self._initial_values = functools.lru_cache(maxsize=1)(training.initial_values)
        self.step = checkpoint.step if checkpoint else 0
        self.loop = LoopState.restored(checkpoint.progress) if checkpoint else LoopState()
        if checkpoint is None:
            training.require_initial_values()
        elif (ours := training.frozen.digest) and checkpoint.frozen_digest(ours.names) != ours:
            raise JobError(
                f"The checkpoint of step {checkpoint.step} was trained with other frozen tensors "
                "than the job now has. Choose another folder with --out."
            )

    def pieces(self, names: list[str]) -> Iterator[Piece]:
        # A state's name has one or two parts. Mode "local" has some for every group.
        stored = {"/".join(key.split("/")[:parts]) for key in self._tensors for parts in (1, 2)}
        states = {}
        for name in (*names, *past_states(self._tensors)):
            if name == MODEL or name in stored:
                states[name] = self._state(name)
        no_rows, size = self._rows({}, MODEL), self._training.declarations.size("dense")
        step = max(1, PIECE_FLOATS // len(states))
        for start in range(0, max(1, size), step):
            piece = {}
            for name, state in states.items():
                dense = self._flat(name, "dense", start, min(size, start + step))
                piece[name] = Parameters(dense, state.running, no_rows if start else state.tables)
            if BEST in names:
                piece.setdefault(BEST, piece[MODEL]._replace(tables=no_rows))
            yield Piece(piece, False, start)
        self._initial_values.cache_clear()
        for chunk in self._checkpoint.row_chunks() if self._checkpoint else ():
            piece = {name: Parameters(NOTHING, NOTHING, self._rows(chunk, name)) for name in names}
            yield Piece(piece, True, 0)

    def _state(self, state: str) -> Parameters[Rows]:
        """All of a state but its dense elements and the rows in row files."""
        stored, rows = self._tensors, {}
        for name, table in self._tables.items():
            key = f"{state}/{name}"
            if f"{key}/ids" in stored:
                rows[key] = stored[f"{key}/ids"], stored[f"{key}/rows"]
            elif key in stored:  # format 1 holds tables whole
                rows[key] = np.arange(table.shape[0]), stored[key]
        has_running = state in (MODEL, BEST) or state.startswith(PAST)
        size = self._training.declarations.size("running") if has_running else 0
        return Parameters(NOTHING, self._flat(state, "running", 0, size), self._rows(rows, state))

    def _rows(self, chunk: Chunk, state: str) -> list[Rows]:
        tables = []
        for name, table in self._tables.items():
            ids, values = chunk.get(f"{state}/{name}", Rows.none(table.columns))
            tables.append(Rows(ids, values.reshape(-1, table.columns)))
        return tables

    def _flat(self, state: str, kind: Kind, start: int, stop: int) -> np.ndarray:
        """Elements `start` to `stop` of the tensors of one kind, laid end to end."""
        flat = np.empty(stop - start, np.float32)
        for name, span in self._training.declarations.spans(kind).items():
            if (low := max(start, span.start)) >= (high := min(stop, span.stop)):
                continue
            out, first, last = flat[low - start : high - start], low - span.start, high - span.start
            if self._checkpoint is None:
                out[:] = self._initial_values(name)(first, last)
            else:
                stored = self._tensors[f"{state}/{name}"]
                out[:] = stored.reshape(-1)[first:last]
                release(stored)
        return flat
