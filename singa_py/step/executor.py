"""The first half of a step: run the model on some grains, and add their results by the tree.

Training, evaluation and prediction all go through `Executor`. It decides how many grains a pass
takes and where their gradient lies, and neither decision changes a bit.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from singa_py.data.feed import Dataset
from singa_py.data.residence import Residence
from singa_py.errors import RunError
from singa_py.graph.partial_table import RowsMissing
from singa_py.job import Training
from singa_py.job.building.frozen import FrozenTensors
from singa_py.job.building.training import Fit
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.arena import Arena
from singa_py.kernels.runtime.program import ceil_div
from singa_py.kernels.runtime.threads import as_one_thread
from singa_py.nn.model import Model
from singa_py.step.buffers import BufferLease, BufferPool
from singa_py.step.eager_passes import EagerPasses
from singa_py.step.gradient import NOTHING, Gradient, add_gradients, add_to
from singa_py.step.passes import Computed, Destination, Hook, ReadOut, Selection, evaluated_grains
from singa_py.step.planned_passes import Plan, PlannedPasses, TracedPass
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import Span, tree_sum

OnBucket = Callable[[int, np.ndarray], None]
"""Is given a bucket's number and its finished gradient, which it must not change."""


def from_batch(training: Training, step: int, grains: Span) -> Selection:
    """Some grains of a step's batch."""
    count = training.batches.size(step)
    start, stop = (
        min(count, grains.start * training.grain),
        min(count, grains.stop * training.grain),
    )
    return Selection(training.data["train"], training.batches.ids(step, start, stop), (step, start))


def from_split(training: Training, split: str, grains: Span) -> Selection:
    """Some grains of a split in file order, to evaluate."""
    dataset, grain = training.data[split], training.grain
    rows = range(len(dataset))[grains.start * grain : grains.stop * grain]
    return Selection(dataset, rows, None, split)


def _ignore(number: int, bucket: np.ndarray) -> None:
    pass


