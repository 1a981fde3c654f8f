"""The shell around one process's roles: it carries their messages and keeps the time.

Local mode is a host with every role and no channel.
"""

import hashlib
import os
import socket
import time
from collections import deque

from singa_py.comm import Channel, Message
from singa_py.errors import RunError
from singa_py.job import Training
from singa_py.job.identity import identity
from singa_py.kernels import NUMERICS
from singa_py.nn.weights import Weights
from singa_py.server.coordinator import Coordinator
from singa_py.server.layout import COORDINATOR, Layout
from singa_py.server.partition import cut_parameters
from singa_py.server.protocol import End, ForShard, ForWorker, Header, Hello, Interrupt
from singa_py.server.recorder import Recorder
from singa_py.server.shard import Shard
from singa_py.workers.stopwatch import Stopwatch
from singa_py.workers.worker import Worker

_SIGNAL_CHECK_SECONDS = 0.1


class Host:
    def __init__(
        self,
        training: Training,
        weights: Weights,
        channel: Channel[Header] | None,
        recorder: Recorder | None,
    ) -> None:
        """`recorder` is for the coordinator's rank alone."""
        servers = training.job.cluster.servers
        self._rank, size = (channel.me, channel.size) if channel else (COORDINATOR, 1)
        self._training, self._channel, self._stopwatch = training, channel, Stopwatch()
        self._own_messages: deque[Message[Header]] = deque()
        self._signals = 0
        self._layout = layout = Layout(size - servers, servers)
        parts = cut_parameters(weights.declarations, len(layout.shard_ranks))
        if self._rank in layout.worker_ranks:
            number = layout.worker_ranks.index(self._rank)
            self._worker = Worker(number, training, weights, parts, self._stopwatch, self._send)
        if self._rank in layout.shard_ranks:
            # A shard beside a worker updates that worker's weights in place.
            self._shard = Shard(
                self._rank, parts[self._rank], weights.trained, training, layout, self._send
            )
        if recorder is not None:
            self._coordinator = Coordinator(training, layout, parts, recorder, self._send)

    def interrupt(self) -> None:
        """Ask the run to save and stop. Safe in a signal handler."""
        self._signals += 1

    def run(self, threads: int) -> bool:
        """Take part until the run ends, and say whether it finished or was stopped."""
        summary = repr((NUMERICS, sorted(identity(self._training.record).items())))
        fingerprint = hashlib.sha256(summary.encode()).hexdigest()
        self._send(
            COORDINATOR, Message(Hello(fingerprint, socket.gethostname(), os.getpid(), threads))
        )
        while True:
            sender, message = self._next()
            if isinstance(message.header, End):
                return message.header.finished
            if isinstance(message.header, ForWorker):
                self._stopwatch.enter("compute")
                self._worker.handle(sender, message)
            else:
                self._stopwatch.enter("update")
                role = self._shard if isinstance(message.header, ForShard) else self._coordinator
                role.handle(sender, message)

    def _send(self, to: int, message: Message[Header]) -> None:
        if to == self._rank or self._channel is None:
            self._own_messages.append(message)
        else:
            before = self._stopwatch.enter("communication")
            self._channel.send(to, message)
            self._stopwatch.enter(before)

    def _next(self) -> tuple[int, Message[Header]]:
        timeout, silent_since = self._training.job.cluster.timeout, time.monotonic()
        while True:
            if self._signals:
                self._signals = 0
                self._send(COORDINATOR, Message(Interrupt()))
            if self._own_messages or self._channel is None:
                return self._rank, self._own_messages.popleft()
            self._stopwatch.enter("waiting")
            if received := self._channel.receive(_SIGNAL_CHECK_SECONDS):
                return received
            if time.monotonic() - silent_since > timeout:
                raise RunError(
                    f"heard from no other process for {timeout:g} s, so one may be frozen. "
                    "The same command resumes; if steps take that long, raise cluster.timeout."
                )
