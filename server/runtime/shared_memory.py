"""The collective of several workers on one machine, and the shared memory that it works in.

The weights exist once. Each worker writes the gradients of its subtrees there, and after a
barrier adds up its own shard of them all.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from mmap import PAGESIZE, mmap
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from singa_py.comm.segment import SharedSegment, try_segment
from singa_py.job import TrainingSpec
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.atomics import APART
from singa_py.kernels.runtime.barrier import Barrier
from singa_py.kernels.runtime.program import Program, aligned, ceil_div
from singa_py.server.roster import Roster
from singa_py.server.runtime.bursts import Compute, Decide, Decision
from singa_py.server.runtime.fused_steps import Participant, StepSums
from singa_py.step.gradient import NOTHING, Gradient, Parameters, add_gradients
from singa_py.step.partition import ShardSpec, block_rows, cut_parameters
from singa_py.step.protocol import Burst, TaskStats, Verdict
from singa_py.step.shares import Costs, split_by_cost, split_by_speed, split_evenly
from singa_py.step.stopwatch import PHASES, Stopwatch
from singa_py.step.update import Squares, join_squares
from singa_py.step.waiting import AT_BARRIER, Waiting
from singa_py.tree import PartialSums, Span, subtrees

_DECISION_WORDS = 5
_MOST_SPLITS = 16
_LONGEST_SLEEP_SECONDS = 0.005


class _Allocator:
    """Cuts arrays from memory, one after another. Without memory, it only adds up their sizes."""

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


class _Mailbox:
    """Room for some arrays whose lengths vary, each up to the length of its buffer."""

    def __init__(self, allocate: _Allocator, buffers: list[np.ndarray]) -> None:
        self._buffers, self._lengths = buffers, allocate(np.int64, len(buffers))

    def put(self, arrays: Sequence[np.ndarray]) -> None:
        for number, (buffer, array) in enumerate(zip(self._buffers, arrays, strict=True)):
            self._lengths[number] = len(array)
            buffer[: len(array)] = array

    def get(self) -> list[np.ndarray]:
        pairs = zip(self._buffers, self._lengths.tolist(), strict=True)
        return [buffer[:length] for buffer, length in pairs]


class SharedBuffers:
    def __init__(self, training: TrainingSpec, specs: list[ShardSpec], memory: mmap | None) -> None:
        """Without `memory`, only `size` is of use."""
        allocate, declared = _Allocator(memory), training.declarations
        shapes = [(x.shape[0], x.columns) for x in declared.of_kind("sparse").values()]
        self.arrivals = allocate(np.int64, len(specs), APART)
        self.decision = allocate(np.float64, _DECISION_WORDS)
        self.stats = [allocate(np.float64, 1 + len(PHASES)) for _ in specs]
        """For each worker, its grains and then its seconds in each phase."""
        self.offers = allocate(np.int64, 2, len(specs))
        """Calls of `least` use the rows in turn, as a worker may still be reading the last one."""
        self.squares: list[_Mailbox] = []
        self.block_edges = [0]
        """Where each shard's dense blocks begin among the model's, and where the last ones end."""
        for spec in specs:
            dense = len(spec.buckets[0].edges) - 1
            blocks = [dense, *(ceil_div(len(x.rows), block_rows(x.columns)) for x in spec.tables)]
            self.squares.append(_Mailbox(allocate, [allocate(np.float64, n) for n in blocks]))
            self.block_edges.append(self.block_edges[-1] + dense)
        self.fused_sums = StepSums.allocate(
            training, self.block_edges[-1], lambda shape: allocate(np.float64, *shape)
        )
        self.weights = Parameters(
            allocate(np.float32, declared.size("dense")),
            allocate(np.float32, declared.size("running")),
            [allocate(np.float32, *shape) for shape in shapes],
        )
        self.dense_gradients: list[np.ndarray] = []
        self.other_sums: list[_Mailbox] = []
        """Beside each dense gradient: the metric sums, then the ids and rows of each table."""
        # A worker's span of leaves has at most two subtrees on each level of the tree.
        leaves = ceil_div(training.batches.batch, training.grain)
        for _ in range(min(leaves, 2 * len(specs) * leaves.bit_length())):
            self.dense_gradients.append(allocate(np.float32, declared.size("dense")))
            buffers = [allocate(np.float64, training.metric_layout.size)]
            for rows, columns in shapes:
                buffers += allocate(np.int64, rows), allocate(np.float32, rows, columns)
            self.other_sums.append(_Mailbox(allocate, buffers))
        self.size = allocate.size


def share_memory(training: TrainingSpec, roster: Roster) -> SharedSegment | None:
    """None unless the run is synchronous workers of one machine that host all the shards."""
    job, probes = training.job, [worker.hello.memory_probe for worker in roster.workers]
    if job.train.mode != "sync" or roster.workers != roster.shards or len(probes) < 2:
        return None
    # An audit compares messages, and a GPU cannot read a table in place.
    if job.cluster.audit or job.cluster.gpu is not None:
        return None
    if len({worker.hello.machine for worker in roster.workers}) > 1:
        return None
    if not all(probe and probe.is_reachable for probe in probes):
        return None
    specs = cut_parameters(training.declarations, len(probes))
    return try_segment(SharedBuffers(training, specs, None).size)


class _Split(NamedTuple):
    """Who computes which subtrees of a step, and how this shard adds them.

    Subtrees are numbered from left to right, and each has the shared buffers of its number.
    """

    own: list[tuple[int, Span]]
    pairs: list[tuple[int, int]]
    """In order: a subtree, and the sibling to add to it. Subtree 0 ends as the root."""
    add_dense: Program
    total: np.ndarray
    """Where `add_dense` leaves this shard of the dense gradient."""


class SharedMemoryCollective:
    """The methods are those of `bursts.Collective`."""

    def __init__(self, shared: SharedBuffers, spec: ShardSpec, stopwatch: Stopwatch) -> None:
        self._shared, self._spec, self._stopwatch = shared, spec, stopwatch
        self._barrier, self._everyone = Barrier(shared.arrivals, spec.shard), len(shared.stats)
        # Only worker 0 waits for what is meant for it alone. So the others have left a burst by
        # the time that the coordinator can send them anything else.
        self._senders = 0 if spec.shard else self._everyone
        self._total = aligned((spec.dense.stop - spec.dense.start,))
        self._split = functools.lru_cache(_MOST_SPLITS)(self._make_split)
        self._by_speed = functools.lru_cache(_MOST_SPLITS)(lambda *x: tuple(split_by_speed(*x)))
        self._offers = itertools.cycle(shared.offers)
        self._barriers = {workers: Program() for workers in (0, 1, self._everyone)}
        for workers, program in self._barriers.items():
            self._barrier.append(program, workers)

    def least(self, number: int) -> Waiting[int]:
        offers = next(self._offers)
        offers[self._spec.shard] = number
        yield from self._wait_for(self._everyone)
        return int(min(offers.tolist()))

    def participant(self, leaves: int) -> Participant:
        shared, shard = self._shared, self._spec.shard
        split = self._split(tuple(split_evenly(leaves, self._everyone)))
        return Participant(
            {subtree: shared.dense_gradients[number] for number, subtree in split.own},
            split.add_dense,
            split.total,
            shared.fused_sums,
            slice(*shared.block_edges[shard : shard + 2]),
            lambda program: self._barrier.append(program, self._everyone),
            self._run,
        )

    def reduce(
        self, leaves: int, costs: Costs, burst: Burst, compute: Compute
    ) -> Waiting[Gradient]:
        if costs is None:
            spans = self._by_speed(leaves, burst.slowness)
        else:
            spans = tuple(split_by_cost(costs, burst.slowness))
        shared, split = self._shared, self._split(spans)
        yield from self._wait_for(self._everyone)  # to have updated their shards
        for number, subtree in split.own:
            _, metrics, tables = compute(subtree, shared.dense_gradients[number])
            shared.other_sums[number].put([metrics, *(array for rows in tables for array in rows)])
        yield from self._wait_for(self._everyone)  # to have computed their subtrees
        split.add_dense.run()
        sums = [self._other_sums(number) for number in range(len(split.pairs) + 1)]
        for left, right in split.pairs:
            sums[left] = add_gradients(sums[left], sums[right])
        return Gradient(split.total, sums[0].metrics.copy(), sums[0].tables)

    def agree(
        self, metrics: np.ndarray, squares: Squares, decide: Decide | None
    ) -> Waiting[Decision]:
        shared = self._shared
        shared.squares[self._spec.shard].put(squares)
        yield from self._wait_for(self._senders)
        if decide:
            verdict, ends_burst = decide(metrics, join_squares([x.get() for x in shared.squares]))
            shared.decision[:] = *astuple(verdict), ends_burst
        yield from self._wait_for(1)
        rate, clip, norm, is_skipped, ends_burst = shared.decision.tolist()
        return Decision(Verdict(rate, clip, norm, bool(is_skipped)), bool(ends_burst))

    def gather(self, stats: TaskStats) -> Waiting[list[TaskStats]]:
        self._shared.stats[self._spec.shard][:] = stats.grains, *stats.seconds.values()
        yield from self._wait_for(self._senders)
        gathered = []
        for worker, own in enumerate(self._shared.stats[: self._senders]):
            grains, *seconds = own.tolist()
            phases = dict(zip(PHASES, seconds, strict=True))
            gathered.append(TaskStats(worker, 0, None, int(grains), phases))
        return gathered

    def _wait_for(self, workers: int) -> Waiting[None]:
        """Arrive at the next barrier, and wait until the first `workers` have arrived too."""
        self._stopwatch.enter("waiting")
        yield from self._run(self._barriers[workers], self._barriers[workers].position)
        self._stopwatch.enter("update")

    def _run(self, program: Program, position: int) -> Waiting[None]:
        """Run up to `position`, and let the event loop run whenever a barrier is slow to open."""
        stopwatch, barrier, resumed_at, since = self._stopwatch, self._barrier, 0, 0.0
        while True:
            program.run_until(position, resumed_at)
            stopwatch.count_as_waiting(barrier.take_seconds())
            if not barrier.stopped_at:
                return
            phase = stopwatch.enter("waiting")
            if barrier.stopped_at != resumed_at:
                resumed_at, since = barrier.stopped_at, stopwatch.now()
            # Spinning for long would starve a process that is short of a core.
            stopwatch.sleep(min((stopwatch.now() - since) / 100, _LONGEST_SLEEP_SECONDS))
            yield AT_BARRIER
            stopwatch.enter(phase)

    def _other_sums(self, number: int) -> Gradient:
        """A subtree's metrics and this shard's table rows, without the dense gradient."""
        metrics, *arrays = self._shared.other_sums[number].get()
        return Gradient(NOTHING, metrics, self._spec.rows_of(map(Rows, arrays[::2], arrays[1::2])))

    def _make_split(self, spans: tuple[Span, ...]) -> _Split:
        leaves = spans[-1].stop
        own: list[tuple[int, Span]] = []
        pairs: list[tuple[int, int]] = []
        sums: list[np.ndarray] = []

        def note_pair(left: int, right: int) -> int:
            pairs.append((left, right))
            return left

        tree = PartialSums(leaves, note_pair)
        for worker, span in enumerate(spans):
            for subtree in subtrees(span, Span(0, leaves)):
                number = len(sums)
                tree.offer(subtree, number)
                sums.append(self._shared.dense_gradients[number][self._spec.dense])
                if worker == self._spec.shard:
                    own.append((number, subtree))
        add_dense = Program()
        for left, right in pairs if self._total.size else ():
            # The root goes to private memory, which no other core has in its cache.
            out = sums[left] if left else self._total
            elementwise.add.into(add_dense, out, sums[left], sums[right])
            sums[left] = out
        return _Split(own, pairs, add_dense, sums[0])
