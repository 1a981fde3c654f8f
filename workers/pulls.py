"""Fetches from the shards the rows of sparse tables that a worker needs."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.gradient import Parameters, join
from singa_py.step.partition import ShardSpec
from singa_py.step.protocol import Pull, Send, TableRows
from singa_py.step.waiting import Waiting


class PendingRows:
    """Collects the shards' answers to one Pull."""

    def __init__(self, shards: int, version: int) -> None:
        self._shards, self._version = shards, version
        self._answers: dict[tuple[int, int, bool], list[Parameters[Rows]]] = {}
        self._by_shard: dict[int, list[Parameters[Rows]]] = {}

    def take(self, header: TableRows, states: list[Parameters[Rows]]) -> None:
        """Rows of an earlier version are complete only once their patch has come too."""
        self._answers[header.shard, header.version, header.is_patch] = states
        bases = self._answers.get((header.shard, header.version, False))
        patches = self._answers.get((header.shard, header.version, True), [])
        if bases and (patches or header.version == self._version):
            for base, patch in zip(bases, patches, strict=False):
                for rows, changed in zip(base.tables, patch.tables, strict=True):
                    rows.values[rows.ids.searchsorted(changed.ids)] = changed.values
            self._by_shard[header.shard] = bases

    def wait(self) -> Waiting[list[list[Rows]]]:
        """The rows of each table: first of the weights, then of each of the group's states."""
        while len(self._by_shard) < self._shards:
            yield "table rows from the shards"
        in_order = (self._by_shard[shard] for shard in range(self._shards))
        return [join(shards).tables for shards in zip(*in_order, strict=True)]


class Pulls:
    def __init__(self, specs: list[ShardSpec], shards: list[Peer], send: Send) -> None:
        self._specs, self._shards, self._send = specs, shards, send
        self._numbers = itertools.count()
        # Weak, so that the answers for a task that has been given up are dropped.
        self._pending = weakref.WeakValueDictionary[int, PendingRows]()

    def ask(
        self,
        ids: Sequence[np.ndarray],
        version: int,
        group: int | None = None,
        evaluates: bool = False,
    ) -> PendingRows:
        pull = Pull(next(self._numbers), version, group, evaluates)
        pending = self._pending[pull.number] = PendingRows(len(self._specs), version)
        for spec, shard in zip(self._specs, self._shards, strict=True):
            own = tuple(x[table.among(x)] for table, x in zip(spec.tables, ids, strict=True))
            self._send(shard, Message(pull, own))
        return pending

    def take(self, header: TableRows, arrays: Sequence[np.ndarray]) -> None:
        if (pending := self._pending.get(header.pull)) is not None:
            pending.take(header, self._specs[header.shard].unpack(arrays))


def not_held(held: Sequence[Rows], wanted: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.setdiff1d(ids, rows.ids) for rows, ids in zip(held, wanted, strict=True)]


def merged(held: Sequence[Rows], more: Sequence[Rows]) -> list[Rows]:
    """For each table, both sets of rows sorted by id. No id may be in both."""
    tables = []
    for pair in zip(held, more, strict=True):
        ids, values = map(np.concatenate, zip(*pair, strict=True))
        order = np.argsort(ids)
        tables.append(Rows(ids[order], values[order]))
    return tables
