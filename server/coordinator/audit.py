"""Has a share of the work computed again by other workers, and finds the one that is wrong.

Shards give the digest of what reached them, so a fault on the way out of a worker shows too.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from singa_py.errors import RunError
from singa_py.server.checkpoint.state import ANY_HOST
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.scheduler.scheduler import Assignment, Scheduler
from singa_py.step.protocol import PushDigest, Work
from singa_py.tree import Span

_Answer = dict[tuple[Span, int, int], bytes]
"""A digest for each node, shard and section."""


class WrongWorker(Exception):
    def __init__(self, worker: NodeInfo, work: Work) -> None:
        self.worker, self.work = worker, work


class Undecided(RunError):
    def __init__(self, message: str, clean: int) -> None:
        super().__init__(message)
        self.clean = clean


class UnauditedWork:
    """From which version on each worker may have spoiled the run. It outlasts epochs.

    Checkpoints carry it to later commands, which know an earlier worker only by its host.
    """

    def __init__(self) -> None:
        self._by_lineage: dict[str, int] = {}
        self._inherited: dict[str, int] = {}
        self.by_host: dict[str, int] = {}
        self.met: set[str] = set()
        """The lineages that have been present for an audit."""

    def inherit(self, by_host: dict[str, int]) -> None:
        self._inherited, self.by_host = dict(by_host), dict(by_host)

    def doubt(self, worker: NodeInfo, version: int) -> None:
        host, lineage = worker.hello.host, worker.hello.slot.id
        if version < self._by_lineage.get(lineage, version + 1):
            self._by_lineage[lineage] = version
            self.by_host[host] = min(version, self.by_host.get(host, version))

    def clean_until(self, worker: NodeInfo, version: int) -> int:
        """The last version that holds none of its unaudited answers."""
        own = self._by_lineage.get(worker.hello.slot.id, version)
        earlier = (self._inherited.get(host, version) for host in (worker.hello.host, ANY_HOST))
        return min(version, own, *earlier)


@dataclass
class _Task:
    assignment: Assignment
    pieces: int
    answer: _Answer = field(default_factory=dict)


@dataclass
class _Check:
    work: Work
    run: Span
    answers: dict[NodeInfo, _Answer]
    again: Work | None = None


class Auditor:
    def __init__(
        self,
        share: float,
        roster: Roster,
        scheduler: Scheduler,
        trust: UnauditedWork,
        pieces_a_node: int,
        new_number: Callable[[], int],
    ) -> None:
        self._share, self._roster, self._scheduler, self._trust = share, roster, scheduler, trust
        self._pieces_a_node, self._new_number = pieces_a_node, new_number
        self._credit = 0.0
        self._tasks: dict[int, dict[int, _Task]] = {}
        """Of audited work, by its number and theirs."""
        self._work_of: dict[int, int] = {}
        self._checks: list[_Check] = []

    def wants_next(self, is_last: bool) -> bool:
        """Whole steps are audited, so that the workers check each other at the same time.

        So is a newcomer's first, and the last, or a wrong worker could pass between two audits.
        """
        if not self._share:
            return False
        present = {x.hello.slot.id for x in self._roster.workers if x.is_ready}
        self._credit += self._share
        wanted = self._credit >= 1 - 1e-9 or is_last or not present <= self._trust.met
        if wanted:
            self._credit = max(0.0, self._credit - 1)
            self._trust.met |= present
        return wanted

    def note(self, assignment: Assignment) -> None:
        work, number = assignment.task.work, assignment.task.number
        if work.audit:
            pieces = len(assignment.nodes_left) * (1 if work.evaluate else self._pieces_a_node)
            self._tasks.setdefault(work.number, {})[number] = _Task(assignment, pieces)
            self._work_of[number] = work.number
        else:
            self._doubt(assignment.worker, work)

    def see(self, shard: int, seen: PushDigest) -> None:
        if (work := self._work_of.get(seen.task)) is not None:
            self._tasks[work][seen.task].answer[seen.node, shard, seen.bucket] = seen.digest

    def begin(self, work: Work) -> None:
        """Its sum is complete, so every piece that went into it has been seen."""
        for task in self._take(work):
            if len(task.answer) == task.pieces:
                self._checks.append(
                    _Check(work, task.assignment.task.run, {task.assignment.worker: task.answer})
                )
            elif task.answer:
                self._doubt(task.assignment.worker, work)

    def is_open(self, work: Work) -> bool:
        return any(check.work is work for check in self._checks)

    def proceed(self, now: float) -> None:
        """Raises Caught, or RunError if nobody can decide."""
        self._checks = [check for check in self._checks if not self._is_settled(check, now)]

    def _is_settled(self, check: _Check, now: float) -> bool:
        answers, again = check.answers, check.again
        if again is not None:
            tasks = self._tasks.get(again.number, {}).values()
            if complete := next((x for x in tasks if len(x.answer) == x.pieces), None):
                answers[complete.assignment.worker] = complete.answer
                self._end(check, now)
        votes = Counter(frozenset(answer.items()) for answer in answers.values())
        winner, count = votes.most_common(1)[0]
        if count > 1:
            for worker, answer in answers.items():
                if frozenset(answer.items()) != winner:
                    raise WrongWorker(worker, check.work)
            return True
        others = [worker for worker in self._roster.workers if worker not in answers]
        if len(answers) == 1 and all(worker.is_silent for worker in others):
            self._doubt(next(iter(answers)), check.work)
            self._end(check, now)
            return True
        if len(answers) > 2 or not others:
            raise self._undecided(check)
        if check.again is None:
            check.again = replace(check.work, number=self._new_number(), audit="compared")
            self._scheduler.open(check.again, now, check.run, avoid=set(answers))
        return False

    def _end(self, check: _Check, now: float) -> None:
        if check.again is not None:
            self._take(check.again)
            self._scheduler.close(check.again, now)
            check.again = None

    def _take(self, work: Work) -> list[_Task]:
        tasks = self._tasks.pop(work.number, {})
        for number in tasks:
            del self._work_of[number]
        return list(tasks.values())

    def _doubt(self, worker: NodeInfo, work: Work) -> None:
        # A checkpoint holds the verdict of early stopping on its own step.
        self._trust.doubt(worker, max(0, work.version - bool(work.evaluate)))

    def _undecided(self, check: _Check) -> Undecided:
        work, names = check.work, " and ".join(map(str, check.answers))
        clean = min(self._trust.clean_until(worker, work.step) for worker in check.answers)
        spoiled = ""
        if clean < work.step:
            spoiled = (
                f" Unaudited answers of theirs count from step {clean + 1} on, so later "
                "checkpoints are set aside."
            )
        third = "no two agree" if len(check.answers) > 2 else "there is no third worker to decide"
        return Undecided(
            f"step {work.step + 1}: {names} gave different answers for the same work, and {third}. "
            f"One of them computes wrongly.{spoiled}",
            clean,
        )
