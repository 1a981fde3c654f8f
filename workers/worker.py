"""A worker waits for the parameters of a task, computes its grains and pushes their sums."""

from functools import partial

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.executor import from_batch, from_split
from singa_py.step.gradient import NOTHING, Gradient
from singa_py.step.modes import is_round
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import (
    ForWorker,
    HelpReply,
    HelpRequest,
    Introduction,
    RelayedPush,
    TableRows,
    Task,
    TaskParameters,
    Work,
)
from singa_py.step.waiting import NOTHING_AWAITED, Waiting
from singa_py.tree import Span, subtrees
from singa_py.workers.context import ByShard, Received, WorkerContext, fetching_rows
from singa_py.workers.local_sgd.rounds import Rounds
from singa_py.workers.pulls import PendingRows, merged, not_held

_EXAMPLES_PER_PULL = 4096  # in evaluation, whose span of grains may touch a whole table


class _TaskWeights:
    """The parameters that one task computes with, and the table rows that it has so far."""

    def __init__(self, context: WorkerContext, by_shard: ByShard, work: Work) -> None:
        self._context, self._work = context, work
        self._shards = [states[0] for states in by_shard]
        self._rows: list[Rows] = []

    def install(self, pending: PendingRows | None) -> Waiting[None]:
        if pending is not None:
            (self._rows,) = yield from pending.wait()
        self._context.install(self._shards, self._rows)

    def ask(self, ids: list[np.ndarray]) -> PendingRows:
        assert self._context.pulls is not None
        return self._context.pulls.ask(ids, self._work.version, evaluates=bool(self._work.evaluate))

    def fetch(self, wanted: list[np.ndarray]) -> Waiting[None]:
        (more,) = yield from self.ask(not_held(self._rows, wanted)).wait()
        self._rows = merged(self._rows, more)
        self._context.install(self._shards, self._rows)


