"""The processes that the coordinator knows: who is admitted, under what name, and who is silent."""

import json
from collections import Counter
from dataclasses import dataclass, field

from singa_py.comm import Peer
from singa_py.job import TrainingSpec
from singa_py.job.spec.identity import identity
from singa_py.kernels import NUMERICS
from singa_py.server.links import CoordinatorLink
from singa_py.step.layout import Layout, Role
from singa_py.step.protocol import PROTOCOL, Hello, Refusal
from singa_py.step.shares import Speed

VERSIONS = {"numerics version": str(NUMERICS), "protocol version": str(PROTOCOL)}
_MOST_DIFFERENCES = 8


def identity_of(training: TrainingSpec) -> dict[str, str]:
    values = {key: json.dumps(value) for key, value in identity(training.record).items()}
    # Each process draws frozen tensors for itself, and only our own draws are sure to agree.
    if not training.summary.can_be_sent and (frozen := training.frozen.digest):
        values["frozen tensors"] = frozen.digest
    return VERSIONS | values


@dataclass(eq=False)
class NodeInfo:
    """The coordinator's record of one process."""

    peer: Peer
    hello: Hello
    number: int
    link: CoordinatorLink
    heard_at: float
    answered_at: float
    """When it last spoke in the present generation, or else when it was last sent a Welcome."""
    is_ready: bool = False
    """Whether it has begun the present generation."""
    is_silent: bool = False
    has_computed: bool = False
    welcomes: int = 0
    speed: Speed = field(default_factory=Speed)

    @property
    def role(self) -> Role:
        return self.hello.slot.role

    @property
    def is_live(self) -> bool:
        return self.is_ready and not self.is_silent

    @property
    def name(self) -> str:
        return f"{self.role} {self.number}"

    def __str__(self) -> str:
        return f"{self.name} on {self.hello.host}"


class Roster:
    def __init__(self, training: TrainingSpec, layout: Layout) -> None:
        self.layout, self._identity = layout, identity_of(training)
        self.nodes: dict[Peer, NodeInfo] = {}
        self._by_slot: dict[str, NodeInfo] = {}
        self._by_number: dict[tuple[Role, int], NodeInfo] = {}
        self._reserved: set[tuple[Role, int]] = set()
        self._banned: dict[str, str] = {}
        self._taken_below = Counter[Role]()
        """No lower number is free, so that numbering many workers does not pass them all again."""
        self.worker_count = self._shard_count = 0
        self._lists: tuple[list[NodeInfo], list[NodeInfo]] | None = None

    @property
    def shards(self) -> list[NodeInfo]:
        """The processes that host shards, in order. Some are missing unless `has_shards`."""
        return (self._lists or self._sort())[0]

    @property
    def workers(self) -> list[NodeInfo]:
        """Ordered so that the workers of one machine are neighbours."""
        return (self._lists or self._sort())[1]

    @property
    def has_shards(self) -> bool:
        return self._shard_count == self.layout.shards

    def shard_of(self, node: NodeInfo) -> int | None:
        is_host = node.role == self.layout.shard_role and node.number < self.layout.shards
        return node.number if is_host else None

    def is_complete(self, with_workers: bool) -> bool:
        return self.has_shards and (not with_workers or self.worker_count >= self.layout.workers)

    def absent(self, with_workers: bool) -> list[str]:
        layout, role = self.layout, self.layout.shard_role
        names = [f"{role} {n}" for n in range(layout.shards) if (role, n) not in self._by_number]
        if with_workers and layout.servers and (count := layout.workers - self.worker_count) > 0:
            names.append(f"{count} of {layout.workers} workers")
        return names

    def refusal(self, hello: Hello) -> Refusal | None:
        if hello.slot.id in self._banned:
            return Refusal(self._banned[hello.slot.id], by_audit=True)
        if lines := self._differences(hello.identity):
            return Refusal(
                "its job, data or version is not the run's:\n"
                + "".join(lines[:_MOST_DIFFERENCES])
                + "Give every host the same files and the same singa-py."
            )
        if self.is_surplus(hello):
            return Refusal(
                f"the run has all its servers, which are {self.layout.servers}. "
                "To have more, start the first server again with --servers."
            )
        return None

    def is_surplus(self, hello: Hello) -> bool:
        return hello.slot.role == "server" and self.number_for(hello) >= self.layout.servers

    def predecessor(self, hello: Hello) -> NodeInfo | None:
        """The process that a newcomer replaces: the one in its slot, or else a silent server."""
        slot = hello.slot
        if node := self._by_slot.get(slot.id):
            return node
        if slot.number is not None and (node := self._by_number.get((slot.role, slot.number))):
            return node
        if slot.role == "server" and self.has_shards:
            return next((node for node in self.shards if node.is_silent), None)
        return None

    def number_for(self, hello: Hello) -> int:
        role, number, _ = hello.slot
        if number is not None:
            return number
        if (before := self.predecessor(hello)) is not None:
            return before.number
        first = self.layout.workers if role == self.layout.shard_role == "worker" else 0
        number = max(first, self._taken_below[role])
        while (role, number) in self._by_number or (role, number) in self._reserved:
            number += 1
        self._taken_below[role] = number
        return number

    def add(self, node: NodeInfo) -> None:
        if node.hello.slot.number is not None:
            self._reserved.add((node.role, node.number))
        self.nodes[node.peer] = self._by_slot[node.hello.slot.id] = node
        self._by_number[node.role, node.number] = node
        self._count(node, 1)

    def remove(self, node: NodeInfo) -> None:
        del self.nodes[node.peer], self._by_slot[node.hello.slot.id]
        self._by_number.pop((node.role, node.number), None)
        self._taken_below[node.role] = min(self._taken_below[node.role], node.number)
        self._count(node, -1)

    def ban(self, node: NodeInfo, reason: str) -> None:
        self._banned[node.hello.slot.id] = reason

    def in_slot(self, slot_id: str) -> NodeInfo | None:
        return self._by_slot.get(slot_id)

    def _count(self, node: NodeInfo, change: int) -> None:
        if node.role == "worker":
            self.worker_count += change
        if self.shard_of(node) is not None:
            self._shard_count += change
        self._lists = None

    def _sort(self) -> tuple[list[NodeInfo], list[NodeInfo]]:
        """Only when a list is read, as many processes may join before that."""
        ordered = sorted(self.nodes.values(), key=lambda node: node.number)
        shards = [node for node in ordered if self.shard_of(node) is not None]
        machines: dict[str, list[NodeInfo]] = {}
        for node in ordered:
            if node.role == "worker":
                machines.setdefault(node.hello.machine, []).append(node)
        self._lists = shards, [worker for workers in machines.values() for worker in workers]
        return self._lists

    def _differences(self, theirs: dict[str, str]) -> list[str]:
        lines = []
        for key in dict.fromkeys([*self._identity, *theirs]):
            if (own := theirs.get(key, "not set")) != (run := self._identity.get(key, "not set")):
                cause = "the data or file differs: " if key.startswith("fingerprints.") else ""
                lines.append(f"  {key}: {cause}{own} here, {run} in the run\n")
        return lines
