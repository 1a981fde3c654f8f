"""Watches child processes: replaces those that die or freeze, and ends them all together."""

import select
import signal
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from singa_py.errors import JobError, RunError
from singa_py.launch.exits import FAULT, STOPPED, STOPPED_EARLY, Failure, say, stop_gracefully
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.supervise import discovery
from singa_py.launch.supervise.child import Child, Program, describe_status
from singa_py.launch.supervise.control_socket import HEARTBEAT_SECONDS

RESUMES = "The same command resumes from the last checkpoint."
_MOST_WITHOUT_PROGRESS = 5


def stopped_unsaved(cause: str) -> Failure:
    return Failure(STOPPED, f"stopped by a signal, and could not save: {cause}. {RESUMES}")


class Restarts:
    """Each method announces the recovery from `cause`, or returns the failure that forbids it."""

    def __init__(self, most: int) -> None:
        self._most, self._used = most, 0
        self._without_progress: Counter[str] = Counter()
        self._first_cause: str | None = None

    def roll_back(self, cause: str) -> Failure | None:
        """For a process that held state, without which the run goes back to a checkpoint."""
        if self._used == self._most:
            return self._give_up(cause, f"cluster.max_restarts ({self._most}) allows no more")
        self._used += 1
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Going back to the last checkpoint (restart {self._used} of {self._most}).")
        return None

    def replace(self, cause: str, lineage: str, made_progress: bool) -> Failure | None:
        """For a worker that held none. That is free, unless its successors achieve nothing."""
        self._without_progress[lineage] = (
            0 if made_progress else self._without_progress[lineage] + 1
        )
        if self._without_progress[lineage] == _MOST_WITHOUT_PROGRESS:
            return self._give_up(cause, f"{_MOST_WITHOUT_PROGRESS} in a row have got no further")
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Starting another.")
        return None

    def _give_up(self, cause: str, reason: str) -> Failure:
        first = f" The first fault: {self._first_cause}." if self._first_cause else ""
        return Failure(RunError.status, f"{cause}, and {reason}.{first} {RESUMES}")


_GATHER_SECONDS = 0.02  # or we would go through all the children for each one's every beat
_LINGER_SECONDS = 3.0
_LEAVING_SECONDS = 30.0
_ORPHANED = Failure(1, "the job that it joined has ended without a word: it failed, or was killed.")
_LEFT = Failure(STOPPED, "left the job on a signal. The job goes on.")


@dataclass(frozen=True, eq=False)
class Place:
    """A part in the job, which one process after another may play."""

    name: str
    spec: ProcessSpec = field(repr=False)
    holds_state: bool = True

    @property
    def coordinates(self) -> bool:
        return self.spec.layout is not None


