"""A round is one group's steps between two merges. One worker leads it, and others may help."""

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Message, Peer
from singa_py.graph.partial_table import RowsMissing
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.executor import from_batch
from singa_py.step.gradient import Gradient, Parameters, add_gradients, join, pack
from singa_py.step.modes import steps_of
from singa_py.step.partition import cut_parameters
from singa_py.step.protocol import HelpReply, HelpRequest, Task, TaskStats
from singa_py.step.shares import split_evenly
from singa_py.step.waiting import NOTHING_AWAITED, Waiting
from singa_py.tree import PartialSums, Span, subtrees
from singa_py.workers.context import Received, WorkerContext, fetching_rows
from singa_py.workers.local_sgd.group import LocalGroup, rows_at
from singa_py.workers.pulls import PendingRows, not_held

_GRACE_SECONDS = 0.1


@dataclass
class _Round:
    task: Task
    group: LocalGroup
    step: int = -1
    """The step whose gradient is being added in `sums`, if any."""
    sums: PartialSums[Gradient] = field(default_factory=lambda: PartialSums(1, add_gradients))
    late: set[Peer] = field(default_factory=set)
    """Helpers that owe an answer, and so are not asked again."""
    own_grains: int = 0
    helper_grains: Counter[int] = field(default_factory=Counter)
    helper_seconds: dict[int, Counter[str]] = field(default_factory=dict)


class Rounds:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._training = context, context.training
        (self._whole,) = cut_parameters(context.training.declarations, 1)
        self._states: dict[tuple[int, int], list[np.ndarray]] = {}
        """Dense updater state from the last round, by the step that it is for and the group."""
        self._rounds: dict[int, _Round] = {}
        self.requests: deque[tuple[Peer, HelpRequest, Parameters[Rows]]] = deque()

    def handle(
        self, sender: Peer, body: HelpRequest | HelpReply, arrays: tuple[np.ndarray, ...]
    ) -> None:
        (values,) = self._whole.unpack(arrays)
        if isinstance(body, HelpRequest):
            self.requests.append((sender, body, values))
        elif (current := self._rounds.get(body.stats.task)) is not None:
            current.late.discard(sender)
            current.helper_grains[body.stats.worker] += body.stats.grains
            current.helper_seconds.setdefault(body.stats.worker, Counter()).update(
                body.stats.seconds
            )
            if body.step == current.step:
                current.sums.offer(body.subtree, Gradient(*values))

    def pull(self, task: Task) -> PendingRows | None:
        """Ask for every table row that the round's batches look up."""
        if self._context.pulls is None:
            return None
        by_step = [self._rows_needed(step, self._root(step)) for step in self._steps(task)]
        ids = [np.unique(np.concatenate(each)) for each in zip(*by_step, strict=True)]
        return self._context.pulls.ask(ids, task.work.version, task.span.start)

    def train(self, task: Task, received: Received, pending: PendingRows | None) -> Waiting[None]:
        context, work, number = self._context, task.work, task.span.start
        by_shard = yield from received.wait()
        start, *sent = (join(shards) for shards in zip(*by_shard, strict=True))
        self._states = {key: x for key, x in self._states.items() if key[0] >= work.step}
        if task.has_state and (work.step, number) not in self._states:
            return  # the task came twice, and its first copy has used the state up
        kept = self._states.pop((work.step, number), [])
        group = LocalGroup(
            self._training, start, kept if task.has_state else [x.dense for x in sent]
        )
        if pending is not None:
            group.add_rows((yield from pending.wait()))
        current = self._rounds[task.number] = _Round(task, group)
        try:
            for step in self._steps(task):
                group.step(step, (yield from self._gradient(current, step)), work.lr)
        finally:
            del self._rounds[task.number]
        change, states = group.result()
        next_step = steps_of(self._training, work).stop
        self._states.setdefault((next_step, number), [state.dense for state in states])
        own = context.stats(task.number, task.span, current.own_grains)
        stats = [replace(own, skipped=tuple(group.skipped))]
        for helper, seconds in current.helper_seconds.items():
            grains = current.helper_grains[helper]
            stats.append(TaskStats(helper, task.number, None, grains, dict(seconds)))
        context.outbox.push_last(task, task.span, change, stats, states)

    def help(self) -> bool:
        """Answer one request of a worker that leads a round. False if there is none."""
        if not self.requests:
            return False
        context, (leader, request, model) = self._context, self.requests.popleft()
        context.install([model], model.tables)
        for subtree in subtrees(request.span, Span(0, request.leaves)):
            try:
                gradient = context.executor.train(from_batch(self._training, request.step, subtree))
            except RowsMissing:
                break  # only the leader has those rows, and it computes the rest itself
            stats = context.stats(request.task, None, subtree.size)
            context.send(leader, Message(HelpReply(request.step, subtree, stats), pack(gradient)))
        return True

    def _steps(self, task: Task) -> range:
        groups = self._training.job.train.groups
        return steps_of(self._training, task.work)[task.span.start :: groups]

    def _root(self, step: int) -> Span:
        return Span(0, self._training.grains(step))

    def _rows_needed(self, step: int, span: Span) -> list[np.ndarray]:
        return self._context.executor.rows_needed(from_batch(self._training, step, span))

    def _gradient(self, current: _Round, step: int) -> Waiting[Gradient]:
        """The leader waits for helpers twice as long as its own grains took, then does theirs."""
        context, root = self._context, self._root(step)
        helpers = [peer for peer in current.task.helpers if peer not in current.late][
            : root.size - 1
        ]
        own, *others = split_evenly(root.size, 1 + len(helpers))
        current.step, current.sums = step, PartialSums(root.size, add_gradients)
        for helper, span in zip(helpers, others, strict=True):
            model = current.group.model
            if context.pulls:
                tables = zip(model.tables, self._rows_needed(step, span), strict=True)
                ids = [np.intersect1d(rows.ids, wanted, True) for rows, wanted in tables]
                model = model._replace(tables=rows_at(model.tables, ids))
            request = HelpRequest(current.task.number, step, root.size, span)
            context.send(helper, Message(request, pack(model)))
            current.late.add(helper)
        began = context.now
        yield from self._compute(current, own)
        yield NOTHING_AWAITED  # which also brings `context.now` up to date
        deadline = context.now + 2 * (context.now - began) + _GRACE_SECONDS
        while current.sums.total is None and context.now < deadline:
            yield "gradients from the group's helpers"
        for span in others:
            yield from self._compute(current, span)
        current.step = -1
        assert current.sums.total is not None
        return current.sums.total

    def _compute(self, current: _Round, span: Span) -> Waiting[None]:
        """Add the subtrees of this span that the sum still lacks."""
        context, task, group = self._context, current.task, current.group

        def fetch(wanted: list[np.ndarray]) -> Waiting[None]:
            assert context.pulls is not None
            ids = not_held(group.model.tables, wanted)
            pending = context.pulls.ask(ids, task.work.version, task.span.start)
            group.add_rows((yield from pending.wait()))
            context.install([group.model], group.model.tables)

        for subtree in subtrees(span, self._root(current.step)):
            if not current.sums.covers(subtree):
                context.install([group.model], group.model.tables)
                examples = from_batch(self._training, current.step, subtree)
                gradient = yield from fetching_rows(
                    partial(context.executor.train, examples), fetch
                )
                current.sums.offer(subtree, gradient)
                current.own_grains += subtree.size
