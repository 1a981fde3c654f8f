"""The second half of a step, once the tree has added the gradient: average, judge, apply.

Every layout and mode goes through these three. They are separate calls because each shard
averages and applies its own share, while the verdict needs the norm of all shares.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.errors import RunError
from singa_py.job import Job, TrainingSpec
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.nn.update import NUMBERS, divide_and_square, new_marks
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import Program
from singa_py.step.gradient import Gradient, Parameters
from singa_py.step.modes import shard_updater
from singa_py.step.partition import ShardSpec, block_rows
from singa_py.step.protocol import Verdict
from singa_py.tree import tree_sum

CURE = "Lower updater.lr, set updater.clip_norm, or scale the data, and use a new --out."
_MOST_PROGRAMS = 256
_TABLE_ROWS = 4096  # a dense matrix of more rows is likely a vocabulary's, with many rows unused
_FEW_BLOCKS = 16  # Python adds this few sooner than NumPy does

Squares = Sequence[np.ndarray]
"""The mean gradient's sum of squares in each block: the dense blocks, then each table's."""


class Steps(NamedTuple):
    """What is recorded of one or more consecutive steps. Each array has a row for each step."""

    rates: list[float]
    metrics: np.ndarray
    squares: Squares
    last: Verdict
    """Only a step that stands alone can be skipped."""

    @classmethod
    def one(cls, metrics: np.ndarray, squares: Squares, verdict: Verdict) -> "Steps":
        return cls([verdict.rate], metrics[None], [blocks[None] for blocks in squares], verdict)

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> Sequence["Steps"]:
        """The parts as one, unless a step is skipped or has tables, whose touched blocks vary."""
        if len(parts) < 2 or any(x.last.is_skipped or len(x.squares) > 1 for x in parts):
            return parts
        rates = [rate for part in parts for rate in part.rates]
        metrics = np.concatenate([part.metrics for part in parts])
        squares = np.concatenate([part.squares[0] for part in parts])
        return [cls(rates, metrics, [squares], parts[-1].last)]


def join_squares(by_shard: Sequence[Squares]) -> Squares:
    if len(by_shard) == 1:
        return by_shard[0]
    return [np.concatenate(blocks) for blocks in zip(*by_shard, strict=True)]


def judge(
    training: TrainingSpec,
    step: int,
    metrics: np.ndarray,
    squares: Squares,
    lr: float | None = None,
    merges: bool = False,
) -> Verdict:
    """The rate and clip factor of a step, counted from 0, and whether to skip it.

    Raises RunError for a step that is not finite, unless the job asks for such steps to be
    skipped. With `merges`, the "gradient" is the sum of the groups' changes in mode "local".
    `lr` is as for `TrainingSpec.rate`.
    """
    job, norm = training.job, _norm(squares)
    clip = (shard_updater(job) if merges else job.updater).clip_factor(norm)
    return Verdict(training.rate(step, lr), clip, norm, must_skip(job, step + 1, metrics[0], norm))


def must_skip(job: Job, step: int, loss: float, norm: float) -> bool:
    if job.train.on_nonfinite == "stop":
        require_finite(step, "the loss", loss)
        require_finite(step, "the gradient's norm", norm)
    return not (math.isfinite(loss) and math.isfinite(norm))


def require_finite(step: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        state = "NaN" if math.isnan(value) else "infinite"
        raise RunError(f"step {step}: {what} is {state}, so the run stops. {CURE}")


def _norm(squares: Squares) -> float:
    """The blocks are added by the tree, a level at a time."""
    level = squares[0] if len(squares) == 1 else np.concatenate(squares)
    while len(level) > _FEW_BLOCKS:
        level, right = level[::2].copy(), level[1::2]
        level[: len(right)] += right
    return math.sqrt(tree_sum(level.tolist() or [0.0]))


class _Programs(NamedTuple):
    """The kernel calls for a dense gradient that lies at particular addresses."""

    update: Program
    averages: dict[float, Program]
    """By the divisor."""


class OptimizerStep:
    """Averages and applies the gradient of one shard, or of the whole model.

    A gradient's dense part is its bucket 0, and `later` are its other buckets, if it has any.
    """

    def __init__(
        self,
        training: TrainingSpec,
        spec: ShardSpec,
        states: list[Parameters[np.ndarray]],
        merges: bool = False,
    ) -> None:
        """`states` are the weights and then the updater's states. `merges` is as for `judge`."""
        self._training, self._spec, self._states, self._merges = training, spec, states, merges
        self._updater = shard_updater(training.job) if merges else training.job.updater
        self._uncounted = training.updater_since
        """The updates before a branch began this updater's state. A group counts only its own."""
        if training.job.train.mode == "local":
            self._uncounted //= training.job.train.groups or 1
        self._buckets = list(spec.buckets.values())
        declared = [tensor.declaration for bucket in self._buckets for tensor in bucket.tensors]
        declared += [table.declaration for table in spec.tables]
        self._scales = np.ones((len(declared), NUMBERS))
        """What multiplies the updater's numbers, such as its rate, for each tensor."""
        if not merges:  # the groups' own steps have applied the layers' scales
            for scales, tensor in zip(self._scales, declared, strict=True):
                scales[:3] = tensor.gradient_scale, tensor.decay_scale, tensor.lr_scale
        self._numbers = self.new_numbers(1)
        self.blocks = sum(len(bucket.edges) - 1 for bucket in self._buckets)
        self._squares = np.empty(self.blocks)
        self._programs: dict[tuple[int, ...], _Programs] = {}
        self._marks = {
            elements.start: new_marks(elements.stop - elements.start)
            for bucket in self._buckets
            for elements, tensor in bucket.tensors
            if len(tensor.shape) == 2 and tensor.shape[0] > _TABLE_ROWS
        }
        """Where a dense table's states are known to be zero, by the table's first element."""

    def forget_states(self) -> None:
        """Call this whenever something else has written the updater's states."""
        for marks in self._marks.values():
            marks.fill(0)

    def average(
        self, total: Gradient, later: Sequence[np.ndarray] = (), groups: int = 1
    ) -> Squares:
        """Divide a sum in place by the batch's weight, or in a merge by the number of groups."""
        if self._merges:
            divisor = 1.0 if self._training.job.train.merge == "sum" else float(groups)
        else:
            divisor = self._training.metric_layout.weight(total.metrics)
        buckets = total.dense, *later
        averages = self._programs_for(buckets).averages
        if divisor not in averages:
            if len(averages) > 1:  # an epoch has two sizes of batch, but masks make any number
                averages.popitem()
            averages[divisor] = devices.program_on(*buckets)
            self.append_average(averages[divisor], buckets, divisor, self._squares)
        averages[divisor].run()
        squares = [self._squares.copy()]
        for table, rows in zip(self._spec.tables, total.tables, strict=True):
            blocks = rows.ids // block_rows(table.columns)
            is_edge = np.ones(len(blocks) + 1, bool)
            np.not_equal(blocks[1:], blocks[:-1], is_edge[1:-1])
            edges = np.flatnonzero(is_edge) * table.columns
            squares.append(np.empty(len(edges) - 1))
            program = Program()
            divide_and_square(program, squares[-1], rows.values, edges, divisor)
            program.run()
        return squares

    def apply(
        self, mean: Gradient, verdict: Verdict, count: int, later: Sequence[np.ndarray] = ()
    ) -> None:
        """Make update number `count`, from 1. The ids of `mean` are rows of the stored tables."""
        if verdict.is_skipped:
            return
        updater, weights = self._updater, self._states[0]
        rate = updater.lr if self._merges else verdict.rate
        self.fill_numbers(self._numbers, [(verdict.clip, rate, count)])
        self._programs_for((mean.dense, *later)).update.run()
        for index, rows in enumerate(mean.tables):
            if len(rows.ids):
                program = devices.program_on(weights.tables[index])
                self.append_row_update(program, index, rows, self._numbers[0])
                program.run()
        if weights.running.size:
            self._training.metric_layout.move_running(weights.running, mean.metrics, self._merges)

    def new_numbers(self, steps: int) -> np.ndarray:
        return np.empty((steps, *self._scales.shape))

    def fill_numbers(self, out: np.ndarray, updates: Sequence[tuple[float, float, int]]) -> None:
        """The update kernel's numbers for each tensor, from each step's clip, rate and count."""
        numbers = np.array(
            [
                self._updater.numbers(clip, rate, count - self._uncounted)
                for clip, rate, count in updates
            ]
        )
        np.multiply(self._scales, numbers[:, None], out)

    def append_average(
        self, program: Program, buckets: Sequence[np.ndarray], divisor: float, squares: np.ndarray
    ) -> None:
        """The kernel calls for the dense part of `average`."""
        start = 0
        for bucket, values in zip(self._buckets, map(_unowned, buckets), strict=True):
            stop = start + len(bucket.edges) - 1
            divide_and_square(program, squares[start:stop], values, bucket.edges, divisor)
            start = stop

    def append_update(
        self, program: Program, buckets: Sequence[np.ndarray], numbers: np.ndarray
    ) -> None:
        """The kernel calls for the dense part of `apply`.

        By the time they run, `numbers` must be one step's row of `fill_numbers`.
        """
        by_tensor = iter(numbers)
        for bucket, values in zip(self._buckets, map(_unowned, buckets), strict=True):
            for tensor in bucket.tensors:
                stored = [_within(x.dense, self._spec.dense, tensor.elements) for x in self._states]
                gradient = _within(values, bucket.elements, tensor.elements)
                if (marks := self._marks.get(tensor.elements.start)) is None:
                    self._updater.rule(program, stored, gradient, next(by_tensor))
                else:
                    self._updater.rule.of_table(program, stored, gradient, next(by_tensor), marks)

    def append_row_update(
        self, program: Program, table: int, rows: Rows, numbers: np.ndarray
    ) -> None:
        """The kernel call for one sparse table's part of `apply`."""
        stored = [state.tables[table].reshape(-1) for state in self._states]
        self._updater.rule(program, stored, rows, numbers[table - len(self._spec.tables)])

    def _programs_for(self, buckets: Sequence[np.ndarray]) -> _Programs:
        """A gradient usually lies where an earlier one did, and then the same calls serve."""
        addresses = tuple(map(address, buckets))
        if addresses not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
            update = devices.program_on(self._states[0].dense)
            self.append_update(update, buckets, self._numbers[0])
            self._programs[addresses] = _Programs(update, {})
        return self._programs[addresses]


def _within(values: np.ndarray, place: slice, wanted: slice) -> np.ndarray:
    """The `wanted` elements of the model, from `values`, which are its elements at `place`."""
    return values[wanted.start - place.start : wanted.stop - place.start]


def _unowned(values: np.ndarray) -> np.ndarray:
    """A view that does not keep the memory alive, so that a cached program holds no gradient."""
    memory = (ctypes.c_float * len(values)).from_address(address(values))
    return np.frombuffer(memoryview(memory), np.float32)
