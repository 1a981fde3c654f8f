"""A shard owns a part of the parameters with its updater state, and adds its gradients.

It sends its dense weights without a copy. They change only on a commit, which the coordinator
orders after every worker that was sent them has answered.
"""

import numpy as np

from singa_py.comm import Message
from singa_py.job import Training
from singa_py.kernels.program import aligned
from singa_py.server.layout import COORDINATOR, Layout
from singa_py.server.partition import Part
from singa_py.server.protocol import (
    Commit,
    Contribution,
    Deal,
    Effort,
    Header,
    Load,
    Order,
    Parameters,
    Report,
    Send,
    StandBy,
    State,
    TableRows,
    flatten_rows,
)
from singa_py.server.store import Store
from singa_py.tree import PartialSums, Span
from singa_py.workers.nodes import Sums
from singa_py.workers.passes import Outcome


class Shard:
    def __init__(
        self,
        rank: int,
        part: Part,
        trained: np.ndarray,
        training: Training,
        layout: Layout,
        send: Send,
    ) -> None:
        self._rank, self._part, self._layout, self._send = rank, part, layout, send
        self._store, self._tallies = (
            Store(part, trained, training.job.updater),
            training.model.tallies,
        )
        self._root_gradient = aligned(self._store.dense.shape)
        self._version = 0
        self._deal: Deal | None = None  # while its gradient is coming together
        self._efforts: list[Effort] = []
        self._mean: Sums | None = None

    def handle(self, sender: int, message: Message[Header]) -> None:
        match message.header:
            case Load(version=version):
                for own, given in zip(self._store.arrays(), message.arrays, strict=True):
                    own[:] = given
                self._version, self._deal = version, None
                self._publish_rows([None] * len(self._part.tables))
            case Order(commit=commit, send_state=send_state, deal=deal):
                if commit is not None:
                    self._commit(commit)
                if send_state:
                    self._send(COORDINATOR, Message(State(self._version), self._store.arrays()))
                if deal is not None:
                    self._begin(deal)
            case Contribution() as contribution:
                dense, tally, *tables = message.arrays
                self._take(contribution, Sums(dense, Outcome(tally, self._part.rows(tables))))

    def _begin(self, deal: Deal) -> None:
        def add(left: Sums, right: Sums, parent: Span) -> Sums:
            return left.add(right, self._root_gradient if parent.size == deal.grains else None)

        self._deal = deal if deal.evaluate is None else None
        self._sums, self._efforts = PartialSums(deal.grains, add), []
        for rank, run in zip(self._layout.worker_ranks, deal.runs, strict=True):
            if run.size:
                self._send(rank, Message(Parameters(deal), (self._store.dense,)))
            elif self._rank == COORDINATOR:
                self._send(rank, Message(StandBy()))

    def _take(self, contribution: Contribution, sums: Sums) -> None:
        deal, dense = self._deal, self._part.dense
        if deal is None or contribution.attempt != deal.attempt:
            return
        if contribution.elements != (dense.start, dense.stop):
            raise ValueError(f"a shard of {dense} was sent {contribution.elements}")
        if contribution.effort is not None:
            self._efforts.append(contribution.effort)
        self._sums.offer(contribution.node, sums)
        if (total := self._sums.total) is not None:
            squares = self._store.average(total, self._tallies.weight(total.tally))
            self._deal, self._mean = None, total
            report = Report(deal.attempt, self._efforts)
            self._send(COORDINATOR, Message(report, (total.tally, *squares)))

    def _commit(self, commit: Commit) -> None:
        if self._mean is None or commit.step != self._version:
            raise ValueError(f"a shard at version {self._version} cannot commit {commit}")
        self._store.update(self._mean, commit.clip, commit.rate, commit.step)
        self._publish_rows([rows.ids for rows in self._mean.tables])
        self._version, self._mean = self._version + 1, None

    def _publish_rows(self, changed: list[np.ndarray] | list[None]) -> None:
        """Workers keep sparse tables whole, so all hear of every change, even those standing by.

        The worker on this rank shares the shard's memory.
        """
        others = [rank for rank in self._layout.worker_ranks if rank != self._rank]
        if changed and others:
            rows = map(self._store.rows, self._part.tables, changed)
            message: Message[Header] = Message(TableRows(), flatten_rows(rows))
            for rank in others:
                self._send(rank, message)
