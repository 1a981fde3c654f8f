"""How the parameters are cut into shards and sections, and how a shard's share travels."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import ceil_div
from singa_py.nn.declarations import Declaration, Declarations

BLOCK = 4096
"""A sum over parameters takes each tensor in blocks of this many (a table: in whole rows),
whatever the shards."""
NOTHING = np.empty(0, np.float32)


class Slab(NamedTuple):
    """Values laid out like the model, or like a shard's share of it."""

    dense: np.ndarray
    beside: np.ndarray
    """Of parameters, the running statistics, which shard 0 keeps. Of a gradient, its tally."""
    tables: list[Rows]
    """Some rows of each sparse table, by their sorted ids in the whole table."""


class TensorSlice(NamedTuple):
    """What a section holds of one dense tensor."""

    elements: slice
    declaration: Declaration


class Bucket(NamedTuple):
    """Dense elements whose gradient travels as one message, as soon as it is final."""

    elements: slice
    edges: np.ndarray
    """Where its blocks start and end, from its start."""
    tensors: list[TensorSlice]


class TableShard(NamedTuple):
    """What a shard holds of one sparse table."""

    name: str
    declaration: Declaration
    rows: range

    @property
    def columns(self) -> int:
        return self.declaration.columns

    def among(self, ids: np.ndarray) -> slice:
        """Where its rows lie among sorted ids."""
        return slice(*ids.searchsorted([self.rows.start, self.rows.stop]).tolist())

    def share_of(self, rows: Rows) -> Rows:
        own = self.among(rows.ids)
        return Rows(rows.ids[own], rows.values[own])


class ShardSpec(NamedTuple):
    """One shard's share: whole blocks, and none if there are more shards than blocks."""

    shard: int
    dense: slice
    buckets: dict[int, Bucket]
    """By their number in the model. Section 0 is always there, to carry the tally and the rows."""
    tables: list[TableShard]

    @property
    def no_rows(self) -> list[Rows]:
        return [Rows.none(table.columns) for table in self.tables]

    def rows_of(self, tables: Iterable[Rows]) -> list[Rows]:
        return [table.share_of(rows) for table, rows in zip(self.tables, tables, strict=True)]

    def views_of(self, tables: Iterable[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self.tables, tables, strict=True)
        return [whole[table.rows.start : table.rows.stop] for table, whole in pairs]

    def share_of(self, slab: Slab) -> Slab:
        beside = NOTHING if self.shard else slab.beside
        return Slab(slab.dense[self.dense], beside, self.rows_of(slab.tables))

    def unpack(self, arrays: Sequence[np.ndarray]) -> list[Slab]:
        slabs, given = [], iter(arrays)
        for dense in given:
            slab = Slab(dense, next(given), [])
            for table in self.tables:
                slab.tables.append(Rows(next(given), next(given).reshape(-1, table.columns)))
            slabs.append(slab)
        return slabs


def pack(*slabs: Slab) -> tuple[np.ndarray, ...]:
    arrays: list[np.ndarray] = []
    for dense, beside, tables in slabs:
        arrays += dense, beside
        for ids, values in tables:
            arrays += ids, values.reshape(-1)
    return tuple(arrays)


def join(slabs: Sequence[Slab]) -> Slab:
    """The whole, from every shard's share in order."""
    if len(slabs) == 1:
        return slabs[0]
    by_table = zip(*(slab.tables for slab in slabs), strict=True)
    tables = [Rows(*map(np.concatenate, zip(*rows, strict=True))) for rows in by_table]
    return Slab(np.concatenate([slab.dense for slab in slabs]), slabs[0].beside, tables)


def block_rows(columns: int) -> int:
    return max(1, BLOCK // columns)


def bucket_cuts(declarations: Declarations, floats: int) -> list[int]:
    """Where sections meet: between tensors, with at least `floats` in each. 0 makes one section."""
    cuts, stop = [], declarations.size("dense")
    for span in reversed(declarations.spans("dense").values()) if floats else ():
        if span.start > 0 and stop - span.start >= floats:
            cuts.append(stop := span.start)
    return cuts[::-1]


def cut_parameters(
    declarations: Declarations, shards: int, cuts: Sequence[int] = ()
) -> list[ShardSpec]:
    spans, size = declarations.spans("dense"), declarations.size("dense")
    starts = [np.arange(span.start, span.stop, BLOCK) for span in spans.values()]
    edges = np.concatenate([*starts, [size]], dtype=np.int64)
    ends = edges[np.searchsorted(edges, [size * shard // shards for shard in range(shards + 1)])]

    def bucket(low: int, high: int) -> Bucket:
        tensors = [
            TensorSlice(slice(start, stop), declarations[name])
            for name, span in spans.items()
            if (start := max(low, span.start)) < (stop := min(high, span.stop))
        ]
        return Bucket(slice(low, high), edges[(low <= edges) & (edges <= high)] - low, tensors)

    specs = []
    for shard, (low, high) in enumerate(itertools.pairwise(ends.tolist())):
        bounds = [min(max(cut, low), high) for cut in (0, *cuts, size)]
        buckets = {
            number: bucket(start, stop)
            for number, (start, stop) in enumerate(itertools.pairwise(bounds))
            if start < stop or number == 0
        }
        tables = [
            TableShard(name, table, _rows(table, shard, shards))
            for name, table in declarations.of_kind("sparse").items()
        ]
        specs.append(ShardSpec(shard, slice(low, high), buckets, tables))
    return specs


def _rows(table: Declaration, shard: int, shards: int) -> range:
    rows, block = table.shape[0], block_rows(table.columns)
    blocks = ceil_div(rows, block)
    return range(*(min(rows, blocks * i // shards * block) for i in (shard, shard + 1)))
