"""Sends the shards their starting state, and collects checkpoints and the model from them."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from singa_py.errors import RunError
from singa_py.job import TrainingSpec
from singa_py.run import RunFolder
from singa_py.server.checkpoint.state import StartState, States, to_checkpoint
from singa_py.server.links import CoordinatorLink
from singa_py.step.gradient import join, pack
from singa_py.step.modes import MODEL, state_names
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import CopyBest, FetchModel, LoadState, SaveState, ShardState, ToShard
from singa_py.step.update import CURE
from singa_py.step.waiting import Waiting


class Checkpointer:
    """Shards answer requests in order, so each request queues what to do with its answers."""

    def __init__(
        self,
        training: TrainingSpec,
        specs: list[ShardSpec],
        links: list[CoordinatorLink],
        folder: RunFolder,
        frozen: np.ndarray,
    ) -> None:
        self._training, self._specs, self._links = training, specs, links
        self._folder, self._frozen = folder, frozen
        self._answers = [deque[States]() for _ in specs]
        self._callbacks: deque[Callable[[States], None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._callbacks)

    def wait(self) -> Waiting[None]:
        while self.is_busy:
            yield "the shards to load or save their state"

    def take(self, shard: int, answer: ShardState, arrays: tuple[np.ndarray, ...]) -> None:
        states = self._specs[shard].unpack(arrays)
        self._answers[shard].append(dict(zip(answer.names, states, strict=True)))
        if all(self._answers):
            shards = [answers.popleft() for answers in self._answers]
            self._callbacks.popleft()({name: join([x[name] for x in shards]) for name in shards[0]})

    def load(self, start: StartState) -> Waiting[None]:
        """Each piece waits for the answers to the one before, so no table piles up in a queue."""
        for states, is_saved in start.pieces(state_names(self._training.job)):
            for spec, link in zip(self._specs, self._links, strict=True):
                arrays = pack(*map(spec.share_of, states.values()))
                link.send_numbered(LoadState(start.step, list(states), is_saved), arrays)
            self._callbacks.append(lambda _: None)
            yield from self.wait()

    def save(self, step: int, loop: dict[str, Any]) -> None:
        """Training goes on while the state travels and is written."""

        def write(states: States) -> None:
            for dense, running, tables in states.values():
                arrays = dense, running, *(rows.values for rows in tables)
                if not all(np.isfinite(array).all() for array in arrays):
                    raise RunError(f"step {step}: the update left NaN or infinity. {CURE}")
            declared = self._training.declarations
            self._folder.save(to_checkpoint(declared, step, states, self._frozen, loop))

        self._request(SaveState(), write)

    def copy_best(self, restore: bool) -> None:
        self._request(CopyBest(restore), lambda _: None)

    def model(self) -> Waiting[dict[str, np.ndarray]]:
        """Every tensor by its name. Sparse tables are collected on disk, a chunk at a time."""
        declared, chunk = self._training.declarations, 0
        tables = {
            name: self._folder.scratch(x.shape) for name, x in declared.of_kind("sparse").items()
        }
        tensors = tables | declared.views(self._frozen, "frozen")
        answers: list[States] = []
        while True:
            self._request(FetchModel(chunk), answers.append)
            yield from self.wait()
            dense, running, rows_by_table = answers.pop()[MODEL]
            if chunk == 0:
                tensors |= declared.views(dense, "dense") | declared.views(running, "running")
            if not any(len(rows.ids) for rows in rows_by_table):
                # PyTorch's state holds a tied tensor under each of its names.
                return tensors | {alias: tensors[name] for alias, name in declared.ties.items()}
            for table, rows in zip(tables.values(), rows_by_table, strict=True):
                table.reshape(len(table), -1)[rows.ids] = rows.values
            chunk += 1

    def _request(self, body: ToShard, callback: Callable[[States], None]) -> None:
        for link in self._links:
            link.send_numbered(body)
        self._callbacks.append(callback)
