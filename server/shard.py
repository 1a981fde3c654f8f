"""A shard owns a stretch of the parameters with its updater state, and adds its gradients.

It sends its weights without a copy. They change only on a commit, which the coordinator orders
after every worker that was sent them has answered.
"""

import numpy as np

from singa_py.comm import Message
from singa_py.kernels import elementwise
from singa_py.kernels.program import Program, aligned
from singa_py.kernels.update import divide_and_square
from singa_py.optim.updaters import Updater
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
    State,
)
from singa_py.tree import PartialSums

_Sum = tuple[np.ndarray, np.ndarray]  # a gradient and a tally


class _Round:
    """The gradient of one deal as it comes together."""

    def __init__(self, deal: Deal) -> None:
        self.deal = deal
        self.efforts: list[Effort] = []
        self.program = Program()
        self.sums = PartialSums(deal.grains, self._add)

    def _add(self, left: _Sum, right: _Sum) -> _Sum:
        if left[0].size:
            elementwise.add.into(self.program, left[0], left[0], right[0])
        return left[0], left[1] + right[1]


class Shard:
    def __init__(
        self, part: Part, weights: np.ndarray, updater: Updater, layout: Layout, send: Send
    ) -> None:
        self._part, self._updater, self._layout, self._send = part, updater, layout, send
        self._weights = weights
        self._state = {name: aligned(weights.shape) for name in updater.state_names}
        self._version = 0
        self._round: _Round | None = None
        self._mean_gradient: np.ndarray | None = None

    def handle(self, sender: int, message: Message[Header]) -> None:
        match message.header:
            case Load(version=version):
                for own, given in zip(self._arrays(), message.arrays, strict=True):
                    own[:] = given
                self._version, self._round = version, None
            case Order(commit=commit, send_state=send_state, deal=deal):
                if commit is not None:
                    self._commit(commit)
                if send_state:
                    self._send(COORDINATOR, Message(State(self._version), self._arrays()))
                if deal is not None:
                    self._begin(deal)
            case Contribution() as contribution:
                gradient, tally = message.arrays
                self._take(contribution, gradient, tally)

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self._weights, *self._state.values()

    def _begin(self, deal: Deal) -> None:
        self._round = _Round(deal) if deal.evaluate is None else None
        for rank, run in zip(self._layout.worker_ranks, deal.runs, strict=True):
            if run.size:
                self._send(rank, Message(Parameters(deal), (self._weights,)))

    def _take(self, contribution: Contribution, gradient: np.ndarray, tally: np.ndarray) -> None:
        current, elements = self._round, self._part.elements
        if current is None or contribution.attempt != current.deal.attempt:
            return
        if contribution.elements != (elements.start, elements.stop):
            raise ValueError(f"a shard of {elements} was sent {contribution.elements}")
        if contribution.effort is not None:
            current.efforts.append(contribution.effort)
        current.program = Program()
        current.sums.offer(contribution.node, (gradient, tally))
        if current.sums.total is None:
            current.program.run()
            return
        self._round, (self._mean_gradient, tally) = None, current.sums.total
        squares = np.empty(len(self._part.edges) - 1)
        divide_and_square(
            current.program, squares, self._mean_gradient, self._part.edges, tally[-1]
        )
        current.program.run()
        report = Report(current.deal.attempt, current.efforts)
        self._send(COORDINATOR, Message(report, (squares, tally)))

    def _commit(self, commit: Commit) -> None:
        if self._mean_gradient is None or commit.step != self._version:
            raise ValueError(f"a shard at version {self._version} cannot commit {commit}")
        self._updater.update(
            self._weights, self._mean_gradient, self._state, commit.clip, commit.rate, commit.step
        )
        self._version, self._mean_gradient = self._version + 1, None
