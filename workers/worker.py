"""A worker waits for the parameters of a deal, computes its grains and sends their sums."""

from singa_py.comm import Message
from singa_py.job import Training
from singa_py.nn.weights import Weights
from singa_py.server.layout import COORDINATOR
from singa_py.server.partition import Part
from singa_py.server.protocol import (
    Contribution,
    Deal,
    Effort,
    Header,
    Parameters,
    Score,
    Send,
    TableRows,
    Untrained,
    flatten_rows,
)
from singa_py.tree import Span, subtrees
from singa_py.workers.nodes import Nodes
from singa_py.workers.stopwatch import Stopwatch


class Worker:
    def __init__(
        self,
        number: int,
        training: Training,
        weights: Weights,
        parts: list[Part],
        stopwatch: Stopwatch,
        send: Send,
    ) -> None:
        self._number, self._weights, self._parts = number, weights, parts
        self._stopwatch, self._send = stopwatch, send
        self._nodes = Nodes(training, weights, stopwatch)
        self._deal: Deal | None = None
        self._shards_heard: set[int] = set()

    def handle(self, sender: int, message: Message[Header]) -> None:
        weights, arrays = self._weights, message.arrays
        match message.header:
            case Untrained(kind=kind):
                (weights.frozen if kind == "frozen" else weights.running)[:] = arrays[0]
            case TableRows():
                for table, rows in zip(
                    self._parts[sender].tables, self._parts[sender].rows(arrays), strict=True
                ):
                    weights.trained[table.elements].reshape(-1, table.columns)[rows.ids] = (
                        rows.values
                    )
            case Parameters(deal=deal):
                if self._deal is None or deal.attempt > self._deal.attempt:
                    self._deal, self._shards_heard = deal, set()
                if deal == self._deal and sender not in self._shards_heard:
                    weights.trained[self._parts[sender].dense] = arrays[0]
                    self._shards_heard.add(sender)
                    if len(self._shards_heard) == len(self._parts):
                        self._compute(deal)

    def _compute(self, deal: Deal) -> None:
        for slot, node in enumerate(subtrees(deal.runs[self._number], Span(0, deal.grains))):
            if deal.evaluate is not None:
                tally = self._nodes.evaluate(deal.evaluate, node)
                self._send(COORDINATOR, Message(Score(deal.attempt, node), (tally,)))
                continue
            sums = self._nodes.train(deal.step, node, slot)
            effort = Effort(self._number, node.size, self._stopwatch.collect())
            for shard, part in enumerate(self._parts):
                header = Contribution(
                    deal.attempt,
                    deal.step,
                    deal.group,
                    deal.version,
                    node,
                    (part.dense.start, part.dense.stop),
                    effort if shard == COORDINATOR else None,
                )
                rows = [
                    table.share_of(x) for table, x in zip(part.tables, sums.tables, strict=True)
                ]
                arrays = sums.dense[part.dense], sums.tally, *flatten_rows(rows)
                self._send(shard, Message(header, arrays))
