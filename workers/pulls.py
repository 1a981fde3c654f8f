"""Fetches from the shards the rows of sparse tables that a worker needs."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.kernels.indexing.sparse import Rows
from singa_py.step.partition import ShardSpec, Slab, join
from singa_py.step.protocol import Pull, Send, TableRows


class Pulled:
    """Rows on their way."""

    def __init__(self, shards: int, version: int) -> None:
        self._version = version
        self._heard: dict[tuple[int, int, bool], list[Slab]] = {}
        self._by_shard: list[list[Slab]] = [[] for _ in range(shards)]

    @property
    def is_complete(self) -> bool:
        return all(self._by_shard)

    def take(self, header: TableRows, slabs: list[Slab]) -> None:
        self._heard[header.shard, header.version, header.is_patch] = slabs
        bases = self._heard.get((header.shard, header.version, False))
        patches = self._heard.get((header.shard, header.version, True), [])
        if bases and (patches or header.version == self._version):
            for base, patch in zip(bases, patches, strict=False):
                for rows, changed in zip(base.tables, patch.tables, strict=True):
                    rows.values[rows.ids.searchsorted(changed.ids)] = changed.values
            self._by_shard[header.shard] = bases

    def planes(self) -> list[list[Rows]]:
        """The model's rows of each table, then those of the group's updater states."""
        return [join(slabs).tables for slabs in zip(*self._by_shard, strict=True)]


class Pulls:
    def __init__(self, specs: list[ShardSpec], shards: list[Peer], send: Send) -> None:
        self._specs, self._shards, self._send = specs, shards, send
        self._numbers = itertools.count()
        # A task that is given up lets go of its rows, and their answers are then dropped.
        self._awaited = weakref.WeakValueDictionary[int, Pulled]()

    def ask(self, ids: Sequence[np.ndarray], version: int, group: int | None = None) -> Pulled:
        pull, pulled = Pull(next(self._numbers), version, group), Pulled(len(self._specs), version)
        self._awaited[pull.number] = pulled
        for spec, shard in zip(self._specs, self._shards, strict=True):
            own = tuple(x[table.among(x)] for table, x in zip(spec.tables, ids, strict=True))
            self._send(shard, Message(pull, own))
        return pulled

    def take(self, header: TableRows, arrays: Sequence[np.ndarray]) -> None:
        if (pulled := self._awaited.get(header.pull)) is not None:
            pulled.take(header, self._specs[header.shard].unpack(arrays))


def missing(held: Sequence[Rows], wanted: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.setdiff1d(ids, rows.ids) for rows, ids in zip(held, wanted, strict=True)]


def merged(held: Sequence[Rows], more: Sequence[Rows]) -> list[Rows]:
    """Each table's rows, with others that it lacked."""
    tables = []
    for pair in zip(held, more, strict=True):
        ids, values = map(np.concatenate, zip(*pair, strict=True))
        order = np.argsort(ids)
        tables.append(Rows(ids[order], values[order]))
    return tables
