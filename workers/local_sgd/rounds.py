"""A worker's tasks in mode "local": a group's steps between two merges, alone or with a team."""

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Message, Peer
from singa_py.step.executor import RowsMissing
from singa_py.step.gradient import add_slabs
from singa_py.step.modes import steps_of
from singa_py.step.partition import Slab, cut_parameters, join, pack
from singa_py.step.protocol import HelpReply, HelpRequest, Task, TaskStats
from singa_py.step.shares import even_runs
from singa_py.tree import PartialSums, Span, subtrees
from singa_py.workers.context import Script, WorkerContext, arrival, with_rows
from singa_py.workers.local_sgd.group import LocalGroup, rows_at
from singa_py.workers.pulls import Pulled, missing

_GRACE_SECONDS = 0.1


@dataclass
class _Team:
    """How a round stands."""

    step: int = -1
    sums: PartialSums[Slab] = field(default_factory=lambda: PartialSums(1, add_slabs))
    late: set[Peer] = field(default_factory=set)
    """Mates that owe an answer, and so are not asked again."""
    own_grains: int = 0
    grains: Counter[int] = field(default_factory=Counter)
    seconds: dict[int, Counter[str]] = field(default_factory=dict)


class Rounds:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._training = context, context.training
        (self._whole,) = cut_parameters(context.training.model.declarations, 1)
        self._states: dict[tuple[int, int], list[np.ndarray]] = {}
        """Dense updater state from the last round, by the step that it is for and the group."""
        self._teams: dict[int, _Team] = {}
        self.requests: deque[tuple[Peer, HelpRequest, Slab]] = deque()

    def handle(
        self, sender: Peer, body: HelpRequest | HelpReply, arrays: tuple[np.ndarray, ...]
    ) -> None:
        (slab,) = self._whole.unpack(arrays)
        if isinstance(body, HelpRequest):
            self.requests.append((sender, body, slab))
        elif (team := self._teams.get(body.stats.task)) is not None:
            team.late.discard(sender)
            team.grains[body.stats.worker] += body.stats.grains
            team.seconds.setdefault(body.stats.worker, Counter()).update(body.stats.seconds)
            if body.step == team.step:
                team.sums.offer(body.node, slab)

    def ask(self, task: Task) -> Pulled | None:
        """For every row that the round's batches name."""
        if self._context.pulls is None:
            return None
        needed = self._context.executor.rows_needed
        by_step = [needed("train", step, self._grains(step)) for step in self._steps(task)]
        ids = [np.unique(np.concatenate(each)) for each in zip(*by_step, strict=True)]
        return self._context.pulls.ask(ids, task.work.version, task.run.start)

    def train(
        self, task: Task, parameters: list[list[Slab]], pulled: Pulled | None
    ) -> Script[None]:
        context, work, number = self._context, task.work, task.run.start
        while not all(parameters):
            yield False
        start, *given = (join(slabs) for slabs in zip(*parameters, strict=True))
        self._states = {key: x for key, x in self._states.items() if key[0] >= work.step}
        if task.has_state and (work.step, number) not in self._states:
            return  # a repeat of a task that has used the state up
        kept = self._states.pop((work.step, number), [])
        group = LocalGroup(
            self._training, start, kept if task.has_state else [x.dense for x in given]
        )
        if pulled is not None:
            group.add_rows((yield from arrival(pulled)))
        team = self._teams[task.number] = _Team()
        try:
            for step in self._steps(task):
                group.step(step, (yield from self._gradient(task, group, team, step)))
        finally:
            del self._teams[task.number]
        change, states = group.result()
        next_step = steps_of(self._training, work).stop
        self._states.setdefault((next_step, number), [state.dense for state in states])
        own = context.stats(task.number, task.run, team.own_grains)
        stats_list = [replace(own, skipped=tuple(group.skipped))]
        for mate, seconds in team.seconds.items():
            stats_list.append(TaskStats(mate, task.number, None, team.grains[mate], dict(seconds)))
        context.outbox.send_rest(task, task.run, change, stats_list, states)

    def assist(self) -> bool:
        """Answer one request of another group's worker, if there is any."""
        if not self.requests:
            return False
        context, (asker, request, model) = self._context, self.requests.popleft()
        context.install([model], model.tables)
        for node in subtrees(request.run, Span(0, request.leaves)):
            try:
                gradient = context.executor.train(request.step, node)
            except RowsMissing:
                break  # only the asker has them, and computes the rest itself
            answer = HelpReply(request.step, node, context.stats(request.task, None, node.size))
            context.send(asker, Message(answer, pack(gradient)))
        return True

    def _steps(self, task: Task) -> range:
        groups = self._training.job.train.groups
        return steps_of(self._training, task.work)[task.run.start :: groups]

    def _grains(self, step: int) -> Span:
        return Span(0, self._training.grains(step))

    def _gradient(self, task: Task, group: LocalGroup, team: _Team, step: int) -> Script[Slab]:
        """What a mate has not answered in twice the time of our own share, we compute too."""
        context, root = self._context, self._grains(step)
        mates = [mate for mate in task.team if mate not in team.late][: root.size - 1]
        own, *others = even_runs(root.size, 1 + len(mates))
        team.step, team.sums = step, PartialSums(root.size, add_slabs)
        for mate, run in zip(mates, others, strict=True):
            model = group.model
            if context.pulls:
                held = zip(
                    model.tables, context.executor.rows_needed("train", step, run), strict=True
                )
                ids = [np.intersect1d(rows.ids, wanted, True) for rows, wanted in held]
                model = model._replace(tables=rows_at(model.tables, ids))
            context.send(mate, Message(HelpRequest(task.number, step, root.size, run), pack(model)))
            team.late.add(mate)
        began = context.now
        yield from self._compute(task, group, team, own)
        yield True
        deadline = context.now + 2 * (context.now - began) + _GRACE_SECONDS
        while team.sums.total is None and context.now < deadline:
            yield False
        for run in others:
            yield from self._compute(task, group, team, run)
        team.step = -1
        assert team.sums.total is not None
        return team.sums.total

    def _compute(self, task: Task, group: LocalGroup, team: _Team, run: Span) -> Script[None]:
        context = self._context

        def fetch(wanted: list[np.ndarray]) -> Script[None]:
            assert context.pulls is not None
            ids = missing(group.model.tables, wanted)
            group.add_rows(
                (yield from arrival(context.pulls.ask(ids, task.work.version, task.run.start)))
            )
            context.install([group.model], group.model.tables)

        for node in subtrees(run, self._grains(team.step)):
            if not team.sums.covers(node):
                context.install([group.model], group.model.tables)
                sums = yield from with_rows(partial(context.executor.train, team.step, node), fetch)
                team.sums.offer(node, sums)
                team.own_grains += node.size
