"""The event loop around a `Node`: it carries the node's messages and keeps the time.

Local mode is an event loop whose node has every role, and which has no channel.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from singa_py.comm import Channel, Message, Peer
from singa_py.comm.segment import try_segment
from singa_py.errors import RunError, UserError
from singa_py.job import TrainingSpec
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.program import Program
from singa_py.server.coordinator.coordinator import CoordinatorSetup, PeerFailed
from singa_py.server.links import HEARTBEAT_SECONDS, Transport
from singa_py.server.runtime.node import Node
from singa_py.step.layout import COORDINATOR, Slot
from singa_py.step.protocol import Failed, Header, ProfileData
from singa_py.step.stopwatch import PHASES, Stopwatch

_TICK_SECONDS = 0.02
_MOST_SPANS = 50_000  # of each process in a profile's trace; the totals go on


class _Clock:
    """Counts only the time in which this process could have heard from others.

    Otherwise its peers would seem silent after a long computation, or after being suspended.
    """

    def __init__(self) -> None:
        self._now, self._real = 0.0, time.monotonic()

    def __call__(self) -> float:
        real = time.monotonic()
        self._now, self._real = self._now + min(real - self._real, HEARTBEAT_SECONDS), real
        return self._now


class _Profiler:
    """Collects the times of this process's phases and ops, until they are sent."""

    def __init__(self) -> None:
        self._room, self._loaded = _MOST_SPANS, Kernel.loading_seconds
        self._offset = time.time() - time.perf_counter()  # hosts share only the time of day
        self._data = ProfileData({}, [])

    def note(self, name: str, start: float, stop: float) -> None:
        seconds, loading = self._data.seconds, 0.0
        if name in PHASES:  # the totals leave out loading kernels, which only a first step pays
            loading, self._loaded = Kernel.loading_seconds - self._loaded, Kernel.loading_seconds
        seconds[name] = seconds.get(name, 0.0) + stop - start - loading
        if self._room:
            self._room -= 1
            self._data.spans.append((name, self._offset + start, stop - start))

    def take(self) -> ProfileData | None:
        data, self._data = self._data, ProfileData({}, [])
        return data if data.seconds else None


class EventLoop:
    def __init__(
        self,
        training: TrainingSpec,
        channel: Channel[Header] | None,
        slot: Slot,
        threads: int,
        notify: Callable[[str], None],
        setup: CoordinatorSetup | None,
    ) -> None:
        self._channel, self._stopwatch = channel, Stopwatch()
        self._own_messages: deque[Message[Header]] = deque()
        self._deaths: deque[tuple[str, str]] = deque()
        self._signals = 0
        self._failure: Failed | None = None
        self._profiler = _Profiler() if training.job.cluster.profile else None
        if channel is None:
            me = COORDINATOR
            transport = Transport(me, me, "", self._post, lambda _: None, is_alone=True)
        else:
            self._memory_probe = try_segment(1)
            transport = Transport(
                channel.me,
                channel.first,
                channel.node,
                self._post,
                channel.forget,
                channel.spans_hosts,
                is_fixed=channel.first == COORDINATOR,
                memory_probe=self._memory_probe.handle if self._memory_probe else None,
            )
        self._me = transport.me
        self._node = Node(training, transport, slot, threads, self._stopwatch, notify, setup)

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

    def report_death(self, slot_id: str, cause: str) -> None:
        """Tell the coordinator, if it is here, that a process has died. Safe from any thread."""
        self._deaths.append((slot_id, cause))

    def abort(self, status: int, message: str) -> None:
        """End the run with a failure that the supervisor has seen. Safe from any thread."""
        self._failure = Failed(status, message)

    def run(self) -> bool:
        """Take part until the run ends. True if it finished, and False if it was stopped."""
        node, has_ended = self._node, threading.Event()

        def keep_beating() -> None:
            while not has_ended.wait(HEARTBEAT_SECONDS):
                node.send_heartbeat()

        if self._profiler:
            self._stopwatch.timer = Program.timer = self._profiler.note
        node.say_hello()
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
        """Messages come first. The node computes only when none is waiting."""
        node, clock = self._node, _Clock()
        ticked_at, wait_seconds = 0.0, 0.0
        while node.finished is None:
            received, now = self._receive(wait_seconds), clock()
            wait_seconds = 0.0
            if received is not None:
                node.handle(*received, now)
            elif not (node.has_tasks and self._advance(now)):
                wait_seconds = _TICK_SECONDS
            if self._signals or now - ticked_at >= _TICK_SECONDS:
                ticked_at = now
                self._tick(now)
        return node.finished

    def _receive(self, timeout: float) -> tuple[Peer, Message[Header]] | None:
        if self._own_messages:
            return self._me, self._own_messages.popleft()
        if self._channel is None:
            if timeout:
                time.sleep(timeout)
            return None
        self._stopwatch.enter("waiting")
        return self._channel.receive(timeout)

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
            node.send_heartbeat()
            return  # so that a coordinator in this process reads that before it goes on
        while self._deaths and node.coordinator:
            node.coordinator.report_death(*self._deaths.popleft())
        if self._profiler and (data := self._profiler.take()):
            node.send_profile(data)
        node.tick(now)

    def _post(self, to: Peer, message: Message[Header]) -> None:
        """A message to this process itself is handed over without a copy."""
        if to == self._me or self._channel is None:
            self._own_messages.append(message)
        else:
            self._channel.send(to, message)
