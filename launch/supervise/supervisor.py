"""Watches child processes: replaces those that die or freeze, and ends them all together."""

import select
import signal
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from singa_py.errors import JobError, RunError
from singa_py.launch.exits import FAULT, STOPPED, STOPPED_EARLY, Failure, say, stop_gracefully
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.supervise import discovery
from singa_py.launch.supervise.child import Child, Program, describe_status
from singa_py.launch.supervise.control_socket import HEARTBEAT_SECONDS

if TYPE_CHECKING:
    from singa_py.mapped import FileWatch

RESUMES = "The same command resumes from the last checkpoint."
_MOST_FUTILE_RESTARTS = 5
_GATHER_SECONDS = 0.02  # lets heartbeats pile up, so that one pass over the children reads many
_LINGER_SECONDS = 3.0
_EXIT_SECONDS = 30.0
_ORPHANED = Failure(1, "the job that this command joined is gone: it failed, or was killed.")
_LEFT = Failure(STOPPED, "left the job on a signal. The job goes on.")


def stopped_unsaved(cause: str) -> Failure:
    return Failure(STOPPED, f"stopped by a signal, and could not save: {cause}. {RESUMES}")


class Restarts:
    """The restart policy. Each method announces a restart, or returns why none is allowed."""

    def __init__(self, most: int, needed: Sequence["FileWatch"] = ()) -> None:
        """No restart follows a write to a `needed` file, which may well have caused the fault."""
        self._most, self._used, self._needed = most, 0, needed
        self._futile: Counter[str] = Counter()
        self._first_cause: str | None = None

    def roll_back(self, cause: str) -> Failure | None:
        """Restart a process that held state, which takes the run back to its last checkpoint."""
        if failure := self._changed_file():
            return failure
        if self._used == self._most:
            return self._give_up(cause, f"cluster.max_restarts ({self._most}) allows no more")
        self._used += 1
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Going back to the last checkpoint (restart {self._used} of {self._most}).")
        return None

    def replace(self, cause: str, slot_id: str, made_progress: bool) -> Failure | None:
        """Restart a stateless worker. There is no limit while its replacements make progress."""
        if failure := self._changed_file():
            return failure
        self._futile[slot_id] = 0 if made_progress else self._futile[slot_id] + 1
        if self._futile[slot_id] == _MOST_FUTILE_RESTARTS:
            return self._give_up(cause, f"{_MOST_FUTILE_RESTARTS} in a row have got no further")
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Starting another.")
        return None

    def _changed_file(self) -> Failure | None:
        changed = next((file for file in self._needed if file.has_changed), None)
        return Failure(RunError.status, changed.problem) if changed else None

    def _give_up(self, cause: str, reason: str) -> Failure:
        first = f" The first fault: {self._first_cause}." if self._first_cause else ""
        return Failure(RunError.status, f"{cause}, and {reason}.{first} {RESUMES}")


