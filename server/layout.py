"""Which process plays which part."""

from dataclasses import dataclass

COORDINATOR = 0
"""The rank that hosts the coordinator, beside shard 0."""


@dataclass(frozen=True)
class Layout:
    """Dedicated servers take the first ranks. With none, every worker hosts a shard."""

    workers: int
    servers: int

    @property
    def size(self) -> int:
        return self.servers + self.workers

    @property
    def worker_ranks(self) -> range:
        return range(self.servers, self.size)

    @property
    def shard_ranks(self) -> range:
        """Shard i lives on rank i."""
        return range(self.servers or self.workers)

    def role(self, rank: int) -> tuple[str, int]:
        """The role of a process, and its number among those of that role."""
        return ("server", rank) if rank < self.servers else ("worker", rank - self.servers)

    def name(self, rank: int) -> str:
        role, number = self.role(rank)
        return f"{role} {number}"