class Supervisor:
    """A context in which stop signals go to the children, and whose end is theirs too.

    Without `restarts` nothing is replaced: a death or a freeze is a failure of status FAULT.
    """

    def __init__(self, program: Program, restarts: Restarts | None) -> None:
        self._program, self._restarts = program, restarts
        self._first_spec: ProcessSpec | None = None
        self._children: dict[Place, Child] = {}
        self._pids: list[int] = []
        self._is_stopping = self._has_trained = False
        self._outcome: int | Failure | None = None  # once a child has seen the run end
        self._frozen_after = 20.0  # until a child has read the job

    def __enter__(self) -> Self:
        stop_gracefully(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.send_signal(signal.SIGKILL)
        for child in self._children.values():
            child.end()
        if self._first_spec:
            discovery.remove(self._first_spec, self._pids)

    def start(self, place: Place) -> None:
        """If the coordinator is to be among the children, start it first."""
        self._first_spec = self._first_spec or place.spec
        child = self._children[place] = Child(self._program, place.spec, self._children.values())
        self._pids.append(child.pid)
        if self._is_stopping:
            child.send_signal(signal.SIGTERM)

    def _report_death(self, lineage: str, cause: str) -> None:
        """Tell the coordinator, if it is a child of ours."""
        for place, child in self._children.items():
            if place.coordinates:
                child.connection.send(["death", lineage, cause])

    def watch(self) -> int | Failure:
        """The first failure that is not recovered from, or else the status of the job."""
        outcome = self._watch()
        if isinstance(outcome, Failure) and outcome.status != STOPPED:
            self._tell_coordinator(outcome)
        return outcome

    def _tell_coordinator(self, failure: Failure) -> None:
        """A coordinator of ours finishes its save, records the failure and tells remote peers."""
        first = self._first_spec
        child = next((x for place, x in self._children.items() if place.coordinates), None)
        if child is None and first and first.layout and self._has_trained:
            discovery.log_failure(first, failure.message)
        if child is not None and child.heartbeat.frozen_after is not None:
            child.connection.send(["failure", *failure])
            until = time.monotonic() + _LINGER_SECONDS
            while child.heartbeat.exit_reason is None and time.monotonic() < until:
                if self._listen([child])[0]:
                    return

    def _watch(self) -> int | Failure:
        lingered = 0.0
        while self._children and lingered < _LINGER_SECONDS:
            gone, seconds = self._listen(self._children.values())
            # What a child has said comes before any death, which may be a consequence.
            for place, child in list(self._children.items()):
                if failure := self._answer(place, child):
                    return failure
            for place, child in list(self._children.items()):
                if failure := self._check_alive(place, child, child in gone):
                    return failure
            if (
                self._outcome is None
                and self._first_spec
                and discovery.is_orphaned(self._first_spec)
            ):
                self._outcome = _ORPHANED  # unless a child has yet to report the end
            # A replacement that came too late would wait in vain to be told of the end.
            if self._outcome is not None and all(
                child.heartbeat.exit_reason is None and not place.coordinates
                for place, child in self._children.items()
            ):
                lingered += seconds
        assert self._outcome is not None
        return self._outcome

    def _listen(self, children: Iterable[Child]) -> tuple[list[Child], float]:
        """Wait a moment. Returns the children that are gone, and the time that counts as passed."""
        by_descriptor = {child.connection.socket.fileno(): child for child in children}
        poll, before = select.poll(), time.monotonic()
        for descriptor in by_descriptor:
            poll.register(descriptor, select.POLLIN)
        time.sleep(_GATHER_SECONDS)
        ready = poll.poll(1000 * (HEARTBEAT_SECONDS - _GATHER_SECONDS))
        # If it took longer we were suspended, and the children probably with us.
        seconds = min(time.monotonic() - before, HEARTBEAT_SECONDS)
        for child in by_descriptor.values():
            child.silent_seconds += seconds
        heard = [by_descriptor[descriptor] for descriptor, _ in ready]
        return [child for child in heard if not child.listen()], seconds

    def _answer(self, place: Place, child: Child) -> Failure | None:
        heartbeat = child.heartbeat
        self._has_trained |= heartbeat.step > 0
        self._frozen_after = heartbeat.frozen_after or self._frozen_after
        if heartbeat.exit_reason == "done":
            self._outcome = heartbeat.status
            if heartbeat.status == STOPPED and not self._is_stopping:
                self._stop()  # It may have given up on telling an absent coordinator.
        elif heartbeat.exit_reason == "peer_failed":
            # If the one who met the error is ours too, its own report follows.
            told = Failure(heartbeat.status, f"the job failed{_after(child)}: {heartbeat.message}")
            self._outcome = told if self._outcome is _ORPHANED else self._outcome or told
        elif heartbeat.exit_reason == "dropped":
            dropped = Failure(heartbeat.status, f"{_name(place, child)}: {heartbeat.message}")
            return self._remove(place, dropped, notice=dropped.message)
        elif heartbeat.exit_reason == "failed":
            return self._failure(place, child)
        elif heartbeat.signalled and place.spec.may_leave:
            return self._remove(place, _LEFT, notice=None)
        elif heartbeat.signalled and not self._has_trained and self._outcome is None:
            return STOPPED_EARLY
        elif heartbeat.signalled and not self._is_stopping:
            self._stop()
        return None

    def _failure(self, place: Place, child: Child) -> Failure:
        heartbeat = child.heartbeat
        if heartbeat.status == JobError.status and self._restarts:
            return Failure(
                heartbeat.status, heartbeat.message
            )  # Any child on this machine says the same.
        return Failure(
            heartbeat.status, f"{_name(place, child)}{_after(child)}: {heartbeat.message}"
        )

    def _remove(self, place: Place, if_last: Failure, notice: str | None) -> Failure | None:
        self._children.pop(place).end()
        if not self._children and self._outcome is None:
            return if_last
        if notice:
            say(notice)
        return None

    def _check_alive(self, place: Place, child: Child, is_gone: bool) -> Failure | None:
        # One that is leaving has no heartbeat while MPI winds down.
        timeout = max(self._frozen_after, _LEAVING_SECONDS if child.heartbeat.exit_reason else 0)
        if not is_gone and not child.is_frozen(timeout):
            return None
        status = self._children.pop(place).end()
        when = _after(child) or " before its first step"
        what = f"{describe_status(status)}{when}"
        if not is_gone:
            what = f"froze{when} (silent for {timeout:g} s; see cluster.freeze_timeout)"
        cause = f"{_name(place, child)} {what}"
        if self._outcome is None:
            return self._recover(place, child, cause)
        if self._outcome == STOPPED and place.coordinates and child.heartbeat.exit_reason is None:
            return stopped_unsaved(cause)
        return None

    def _recover(self, place: Place, child: Child, cause: str) -> Failure | None:
        if self._restarts is None:
            return Failure(FAULT, cause)
        if place.holds_state:
            failure = self._restarts.roll_back(cause)
        else:
            made_progress = child.heartbeat.step != child.first_step
            failure = self._restarts.replace(cause, place.spec.lineage, made_progress)
        if failure is None:
            self._report_death(place.spec.lineage, cause)
            self.start(place)
            if place.coordinates:
                self._report_death("", cause)  # It has the same lineage, and is alive.
        return failure

    def _stop(self, _: object = None) -> None:
        self._is_stopping = True
        for child in self._children.values():
            child.send_signal(signal.SIGTERM)


def _after(child: Child) -> str:
    return f" after step {child.heartbeat.step}" if child.heartbeat.step else ""


def _name(place: Place, child: Child) -> str:
    return place.name if place.spec.number is not None else child.heartbeat.name or place.name
