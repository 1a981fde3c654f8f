"""How the flat parameters are cut into shards, and a batch's grains into runs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.kernels.program import ceil_div
from singa_py.kernels.sparse import Rows
from singa_py.nn.declarations import Declaration, Declarations
from singa_py.nn.weights import TRAINED
from singa_py.tree import Span

BLOCK = 4096
"""A sum over parameters takes each tensor in blocks of this many (a table: in whole rows),
whatever the shards."""


class Piece(NamedTuple):
    """What a shard holds of one tensor."""

    elements: slice
    """In the flat buffer of trained parameters."""
    lr_scale: float
    decay_scale: float
    columns: int = 1
    first_row: int = 0

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK // self.columns)

    def share_of(self, rows: Rows) -> Rows:
        """Those of a table's sorted rows that lie in this piece, numbered from its start."""
        count = (self.elements.stop - self.elements.start) // self.columns
        start, stop = rows.ids.searchsorted([self.first_row, self.first_row + count])
        return Rows(rows.ids[start:stop] - self.first_row, rows.values[start:stop])


class Part(NamedTuple):
    """One shard's share: whole blocks, and none if there are more shards than blocks."""

    dense: slice
    edges: np.ndarray
    """Where the blocks of `dense` start and end, from its start."""
    tensors: list[Piece]
    """What makes up `dense`."""
    tables: list[Piece]
    """A stretch of rows of each sparse table."""

    @property
    def regions(self) -> list[slice]:
        return [self.dense, *(table.elements for table in self.tables)]

    def rows(self, arrays: Sequence[np.ndarray]) -> list[Rows]:
        """From a message's arrays: each table's ids, then its values."""
        pairs = zip(self.tables, arrays[::2], arrays[1::2], strict=True)
        return [Rows(ids, values.reshape(len(ids), table.columns)) for table, ids, values in pairs]


def cut_parameters(declarations: Declarations, shards: int) -> list[Part]:
    spans, size = declarations.spans(*TRAINED), declarations.size("dense")
    dense, sparse = declarations.of_kind("dense"), declarations.of_kind("sparse")
    starts = [np.arange(spans[name].start, spans[name].stop, BLOCK) for name in dense]
    edges = np.concatenate([*starts, [size]], dtype=np.int64)
    cuts = np.searchsorted(edges, [size * shard // shards for shard in range(shards + 1)])
    parts = []
    for shard, (first, last) in enumerate(itertools.pairwise(cuts)):
        low, high = int(edges[first]), int(edges[last])
        tensors = [
            Piece(slice(start, stop), found.lr_scale, found.decay_scale)
            for name, found in dense.items()
            if (start := max(low, spans[name].start)) < (stop := min(high, spans[name].stop))
        ]
        tables = [_cut_table(found, spans[name], shard, shards) for name, found in sparse.items()]
        parts.append(Part(slice(low, high), edges[first : last + 1] - low, tensors, tables))
    return parts


def _cut_table(table: Declaration, span: slice, shard: int, shards: int) -> Piece:
    whole = Piece(span, table.lr_scale, table.decay_scale, table.columns)
    blocks = ceil_div(table.shape[0], whole.block_rows)
    rows = [
        min(table.shape[0], blocks * i // shards * whole.block_rows) for i in (shard, shard + 1)
    ]
    elements = slice(*(span.start + row * table.columns for row in rows))
    return whole._replace(elements=elements, first_row=rows[0])


def deal_grains(grains: int, workers: int) -> tuple[Span, ...]:
    """Consecutive runs, as even as can be. The first workers take what is left over."""
    each, extra = divmod(grains, workers)
    starts = [worker * each + min(worker, extra) for worker in range(workers + 1)]
    return tuple(Span(start, stop) for start, stop in itertools.pairwise(starts))
