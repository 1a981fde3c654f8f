"""How the parameters are cut into shards, and a shard's gradient into buckets."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned, ceil_div
from singa_py.nn.declarations import Declaration, Declarations
from singa_py.step.gradient import NOTHING, Gradient, Parameters, decompress, with_zeros

BLOCK = 4096
"""The gradient's norm adds each tensor in blocks of this many elements, or of whole table rows.
Shards are cut only between blocks, so the norm does not depend on their number."""


class TensorSlice(NamedTuple):
    """The elements of one dense tensor that lie in a bucket."""

    elements: slice
    declaration: Declaration


class Bucket(NamedTuple):
    """Dense elements whose gradient is sent as one message, as soon as backward has finished it."""

    elements: slice
    edges: np.ndarray
    """Where its blocks start and end, counted from the bucket's start."""
    tensors: list[TensorSlice]


class TableShard(NamedTuple):
    """The rows of one sparse table that a shard owns."""

    name: str
    declaration: Declaration
    rows: range

    @property
    def columns(self) -> int:
        return self.declaration.columns

    def among(self, ids: np.ndarray) -> slice:
        """Where these rows lie in an array of sorted ids."""
        return slice(*ids.searchsorted([self.rows.start, self.rows.stop]).tolist())


class ShardSpec(NamedTuple):
    """What one shard owns. That is nothing if there are more shards than blocks."""

    shard: int
    dense: slice
    running: slice
    buckets: dict[int, Bucket]
    """By their number in the model. Bucket 0 is always there, as it carries metrics and rows."""
    tables: list[TableShard]

    @property
    def no_rows(self) -> list[Rows]:
        return [Rows.none(table.columns) for table in self.tables]

    def rows_of(self, tables: Iterable[Rows]) -> list[Rows]:
        """Those of the given rows that this shard owns."""
        own = []
        for table, (ids, values) in zip(self.tables, tables, strict=True):
            places = table.among(ids)
            own.append(Rows(ids[places], values[places]))
        return own

    def share_of(self, piece: Parameters[Rows], start: int = 0) -> Parameters[Rows]:
        """The `piece` holds some of the model's dense elements, from number `start` on."""
        dense, running, tables = piece
        own = slice(max(0, self.dense.start - start), max(0, self.dense.stop - start))
        return Parameters(dense[own], running[self.running], self.rows_of(tables))

    def view_of(self, whole: Parameters[np.ndarray]) -> Parameters[np.ndarray]:
        pairs = zip(self.tables, whole.tables, strict=True)
        tables = [values[table.rows.start : table.rows.stop] for table, values in pairs]
        return Parameters(whole.dense[self.dense], whole.running[self.running], tables)

    def allocate(self, with_running: bool = True) -> Parameters[np.ndarray]:
        """Uninitialised memory for this shard's weights, or for one state of its updater."""
        return Parameters(
            aligned((self.dense.stop - self.dense.start,)),
            aligned((self.running.stop,)) if with_running else NOTHING,
            [aligned((len(table.rows), table.columns)) for table in self.tables],
        )

    def unpack(self, arrays: Sequence[np.ndarray]) -> list[Parameters[Rows]]:
        """What `pack` made of this shard's values."""
        unpacked, given = [], iter(arrays)
        for dense in given:
            running = next(given)
            tables = [Rows(next(given), next(given).reshape(-1, x.columns)) for x in self.tables]
            unpacked.append(Parameters(dense, running, tables))
        return unpacked

    def unpack_push(
        self, bucket: int, arrays: Sequence[np.ndarray]
    ) -> tuple[Gradient, list[Parameters[Rows]]]:
        """The gradient in a `Push`, and the updater states that follow it in mode "local"."""
        arrays = with_zeros(arrays)
        if bucket:
            return decompress(Gradient(arrays[0], NOTHING, [])), []
        gradient, *states = self.unpack(arrays)
        return decompress(Gradient(*gradient)), states


def block_rows(columns: int) -> int:
    return max(1, BLOCK // columns)


def bucket_cuts(declarations: Declarations, floats: int) -> list[int]:
    """Where buckets meet: between tensors, with at least `floats` in each. 0 makes one bucket."""
    cuts, stop = [], declarations.size("dense")
    for span in reversed(declarations.spans("dense").values()) if floats else ():
        if span.start > 0 and stop - span.start >= floats:
            stop = span.start
            cuts.append(stop)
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
        running = slice(0 if shard else declarations.size("running"))
        specs.append(ShardSpec(shard, slice(low, high), running, buckets, tables))
    return specs


def _rows(table: Declaration, shard: int, shards: int) -> range:
    rows, block = table.shape[0], block_rows(table.columns)
    blocks = ceil_div(rows, block)
    return range(*(min(rows, blocks * i // shards * block) for i in (shard, shard + 1)))
