"""The coordinator deals grains, and alone decides to commit, evaluate, save or stop.

The run is one generator that is resumed with each message, so it reads from top to bottom and
still has no socket or clock.
"""

import math
from collections.abc import Generator
from typing import Literal, TypeVar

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
    Header,
    Hello,
    Interrupt,
    Load,
    Order,
    Report,
    Score,
    Send,
    State,
    Untrained,
)
from singa_py.server.recorder import Recorder
from singa_py.server.snapshots import Snapshot
from singa_py.tree import PartialSums, tree_sum

_Result = TypeVar("_Result")
_Waiting = Generator[None, tuple[int, Message[Header]], _Result]

_CURE = "Lower updater.lr, set updater.clip_norm, or scale the data, and use a new --out."


def _require_finite(step: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        state = "NaN" if math.isnan(value) else "infinite"
        raise RunError(f"step {step}: {what} is {state}, so the run stops. {_CURE}")


class Coordinator:
    def __init__(
        self, training: Training, layout: Layout, parts: list[Part], recorder: Recorder, send: Send
    ) -> None:
        self._training, self._layout, self._parts = training, layout, parts
        self._recorder, self._send = recorder, send
        self._weights = recorder.weights
        self._running = self._weights.running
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
        recorder = self._recorder
        yield from self._meet()
        start = recorder.resume()
        self._tell_workers("frozen", self._weights.frozen)
        self._hand_out(start)
        del start  # a copy of all the updater's state
        scores: dict[str, np.ndarray] = {}
        while not self._is_over and not self._interrupted:
            yield from self._train()
            scores = yield from self._evaluate_each(recorder.splits_due(self._version))
            yield from self._judge(scores)
            recorder.log_if_due(self._version, scores)
            if recorder.checkpoint_due(self._version):
                recorder.save((yield from self._snapshot()))
        last = yield from self._snapshot()
        recorder.save(last)
        if self._is_over:
            yield from self._finish(last, scores)
        else:
            recorder.stop(last)
        for rank in range(self._layout.size):
            self._send(rank, Message(End(self._is_over)))
        while True:
            yield

    @property
    def _is_over(self) -> bool:
        rule, standing = self._training.job.train.early_stopping, self._recorder.history.standing
        is_stalled = rule is not None and standing.failures >= rule.patience
        return is_stalled or self._version == self._training.steps

    def _judge(self, scores: dict[str, np.ndarray]) -> _Waiting[None]:
        """Early stopping checks on an interval of its own, and after the last step."""
        training, history, step = self._training, self._recorder.history, self._version
        rule = training.job.train.early_stopping
        if rule is None or (
            step % (rule.every or training.batches.per_epoch) and step < training.steps
        ):
            return
        if "validation" not in scores:
            scores["validation"] = yield from self._evaluate("validation")
        score = training.model.tallies.metrics(scores["validation"])[rule.metric]
        history.standing = rule.judge(history.standing, step, score)
        if history.standing.step == step:
            history.best = (yield from self._snapshot())._replace(states=[])

    def _finish(self, last: Snapshot, scores: dict[str, np.ndarray]) -> _Waiting[None]:
        kept = self._recorder.history.best or last
        if kept.step != last.step:
            self._hand_out(last._replace(trained=kept.trained, running=kept.running))
            scores = {}
        unscored = [split for split in self._training.data if split not in ("train", *scores)]
        scores = scores | (yield from self._evaluate_each(unscored))
        self._recorder.finish(kept, last.step, scores)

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

    def _tell_workers(self, kind: Literal["frozen", "running"], tensors: np.ndarray) -> None:
        """These arrive before the next deal's parameters, which leave this rank after them."""
        for rank in self._layout.worker_ranks if tensors.size else ():
            self._send(rank, Message(Untrained(kind), (tensors,)))

    def _hand_out(self, state: Snapshot) -> None:
        self._version, self._running = state.step, state.running.copy()
        self._tell_workers("running", self._running)
        for shard, part in enumerate(self._parts):
            buffers = state.trained, *state.states
            arrays = tuple(buffer[region] for buffer in buffers for region in part.regions)
            self._send(shard, Message(Load(state.step), arrays))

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
        (tally, *regions), first = reports[COORDINATOR].arrays, reports[COORDINATOR].header
        blocks = [report.arrays[1 + i] for i in range(len(regions)) for report in reports]
        norm = math.sqrt(tree_sum(np.concatenate(blocks).tolist() or [0.0]))
        _require_finite(step + 1, "the loss", tally[0])
        _require_finite(step + 1, "the gradient's norm", norm)
        updater = training.job.updater
        rate = updater.schedule.rate(updater.lr, step, training.steps)
        self._commit, self._version = Commit(step, updater.clip_factor(norm), rate), step + 1
        if self._running.size:
            # A new array, since the last may still be on its way to a worker that stands by.
            self._running = training.model.tallies.moved(self._running, tally)
            self._tell_workers("running", self._running)
        assert isinstance(first, Report)
        self._recorder.count_step(self._commit, tally, norm, first.efforts)

    def _evaluate_each(self, splits: list[str]) -> _Waiting[dict[str, np.ndarray]]:
        scores = {}
        for split in splits:
            scores[split] = yield from self._evaluate(split)
        return scores

    def _evaluate(self, split: str) -> _Waiting[np.ndarray]:
        sums = PartialSums[np.ndarray](
            self._deal(len(self._training.data[split]), split), lambda a, b, _: a + b
        )
        while sums.total is None:
            _, message = yield
            if isinstance(message.header, Score) and self._is_current(message.header):
                sums.offer(message.header.node, message.arrays[0])
        _require_finite(self._version, f"the loss on the {split} set", sums.total[0])
        return sums.total

    def _snapshot(self) -> _Waiting[Snapshot]:
        self._order(send_state=True)
        states = yield from self._from_each(self._layout.shard_ranks, State)
        count = 1 + len(self._training.job.updater.rule.states)
        buffers = [np.empty_like(self._weights.trained) for _ in range(count)]
        for part, state in zip(self._parts, states, strict=True):
            places = [buffer[region] for buffer in buffers for region in part.regions]
            for place, array in zip(places, state.arrays, strict=True):
                place[:] = array
        if not all(np.isfinite(buffer).all() for buffer in (*buffers, self._running)):
            raise RunError(f"step {self._version}: the update left NaN or infinity. {_CURE}")
        return Snapshot(self._version, buffers[0], self._running, buffers[1:])
