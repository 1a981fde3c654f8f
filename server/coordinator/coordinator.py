"""The coordinator admits processes, and begins a new epoch from a checkpoint after a setback."""

import math
from typing import NamedTuple

import numpy as np

from singa_py.comm import Peer
from singa_py.errors import RunError
from singa_py.job import Training
from singa_py.run.divergence import some_of
from singa_py.server.checkpoint.checkpointer import Waiting
from singa_py.server.checkpoint.state import StartState
from singa_py.server.coordinator.audit import UnauditedWork, Undecided, WrongWorker
from singa_py.server.coordinator.membership import Membership
from singa_py.server.coordinator.session import Session
from singa_py.server.links import Transport
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.roster import NodeInfo
from singa_py.server.runtime.bursts import Lockstep
from singa_py.server.runtime.shared_memory import region_for
from singa_py.server.runtime.shortcut import Shortcut
from singa_py.server.scheduler.timeouts import Timeouts
from singa_py.step.layout import Layout
from singa_py.step.modes import ArrivalOrder, FixedOrder, RecordedOrder
from singa_py.step.partition import bucket_cuts, cut_parameters
from singa_py.step.protocol import (
    End,
    Failed,
    ForCoordinator,
    Header,
    Heartbeat,
    Hello,
    ProfileData,
    Refusal,
)

# A section of the gradient is worth a message of its own from this size on.
_BUCKET_FLOATS = {"across hosts": 1 << 15, "on one machine": 1 << 18}
_NOTICE_SECONDS = 10.0
_READY_SECONDS = 5.0
_STATUS_SECONDS = 1.0


class CoordinatorSetup(NamedTuple):
    """What only the coordinator's process is given."""

    layout: Layout
    recorder: Recorder
    stop_at: int | None = None
    """Save and stop at this step, as for a signal."""
    replay: bool = False
    """In mode "async", follow the recorded order."""


