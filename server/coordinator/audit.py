"""Has a share of the work computed again by other workers, and finds the worker that is wrong.

Shards send the digest of what reached them, so a fault on the way out of a worker shows too.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from singa_py.errors import RunError
from singa_py.server.checkpoint.state import ANY_HOST
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.scheduler.scheduler import Assignment, Scheduler
from singa_py.step.protocol import PushDigest, Work
from singa_py.tree import Span

_Answer = dict[tuple[Span, int, int], bytes]
"""A digest for each subtree, shard and bucket."""


class WrongWorker(Exception):
    """Two other workers agree on an answer that differs from this worker's."""

    def __init__(self, worker: NodeInfo, work: Work) -> None:
        self.worker, self.work = worker, work


class Undecided(RunError):
    """Workers disagree, and there is no majority. Only versions up to `clean` can be trusted."""

    def __init__(self, message: str, clean: int) -> None:
        super().__init__(message)
        self.clean = clean


class UnauditedWork:
    """For each worker, the first version that may hold an unchecked answer of it.

    This outlasts generations. Checkpoints carry it to later commands, which know an earlier
    worker only by its host.
    """

    def __init__(self) -> None:
        self._by_slot: dict[str, int] = {}
        self._inherited: dict[str, int] = {}
        self.by_host: dict[str, int] = {}
        self.audited_slots: set[str] = set()
        """The workers that have been present for an audit."""

    def inherit(self, by_host: dict[str, int]) -> None:
        self._inherited, self.by_host = dict(by_host), dict(by_host)

    def add(self, worker: NodeInfo, version: int) -> None:
        host, slot = worker.hello.host, worker.hello.slot.id
        if version < self._by_slot.get(slot, version + 1):
            self._by_slot[slot] = version
            self.by_host[host] = min(version, self.by_host.get(host, version))

    def clean_until(self, worker: NodeInfo, version: int) -> int:
        """The last version, up to `version`, that holds none of the worker's unchecked answers."""
        own = self._by_slot.get(worker.hello.slot.id, version)
        earlier = (self._inherited.get(host, version) for host in (worker.hello.host, ANY_HOST))
        return min(version, own, *earlier)


@dataclass
class _AuditedTask:
    assignment: Assignment
    pushes: int
    """How many digests make its answer complete."""
    answer: _Answer = field(default_factory=dict)


@dataclass
class _Comparison:
    """The answers so far for one span of a piece of work."""

    work: Work
    span: Span
    answers: dict[NodeInfo, _Answer]
    repeat: Work | None = None
    """The same span, while another worker computes it."""