class Worker:
    """`handle` only stores a message. `advance` computes, and is called when none is waiting."""

    def __init__(
        self, context: WorkerContext, specs: list[ShardSpec], cuts: list[int], shards: list[Peer]
    ) -> None:
        self.context, self._specs, self._cuts, self._shards = context, specs, cuts, shards
        self._training, self._rounds = context.training, Rounds(context)
        self._received: dict[int, Received] = {}
        """By the task's number. Other shards' parameters may come before shard 0's and the task."""
        self._tasks: dict[int, Waiting[None]] = {}
        self._oldest = 0
        self._known_as: int | None = None
        """The id under which every shard has sent this worker parameters."""
        self._prefetched: dict[tuple[int, Span], PendingRows] = {}

    def handle(self, sender: Peer, body: ForWorker, arrays: tuple[np.ndarray, ...]) -> None:
        match body:
            case TaskParameters():
                self._take_parameters(body, arrays)
            case TableRows() if self.context.pulls:
                self.context.pulls.take(body, arrays)
            case RelayedPush():
                self.context.outbox.relay(body, arrays)
            case HelpRequest() | HelpReply():
                self._rounds.handle(sender, body, arrays)

    @property
    def has_tasks(self) -> bool:
        """Whether the parameters of any task have all come."""
        is_ready = any(self._received[number].is_complete for number in self._tasks)
        return is_ready or bool(self._rounds.requests)

    def advance(self, now: float) -> bool:
        """Compute the next piece of the oldest task that can go on. False if none could."""
        self.context.now = now
        for number, generator in self._tasks.items():
            awaited = next(generator, None)
            if awaited is None:
                del self._tasks[number], self._received[number]
            if awaited in (None, NOTHING_AWAITED):
                return True
        return self._rounds.help()

    def _take_parameters(self, header: TaskParameters, arrays: tuple[np.ndarray, ...]) -> None:
        self._forget_before(header.oldest)
        if header.work < self._oldest:
            return
        number, shard = header.number, header.shard
        if (received := self._received.get(number)) is None:
            received = self._received[number] = Received(header.work, len(self._specs))
        received.by_shard[shard] = self._specs[shard].unpack(arrays)
        if header.task is not None and number not in self._tasks:
            received.worker_id = header.task.worker_id
            self._introduce(received.worker_id, received)
            self._tasks[number] = self._start(header.task, received)
        if received.is_complete:
            self._known_as = received.worker_id

    def _introduce(self, worker_id: int, received: Received) -> None:
        """To the shards that may not know this id. If that is lost, the next task repeats it."""
        if worker_id >= len(self._shards) and worker_id != self._known_as:
            for shard, peer in enumerate(self._shards):
                if shard not in received.by_shard:
                    self.context.send(peer, Message(Introduction(worker_id)))

    def _forget_before(self, oldest: int) -> None:
        if oldest > self._oldest:
            self._oldest = oldest
            self._received = {key: x for key, x in self._received.items() if x.work >= oldest}
            self._tasks = {key: x for key, x in self._tasks.items() if key in self._received}
            self.context.outbox.forget_before(oldest)

    def _start(self, task: Task, received: Received) -> Waiting[None]:
        """Rows are asked for at once: a shard beside a worker cannot answer while that computes."""
        work = task.work
        if is_round(self._training.job, work):
            return self._rounds.train(task, received, self._rounds.pull(task))
        if work.evaluate is not None:
            return self._evaluate(task, work.evaluate, received)
        pending = self._prefetched.pop((work.step, task.span), None)
        pending = pending or self._pull(work.step, task.span, work.version)
        return self._train(task, received, pending)

    def _pull(self, step: int, span: Span, version: int) -> PendingRows | None:
        if (pulls := self.context.pulls) is None:
            return None
        examples = from_batch(self._training, step, span)
        return pulls.ask(self.context.executor.rows_needed(examples), version)

    def _prefetch(self, task: Task) -> None:
        """Pull for the same grains of the next step. Other modes send that task itself early."""
        training, step = self._training, task.work.step + 1
        if training.job.train.mode != "sync" or task.work.audit == "compared":
            return
        if step < training.steps and training.grains(step) == task.work.leaves:
            pending = self._pull(step, task.span, step)
            self._prefetched = {(step, task.span): pending} if pending else {}

    def _train(self, task: Task, received: Received, pending: PendingRows | None) -> Waiting[None]:
        context, work = self.context, task.work
        weights = _TaskWeights(context, (yield from received.wait()), work)
        yield from weights.install(pending)
        if pending:
            self._prefetch(task)
        for subtree in subtrees(task.span, Span(0, work.leaves)):
            examples = from_batch(self._training, work.step, subtree)
            push_bucket = partial(context.outbox.push_bucket, task, subtree)
            compute = partial(context.executor.train, examples, self._cuts, push_bucket)
            gradient = yield from fetching_rows(compute, weights.fetch)
            stats = context.stats(task.number, subtree, subtree.size)
            context.outbox.push_last(task, subtree, gradient, [stats])

    def _evaluate(self, task: Task, split: str, received: Received) -> Waiting[None]:
        context, work = self.context, task.work
        executor, pulls = context.executor, context.pulls
        weights = _TaskWeights(context, (yield from received.wait()), work)

        def metrics_of(subtree: Span) -> Waiting[np.ndarray]:
            if pulls and subtree.size > max(1, _EXAMPLES_PER_PULL // self._training.grain):
                left, right = subtree.halves()
                metrics = yield from metrics_of(left)
                metrics += yield from metrics_of(right)
                return metrics
            examples = from_split(self._training, split, subtree)
            examples = examples._replace(steps_taken=work.step)
            pending = weights.ask(executor.rows_needed(examples)) if pulls else None
            yield from weights.install(pending)
            metrics = yield from fetching_rows(partial(executor.evaluate, examples), weights.fetch)
            yield NOTHING_AWAITED
            return metrics

        for subtree in subtrees(task.span, Span(0, work.leaves)):
            metrics = yield from metrics_of(subtree)
            total = Gradient(NOTHING, metrics, self._specs[0].no_rows)
            context.outbox.push_last(task, subtree, total, [context.stats(task.number, subtree, 0)])
