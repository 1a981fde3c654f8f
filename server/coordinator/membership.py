"""The coordinator's side of joining, leaving and falling silent."""

import math
import secrets
from typing import Protocol

import numpy as np

from singa_py.comm import Peer
from singa_py.comm.segment import SharedSegment
from singa_py.errors import PeerLost, RunError, StoppedUnsaved
from singa_py.job import Training
from singa_py.server.links import HEARTBEAT_SECONDS, CoordinatorLink, Transport
from singa_py.server.roster import NodeInfo, Roster
from singa_py.step.layout import Layout
from singa_py.step.protocol import (
    CoordinatorHeartbeat,
    Departed,
    Heartbeat,
    Hello,
    UnknownSender,
    Welcome,
)

GENERATIONS_PER_COORDINATOR = 1 << 20
"""Epochs count up from a random multiple of this, so those of two coordinators never meet."""
_WELCOME_AGAIN_SECONDS = 5.0


class Events(Protocol):
    def changed(self) -> None: ...
    def say(self, text: str) -> None: ...
    def fault(self, text: str) -> None: ...
    def lost(self, entry: NodeInfo, cause: str) -> None:
        """Nothing more can be expected of what it was given."""


class Membership:
    def __init__(
        self, training: Training, layout: Layout, transport: Transport, events: Events
    ) -> None:
        self.roster, self._cluster = Roster(training, layout), training.job.cluster
        self._transport, self._events, self._lost_after = transport, events, math.inf
        self._generation = (1 + secrets.randbits(40)) * GENERATIONS_PER_COORDINATOR
        self._frozen: np.ndarray | None = None  # None between epochs
        self._bucket_floats = 0
        self._shared: SharedSegment | None = None
        self._surplus_since: dict[Peer, float] = {}
        self._deserted_at: float | None = None
        self._has_had_workers = False
        self.step = 0

    def end_generation(self) -> None:
        self._generation, self._frozen, self._shared = self._generation + 1, None, None
        for entry in self.roster.entries.values():
            entry.link, entry.is_ready = self._link(entry.peer), False
            entry.welcomes = 0

    def begin_generation(
        self, frozen: np.ndarray, bucket_floats: int, shared: SharedSegment | None, now: float
    ) -> None:
        self._frozen, self._bucket_floats, self._shared = frozen, bucket_floats, shared
        for entry in self.roster.entries.values():
            self._welcome(entry, now)

    def pulse(self) -> None:
        """Safe from another thread."""
        for entry in list(self.roster.entries.values()):
            link = entry.link
            link.send(CoordinatorHeartbeat(link.sent, self.step, self._lost_after))

    def meet(self, peer: Peer, hello: Hello, now: float) -> None:
        roster = self.roster
        if peer in roster.entries:
            return
        if (refusal := roster.refusal(hello)) is not None:
            if roster.is_surplus(hello):
                # It may be for a server that has just died. It will ask again.
                asked_at = self._surplus_since.setdefault(peer, now)
                if any(shard.heard_at < asked_at + HEARTBEAT_SECONDS for shard in roster.shards):
                    return
            self._link(peer).send(refusal)
            who = f"a {hello.slot.role} on {hello.host}"
            self._events.fault(f"{who} is refused, as {refusal.reason}")
            return
        number = roster.number_for(hello)
        if (before := roster.predecessor(hello)) is not None:
            self._events.fault(f"{before} is replaced")
            self.drop(before, "was replaced")  # which may end the epoch
        entry = NodeInfo(peer, hello, number, self._link(peer), now, now)
        roster.add(entry)
        self._has_had_workers |= bool(roster.workers)
        self._welcome(entry, now)
        self._events.changed()

    def hear(
        self, peer: Peer, generation: int, beat: Heartbeat | None, now: float
    ) -> NodeInfo | None:
        """The sender, if it is known and speaks in the present epoch."""
        entry = self.roster.entries.get(peer)
        if entry is None:
            if beat is not None:
                self._link(peer).send(UnknownSender())
            return None
        entry.heard_at, entry.is_silent = now, False
        if generation == self._generation:
            entry.answered_at, entry.is_ready = now, True
            if beat is not None:
                entry.link.expect(beat.sent)
                entry.link.has_lost |= beat.has_lost
                entry.has_computed = beat.has_computed
            return entry
        if beat and now - entry.answered_at > _WELCOME_AGAIN_SECONDS * 2 ** (entry.welcomes - 1):
            # It missed its Welcome, or took a late one of an earlier coordinator.
            if entry.is_ready:
                entry.is_ready = False
                self._events.lost(entry, "lost its place in the run")
            self._welcome(entry, now)
        return None

    def check(self, now: float, timeouts: float, is_stopping: bool) -> None:
        """A worker silent for `patience` loses its tasks, and is dropped when it counts as frozen.

        A shard has nobody to stand in for it, so the run waits for it, or for its replacement.
        """
        self._check_for_workers(now)
        cluster, shards = self._cluster, set(self.roster.shards)
        frozen_after = max(cluster.frozen_after, timeouts)
        hopeless_after = 1.5 * frozen_after  # by then its own launcher would have acted
        self._lost_after = hopeless_after if self._transport.is_fixed else math.inf
        for entry in list(self.roster.entries.values()):
            silence = now - entry.heard_at
            if entry not in shards and silence > frozen_after:
                self._events.fault(f"{entry} is dropped after {silence:.0f} s of silence")
                self.drop(entry, "was dropped")
            elif is_stopping and silence > hopeless_after:
                raise StoppedUnsaved(
                    f"stopped by a signal without saving, as {entry} is silent. "
                    "The same command resumes from the last checkpoint."
                )
            elif silence > self._lost_after:
                raise PeerLost(
                    f"{entry} has been silent for {silence:.0f} s after step {self.step}"
                )
            elif silence > cluster.timeout:
                raise RunError(
                    f"step {self.step + 1}: {entry} has been silent for {cluster.timeout:g} s "
                    "(cluster.timeout). The same command resumes from the last checkpoint."
                )
            elif not entry.is_silent and silence > timeouts:
                entry.is_silent = True
                if entry not in shards:
                    self._events.lost(entry, "is silent")
                self._events.fault(f"{entry} is silent")

    def _check_for_workers(self, now: float) -> None:
        """Workers that have gone may come back at any time. That none ever came is a mistake."""
        if self.roster.workers or self._frozen is None:
            self._deserted_at = None
        elif self._deserted_at is None:
            self._deserted_at = now
            self._events.say("waiting for a worker to join")
        elif not self._has_had_workers and now - self._deserted_at > self._cluster.timeout:
            raise RunError(
                f"no worker joined within {self._cluster.timeout:g} s (cluster.timeout). Start one "
                "with the command above, and see that no firewall stands between the hosts."
            )

    def drop(self, entry: NodeInfo, cause: str) -> None:
        self._events.lost(entry, cause)
        self.roster.remove(entry)
        self._transport.forget(entry.peer)
        for other in self.roster.entries.values():
            other.link.send(Departed(entry.peer))
        self._events.changed()

    def _link(self, peer: Peer) -> CoordinatorLink:
        return CoordinatorLink(peer, self._generation, self._transport.post)

    def _welcome(self, entry: NodeInfo, now: float) -> None:
        if self._frozen is None:
            return
        shards = self.roster.shards
        shard = shards.index(entry) if entry in shards else None
        peers = [holder.peer for holder in shards]
        shared = self._shared.handle if self._shared else None
        welcome = Welcome(peers, entry.number, shard, self._bucket_floats, self.step, shared)
        entry.link.send(welcome, (self._frozen,))
        entry.answered_at, entry.welcomes = now, entry.welcomes + 1
