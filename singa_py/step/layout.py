"""Which process has which role."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

COORDINATOR = 0
"""The rank that hosts the coordinator, beside shard 0."""

Role = Literal["server", "worker"]


class Slot(NamedTuple):
    """The place in the run that a process asks for."""

    role: Role
    number: int | None
    """Its number among the processes of its role. With None, the coordinator picks one."""
    id: str
    """Unique to the slot. A replacement process gives the same id, and so takes over at once."""


@dataclass(frozen=True)
class Layout:
    """The processes that a run waits for before its first step. More workers may join.

    Dedicated servers take the first ranks. With none, each of these workers hosts a shard.
    """

    workers: int
    servers: int

    @property
    def size(self) -> int:
        return self.servers + self.workers

    @property
    def shards(self) -> int:
        return self.servers or self.workers

    @property
    def shard_role(self) -> Role:
        """Shard i is hosted by process number i of this role."""
        return "server" if self.servers else "worker"

    def role(self, rank: int) -> tuple[Role, int]:
        """The role of a process, and its number among the processes of that role."""
        return ("server", rank) if rank < self.servers else ("worker", rank - self.servers)

    def name(self, rank: int) -> str:
        role, number = self.role(rank)
        return f"{role} {number}"