class Auditor:
    def __init__(
        self,
        share: float,
        roster: Roster,
        scheduler: Scheduler,
        unaudited: UnauditedWork,
        pushes_per_subtree: int,
        work_numbers: Iterator[int],
    ) -> None:
        self._share, self._roster, self._scheduler = share, roster, scheduler
        self._unaudited, self._work_numbers = unaudited, work_numbers
        self._pushes_per_subtree = pushes_per_subtree
        self._credit = 0.0
        self._tasks: dict[int, dict[int, _AuditedTask]] = {}
        """By the number of the work, and then of the task."""
        self._work_of: dict[int, int] = {}
        self._comparisons: list[_Comparison] = []

    def wants_next(self, is_last: bool) -> bool:
        """Whether to audit the next piece of work, whole, so that workers check each other at once.

        A newcomer's first step and the run's last are always audited. Otherwise a wrong worker
        could come and go between two audits.
        """
        if not self._share:
            return False
        present = {worker.hello.slot.id for worker in self._roster.workers if worker.is_ready}
        self._credit += self._share
        has_newcomer = not present <= self._unaudited.audited_slots
        wanted = self._credit >= 1 - 1e-9 or is_last or has_newcomer
        if wanted:
            self._credit = max(0.0, self._credit - 1)
            self._unaudited.audited_slots |= present
        return wanted

    def note(self, assignment: Assignment) -> None:
        work, number = assignment.task.work, assignment.task.number
        if work.audit:
            each = 1 if work.evaluate else self._pushes_per_subtree
            task = _AuditedTask(assignment, len(assignment.subtrees_left) * each)
            self._tasks.setdefault(work.number, {})[number] = task
            self._work_of[number] = work.number
        else:
            self._leave_unchecked(assignment.worker, work)

    def add_digest(self, shard: int, push: PushDigest) -> None:
        if (work := self._work_of.get(push.task)) is not None:
            self._tasks[work][push.task].answer[push.subtree, shard, push.bucket] = push.digest

    def begin(self, work: Work) -> None:
        """Call this once the work's sum is complete, when every digest that counts has come."""
        for task in self._take(work):
            worker, span = task.assignment.worker, task.assignment.task.span
            if len(task.answer) == task.pushes:
                self._comparisons.append(_Comparison(work, span, {worker: task.answer}))
            elif task.answer:
                self._leave_unchecked(worker, work)

    def is_open(self, work: Work) -> bool:
        return any(comparison.work is work for comparison in self._comparisons)

    def proceed(self, now: float) -> None:
        """Raises WrongWorker or Undecided."""
        self._comparisons = [x for x in self._comparisons if not self._is_settled(x, now)]

    def _is_settled(self, comparison: _Comparison, now: float) -> bool:
        work, answers = comparison.work, comparison.answers
        if comparison.repeat is not None:
            tasks = self._tasks.get(comparison.repeat.number, {}).values()
            if complete := next((x for x in tasks if len(x.answer) == x.pushes), None):
                answers[complete.assignment.worker] = complete.answer
                self._end_repeat(comparison, now)
        votes = Counter(frozenset(answer.items()) for answer in answers.values())
        winner, count = votes.most_common(1)[0]
        if count > 1:
            for worker, answer in answers.items():
                if frozenset(answer.items()) != winner:
                    raise WrongWorker(worker, work)
            return True
        others = [worker for worker in self._roster.workers if worker not in answers]
        if len(answers) == 1 and all(worker.is_silent for worker in others):
            self._leave_unchecked(next(iter(answers)), work)
            self._end_repeat(comparison, now)
            return True
        if len(answers) > 2 or not others:
            raise self._undecided(comparison)
        if comparison.repeat is None:
            comparison.repeat = replace(work, number=next(self._work_numbers), audit="compared")
            self._scheduler.open(comparison.repeat, now, comparison.span, avoid=set(answers))
        return False

    def _end_repeat(self, comparison: _Comparison, now: float) -> None:
        if comparison.repeat is not None:
            self._take(comparison.repeat)
            self._scheduler.close(comparison.repeat, now)
            comparison.repeat = None

    def _take(self, work: Work) -> list[_AuditedTask]:
        tasks = self._tasks.pop(work.number, {})
        for number in tasks:
            del self._work_of[number]
        return list(tasks.values())

    def _leave_unchecked(self, worker: NodeInfo, work: Work) -> None:
        # A wrong evaluation spoils its own version too, as early stopping has stored its score.
        self._unaudited.add(worker, max(0, work.version - 1) if work.evaluate else work.version)

    def _undecided(self, comparison: _Comparison) -> Undecided:
        work, workers = comparison.work, list(comparison.answers)
        clean = min(self._unaudited.clean_until(worker, work.step) for worker in workers)
        spoiled = ""
        if clean < work.step:
            spoiled = (
                f" Unaudited answers of theirs count from step {clean + 1} on, so later "
                "checkpoints are set aside."
            )
        third = "no two agree" if len(workers) > 2 else "there is no third worker to decide"
        return Undecided(
            f"step {work.step + 1}: {' and '.join(map(str, workers))} gave different answers for "
            f"the same work, and {third}. One of them computes wrongly.{spoiled}",
            clean,
        )
