"""What a worker's tasks share: one set of weights to compute with, and the way to the shards.

Each task is a generator, so that it can wait for messages while other tasks go on. Those use the
same weights, so a task installs its own parameters again after every pause.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from singa_py.graph.partial_table import RowsMissing
from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.executor import Executor
from singa_py.step.gradient import Parameters
from singa_py.step.protocol import Send, TaskStats
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.waiting import Waiting
from singa_py.step.weights import Weights
from singa_py.tree import Span
from singa_py.workers.outbox import Outbox
from singa_py.workers.pulls import Pulls

_Result = TypeVar("_Result")
ByShard = list[list[Parameters[Rows]]]


class Received:
    """The arrays of one task's `TaskParameters`, from the shards that have sent them so far."""

    def __init__(self, work: int, shards: int) -> None:
        self.work, self._shards = work, shards
        self.by_shard: dict[int, list[Parameters[Rows]]] = {}
        self.worker_id: int | None = None
        """The task's, once that has come."""

    @property
    def is_complete(self) -> bool:
        return len(self.by_shard) == self._shards

    def wait(self) -> Waiting[ByShard]:
        while not self.is_complete:
            yield "parameters from the shards"
        return [self.by_shard[shard] for shard in range(self._shards)]


@dataclass
class WorkerContext:
    number: int
    training: Training
    weights: Weights
    executor: Executor
    stopwatch: Stopwatch
    send: Send
    outbox: Outbox
    pulls: Pulls | None
    """None if the model has no sparse table, or if the worker reads tables in place."""
    reads_in_place: bool
    """Whether the weights are the very memory that the shards update. Then only shards write."""
    now: float = 0.0

    def install(self, shards: Sequence[Parameters[Rows]], rows: list[Rows]) -> None:
        """Compute with these parameters from here on."""
        if self.reads_in_place:
            return
        start = 0
        for shard in shards:
            stop = start + len(shard.dense)
            self.weights.dense[start:stop] = shard.dense
            start = stop
        self.weights.running[:] = shards[0].running
        if self.pulls:
            self.weights.hold(rows)

    def stats(self, task: int, subtree: Span | None, grains: int) -> TaskStats:
        return TaskStats(self.number, task, subtree, grains, self.stopwatch.collect())


def fetching_rows(
    compute: Callable[[], _Result], fetch: Callable[[list[np.ndarray]], Waiting[None]]
) -> Waiting[_Result]:
    """Compute, and fetch the table rows that turn out to be missing until none is.

    A model that chooses ids from computed values cannot say beforehand which rows it needs.
    """
    while True:
        try:
            return compute()
        except RowsMissing as missing:
            wanted = missing.ids
        yield from fetch(wanted)
