"""What a worker's tasks share: one set of weights to compute on, and the way to the shards.

A task is a generator, so that it can wait for messages while others go on. It yields whether it
has computed since it last did, and puts its own weights back after any yield.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.executor import Executor, RowsMissing
from singa_py.step.partition import Slab
from singa_py.step.protocol import Send, TaskStats
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import Span
from singa_py.workers.outbox import Outbox
from singa_py.workers.pulls import Pulled, Pulls, merged, missing

_Result = TypeVar("_Result")
Script = Generator[bool, None, _Result]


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
    """None without sparse tables, or if it reads them in place."""
    reads_in_place: bool
    """Whether the weights are those that the shards update, which only they may write."""
    now: float = 0.0

    def install(self, shares: Sequence[Slab], rows: list[Rows]) -> None:
        start = 0
        for share in () if self.reads_in_place else shares:
            self.weights.dense[start : (start := start + len(share.dense))] = share.dense
        self.weights.running[:] = shares[0].beside
        if self.pulls:
            self.weights.hold(rows)

    def stats(self, task: int, node: Span | None, grains: int) -> TaskStats:
        return TaskStats(self.number, task, node, grains, self.stopwatch.collect())


def arrival(pulled: Pulled) -> Script[list[list[Rows]]]:
    while not pulled.is_complete:
        yield False
    return pulled.planes()


def with_rows(
    compute: Callable[[], _Result], fetch: Callable[[list[np.ndarray]], Script[None]]
) -> Script[_Result]:
    """A model that chooses ids from values shows only in computing which rows it needs."""
    while True:
        try:
            return compute()
        except RowsMissing as lack:
            wanted = lack.ids
        yield from fetch(wanted)


class Reading:
    """The parameters of one version, with the rows that have come so far."""

    def __init__(self, context: WorkerContext, shares: list[Slab], version: int) -> None:
        self._context, self._shares, self._version = context, shares, version
        self._rows: list[Rows] = []

    def install(self, pulled: Pulled | None) -> Script[None]:
        if pulled is not None:
            (self._rows,) = yield from arrival(pulled)
        self._context.install(self._shares, self._rows)

    def fetch(self, wanted: list[np.ndarray]) -> Script[None]:
        assert self._context.pulls is not None
        (more,) = yield from arrival(
            self._context.pulls.ask(missing(self._rows, wanted), self._version)
        )
        self._rows = merged(self._rows, more)
        self._context.install(self._shares, self._rows)
