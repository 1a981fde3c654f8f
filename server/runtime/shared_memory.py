"""What the workers of one machine keep in shared memory, when they are the whole run."""

import math
from collections.abc import Sequence
from mmap import PAGESIZE, mmap

import numpy as np

from singa_py.comm.segment import SharedSegment, try_segment
from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.atomics import APART
from singa_py.kernels.runtime.program import ceil_div
from singa_py.server.roster import Roster
from singa_py.step.partition import ShardSpec, block_rows, cut_parameters
from singa_py.step.stopwatch import PHASES

_VERDICT_WORDS = 4


class _Carver:
    """Cuts arrays from memory, one after another. Without memory, it only measures them."""

    def __init__(self, memory: mmap | None) -> None:
        self._memory, self.size = memory, 0

    def __call__(self, dtype: type, *shape: int) -> np.ndarray:
        start, size = self.size, math.prod(shape) * np.dtype(dtype).itemsize
        unit = PAGESIZE if size > PAGESIZE else 8 * APART
        start += -start % unit
        self.size = start + size
        if self._memory is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.ndarray(shape, dtype, self._memory, start)


class SharedGradient:
    """Room for the sum of one node of the tree, whichever rows it touches."""

    def __init__(self, carve: _Carver, training: Training) -> None:
        declared = training.model.declarations
        self.dense = carve(np.float32, declared.size("dense"))
        self.metrics = carve(np.float64, training.model.metric_layout.size)
        self._tables = [
            Rows(carve(np.int64, x.shape[0]), carve(np.float32, x.shape[0], x.columns))
            for x in declared.of_kind("sparse").values()
        ]
        self._counts = carve(np.int64, len(self._tables))

    def put(self, metrics: np.ndarray, tables: Sequence[Rows]) -> None:
        self.metrics[:] = metrics
        for number, (rows, room) in enumerate(zip(tables, self._tables, strict=True)):
            self._counts[number] = count = len(rows.ids)
            room.ids[:count], room.values[:count] = rows

    def tables(self) -> list[Rows]:
        pairs = zip(self._tables, self._counts.tolist(), strict=True)
        return [Rows(room.ids[:count], room.values[:count]) for room, count in pairs]


class SharedReport:
    """Where one worker tells the first of its shard's blocks, and of its time."""

    def __init__(self, carve: _Carver, spec: ShardSpec) -> None:
        blocks = [ceil_div(len(table.rows), block_rows(table.columns)) for table in spec.tables]
        self._dense = carve(np.float64, len(spec.buckets[0].edges) - 1)
        self._tables = [carve(np.float64, count) for count in blocks]
        self._counts = carve(np.int64, len(blocks))
        self.seconds, self.grains = carve(np.float64, len(PHASES)), carve(np.int64, 1)

    def put(self, dense: np.ndarray, *tables: np.ndarray) -> None:
        self._dense[:] = dense
        for number, squares in enumerate(tables):
            self._counts[number] = len(squares)
            self._tables[number][: len(squares)] = squares

    def squares(self) -> list[np.ndarray]:
        pairs = zip(self._tables, self._counts.tolist(), strict=True)
        return [self._dense, *(room[:count] for room, count in pairs)]


class SharedBuffers:
    def __init__(self, training: Training, specs: list[ShardSpec], memory: mmap | None) -> None:
        """Without `memory`, only its `size` is of use."""
        carve, declared = _Carver(memory), training.model.declarations
        self.arrivals = carve(np.int64, len(specs), APART)
        self.verdict = carve(np.float64, _VERDICT_WORDS)
        self.running = carve(np.float32, declared.size("running"))
        self.desks = [SharedReport(carve, spec) for spec in specs]
        self.dense = carve(np.float32, declared.size("dense"))
        self.tables = [
            carve(np.float32, x.shape[0], x.columns) for x in declared.of_kind("sparse").values()
        ]
        # A run of leaves has at most two nodes on each level of the tree.
        leaves = ceil_div(training.batches.batch, training.grain)
        executor = min(leaves, 2 * len(specs) * leaves.bit_length())
        self.slots = [SharedGradient(carve, training) for _ in range(executor)]
        self.size = carve.size


def region_for(training: Training, roster: Roster) -> SharedSegment | None:
    """None unless the run is synchronous workers that host the shards, and can share memory.

    An audit compares messages, so it needs them.
    """
    job, doors = training.job, [entry.hello.memory_probe for entry in roster.workers]
    if job.train.mode != "sync" or job.cluster.audit or roster.workers != roster.shards:
        return None
    if job.cluster.gpu is not None:  # it could not read a table in place
        return None
    if len(doors) < 2 or len({entry.hello.node for entry in roster.workers}) > 1:
        return None
    if not all(memory_probe and memory_probe.is_reachable for memory_probe in doors):
        return None
    specs = cut_parameters(training.model.declarations, len(doors))
    return try_segment(SharedBuffers(training, specs, None).size)