class PeerFailed(RunError):
    """The run ends with a failure that another process met, and has told us of."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.message)
        self.status = failure.status


class Coordinator:
    def __init__(self, training: Training, lead: CoordinatorSetup, transport: Transport) -> None:
        self._training, self._lead, self._recorder = training, lead, lead.recorder
        self._membership = Membership(training, lead.layout, transport, self)
        self._roster, self._trust = self._membership.roster, UnauditedWork()
        self._bucket_floats = _BUCKET_FLOATS[
            "across hosts" if transport.spans_hosts else "on one machine"
        ]
        if lead.layout == Layout(1, 0) or training.job.train.mode == "local":
            self._bucket_floats = 0
        self._session: Session | None = None
        self._now = self._status_at = 0.0
        self._has_begun = self._is_interrupted = self._has_ended = False
        self._timeouts = Timeouts(training.job.cluster.frozen_after)
        self._setbacks: list[str] = []
        self._is_first_meeting = True  # after a fault, some workers may be gone for good
        self._clean_until: int | None = None  # the step that an audit has sent the run back to
        self._script = self._run()
        self.shortcut: Shortcut | Lockstep | None = None
        self.pulse = self._membership.pulse

    @property
    def step(self) -> int:
        return session.version if (session := self._session) else self._membership.step

    @property
    def can_go_on(self) -> bool:
        return self._session is not None and self._session.can_go_on

    def handle(
        self, sender: Peer, header: Header, arrays: tuple[np.ndarray, ...], now: float
    ) -> None:
        (generation, number, body), self._now = header, now
        assert isinstance(body, ForCoordinator)
        if self._has_ended:
            return
        if isinstance(body, Hello):
            self._membership.meet(sender, body, now)
            self._is_first_meeting &= not body.has_taken_part
        elif isinstance(body, Heartbeat):
            self._take_beat(sender, generation, body)
        elif (entry := self._membership.hear(sender, generation, None, now)) is None:
            return
        elif isinstance(body, Failed):
            raise PeerFailed(Failed(body.status, f"{entry.name}: {body.message}"))
        elif isinstance(body, ProfileData):
            self._recorder.profile.add(entry.name, body)
        elif entry.link.accepts(number) and self._session is not None:
            self._session.now = now
            self._session.handle(sender, body, arrays)
        self._proceed()

    def tick(self, now: float) -> None:
        if self._has_ended:
            return
        self._now = now
        self._membership.check(now, self._timeouts.silent_after, self._is_interrupted)
        if any(entry.link.has_lost for entry in self._roster.shards):
            entry = next(entry for entry in self._roster.shards if entry.link.has_lost)
            self.fault(f"the connection to {entry} broke")
            self._set_back(f"the connection to {entry} broke")
        self._proceed()
        if self._session is not None and not self._has_ended:
            self._session.watch()
        self._recorder.check_saves()
        if now - self._status_at > _STATUS_SECONDS:
            self._status_at = now
            self._recorder.show_status(self._membership.step, self._roster)

    def report_death(self, lineage: str, cause: str) -> None:
        """The launcher has told the user already."""
        self._recorder.log_fault(self.step if self._has_begun else None, cause)
        self._is_first_meeting = False
        if (entry := self._roster.with_lineage(lineage)) is not None:
            self._membership.drop(entry, "died")

    def end(self, finished: bool, failure: Failed | None = None) -> None:
        self._has_ended = True
        for entry in self._roster.entries.values():
            entry.link.send(End(finished, failure))

    def changed(self) -> None:
        if self._has_begun:
            self._recorder.list_processes(self._roster)

    def say(self, text: str) -> None:
        self._recorder.say(text)

    def fault(self, text: str) -> None:
        self._recorder.tell_fault(self._membership.step, text)

    def lost(self, entry: NodeInfo, cause: str) -> None:
        if entry in self._roster.shards:
            self._set_back(f"{entry} {cause}")
        elif self._session is not None:
            self._session.scheduler.lose(entry)

    def _take_beat(self, sender: Peer, generation: int, beat: Heartbeat) -> None:
        if beat.asks_to_stop and sender in self._roster.entries:
            self._is_interrupted = True
            if self._session is not None:
                self._session.stop()
        entry = self._membership.hear(sender, generation, beat, self._now)
        if entry is not None and self._session is not None and not beat.has_computed:
            self._session.scheduler.rests(entry)

    def _proceed(self) -> None:
        """A session that can go on computes, which must wait until every message is read."""
        if not self.can_go_on:
            self.go_on()

    def go_on(self) -> None:
        if self._session is not None:
            self._session.now = self._now
        try:
            next(self._script, None)
        except WrongWorker as caught:
            self._dismiss(caught)
        except Undecided as undecided:
            self._recorder.set_aside(after=undecided.clean)
            raise
        if self._session is not None:
            self._membership.step = self._session.version

    def _set_back(self, cause: str) -> None:
        if self._session is not None:
            self._setbacks.append(f"step {self.step + 1}: {cause}")
            if len(self._setbacks) > (most := self._training.job.cluster.max_restarts):
                first = f" The first fault: {self._setbacks[0]}." if most else ""
                raise RunError(
                    f"{self._setbacks[-1]}, and cluster.max_restarts ({most}) is used up.{first} "
                    "The same command resumes from the last checkpoint."
                )
            self._begin_again()

    def _begin_again(self) -> None:
        self._membership.end_generation()
        self._session, self._script = None, self._run()

    def _dismiss(self, caught: WrongWorker) -> None:
        worker, work = caught.worker, caught.work
        clean = self._trust.clean_until(worker, self._membership.step)
        verdict = f"{worker} computes wrongly: two others agree on another answer"
        self._recorder.tell_fault(
            work.step, f"{verdict}. It is dropped, and nothing after step {clean} counts."
        )
        if worker in self._roster.shards:
            self._recorder.set_aside(after=0)
            raise RunError(
                f"step {work.step + 1}: {verdict}. It holds a shard, so nothing from step 1 on can "
                "be trusted, and the checkpoints are set aside. Run the job without that machine."
            )
        self._roster.ban(worker, verdict)
        self._clean_until = clean
        self._begin_again()
        if worker.peer in self._roster.entries:
            # The refusal must not be forgotten with the peer.
            worker.link.send(Refusal(verdict, by_audit=True))
            self._roster.remove(worker)
            self.changed()

    def _run(self) -> Waiting[None]:
        training, roster, recorder = self._training, self._roster, self._recorder
        if not (yield from self._meet()):
            recorder.stop()
            self.end(finished=False)
            return
        if not self._has_begun:
            recorder.introduce(roster)
        start, self._clean_until = recorder.resume(self._clean_until), None
        if not self._has_begun:
            self._trust.inherit(start.history.unaudited)
        self._membership.step, self._has_begun = start.step, True
        self._is_first_meeting = False
        shared = region_for(training, roster)
        bucket_floats = 0 if shared else self._bucket_floats
        cuts = bucket_cuts(training.model.declarations, bucket_floats)
        specs = cut_parameters(training.model.declarations, len(roster.shards), cuts)
        self._membership.begin_generation(start.frozen, bucket_floats, shared, self._now)
        stop_at = training.steps if self._lead.stop_at is None else self._lead.stop_at
        self._session = session = Session(
            training,
            start,
            self._mode(start),
            specs,
            roster,
            recorder,
            self._trust,
            self._timeouts,
            -1 if self._is_interrupted else stop_at,
        )
        # The first deal should be even, so it gives every worker a moment to get ready.
        until = self._now + _READY_SECONDS
        while not all(x.is_ready for x in roster.shards) or (
            self._now < until and not all(x.is_ready or x.is_silent for x in roster.workers)
        ):
            yield
        yield from session.checkpointer.load(start)
        del start, shared
        finished = yield from session.run(self.shortcut)
        if not finished:
            recorder.stop()
        self.end(finished)

    def _meet(self) -> Waiting[bool]:
        """False if a signal comes first."""
        since, timeout = self._now, self._training.job.cluster.timeout
        notice_at = since + _NOTICE_SECONDS
        while absent := some_of(self._roster.absent(with_workers=self._is_first_meeting)):
            if self._is_interrupted:
                return False
            if self._now - since > timeout:
                raise RunError(
                    f"{absent} did not join within {timeout:g} s. Start what is missing with the "
                    "address of this process, or raise cluster.timeout."
                )
            if self._now > notice_at:
                self._recorder.say(f"waiting for {absent}")
                notice_at = math.inf
            yield
        return True

    def _mode(self, start: StartState) -> FixedOrder:
        training = self._training
        if training.job.train.mode != "async":
            return FixedOrder(training, start.step)
        if self._lead.replay:
            return RecordedOrder(training, start.step, self._recorder.recorded_order(start.step))
        return ArrivalOrder(training, start.step, start.history.owed)
