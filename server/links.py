"""A process's way out, and its numbered messages to or from the coordinator in one epoch.

A channel keeps order, and loses messages only when a connection breaks. So a loss is not mended
here, only noticed; the run then goes back to a checkpoint.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.comm.segment import SegmentHandle
from singa_py.step.protocol import Body, Post

HEARTBEAT_SECONDS = 0.5


class Transport(NamedTuple):
    """What a member knows of its channel."""

    me: Peer
    first: Peer
    node: str
    post: Post
    forget: Callable[[Peer], None]
    spans_hosts: bool = False
    is_alone: bool = False
    """No other process can ever join."""
    is_fixed: bool = False
    """No process can be replaced, as under MPI."""
    memory_probe: SegmentHandle | None = None


class CoordinatorLink:
    def __init__(self, peer: Peer, generation: int, post: Post) -> None:
        self._peer, self.generation, self._post = peer, generation, post
        self.sent = self._received = 0
        self.has_lost = False

    def send(self, body: Body, arrays: tuple[np.ndarray, ...] = ()) -> None:
        self._post(self._peer, Message((self.generation, 0, body), arrays))

    def send_numbered(self, body: Body, arrays: tuple[np.ndarray, ...] = ()) -> None:
        self._post(self._peer, Message((self.generation, self.sent + 1, body), arrays))
        self.sent += 1  # only now, as a beat from the other thread must not overtake its count

    def accepts(self, number: int) -> bool:
        """False for a repeat, and for everything after a loss."""
        self.expect(number - 1)
        if self.has_lost or number <= self._received:
            return False
        self._received = number
        return True

    def expect(self, sent: int) -> None:
        self.has_lost |= sent > self._received
