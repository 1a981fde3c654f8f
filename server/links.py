"""How a process sends messages, and how those between the coordinator and a shard are numbered.

A channel keeps messages in order, and loses some only when a connection breaks. The numbers show
such a loss. Nothing is sent again: the run goes back to a checkpoint instead.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from singa_py.comm import Message, Peer
from singa_py.comm.segment import SegmentHandle
from singa_py.step.protocol import Body, Departed, Member, Post, Welcome
from singa_py.step.shares import split_evenly

HEARTBEAT_SECONDS = 0.5
FAN_OUT = 16
"""To more processes than this, `spread` sends through shards."""


class Transport(NamedTuple):
    """What a node knows of its channel."""

    me: Peer
    coordinator: Peer
    machine: str
    post: Post
    forget: Callable[[Peer], None]
    spans_hosts: bool = False
    is_alone: bool = False
    """No other process can ever join."""
    is_fixed: bool = False
    """No process can be replaced, as under MPI."""
    memory_probe: SegmentHandle | None = None


def spread(
    news: Welcome | Departed, members: Sequence[Member], generation: int, post: Post
) -> None:
    """Send a message that lists processes to many processes, down a tree of shards.

    Each receiver calls this for the message's `others`, so no one sends every copy of the list.
    Only shards pass it on, since the run cannot go on without any of them anyway.
    """
    shards = [member for member in members if member.shard is not None]
    workers = [member for member in members if member.shard is None]
    if len(members) <= FAN_OUT or not shards:
        branches = [[member] for member in members]
    else:
        count = min(FAN_OUT, len(shards))
        pairs = zip(
            split_evenly(len(shards), count), split_evenly(len(workers), count), strict=True
        )
        branches = [shards[slice(*own)] + workers[slice(*theirs)] for own, theirs in pairs]
    for first, *others in branches:
        if isinstance(news, Welcome):
            news = replace(news, number=first.number, shard=first.shard)
        post(first.peer, Message((generation, 0, replace(news, others=tuple(others)))))


class CoordinatorLink:
    """One end of the traffic between the coordinator and a process, for one generation."""

    def __init__(self, peer: Peer, generation: int, post: Post) -> None:
        self._peer, self.generation, self._post = peer, generation, post
        self.sent = self._received = 0
        self.has_lost = False

    def send(self, body: Body, arrays: tuple[np.ndarray, ...] = ()) -> None:
        self._post(self._peer, Message((self.generation, 0, body), arrays))

    def send_numbered(self, body: Body, arrays: tuple[np.ndarray, ...] = ()) -> None:
        self._post(self._peer, Message((self.generation, self.sent + 1, body), arrays))
        self.sent += 1  # only now, or the heartbeat thread could announce it before it is sent

    def accepts(self, number: int) -> bool:
        """False for a repeated message, and for every message after a loss."""
        self.expect(number - 1)
        if self.has_lost or number <= self._received:
            return False
        self._received = number
        return True

    def expect(self, sent: int) -> None:
        """The other end says that it has sent this many numbered messages."""
        self.has_lost |= sent > self._received
