"""The coordinator's side of processes joining, leaving and falling silent."""

import math
import secrets
from collections.abc import Collection
from typing import Protocol

from singa_py.comm import Peer
from singa_py.comm.segment import SharedSegment
from singa_py.errors import PeerLost, RunError, StoppedUnsaved
from singa_py.job import TrainingSpec
from singa_py.server.links import HEARTBEAT_SECONDS, CoordinatorLink, Transport, spread
from singa_py.server.roster import NodeInfo, Roster
from singa_py.step.layout import Layout
from singa_py.step.protocol import (
    CoordinatorHeartbeat,
    Departed,
    Heartbeat,
    Hello,
    Member,
    UnknownSender,
    Welcome,
)

GENERATIONS_PER_COORDINATOR = 1 << 20
"""A coordinator counts generations from a random multiple of this, so no two share a number."""
_WELCOME_AGAIN_SECONDS = 5.0


class Events(Protocol):
    def on_roster_change(self) -> None: ...
    def on_notice(self, text: str) -> None: ...
    def on_fault(self, text: str) -> None: ...
    def on_loss(self, node: NodeInfo, cause: str) -> None:
        """The node will not finish its tasks, and has lost its shard if it had one."""


class Membership:
    def __init__(
        self, training: TrainingSpec, layout: Layout, transport: Transport, events: Events
    ) -> None:
        self.roster, self._cluster = Roster(training, layout), training.job.cluster
        self._transport, self._events, self._lost_after = transport, events, math.inf
        self._generation = (1 + secrets.randbits(40)) * GENERATIONS_PER_COORDINATOR
        self._is_in_generation = False
        self._bucket_floats = 0
        self._shared: SharedSegment | None = None
        self._surplus_since: dict[Peer, float] = {}
        self._departed: list[Peer] = []
        """Those that the others have not been told of. Many may go at once, as with a rack."""
        self._no_workers_since: float | None = None
        self._has_had_workers = False
        self.step = 0

    def end_generation(self) -> None:
        self._generation, self._is_in_generation, self._shared = self._generation + 1, False, None
        for node in self.roster.nodes.values():
            node.link, node.is_ready, node.welcomes = self._link(node.peer), False, 0

    def begin_generation(
        self, bucket_floats: int, shared: SharedSegment | None, now: float
    ) -> None:
        self._is_in_generation, self._bucket_floats, self._shared = True, bucket_floats, shared
        self._welcome(self.roster.nodes.values(), now)

    def send_heartbeats(self) -> None:
        """Safe from another thread."""
        for node in list(self.roster.nodes.values()):
            link = node.link
            link.send(CoordinatorHeartbeat(link.sent, self.step, self._lost_after))

    def admit(self, peer: Peer, hello: Hello, now: float) -> None:
        roster = self.roster
        if peer in roster.nodes:
            return
        if (refusal := roster.refusal(hello)) is not None:
            if roster.is_surplus(hello):
                # It may be replacing a server that has just died. It will ask again, so refuse
                # it only once every server has been heard from since.
                asked_at = self._surplus_since.setdefault(peer, now)
                if any(shard.heard_at < asked_at + HEARTBEAT_SECONDS for shard in roster.shards):
                    return
            self._link(peer).send(refusal)
            who = f"a {hello.slot.role} on {hello.host}"
            self._events.on_fault(f"{who} is refused, as {refusal.reason}")
            return
        number = roster.number_for(hello)
        if (before := roster.predecessor(hello)) is not None:
            self._events.on_fault(f"{before} is replaced")
            self.drop(before, "was replaced")  # which may end the generation
        node = NodeInfo(peer, hello, number, self._link(peer), now, now)
        roster.add(node)
        self._has_had_workers |= node.role == "worker"
        self._welcome([node], now)
        self._events.on_roster_change()

    def hear(
        self, peer: Peer, generation: int, heartbeat: Heartbeat | None, now: float
    ) -> NodeInfo | None:
        """Note a message. Returns its sender, if that is admitted and in the present generation."""
        node = self.roster.nodes.get(peer)
        if node is None:
            if heartbeat is not None:
                self._link(peer).send(UnknownSender())
            return None
        node.heard_at, node.is_silent = now, False
        if generation == self._generation:
            node.answered_at, node.is_ready = now, True
            if heartbeat is not None:
                node.link.expect(heartbeat.sent)
                node.link.has_lost |= heartbeat.has_lost
                node.has_computed = heartbeat.has_computed
            return node
        if heartbeat and now - node.answered_at > _WELCOME_AGAIN_SECONDS * 2 ** (node.welcomes - 1):
            # It missed its Welcome, or obeyed a late one from an earlier coordinator.
            if node.is_ready:
                node.is_ready = False
                self._events.on_loss(node, "lost its place in the run")
            self._welcome([node], now)
        return None

    def check(self, now: float, silent_after: float, is_stopping: bool) -> None:
        """A silent worker loses its tasks, and is dropped once it counts as frozen.

        Nobody can stand in for a shard, so the run waits for that process or its replacement.
        """
        self._check_for_workers(now)
        cluster, shards = self._cluster, set(self.roster.shards)
        frozen_after = max(cluster.frozen_after, silent_after)
        hopeless_after = 1.5 * frozen_after  # by then its own supervisor would have replaced it
        self._lost_after = hopeless_after if self._transport.is_fixed else math.inf
        for node in list(self.roster.nodes.values()):
            silence = now - node.heard_at
            if node not in shards and silence > frozen_after:
                self._events.on_fault(f"{node} is dropped after {silence:.0f} s of silence")
                self.drop(node, "was dropped")
            elif is_stopping and silence > hopeless_after:
                raise StoppedUnsaved(
                    f"stopped by a signal without saving, as {node} is silent. "
                    "The same command resumes from the last checkpoint."
                )
            elif silence > self._lost_after:
                raise PeerLost(f"{node} has been silent for {silence:.0f} s after step {self.step}")
            elif silence > cluster.timeout:
                raise RunError(
                    f"step {self.step + 1}: {node} has been silent for {cluster.timeout:g} s "
                    "(cluster.timeout). The same command resumes from the last checkpoint."
                )
            elif not node.is_silent and silence > silent_after:
                node.is_silent = True
                if node not in shards:
                    self._events.on_loss(node, "is silent")
                self._events.on_fault(f"{node} is silent")
        self._announce_departures()

    def drop(self, node: NodeInfo, cause: str) -> None:
        self._events.on_loss(node, cause)
        self.roster.remove(node)
        self._transport.forget(node.peer)
        self._departed.append(node.peer)
        self._events.on_roster_change()

    def _announce_departures(self) -> None:
        # A worker that was dropped for its silence may be back already.
        if gone := [peer for peer in self._departed if peer not in self.roster.nodes]:
            self._spread(Departed(gone), self.roster.nodes.values())
        self._departed.clear()

    def _check_for_workers(self, now: float) -> None:
        """Workers that have left may return at any time. If none ever came, that is an error."""
        timeout = self._cluster.timeout
        if self.roster.worker_count or not self._is_in_generation:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = now
            self._events.on_notice("waiting for a worker to join")
        elif not self._has_had_workers and now - self._no_workers_since > timeout:
            raise RunError(
                f"no worker joined within {timeout:g} s (cluster.timeout). Start one "
                "with the command above, and see that no firewall stands between the hosts."
            )

    def _link(self, peer: Peer) -> CoordinatorLink:
        return CoordinatorLink(peer, self._generation, self._transport.post)

    def _welcome(self, nodes: Collection[NodeInfo], now: float) -> None:
        if not self._is_in_generation:
            return
        peers = [holder.peer for holder in self.roster.shards]
        shared = self._shared.handle if self._shared else None
        # `spread` fills in each receiver's number and shard.
        self._spread(Welcome(peers, 0, None, self._bucket_floats, self.step, shared), nodes)
        for node in nodes:
            node.answered_at, node.welcomes = now, node.welcomes + 1

    def _spread(self, news: Welcome | Departed, nodes: Collection[NodeInfo]) -> None:
        members = [Member(node.peer, node.number, self.roster.shard_of(node)) for node in nodes]
        spread(news, members, self._generation, self._transport.post)
