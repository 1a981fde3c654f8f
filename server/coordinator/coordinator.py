"""The coordinator admits processes and runs a `Session`. After a fault it begins another.

Each session is one generation: one set of shards that goes on from one checkpoint.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.comm import Peer
from singa_py.comm.segment import SharedSegment
from singa_py.errors import RunError
from singa_py.job import TrainingSpec
from singa_py.run.divergence import some_of
from singa_py.server.checkpoint.state import StartState
from singa_py.server.coordinator.audit import UnauditedWork, Undecided, WrongWorker
from singa_py.server.coordinator.membership import Membership
from singa_py.server.coordinator.session import BurstLeader, Session
from singa_py.server.links import Transport
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.roster import NodeInfo, Roster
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
from singa_py.step.waiting import Waiting, needs_no_message

# From these sizes on, a bucket of the gradient is worth a message of its own.
_BUCKET_FLOATS_ACROSS_HOSTS, _BUCKET_FLOATS_ON_ONE_MACHINE = 1 << 15, 1 << 18
_NOTICE_SECONDS = 10.0
_READY_SECONDS = 5.0
_STATUS_SECONDS = 1.0
_ABSENT_SECONDS = 0.1  # between two lists of those who have yet to join
_TO_BEGIN = "the processes to join"


class CoordinatorSetup(NamedTuple):
    """What only the coordinator's process is given."""

    layout: Layout
    recorder: Recorder
    stop_at: int | None = None
    """Save and stop at this step, as for a signal."""
    replay: bool = False
    """In mode "async", follow the recorded order."""


