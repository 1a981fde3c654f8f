"""The channel between processes of one machine: ZeroMQ over sockets in a private folder."""

import math
import os
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from singa_py.comm.channel import CLOSE_SECONDS, Channel
from singa_py.comm.message import Codec, H, Message

# A socket's path holds 103 bytes on macOS and 107 on Linux; this leaves room for our two names.
_LONGEST_PARENT = 75
# Polls take milliseconds in a C int, which a very long timeout would overflow.
_LONGEST_POLL_SECONDS = 3600.0


def make_socket_folder() -> Path:
    """A new folder that only this user can enter, for one job. The caller removes it."""
    parent = tempfile.gettempdir()
    # ZeroMQ takes addresses as UTF-8 text, which not every path is.
    usable = len(os.fsencode(parent)) <= _LONGEST_PARENT and parent.isprintable()
    return Path(tempfile.mkdtemp(prefix="singa-py-", dir=parent if usable else "/tmp"))


class ZmqChannel(Channel[H]):
    """Each rank pulls from one socket and pushes to one for each peer.

    Unlike ROUTER, PUSH keeps messages for a peer that has not started yet. The queues have no
    limit, so nothing blocks or is dropped: the protocol above bounds what is in flight.
    """

    def __init__(self, header_type: Any, folder: Path, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._codec = Codec[H](header_type, rank, size)
        self._folder = folder
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._context.setsockopt(zmq.RECONNECT_IVL, 10)
        self._context.setsockopt(zmq.LINGER, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(self._address(rank))
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._lent: deque[tuple[int, zmq.MessageTracker]] = deque()

    def send(self, to: int, message: Message[H]) -> None:
        envelope = self._codec.encode(to, message)
        outbox = self._outboxes.get(to)
        if outbox is None:
            outbox = self._outboxes[to] = self._context.socket(zmq.PUSH)
            outbox.connect(self._address(to))
        while self._lent and self._lent[0][1].done:
            self._lent.popleft()
        left = len(message.arrays)
        outbox.send(envelope, zmq.SNDMORE if left else 0)
        for array in message.arrays:
            left -= 1
            flags = zmq.SNDMORE if left else 0
            if array.nbytes < zmq.COPY_THRESHOLD:
                outbox.send(array.data, flags)
            else:
                self._lent.append((to, outbox.send(array.data, flags, copy=False, track=True)))

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._lent:
            to, tracker = self._lent[0]
            if tracker.done:
                self._lent.popleft()
            elif time.monotonic() >= deadline:
                raise TimeoutError(f"rank {to} did not take a message within {timeout:g} s")
            else:
                with suppress(zmq.NotDone):
                    tracker.wait(_poll_seconds(deadline))

    def receive(self, timeout: float) -> tuple[int, Message[H]] | None:
        deadline = time.monotonic() + timeout
        while True:
            if self._poller.poll(math.ceil(1000 * _poll_seconds(deadline))):
                if received := self._read():
                    return received
            elif time.monotonic() >= deadline:
                return None

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        self._context.destroy(linger=math.ceil(1000 * min(timeout, _LONGEST_POLL_SECONDS)))

    def _address(self, rank: int) -> str:
        return f"ipc://{self._folder}/{rank}"

    def _read(self) -> tuple[int, Message[H]] | None:
        frames = [self._inbox.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._inbox.recv(copy=False))
        envelope = self._codec.decode(frames.pop(0).bytes)
        if envelope is None or envelope.nbytes != [len(frame) for frame in frames]:
            return None
        arrays = []
        for frame, dtype in zip(frames, envelope.dtypes, strict=True):
            # A large frame has memory of its own; a small one lies anywhere in a read buffer.
            array = np.frombuffer(frame.buffer, dtype)
            arrays.append(array if array.flags.aligned else array.copy())
        return envelope.sender, Message(envelope.header, tuple(arrays))


def _poll_seconds(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.0), _LONGEST_POLL_SECONDS)
