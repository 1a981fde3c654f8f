"""The coordinator deals grains, and alone decides to commit, evaluate, save or stop.

The run is one generator that is resumed with each message, so it reads from top to bottom and
still has no socket or clock.
"""

import math
from collections.abc import Generator
from typing import TypeVar

import numpy as np

from singa_py.comm import Message
from singa_py.errors import JobError, RunError
from singa_py.job import Training
from singa_py.kernels.program import ceil_div
from singa_py.server.layout import COORDINATOR, Layout
from singa_py.server.partition import Part, deal_grains
from singa_py.server.protocol import (
    Commit,
    Deal,
    End,
    Frozen,
    Header,
    Hello,
    Interrupt,
    Load,
    Order,
    Report,
    Score,
    Send,
    State,
)
from singa_py.server.recorder import Recorder, Snapshot
from singa_py.tree import PartialSums, tree_sum

_Result = TypeVar("_Result")
_Waiting = Generator[None, tuple[int, Message[Header]], _Result]

_CURE = "Lower updater.lr, set updater.clip_norm, or scale the data."


class Coordinator:
    def __init__(
        self, training: Training, layout: Layout, parts: list[Part], recorder: Recorder, send: Send
    ) -> None:
        self._training, self._layout, self._parts = training, layout, parts
        self._recorder, self._send = recorder, send
        self._attempt = 0
        self._version = 0
        self._commit: Commit | None = None  # decided, and to ride on the next order
        self._interrupted = False
        self._script = self._run()
        next(self._script)

    def handle(self, sender: int, message: Message[Header]) -> None:
        if isinstance(message.header, Interrupt):
            self._interrupted = True
        else:
            self._script.send((sender, message))

    def _run(self) -> _Waiting[None]:
        training, recorder = self._training, self._recorder
        yield from self._meet()
        start = recorder.resume()
        self._hand_out(start)
        while self._version < training.steps and not self._interrupted:
            yield from self._train()
            scores = {}
            for split in recorder.splits_due(self._version):
                scores[split] = yield from self._evaluate(split)
            recorder.log_if_due(self._version, scores)
            if recorder.checkpoint_due(self._version):
                recorder.save((yield from self._snapshot()))
        last = yield from self._snapshot()
        recorder.save(last)
        finished = self._version == training.steps
        if finished:
            recorder.finish(last)
        else:
            recorder.stop(last)
        for rank in range(self._layout.size):
            self._send(rank, Message(End(finished)))
        while True:
            yield

    def _from_each(self, ranks: range, kind: type[Header]) -> _Waiting[list[Message[Header]]]:
        """One message of this kind from each rank, in rank order. Outdated ones are dropped."""
        heard: dict[int, Message[Header]] = {}
        while len(heard) < len(ranks):
            sender, message = yield
            if isinstance(message.header, kind) and self._is_current(message.header):
                heard[sender] = message
        return [heard[rank] for rank in ranks]

    def _is_current(self, header: Header) -> bool:
        if isinstance(header, State):
            return header.version == self._version
        return not isinstance(header, Report | Score) or header.attempt == self._attempt

    def _meet(self) -> _Waiting[None]:
        messages = yield from self._from_each(range(self._layout.size), Hello)
        hellos = [message.header for message in messages if isinstance(message.header, Hello)]
        for rank, hello in enumerate(hellos):
            if hello.identity != hellos[COORDINATOR].identity:
                raise JobError(
                    f"{self._layout.name(rank)} on {hello.host} has another job, other data or "
                    f"another numerics version than {self._layout.name(COORDINATOR)}. "
                    "Give every host the same files and the same singa-py."
                )
        self._recorder.introduce(self._layout, hellos)

    def _hand_out(self, start: Snapshot) -> None:
        self._version = start.step
        for rank in self._layout.worker_ranks:
            self._send(rank, Message(Frozen(), (self._recorder.frozen,)))
        for shard, part in enumerate(self._parts):
            arrays = tuple(array[part.elements] for array in start.arrays)
            self._send(shard, Message(Load(start.step), arrays))

    def _order(self, *, send_state: bool = False, deal: Deal | None = None) -> None:
        order, self._commit = Order(self._commit, send_state, deal), None
        for shard in self._layout.shard_ranks:
            self._send(shard, Message(order))

    def _deal(self, examples: int, evaluate: str | None = None) -> int:
        grains = ceil_div(examples, self._training.grain)
        runs = deal_grains(grains, self._layout.workers)
        self._attempt += 1
        self._order(
            deal=Deal(self._attempt, self._version, 0, self._version, grains, runs, evaluate)
        )
        return grains

    def _train(self) -> _Waiting[None]:
        training, step = self._training, self._version
        self._deal(training.batches.size(step))
        reports = yield from self._from_each(self._layout.shard_ranks, Report)
        norm = math.sqrt(tree_sum([x for report in reports for x in report.arrays[0].tolist()]))
        first, tally = reports[COORDINATOR].header, reports[COORDINATOR].arrays[1]
        for what, value in (("loss", tally[0]), ("gradient's norm", norm)):
            if not math.isfinite(value):
                state = "NaN" if math.isnan(value) else "infinite"
                raise RunError(f"step {step + 1}: the {what} is {state}, so the run stops. {_CURE}")
        updater = training.job.updater
        rate = updater.schedule.rate(updater.lr, step, training.steps)
        self._commit, self._version = Commit(step, updater.clip_factor(norm), rate), step + 1
        assert isinstance(first, Report)
        self._recorder.count_step(self._commit, tally, norm, first.efforts)

    def _evaluate(self, split: str) -> _Waiting[np.ndarray]:
        sums = PartialSums[np.ndarray](self._deal(len(self._training.data[split]), split), np.add)
        while sums.total is None:
            _, message = yield
            if isinstance(message.header, Score) and self._is_current(message.header):
                sums.offer(message.header.node, message.arrays[0])
        return sums.total

    def _snapshot(self) -> _Waiting[Snapshot]:
        self._order(send_state=True)
        states = yield from self._from_each(self._layout.shard_ranks, State)
        arrays = [np.concatenate(parts) for parts in zip(*(s.arrays for s in states), strict=True)]
        if not all(np.isfinite(array).all() for array in arrays):
            raise RunError(f"step {self._version}: the update left NaN or infinity. {_CURE}")
        return Snapshot(self._version, arrays)