class Executor:
    """The grains given to `train` and `evaluate` must be a subtree of the tree.

    Both raise RowsMissing if the weights lack rows of a sparse table: add those, and call again.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        grain: int,
        stopwatch: Stopwatch | None = None,
        eager: bool = False,
        fit: Fit | None = None,
    ) -> None:
        """A static model runs as plans, unless `eager` is set."""
        self._model, self._weights, self._grain = model, weights, grain
        self._stopwatch = stopwatch or Stopwatch()
        self._passes: PlannedPasses | EagerPasses
        if model.is_static and not eager:
            fit = fit or Fit()
            grains = fit.grains or model.grains_per_pass(grain)
            self._passes = PlannedPasses(model, weights, grain, self._stopwatch, fit.recomputed)
        else:
            grains, self._passes = 1, EagerPasses(model, weights, grain, self._stopwatch)
        self._size = model.declarations.size("dense")
        self._has_tables = bool(model.declarations.of_kind("sparse"))
        # Weights on a GPU are updated there, so their gradient need not leave it either.
        self._pool = BufferPool(self._size, is_resident=devices.home(weights.dense) is not None)
        self._most_rows = grain * grains
        self._evaluated_grains = grains
        self._frozen: FrozenTensors | None = None
        self._explain: Callable[[Exception], str] | None = None
        self._to_release: Residence | None = None

    @classmethod
    def for_training(cls, training: Training, weights: Weights, stopwatch: Stopwatch) -> "Executor":
        executor = cls(training.model, weights, training.grain, stopwatch, fit=training.fit)
        # An evaluation pass wider than a step would set the peak of memory.
        step_grains = ceil_div(training.batches.batch, training.grain)
        executor._evaluated_grains = min(executor._evaluated_grains, step_grains)
        executor._frozen = training.frozen
        executor._explain = training.code.describe if training.code else None
        if training.fit.releases_data:
            executor._to_release = Residence(training.data.values())
        return executor

    def train(
        self,
        examples: Selection,
        cuts: Sequence[int] = (),
        on_bucket: OnBucket = _ignore,
        into: np.ndarray | None = None,
    ) -> Gradient:
        """The dense gradient goes `into` that array, or else into a leased buffer.

        `cuts` part it into buckets. `on_bucket` is called for each but bucket 0 as soon as it is
        final, so that it can be sent while backward goes on.
        """
        buckets = [slice(*pair) for pair in itertools.pairwise([0, *cuts, self._size])]
        lease = self._pool.lease() if into is None else BufferLease(into, into)
        try:
            return self._train(examples, buckets, on_bucket, lease)
        except RowsMissing as missing:
            raise self._all_missing(missing, examples) from None

    def evaluate(self, examples: Selection) -> np.ndarray:
        """The metric sums."""
        try:
            return self._evaluate(examples)
        except RowsMissing as missing:
            raise self._all_missing(missing, examples) from None

    def predict(self, dataset: Dataset, read_out: ReadOut) -> Iterator[tuple[np.ndarray, Computed]]:
        """The rows of each pass over a data set, with what was computed for them."""
        everything, most = Selection(dataset, range(len(dataset))), self._most_evaluated(dataset)
        for start in range(0, len(dataset), most):
            for examples in self._in_passes(everything.cut(start, start + most)):
                yield examples.chosen, self._run(examples, read_out=read_out)

    def rows_needed(self, examples: Selection) -> list[np.ndarray]:
        """The sorted ids that these examples look up in each sparse table.

        A model that evaluates part of its graph while it builds may turn out to need more.
        """
        if not self._has_tables:
            return []
        phase = self._stopwatch.enter("input")
        self._show_step(examples)
        ids = self._passes.rows_needed(examples)
        self._stopwatch.enter(phase)
        return ids

    def compiled_plan(self, examples: Selection, into: np.ndarray) -> Plan | None:
        """What `train` runs for these examples, if that is a single plan that needs no Python."""
        if not isinstance(self._passes, PlannedPasses) or not self._fits(examples, self._most_rows):
            return None
        if self._to_release:
            return None
        plan = self._passes.plan(examples, Destination(into))
        if plan.program.needs_python or plan.feed.program.needs_python:
            return None
        return None if any(table.needs_python for table in plan.tables) else plan

    def single_thread_plan(self, examples: Selection, into: np.ndarray) -> Plan:
        """A plan with buffers of its own, so that several can run side by side."""
        with as_one_thread():
            traced = TracedPass(self._model, self._weights.parameters, self._grain, examples)
            return traced.plan(Arena(), Destination(into))

    def _most_evaluated(self, dataset: Dataset) -> int:
        """The rows of a pass without backward."""
        return self._grain * evaluated_grains(self._model, dataset, self._evaluated_grains)

    def _fits(self, examples: Selection, most_rows: int) -> bool:
        """Whether one pass can take these examples, and their tokens."""
        dataset, rows = examples.dataset, len(examples.rows)
        if self._model.has_moves and examples.counter and rows > self._grain and rows % self._grain:
            return False  # a short grain's statistics have another weight, so it goes alone
        return rows <= most_rows and (
            not dataset.time_axes or dataset.fits_one_pass(examples.chosen, self._grain)
        )

    def _in_passes(self, examples: Selection) -> Iterator[Selection]:
        if self._fits(examples, self._most_rows):
            yield examples
        else:
            for half in self._halves(examples):
                yield from self._in_passes(half)

    def _halves(self, examples: Selection) -> tuple[Selection, Selection]:
        rows = len(examples.rows)
        middle = Span(0, ceil_div(rows, self._grain)).halves()[0].stop * self._grain
        return examples.cut(0, middle), examples.cut(middle, rows)

    def _train(
        self, examples: Selection, buckets: list[slice], on_bucket: OnBucket, lease: BufferLease
    ) -> Gradient:
        """Of two halves, the left is finished first. The right's buckets are added as they come."""
        if self._fits(examples, self._most_rows):
            return self._pass(examples, buckets, on_bucket, lease, adds=False)
        first, second = self._halves(examples)
        left = self._train(first, [slice(0, self._size)], _ignore, lease)

        def add_bucket(number: int, right: np.ndarray) -> None:
            total = left.dense[buckets[number]]
            add_to(total, right)
            on_bucket(number, total)

        if self._fits(second, self._most_rows) and not lease.is_copy:
            # One pass adds each tensor's gradient as it ends, and so needs no buffer of its own.
            right = self._pass(second, buckets, on_bucket, lease, adds=True)
        else:
            right = self._train(second, buckets, add_bucket, self._pool.lease())
            add_to(left.dense[buckets[0]], right.dense[buckets[0]])
        others = (half._replace(dense=NOTHING) for half in (left, right))
        return add_gradients(*others)._replace(dense=left.dense)

    def _pass(
        self,
        examples: Selection,
        buckets: list[slice],
        on_bucket: OnBucket,
        lease: BufferLease,
        adds: bool,
    ) -> Gradient:
        def finish(number: int) -> None:
            lease.finish(buckets[number])
            on_bucket(number, lease.array[buckets[number]])

        hooks = [(buckets[i], functools.partial(finish, i)) for i in range(1, len(buckets))]
        computed = self._run(examples, Destination(lease.buffer, adds), hooks)
        lease.finish(buckets[0])
        return Gradient(lease.array, self._metrics(computed), computed.tables)

    def _evaluate(self, examples: Selection) -> np.ndarray:
        if self._fits(examples, self._most_evaluated(examples.dataset)):
            return self._metrics(self._run(examples))
        left, right = map(self._evaluate, self._halves(examples))
        left += right
        return left

    def _metrics(self, computed: Computed) -> np.ndarray:
        layout = self._model.metric_layout
        if not computed.moves:
            return layout.make([tree_sum(grains) for grains in computed.sums.tolist()])
        statistics = [*zip(computed.moves, map(devices.to_host, computed.values), strict=True)]
        by_grain = [
            layout.make(terms, [(move.name, x[number], move.weight) for move, x in statistics])
            for number, terms in enumerate(computed.sums.T.tolist())
        ]
        return tree_sum(by_grain)

    def _all_missing(self, first: RowsMissing, examples: Selection) -> RowsMissing:
        """Adds the rows that the other grains and tables lack, which saves round trips."""
        tables = zip(first.ids, self.rows_needed(examples), self._weights.held, strict=True)
        return RowsMissing([np.setdiff1d(np.append(a, b), held.ids) for a, b, held in tables])

    def _show_step(self, examples: Selection) -> None:
        if examples.steps_taken is not None:
            self._model.steps_taken[0] = examples.steps_taken

    def _run(
        self,
        examples: Selection,
        into: Destination | None = None,
        hooks: Sequence[Hook] = (),
        read_out: ReadOut | None = None,
    ) -> Computed:
        self._stopwatch.enter("input")
        self._show_step(examples)
        if self._to_release:
            self._to_release.release()
        try:
            computed = self._passes.run(examples, into, hooks, read_out)
        except Exception as error:
            if self._explain is None or isinstance(error, MemoryError | RowsMissing):
                raise
            counter = examples.counter
            when = (
                f"step {counter[0] + 1}" if counter else f"evaluating on the {examples.split} set"
            )
            raise RunError(f"{when}: {self._explain(error)}") from error
        if self._frozen:  # the process that saves may be on a machine with another copy of the file
            self._frozen.require_unchanged()
        return computed
