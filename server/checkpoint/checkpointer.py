"""Sends the shards their starting state, and collects checkpoints and the model from them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from singa_py.errors import RunError
from singa_py.job import TrainingSpec
from singa_py.kernels.indexing.sparse import Rows
from singa_py.nn.declarations import TRAINED
from singa_py.run import RunFolder
from singa_py.server.checkpoint.state import PIECE_FLOATS, StartState, States, to_checkpoint
from singa_py.server.links import CoordinatorLink
from singa_py.step.gradient import Parameters, join, pack
from singa_py.step.modes import MODEL, PAST, state_names
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import (
    CopyBest,
    FetchState,
    LoadState,
    SaveState,
    ShardState,
    SwapAverage,
    ToShard,
)
from singa_py.step.update import CURE
from singa_py.step.waiting import Waiting

_Ids = Sequence[np.ndarray | range]
"""Ascending ids of rows, for each sparse table."""


class Checkpointer:
    """Shards answer requests in order, so each request queues what to do with its answers."""

    def __init__(
        self,
        training: TrainingSpec,
        specs: list[ShardSpec],
        links: list[CoordinatorLink],
        folder: RunFolder,
    ) -> None:
        self._training, self._specs, self._links = training, specs, links
        self._folder, self._declared = folder, training.declarations
        self._answers = [deque[States]() for _ in specs]
        self._unanswered = len(specs)
        """How many shards have not answered the oldest request."""
        self._callbacks: deque[Callable[[States], None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._callbacks)

    def wait(self) -> Waiting[None]:
        while self.is_busy:
            yield "the shards to load or save their state"

    def take(self, shard: int, answer: ShardState, arrays: tuple[np.ndarray, ...]) -> None:
        states = self._specs[shard].unpack(arrays)
        if not self._answers[shard]:
            self._unanswered -= 1
        self._answers[shard].append(dict(zip(answer.names, states, strict=True)))
        if not self._unanswered:
            shards = [answers.popleft() for answers in self._answers]
            self._unanswered = sum(not answers for answers in self._answers)
            self._callbacks.popleft()({name: join([x[name] for x in shards]) for name in shards[0]})

    def load(self, start: StartState) -> Waiting[None]:
        """Each piece waits for the answers to the one before, so none piles up in a queue."""
        for states, is_saved, first in start.pieces(state_names(self._training.job)):
            shares = [pack(*(x.share_of(y, first) for y in states.values())) for x in self._specs]
            yield from self._ask(LoadState(start.step, list(states), is_saved, first), shares)

    def save(self, step: int, loop: dict[str, Any]) -> Waiting[None]:
        """Training goes on while the checkpoint is written, and while a small state travels.

        A large state is not copied in memory, so no update may come until this has spooled it.
        """

        def write(states: States) -> None:
            self._training.frozen.require_unchanged()
            self._folder.save(to_checkpoint(self._training, step, states, loop))

        def check_and_write(states: States) -> None:
            for state in states.values():
                _require_finite(step, state)
            write(states)

        if len(state_names(self._training.job)) * self._declared.size(*TRAINED) <= PIECE_FLOATS:
            self._request(SaveState(is_outline=False), check_and_write)
            return
        self._folder.wait()  # so that the disk never holds two spools
        outline = yield from self._ask(SaveState(is_outline=True))
        changed = [rows.ids for rows in outline[MODEL].tables]
        spooled = yield from self._spool(step, outline, changed)
        states = {}
        for name, (dense, running, tables) in spooled.items():
            is_past = name.startswith(PAST)
            rows = outline[name].tables if is_past else list(map(Rows, changed, tables))
            states[name] = Parameters(dense, running, rows)
        write(states)

    def copy_best(self, restore: bool) -> None:
        self._request(CopyBest(restore), lambda _: None)

    def swap_average(self) -> None:
        self._request(SwapAverage(), lambda _: None)

    def model(self, step: int) -> Waiting[dict[str, np.ndarray]]:
        """Every tensor by its name, mapped from the disk. Under LoRA, only the trained ones."""
        declared, sparse = self._declared, self._declared.of_kind("sparse")
        every_row = [range(table.shape[0]) for table in sparse.values()]
        dense, running, tables = (yield from self._spool(step, [MODEL], every_row))[MODEL]
        tensors = declared.views(dense, "dense") | declared.views(running, "running")
        for (name, table), values in zip(sparse.items(), tables, strict=True):
            tensors[name] = values.reshape(table.shape)
        self._training.frozen.require_unchanged()
        if not self._training.job.model.lora:
            tensors |= self._training.frozen.tensors
        # PyTorch's state holds a tied tensor under each of its names.
        return tensors | {alias: tensors[name] for alias, name in declared.ties.items()}

    def _spool(
        self, step: int, names: Iterable[str], ids: _Ids
    ) -> Waiting[dict[str, Parameters[np.ndarray]]]:
        """Collect these states on disk, with those rows of each but the past versions."""
        spool, running = self._folder.spool(), {}
        wanted = {name: [range(0)] * len(ids) if name.startswith(PAST) else ids for name in names}
        for name, own in wanted.items():
            for request, rows in self._requests_for(name, own):
                shares = [_ids_in(spec, rows) for spec in self._specs]
                piece = (yield from self._ask(request, shares))[name]
                _require_finite(step, piece)
                for values in (piece.dense, *(table.values for table in piece.tables)):
                    spool.append(values)
                running[name] = piece.running
        rest, states = spool.values(), {}
        for name, own in wanted.items():
            dense, rest = np.split(rest, [self._declared.size("dense")])
            tables = []
            for count, table in zip(map(len, own), self._specs[0].tables, strict=True):
                values, rest = np.split(rest, [count * table.columns])
                tables.append(values.reshape(-1, table.columns))
            states[name] = Parameters(dense, running[name], tables)
        return states

    def _requests_for(self, name: str, ids: _Ids) -> Iterator[tuple[FetchState, list[np.ndarray]]]:
        """The pieces of a state in order, the dense ones first. Each has its ids in every table."""
        no_ids = [rows.ids for rows in self._specs[0].no_rows]
        for start in range(0, max(1, self._declared.size("dense")), PIECE_FLOATS):
            yield FetchState(name, start, start + PIECE_FLOATS), no_ids
        for number, table in enumerate(self._specs[0].tables):
            count = max(1, PIECE_FLOATS // table.columns)
            for start in range(0, len(ids[number]), count):
                rows = ids[number][start : start + count]
                rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
                yield FetchState(name, 0, 0), [*no_ids[:number], rows, *no_ids[number + 1 :]]

    def _ask(self, body: ToShard, shares: Sequence[tuple[np.ndarray, ...]] = ()) -> Waiting[States]:
        answers: list[States] = []
        self._request(body, answers.append, shares)
        yield from self.wait()
        return answers[0]

    def _request(
        self,
        body: ToShard,
        callback: Callable[[States], None],
        shares: Sequence[tuple[np.ndarray, ...]] = (),
    ) -> None:
        """`shares` are the arrays for each shard, if the message has any."""
        for shard, link in enumerate(self._links):
            link.send_numbered(body, shares[shard] if shares else ())
        self._callbacks.append(callback)


def _ids_in(spec: ShardSpec, ids: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    return tuple(own[table.among(own)] for table, own in zip(spec.tables, ids, strict=True))


def _require_finite(step: int, state: Parameters[Rows]) -> None:
    arrays = state.dense, state.running, *(rows.values for rows in state.tables)
    if not all(np.isfinite(array).all() for array in arrays):
        raise RunError(f"step {step}: the update left NaN or infinity. {CURE}")
