"""The coordinator's traffic in state with the shards: loading, saving, and the final model."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from singa_py.errors import RunError
from singa_py.job import Training
from singa_py.server.checkpoint.state import Planes, StartState, to_checkpoint
from singa_py.server.links import CoordinatorLink
from singa_py.server.reporting.recorder import Recorder
from singa_py.step.modes import MODEL, planes_of
from singa_py.step.partition import ShardSpec, Slab, join, pack
from singa_py.step.protocol import CopyBest, FetchModel, LoadState, SaveState, ShardState, ToShard
from singa_py.step.update import CURE

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
"""Resumed after every event, to see whether what it waits for has come."""


class Checkpointer:
    def __init__(
        self,
        training: Training,
        specs: list[ShardSpec],
        links: list[CoordinatorLink],
        recorder: Recorder,
        frozen: np.ndarray,
    ) -> None:
        self._training, self._specs, self._links = training, specs, links
        self._recorder, self._frozen = recorder, frozen
        self._answers = [deque[Planes]() for _ in specs]
        self._takers: deque[Callable[[Planes], None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._takers)

    def tell_all(self, body: ToShard) -> None:
        for link in self._links:
            link.send_numbered(body)

    def take(self, shard: int, state: ShardState, arrays: tuple[np.ndarray, ...]) -> None:
        slabs = self._specs[shard].unpack(arrays)
        self._answers[shard].append(dict(zip(state.planes, slabs, strict=True)))
        if all(self._answers):
            shares = [answers.popleft() for answers in self._answers]
            self._takers.popleft()({name: join([x[name] for x in shares]) for name in shares[0]})

    def load(self, start: StartState) -> Waiting[None]:
        """Each piece waits for the last one's answers, so no table piles up in a queue."""
        for planes, is_saved in start.loads(planes_of(self._training.job)):
            for spec, link in zip(self._specs, self._links, strict=True):
                shares = pack(*map(spec.share_of, planes.values()))
                link.send_numbered(LoadState(start.step, list(planes), is_saved), shares)
            yield from self._answer()

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Training goes on while the state travels and is written."""

        def write(planes: Planes) -> None:
            for dense, running, tables in planes.values():
                if not all(
                    np.isfinite(x).all() for x in (dense, running, *(t.values for t in tables))
                ):
                    raise RunError(f"step {step}: the update left NaN or infinity. {CURE}")
            self._recorder.save(to_checkpoint(self._training, step, planes, self._frozen, progress))

        self.tell_all(SaveState())
        self._takers.append(write)

    def copy_best(self, restore: bool) -> None:
        self.tell_all(CopyBest(restore))
        self._takers.append(lambda _: None)

    def model(self) -> Waiting[dict[str, np.ndarray]]:
        declared, chunk = self._training.model.declarations, 0
        tables = {
            name: self._recorder.scratch(x.shape) for name, x in declared.of_kind("sparse").items()
        }
        tensors = tables | declared.views(self._frozen, "frozen")
        while True:
            self.tell_all(FetchModel(chunk))
            slab: Slab = (yield from self._answer())[MODEL]
            if chunk == 0:
                tensors |= declared.views(slab.dense, "dense") | declared.views(
                    slab.beside, "running"
                )
            if not any(len(rows.ids) for rows in slab.tables):
                # PyTorch's state holds a tied tensor under each of its names.
                return tensors | {alias: tensors[name] for alias, name in declared.ties.items()}
            for table, rows in zip(tables.values(), slab.tables, strict=True):
                table.reshape(len(table), -1)[rows.ids] = rows.values
            chunk += 1

    def _answer(self) -> Waiting[Planes]:
        answers: list[Planes] = []
        self._takers.append(answers.append)
        while not answers:
            yield
        return answers[0]
