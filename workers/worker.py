"""A worker waits for the parameters of a task, computes its grains and sends their sums."""

from functools import partial
from typing import NamedTuple

import numpy as np

from singa_py.comm import Peer
from singa_py.step.modes import is_round
from singa_py.step.partition import NOTHING, ShardSpec, Slab
from singa_py.step.protocol import (
    ForWorker,
    HelpReply,
    HelpRequest,
    RelayedPush,
    TableRows,
    Task,
    TaskParameters,
)
from singa_py.tree import Span, subtrees
from singa_py.workers.context import Reading, Script, WorkerContext, with_rows
from singa_py.workers.local_sgd.rounds import Rounds
from singa_py.workers.pulls import Pulled

_EXAMPLES_A_PULL = 4096  # in evaluation, whose run of grains may touch a whole table


class _Accepted(NamedTuple):
    work: int
    script: Script[None]
    parameters: list[list[Slab]]
    """From each shard; empty until they come."""


class Worker:
    """`handle` only takes note. `advance` computes, and is for when no message is waiting."""

    def __init__(self, context: WorkerContext, specs: list[ShardSpec], cuts: list[int]) -> None:
        self._context, self._specs, self._cuts = context, specs, cuts
        self._training, self._rounds = context.training, Rounds(context)
        self._tasks: dict[int, _Accepted] = {}
        self._oldest = 0
        self._ahead: dict[tuple[int, Span], Pulled] = {}

    def handle(self, sender: Peer, body: ForWorker, arrays: tuple[np.ndarray, ...]) -> None:
        match body:
            case TaskParameters(task=task, shard=shard, oldest=oldest):
                self._forget_before(oldest)
                if task.work.number >= self._oldest:
                    accepted = self._tasks.get(task.number) or self._accept(task)
                    accepted.parameters[shard] = self._specs[shard].unpack(arrays)
            case TableRows() if self._context.pulls:
                self._context.pulls.take(body, arrays)
            case RelayedPush():
                self._context.outbox.relay(body, arrays)
            case HelpRequest() | HelpReply():
                self._rounds.handle(sender, body, arrays)

    @property
    def has_tasks(self) -> bool:
        """Any whose parameters have all come."""
        return any(all(x.parameters) for x in self._tasks.values()) or bool(self._rounds.requests)

    def renumber(self, number: int) -> None:
        self._context.number = number

    def advance(self, now: float) -> bool:
        """Do the next piece of the oldest task that can go on. False if none could."""
        self._context.now = now
        for number, accepted in self._tasks.items():
            if (has_computed := next(accepted.script, None)) is None:
                del self._tasks[number]
            if has_computed is not False:
                return True
        return self._rounds.assist()

    def _forget_before(self, oldest: int) -> None:
        if oldest > self._oldest:
            self._oldest = oldest
            self._tasks = {key: task for key, task in self._tasks.items() if task.work >= oldest}
            self._context.outbox.forget_before(oldest)

    def _accept(self, task: Task) -> _Accepted:
        """Rows are asked for at once: a shard beside a worker cannot answer while that computes."""
        work, parameters = task.work, [list[Slab]() for _ in self._specs]
        if is_round(self._training.job, work):
            script = self._rounds.train(task, parameters, self._rounds.ask(task))
        elif work.evaluate is None:
            pulled = self._ahead.pop((work.step, task.run), None)
            pulled = pulled or self._ask("train", work.step, task.run, work.version)
            script = self._train(task, parameters, pulled)
        else:
            script = self._evaluate(task, work.evaluate, parameters)
        self._tasks[task.number] = _Accepted(work.number, script, parameters)
        return self._tasks[task.number]

    def _ask(self, split: str, step: int | None, run: Span, version: int) -> Pulled | None:
        executor, pulls = self._context.executor, self._context.pulls
        return pulls.ask(executor.rows_needed(split, step, run), version) if pulls else None

    def _ask_ahead(self, task: Task) -> None:
        """For the same grains of the next step. In other modes the tasks themselves come early."""
        training, step = self._training, task.work.step + 1
        if training.job.train.mode != "sync" or task.work.audit == "compared":
            return
        leaves = training.grains(step)
        if step < training.steps and leaves == task.work.leaves:
            pulled = self._ask("train", step, task.run, step)
            self._ahead = {(step, task.run): pulled} if pulled else {}

    def _reading(self, task: Task, parameters: list[list[Slab]]) -> Script[Reading]:
        while not all(parameters):
            yield False
        return Reading(self._context, [slabs[0] for slabs in parameters], task.work.version)

    def _train(
        self, task: Task, parameters: list[list[Slab]], pulled: Pulled | None
    ) -> Script[None]:
        context, work = self._context, task.work
        reading = yield from self._reading(task, parameters)
        yield from reading.install(pulled)
        if pulled:
            self._ask_ahead(task)
        for node in subtrees(task.run, Span(0, work.leaves)):
            on_final = partial(context.outbox.send_bucket, task, node)
            compute = partial(context.executor.train, work.step, node, self._cuts, on_final)
            sums = yield from with_rows(compute, reading.fetch)
            stats = context.stats(task.number, node, node.size)
            context.outbox.send_rest(task, node, sums, [stats])

    def _evaluate(self, task: Task, split: str, parameters: list[list[Slab]]) -> Script[None]:
        context, work = self._context, task.work
        reading = yield from self._reading(task, parameters)

        def tally_of(node: Span) -> Script[np.ndarray]:
            if context.pulls and node.size > max(1, _EXAMPLES_A_PULL // self._training.grain):
                left, right = node.halves()
                metrics = yield from tally_of(left)
                metrics += yield from tally_of(right)
                return metrics
            yield from reading.install(self._ask(split, None, node, work.version))
            metrics = yield from with_rows(
                partial(context.executor.evaluate, split, node), reading.fetch
            )
            yield True
            return metrics

        for node in subtrees(task.run, Span(0, work.leaves)):
            total = Slab(NOTHING, (yield from tally_of(node)), self._specs[0].no_rows)
            context.outbox.send_rest(task, node, total, [context.stats(task.number, node, 0)])
