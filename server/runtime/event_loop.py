"""The shell around one process's roles: it carries their messages and keeps the time.

Local mode is a host with every role and no channel.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from singa_py.comm import Channel, Message, Peer
from singa_py.comm.segment import try_segment
from singa_py.errors import RunError, UserError
from singa_py.job import Training
from singa_py.kernels.runtime.program import Program
from singa_py.server.coordinator.coordinator import CoordinatorSetup, PeerFailed
from singa_py.server.links import HEARTBEAT_SECONDS, Transport
from singa_py.server.reporting.profile import Profiler
from singa_py.server.runtime.node import Node
from singa_py.step.layout import COORDINATOR, Slot
from singa_py.step.protocol import Failed, Header
from singa_py.step.stopwatch import Stopwatch

_TICK_SECONDS = 0.02


class _Clock:
    """Counts only time in which we could have heard from others.

    After a long computation, or a job that was suspended, peers are not silent: we were deaf.
    """

    def __init__(self) -> None:
        self._now, self._real = 0.0, time.monotonic()

    def __call__(self) -> float:
        real = time.monotonic()
        self._now, self._real = self._now + min(real - self._real, HEARTBEAT_SECONDS), real
        return self._now


class EventLoop:
    def __init__(
        self,
        training: Training,
        channel: Channel[Header] | None,
        slot: Slot,
        threads: int,
        notify: Callable[[str], None],
        lead: CoordinatorSetup | None,
    ) -> None:
        self._channel, self._stopwatch = channel, Stopwatch()
        self._own_messages: deque[Message[Header]] = deque()
        self._deaths: deque[tuple[str, str]] = deque()
        self._signals = 0
        self._failure: Failed | None = None
        self._notes = Profiler() if training.job.cluster.profile else None
        if channel is None:
            transport = Transport(
                COORDINATOR, COORDINATOR, "", self._post, lambda _: None, is_alone=True
            )
        else:
            self._memory_probe = try_segment(1)
            place = channel.me, channel.first, channel.node
            transport = Transport(
                *place,
                self._post,
                channel.forget,
                channel.spans_hosts,
                is_fixed=channel.first == COORDINATOR,
                memory_probe=self._memory_probe.handle if self._memory_probe else None,
            )
        self._me = transport.me
        self._node = Node(training, transport, slot, threads, self._stopwatch, notify, lead)

    @property
    def step(self) -> int:
        return self._node.steps_done

    @property
    def name(self) -> str | None:
        """Such as "worker 3", once the coordinator has admitted this process."""
        return self._node.name

    def interrupt(self) -> None:
        """Ask the run to save and stop. Safe in a signal handler."""
        self._signals += 1

    def report_death(self, lineage: str, cause: str) -> None:
        """For the coordinator's process. Safe from any thread."""
        self._deaths.append((lineage, cause))

    def abort(self, status: int, message: str) -> None:
        """End the run with a failure that the launcher has seen. Safe from any thread."""
        self._failure = Failed(status, message)

    def run(self) -> bool:
        """Take part until the run ends, and say whether it finished or was stopped."""
        node, has_ended = self._node, threading.Event()

        def keep_beating() -> None:
            while not has_ended.wait(HEARTBEAT_SECONDS):
                node.beat()

        if self._notes:
            self._stopwatch.timer = Program.timer = self._notes.note
        node.greet()
        heart = threading.Thread(target=keep_beating, daemon=True)
        heart.start()
        try:
            return self._serve()
        except Exception as error:
            if node.coordinator:
                status = error.status if isinstance(error, UserError) else RunError.status
                node.fail(Failed(status, str(error)))
            raise
        finally:
            Program.timer = None
            has_ended.set()
            heart.join()

    def _serve(self) -> bool:
        node, clock = self._node, _Clock()
        ticked_at, patience = 0.0, 0.0
        while node.finished is None:
            received, now = self._next(patience), clock()
            patience = 0.0
            if received is not None:
                node.handle(*received, now)
            elif not (node.has_tasks and self._advance(now)):
                patience = _TICK_SECONDS
            if self._signals or now - ticked_at >= _TICK_SECONDS:
                ticked_at = now
                self._tick(now)
        return node.finished

    def _next(self, patience: float) -> tuple[Peer, Message[Header]] | None:
        if self._own_messages:
            return self._me, self._own_messages.popleft()
        if self._channel is None:
            if patience:
                time.sleep(patience)
            return None
        self._stopwatch.enter("waiting")
        return self._channel.receive(patience)

    def _advance(self, now: float) -> bool:
        try:
            with self._channel.computing() if self._channel else nullcontext():
                return self._node.advance(now)
        except UserError as error:
            # The job is at fault, and would end every worker in turn.
            if not self._node.coordinator:
                self._node.fail(Failed(error.status, str(error)))
            raise

    def _tick(self, now: float) -> None:
        node = self._node
        if self._failure is not None:
            raise PeerFailed(self._failure)
        if self._signals:
            self._signals, node.asks_to_stop = 0, True
            node.beat()
            return  # so that a coordinator here hears of it before it goes on
        while self._deaths and node.coordinator:
            node.coordinator.report_death(*self._deaths.popleft())
        if self._notes and (notes := self._notes.take()):
            node.tell(notes)
        node.tick(now)

    def _post(self, to: Peer, message: Message[Header]) -> None:
        if to == self._me or self._channel is None:
            self._own_messages.append(message)
        else:
            self._channel.send(to, message)
