"""Has a share of the work computed again by other workers, and finds the worker that is wrong.

Shards compare what reached them, so a fault on the way out of a worker shows too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from singa_py.errors import RunError
from singa_py.server.checkpoint.state import ANY_HOST
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.scheduler.scheduler import Assignment, Scheduler
from singa_py.step.protocol import Answers, Work
from singa_py.tree import Span

_Answer = frozenset[tuple[Span, int, int, int]]
"""The subtree, shard, bucket and variant of each push that differs from the first. Usually none."""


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
class _Comparison:
    """The answers so far for one span of a piece of work."""

    work: Work
    span: Span
    answers: dict[NodeInfo, _Answer]
    repeat: Work | None = None
    """The same span, while another worker computes it."""


class _Audit:
    """What the shards have said of the answers to one piece of work, and to its repeats."""

    def __init__(self, shards: int) -> None:
        """`shards` is how many get a part of each answer."""
        self._shards, self._reports = shards, 0
        self.assignments = defaultdict[int, list[Assignment]](list)
        """By the number of the work or the repeat."""
        self.comparisons: list[_Comparison] = []
        self._edges = Counter[int]()
        """A difference array: its sum up to a task is how many shards have reported that task."""
        self._partial: set[int] = set()
        self._deviations = defaultdict[int, set[tuple[Span, int, int, int]]](set)

    def take(self, shard: int, answers: Answers) -> bool:
        """Returns True once for as many reports as there are shards, which usually is one each."""
        for start, stop in answers.complete:
            self._edges[start] += 1
            self._edges[stop] -= 1
        self._partial.update(answers.partial)
        for each in answers.deviations:
            self._deviations[each.task].add((each.subtree, shard, each.bucket, each.variant))
        self._reports += 1
        return self._reports % self._shards == 0

    def answers(self) -> dict[int, _Answer | None]:
        """By task, of those that have reached a shard. None if some of it is missing."""
        tasks = {x.task.number for each in self.assignments.values() for x in each}
        answers: dict[int, _Answer | None] = dict.fromkeys(self._partial)
        shards = 0
        for task in sorted(tasks | self._edges.keys()):
            shards += self._edges[task]
            if shards:
                is_whole = shards == self._shards
                answers[task] = frozenset(self._deviations.get(task, ())) if is_whole else None
        return answers


class Auditor:
    def __init__(
        self,
        share: float,
        roster: Roster,
        scheduler: Scheduler,
        unaudited: UnauditedWork,
        work_numbers: Iterator[int],
    ) -> None:
        self._share, self._roster, self._scheduler = share, roster, scheduler
        self._unaudited, self._work_numbers = unaudited, work_numbers
        self._credit = 0.0
        self._audits: dict[int, _Audit] = {}
        """By the number of the work that counts."""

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
        work = assignment.task.work
        if not work.audit:
            self._leave_unchecked(assignment.worker, work)
            return
        counted = work.number if work.repeats is None else work.repeats
        if counted not in self._audits:
            self._audits[counted] = _Audit(1 if work.evaluate else len(self._roster.shards))
        self._audits[counted].assignments[work.number].append(assignment)

    def take(self, shard: int, answers: Answers) -> bool:
        """Returns whether to `proceed` now. Otherwise the next tick is soon enough."""
        audit = self._audits.get(answers.work)
        return audit is not None and audit.take(shard, answers)

    def begin(self, work: Work) -> None:
        """Call this once the work's sum is complete, when every answer that counts is reported."""
        audit = self._audits[work.number]
        answers = audit.answers()
        for assignment in audit.assignments[work.number]:
            worker, task = assignment.worker, assignment.task
            if (answer := answers.get(task.number)) is not None:
                audit.comparisons.append(_Comparison(work, task.span, {worker: answer}))
            elif task.number in answers:
                self._leave_unchecked(worker, work)
        if not audit.comparisons:
            del self._audits[work.number]

    def is_open(self, work: Work) -> bool:
        return work.number in self._audits

    def proceed(self, now: float) -> None:
        """Raises WrongWorker or Undecided."""
        for number, audit in list(self._audits.items()):
            if audit.comparisons:
                self._take_repeats(audit, now)
                audit.comparisons = [x for x in audit.comparisons if not self._is_settled(x, now)]
                if not audit.comparisons:
                    del self._audits[number]

    def _take_repeats(self, audit: _Audit, now: float) -> None:
        answers = audit.answers()
        for comparison in audit.comparisons:
            for each in audit.assignments[comparison.repeat.number] if comparison.repeat else ():
                if (answer := answers.get(each.task.number)) is not None:
                    comparison.answers[each.worker] = answer
                    self._end_repeat(comparison, now)
                    break

    def _is_settled(self, comparison: _Comparison, now: float) -> bool:
        work, answers, workers = comparison.work, comparison.answers, self._roster.workers
        winner, count = Counter(answers.values()).most_common(1)[0]
        if count > 1:
            for worker, answer in answers.items():
                if answer != winner:
                    raise WrongWorker(worker, work)
            return True
        if len(answers) == 1 and all(worker.is_silent or worker in answers for worker in workers):
            self._leave_unchecked(next(iter(answers)), work)
            self._end_repeat(comparison, now)
            return True
        if len(answers) > 2 or all(worker in answers for worker in workers):
            raise self._undecided(comparison)
        if comparison.repeat is None:
            number = next(self._work_numbers)
            comparison.repeat = replace(work, number=number, audit="compared", repeats=work.number)
            self._scheduler.open(comparison.repeat, now, comparison.span, avoid=set(answers))
        return False

    def _end_repeat(self, comparison: _Comparison, now: float) -> None:
        if comparison.repeat is not None:
            self._scheduler.close(comparison.repeat, now)
            comparison.repeat = None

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
