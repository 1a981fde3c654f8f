"""The messages of a run. A step goes round once:

    coordinator --Order--> shards --Parameters--> workers --Contribution--> shards
                                                  shards --Report--> coordinator

The next Order commits the step and deals the following one. Steps count from 0 here.
"""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from msgspec import Struct

from singa_py.comm import Message
from singa_py.kernels.sparse import Rows
from singa_py.tree import Span


class _Header(Struct, frozen=True, tag=True, array_like=True):
    pass


class Deal(Struct, frozen=True, array_like=True):
    """Who computes which grains."""

    attempt: int
    """Rises with every deal, so an answer to an earlier one is never taken for this one's."""
    step: int
    group: int
    version: int
    """The number of updates in the parameters to use."""
    grains: int
    runs: tuple[Span, ...]
    """For each worker; empty for one that stands by."""
    evaluate: str | None = None
    """The split to evaluate, or None to train on the step's batch."""


class Commit(Struct, frozen=True, array_like=True):
    step: int
    clip: float
    rate: float


class Effort(Struct, frozen=True, array_like=True):
    """What a worker has done since it last said."""

    worker: int
    grains: int
    seconds: dict[str, float]


class Hello(_Header, frozen=True):
    """Every process to the coordinator. `identity` covers the job, data and numerics version."""

    identity: str
    host: str
    pid: int
    threads: int


class Untrained(_Header, frozen=True):
    """Coordinator to worker. Arrays: all the tensors of this kind."""

    kind: Literal["frozen", "running"]


class TableRows(_Header, frozen=True):
    """Shard to worker. Arrays: for each sparse table, the ids and new values of changed rows."""


class Load(_Header, frozen=True):
    """Coordinator to shard. Arrays: its regions of the weights, then of each updater state."""

    version: int


class State(_Header, frozen=True):
    """Shard to coordinator, when ordered. Arrays: as in `Load`."""

    version: int


class Order(_Header, frozen=True):
    """Coordinator to shard: do each of these that is given, in this order."""

    commit: Commit | None
    send_state: bool
    deal: Deal | None


class Parameters(_Header, frozen=True):
    """Shard to each worker with grains in the deal. Arrays: the shard's dense weights."""

    deal: Deal


class StandBy(_Header, frozen=True):
    """Shard 0 to each worker without grains in a deal, which would take silence for a fault."""


class Contribution(_Header, frozen=True):
    """Worker to shard.

    Arrays: the node's gradient for `elements`, its tally, then each sparse table's ids and rows.
    """

    attempt: int
    step: int
    group: int
    version: int
    node: Span
    elements: tuple[int, int]
    effort: Effort | None


class Report(_Header, frozen=True):
    """Shard to coordinator: every grain is in.

    Arrays: the batch's tally, then for each region the sums of squares of the mean's blocks.
    """

    attempt: int
    efforts: list[Effort]


class Score(_Header, frozen=True):
    """Worker to coordinator, in evaluation. Arrays: the node's tally."""

    attempt: int
    node: Span


class Interrupt(_Header, frozen=True):
    """Any process to the coordinator: a signal asks the run to save and stop."""


class End(_Header, frozen=True):
    """Coordinator to every process."""

    finished: bool


ForWorker = Untrained | TableRows | Parameters | StandBy
ForShard = Load | Order | Contribution
ForCoordinator = Hello | Report | Score | State | Interrupt
Header = ForWorker | ForShard | ForCoordinator | End
Send = Callable[[int, Message[Header]], None]


def flatten_rows(tables: Iterable[Rows]) -> tuple[np.ndarray, ...]:
    return tuple(array.reshape(-1) for rows in tables for array in rows)