class Supervisor:
    """A context manager that forwards stop signals to its children, and kills them on exit.

    Without `restarts` no child is replaced: a death or a freeze is a failure of status FAULT.
    """

    def __init__(self, program: Program, restarts: Restarts | None) -> None:
        self._program, self._restarts = program, restarts
        self._first_spec: ProcessSpec | None = None
        self._children: list[Child] = []
        self._pids: list[int] = []
        self._is_stopping = self._has_trained = False
        self._outcome: int | Failure | None = None  # set once a child has seen the run end
        self._frozen_after = 20.0  # until a child reports the job's own setting

    def __enter__(self) -> Self:
        stop_gracefully(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.send_signal(signal.SIGKILL)
        for child in self._children:
            child.kill()
        if self._first_spec:
            discovery.clean_up(self._first_spec, self._pids)

    def start(self, spec: ProcessSpec) -> None:
        """Start a child. If the coordinator is to be among the children, start it first."""
        self._first_spec = self._first_spec or spec
        child = Child(self._program, spec, self._children)
        self._children.append(child)
        self._pids.append(child.pid)
        if self._is_stopping:
            child.send_signal(signal.SIGTERM)

    def watch(self) -> int | Failure:
        """Wait for the job to end. Returns its exit status, or the first unrecovered failure."""
        outcome = self._watch()
        if isinstance(outcome, Failure) and outcome.status != STOPPED:
            self._report_failure(outcome)
        return outcome

    @property
    def _coordinator(self) -> Child | None:
        return next((child for child in self._children if child.spec.coordinates), None)

    def _report_failure(self, failure: Failure) -> None:
        """Let the coordinator finish its save, record the failure and tell remote peers."""
        first, child = self._first_spec, self._coordinator
        if child is None and first and first.coordinates and self._has_trained:
            discovery.log_failure(first, failure.message, self._pids)
        if child is not None and child.heartbeat.frozen_after is not None:
            child.connection.send(["failure", *failure])
            until = time.monotonic() + _LINGER_SECONDS
            while child.heartbeat.exit_reason is None and time.monotonic() < until:
                if _poll([child])[0]:
                    return

    def _watch(self) -> int | Failure:
        lingered, first = 0.0, self._first_spec
        while self._children and lingered < _LINGER_SECONDS:
            gone, seconds = _poll(self._children)
            # Reports come before deaths, since a reported error may be what caused a death.
            for child in list(self._children):
                if failure := self._handle_heartbeat(child):
                    return failure
            for child in list(self._children):
                if failure := self._check_alive(child, child in gone):
                    return failure
            if self._outcome is None and first and discovery.is_orphaned(first):
                self._outcome = _ORPHANED  # a child's report of the end may still replace this
            # A replacement that started after the run's end is never told of it, so stop waiting.
            is_exiting = any(child.heartbeat.exit_reason for child in self._children)
            if self._outcome is not None and not is_exiting and not self._coordinator:
                lingered += seconds
        assert self._outcome is not None
        return self._outcome

    def _handle_heartbeat(self, child: Child) -> Failure | None:
        _, step, frozen_after, signalled, reason, status, message = child.heartbeat
        self._has_trained |= step > 0
        self._frozen_after = frozen_after or self._frozen_after
        if reason == "done":
            self._outcome = status
            if status == STOPPED and not self._is_stopping:
                self._stop()  # The child may have been unable to tell the coordinator to stop.
        elif reason == "peer_failed":
            # If the peer that failed is our child too, its own report follows and wins.
            relayed = Failure(status, f"the job failed{_after(child)}: {message}")
            self._outcome = relayed if self._outcome is _ORPHANED else self._outcome or relayed
        elif reason == "dropped":
            dropped = Failure(status, f"{child.name}: {message}")
            return self._remove(child, dropped, notice=dropped.message)
        elif reason == "failed" and status == JobError.status and self._restarts:
            return Failure(status, message)  # A bad job is no fault of this particular child.
        elif reason == "failed":
            return Failure(status, f"{child.name}{_after(child)}: {message}")
        elif signalled and child.spec.may_leave:
            return self._remove(child, _LEFT, notice=None)
        elif signalled and not self._has_trained and self._outcome is None:
            return STOPPED_EARLY
        elif signalled and not self._is_stopping:
            self._stop()
        return None

    def _remove(self, child: Child, if_last: Failure, notice: str | None) -> Failure | None:
        self._children.remove(child)
        child.kill()
        if not self._children and self._outcome is None:
            return if_last
        if notice:
            say(notice)
        return None

    def _check_alive(self, child: Child, is_gone: bool) -> Failure | None:
        # An exiting child sends no heartbeat while MPI shuts down.
        timeout = max(self._frozen_after, _EXIT_SECONDS if child.heartbeat.exit_reason else 0)
        if not is_gone and not child.is_frozen(timeout):
            return None
        self._children.remove(child)
        when = _after(child) or " before its first step"
        what = f"{describe_status(child.kill())}{when}"
        if not is_gone:
            what = f"froze{when} (silent for {timeout:g} s; see cluster.freeze_timeout)"
        cause = f"{child.name} {what}"
        if self._outcome is None:
            return self._restart(child, cause)
        if self._outcome == STOPPED and child.spec.coordinates and not child.heartbeat.exit_reason:
            return stopped_unsaved(cause)
        return None

    def _restart(self, child: Child, cause: str) -> Failure | None:
        if self._restarts is None:
            return Failure(FAULT, cause)
        if child.spec.holds_state:
            failure = self._restarts.roll_back(cause)
        else:
            made_progress = child.heartbeat.step != child.first_step
            failure = self._restarts.replace(cause, child.spec.slot_id, made_progress)
        if failure is None:
            if coordinator := self._coordinator:
                coordinator.connection.send(["death", child.spec.slot_id, cause])
            # No worker of ours may be left to tell a new coordinator about the data.
            self.start(child.spec._replace(checks_data=child.spec.coordinates))
            if child.spec.coordinates:
                # The new coordinator logs the cause. The slot is left out, as it is its own.
                self._children[-1].connection.send(["death", "", cause])
        return failure

    def _stop(self, _: object = None) -> None:
        self._is_stopping = True
        for child in self._children:
            child.send_signal(signal.SIGTERM)


def _poll(children: list[Child]) -> tuple[list[Child], float]:
    """Read heartbeats for a moment. Returns the children that are gone, and the seconds spent."""
    by_descriptor = {child.connection.socket.fileno(): child for child in children}
    poll, before = select.poll(), time.monotonic()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    if not children[0].spec.run.is_watched:  # or training would wait that long for each answer
        time.sleep(_GATHER_SECONDS)
    ready = poll.poll(1000 * (HEARTBEAT_SECONDS - _GATHER_SECONDS))
    # A longer time means that this process was suspended, probably together with its children.
    seconds = min(time.monotonic() - before, HEARTBEAT_SECONDS)
    for child in children:
        child.silent_seconds += seconds
    heard = [by_descriptor[descriptor] for descriptor, _ in ready]
    return [child for child in heard if not child.receive()], seconds


def _after(child: Child) -> str:
    return f" after step {child.heartbeat.step}" if child.heartbeat.step else ""