class PeerFailed(RunError):
    """The run ends with a failure that another process met and reported."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.message)
        self.status = failure.status


class Coordinator:
    def __init__(
        self,
        training: TrainingSpec,
        setup: CoordinatorSetup,
        transport: Transport,
        share_memory: Callable[[Roster], SharedSegment | None],
    ) -> None:
        """`share_memory` makes the memory in which these processes can take steps, if they can."""
        self._training, self._setup, self._recorder = training, setup, setup.recorder
        self._membership = Membership(training, setup.layout, transport, self)
        self._roster, self._share_memory = self._membership.roster, share_memory
        if setup.layout == Layout(1, 0) or training.job.train.mode == "local":
            self._bucket_floats = 0
        elif transport.spans_hosts:
            self._bucket_floats = _BUCKET_FLOATS_ACROSS_HOSTS
        else:
            self._bucket_floats = _BUCKET_FLOATS_ON_ONE_MACHINE
        self._unaudited, self._timeouts = (
            UnauditedWork(),
            Timeouts(training.job.cluster.frozen_after),
        )
        self._session: Session | None = None
        self._now = self._status_at = 0.0
        self._has_begun = self._is_interrupted = self._has_ended = False
        self._has_roster_changed = False
        self._restarts: list[str] = []
        self._awaits_all_workers = True  # after a fault, some workers may be gone for good
        self._clean_until: int | None = None  # the step that an audit has sent the run back to
        self._generator, self._awaited = self._run(), _TO_BEGIN
        self.bursts: BurstLeader | None = None
        """Set by the node when it is welcomed, if this generation's steps need no messages."""
        self.send_heartbeats = self._membership.send_heartbeats

    @property
    def step(self) -> int:
        return session.version if (session := self._session) else self._membership.step

    @property
    def can_go_on(self) -> bool:
        """Whether `go_on` has computing to do, rather than waiting for a message."""
        return needs_no_message(self._awaited)

    def handle(
        self, sender: Peer, header: Header, arrays: tuple[np.ndarray, ...], now: float
    ) -> None:
        (generation, number, body), self._now = header, now
        assert isinstance(body, ForCoordinator)
        if self._has_ended:
            return
        # Most messages change nothing that the run waits for, and looking can cost a pass over
        # all open work. A tick looks in any case.
        was_live = (node := self._roster.nodes.get(sender)) is not None and node.is_live
        is_news = not was_live
        if isinstance(body, Hello):
            self._membership.admit(sender, body, now)
            self._awaits_all_workers &= not body.has_taken_part
        elif isinstance(body, Heartbeat):
            self._take_heartbeat(sender, generation, body)
            is_news |= body.asks_to_stop
        elif (node := self._membership.hear(sender, generation, None, now)) is None:
            return
        elif isinstance(body, Failed):
            raise PeerFailed(Failed(body.status, f"{node.name}: {body.message}"))
        elif isinstance(body, ProfileData):
            self._recorder.profile.add(node.name, body)
        elif node.link.accepts(number) and self._session is not None:
            self._session.now = now
            is_news |= self._session.handle(sender, body, arrays)
        if is_news:
            self._resume_if_waiting()

    def tick(self, now: float) -> None:
        if self._has_ended:
            return
        self._now = now
        self._membership.check(now, self._timeouts.silent_after, self._is_interrupted)
        if broken := next((node for node in self._roster.shards if node.link.has_lost), None):
            cause = f"the connection to {broken} broke"
            self.on_fault(cause)
            self._restart(cause)
        if self._has_roster_changed:
            self._has_roster_changed = False
            self._recorder.list_processes(self._roster)
        self._resume_if_waiting()
        if self._session is not None and not self._has_ended:
            self._session.watch()
        self._recorder.folder.check_saves()
        if now - self._status_at > _STATUS_SECONDS:
            self._status_at = now
            self._recorder.write_status(self._membership.step, self._roster, self._awaited)

    def go_on(self) -> None:
        if self._session is not None:
            self._session.now = self._now
        try:
            self._awaited = next(self._generator, "the run to end")
        except WrongWorker as wrong:
            self._dismiss(wrong)
        except Undecided as undecided:
            self._recorder.set_aside(after=undecided.clean)
            raise
        if self._session is not None:
            self._membership.step = self._session.version

    def report_death(self, slot_id: str, cause: str) -> None:
        """News from the supervisor, which has told the user already."""
        self._recorder.log_fault(self.step if self._has_begun else None, cause)
        self._awaits_all_workers = False
        if (node := self._roster.in_slot(slot_id)) is not None:
            self._membership.drop(node, "died")

    def end(self, finished: bool, failure: Failed | None = None) -> None:
        self._has_ended = True
        for node in self._roster.nodes.values():
            node.link.send(End(finished, failure))

    def on_roster_change(self) -> None:
        self._has_roster_changed = self._has_begun

    def on_notice(self, text: str) -> None:
        self._recorder.say(text)

    def on_fault(self, text: str) -> None:
        self._recorder.tell_fault(self._membership.step, text)

    def on_loss(self, node: NodeInfo, cause: str) -> None:
        if self._roster.shard_of(node) is not None:
            self._restart(f"{node} {cause}")
        elif self._session is not None:
            self._session.scheduler.lose(node)

    def _take_heartbeat(self, sender: Peer, generation: int, heartbeat: Heartbeat) -> None:
        if heartbeat.asks_to_stop and sender in self._roster.nodes:
            self._is_interrupted = True
            if self._session is not None:
                self._session.stop()
        node = self._membership.hear(sender, generation, heartbeat, self._now)
        if node is not None and self._session is not None and not heartbeat.has_computed:
            self._session.scheduler.note_idle(node)

    def _resume_if_waiting(self) -> None:
        """Computing is left to the event loop, which first reads every message that has come."""
        if not self.can_go_on:
            self.go_on()

    def _restart(self, cause: str) -> None:
        """Go back to the last checkpoint, as often as cluster.max_restarts allows."""
        if self._session is None:
            return
        self._restarts.append(f"step {self.step + 1}: {cause}")
        if len(self._restarts) > (most := self._training.job.cluster.max_restarts):
            first = f" The first fault: {self._restarts[0]}." if most else ""
            raise RunError(
                f"{self._restarts[-1]}, and cluster.max_restarts ({most}) is used up.{first} "
                "The same command resumes from the last checkpoint."
            )
        self._end_generation()

    def _end_generation(self) -> None:
        self._membership.end_generation()
        self._session, self._generator, self._awaited = None, self._run(), _TO_BEGIN

    def _dismiss(self, wrong: WrongWorker) -> None:
        worker, work = wrong.worker, wrong.work
        clean = self._unaudited.clean_until(worker, self._membership.step)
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
        self._end_generation()
        if worker.peer in self._roster.nodes:
            # `Membership.drop` would discard its queued messages, this refusal among them.
            worker.link.send(Refusal(verdict, by_audit=True))
            self._roster.remove(worker)
            self.on_roster_change()

    def _run(self) -> Waiting[None]:
        """One generation, from waiting for its processes to the end of the run."""
        training, roster, recorder = self._training, self._roster, self._recorder
        if not (yield from self._wait_for_processes()):
            recorder.stop()
            self.end(finished=False)
            return
        if not self._has_begun:
            recorder.introduce(roster)
        start, self._clean_until = recorder.resume(self._clean_until), None
        if not self._has_begun:
            self._unaudited.inherit(start.loop.unaudited)
        self._membership.step, self._has_begun, self._awaits_all_workers = start.step, True, False
        shared = self._share_memory(roster)
        bucket_floats = 0 if shared else self._bucket_floats
        cuts = bucket_cuts(training.declarations, bucket_floats)
        specs = cut_parameters(training.declarations, len(roster.shards), cuts)
        self._membership.begin_generation(bucket_floats, shared, self._now)
        stop_at = training.steps if self._setup.stop_at is None else self._setup.stop_at
        self._session = session = Session(
            training,
            start,
            self._order(start),
            specs,
            roster,
            recorder,
            self._unaudited,
            self._timeouts,
            -1 if self._is_interrupted else stop_at,
        )
        yield from self._wait_until_ready()
        yield from session.checkpointer.load(start)
        del start, shared  # this frame lasts as long as the run
        finished = yield from session.run(self.bursts)
        if not finished:
            recorder.stop()
        self.end(finished)

    def _wait_for_processes(self) -> Waiting[bool]:
        """False if a stop signal comes first."""
        since, timeout = self._now, self._training.job.cluster.timeout
        notice_at, listed_at, absent = since + _NOTICE_SECONDS, -math.inf, ""
        while not self._roster.is_complete(self._awaits_all_workers):
            if self._now - listed_at > _ABSENT_SECONDS:
                listed_at, absent = (
                    self._now,
                    some_of(self._roster.absent(self._awaits_all_workers)),
                )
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
            yield f"{absent} to join"
        return True

    def _wait_until_ready(self) -> Waiting[None]:
        """Every worker gets a moment to be ready too, so that the first step is split evenly."""
        roster, until = self._roster, self._now + _READY_SECONDS
        for shard in roster.shards:
            while not shard.is_ready:
                yield "the processes to be ready"
        for worker in roster.workers:
            while self._now < until and not worker.is_ready:
                if worker.is_silent or worker.peer not in roster.nodes:
                    break
                yield "the processes to be ready"

    def _order(self, start: StartState) -> FixedOrder:
        training = self._training
        if training.job.train.mode != "async":
            return FixedOrder(training, start.step)
        if self._setup.replay:
            recorded = self._recorder.folder.recorded_order(start.step)
            return RecordedOrder(training, start.step, recorded)
        return ArrivalOrder(training, start.step, start.loop.owed)
