"""The arithmetic of a step on a part of the model: the mean, its norm, and the update."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.errors import RunError
from singa_py.job import Job
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.nn.update import NUMBERS, divide_and_square
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.program import Program
from singa_py.optim.updaters import Updater
from singa_py.step.partition import ShardSpec, block_rows
from singa_py.tree import tree_sum

CURE = "Lower updater.lr, set updater.clip_norm, or scale the data, and use a new --out."
_MOST_PROGRAMS = 256
_FEW_BLOCKS = 16  # which Python adds sooner than NumPy


@dataclass
class Plane:
    """One number for each parameter of a part: its value, or a state of its updater."""

    dense: np.ndarray
    tables: list[np.ndarray]


def require_finite(step: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        state = "NaN" if math.isnan(value) else "infinite"
        raise RunError(f"step {step}: {what} is {state}, so the run stops. {CURE}")


def must_skip(job: Job, step: int, loss: float, norm: float) -> bool:
    """Raises RunError for a step that is not finite, unless the job would have it skipped."""
    if job.train.on_nonfinite == "stop":
        require_finite(step, "the loss", loss)
        require_finite(step, "the gradient's norm", norm)
    return not (math.isfinite(loss) and math.isfinite(norm))


def norm_of(regions: Sequence[np.ndarray]) -> float:
    """From the blocks' sums of squares, added by the tree."""
    level = regions[0] if len(regions) == 1 else np.concatenate(regions)
    while len(level) > _FEW_BLOCKS:
        level, right = level[::2].copy(), level[1::2]
        level[: len(right)] += right
    return math.sqrt(tree_sum(level.tolist() or [0.0]))


class _Programs(NamedTuple):
    """For a dense gradient at some addresses."""

    update: Program
    averages: dict[float, Program]
    """By the divisor."""


class OptimizerStep:
    def __init__(
        self, spec: ShardSpec, planes: list[Plane], updater: Updater, scaled: bool
    ) -> None:
        """`planes` are the weights and the updater's states. Layers' scales apply if `scaled`."""
        self._spec, self.planes, self._updater = spec, planes, updater
        self._buckets = list(spec.buckets.values())
        pieces = [tensor.declaration for bucket in self._buckets for tensor in bucket.tensors]
        pieces += [table.declaration for table in spec.tables]
        self.scales = np.ones((len(pieces), NUMBERS))
        for scales, piece in zip(self.scales, pieces if scaled else (), strict=False):
            scales[:3] = piece.gradient_scale, piece.decay_scale, piece.lr_scale
        self._numbers = np.empty_like(self.scales)
        self.blocks = sum(len(bucket.edges) - 1 for bucket in self._buckets)
        self._squares = np.empty(self.blocks)
        self._programs: dict[tuple[int, ...], _Programs] = {}

    def average(
        self, buckets: Sequence[np.ndarray], tables: Sequence[Rows], weight: float
    ) -> list[np.ndarray]:
        """Divide a gradient in place. Returns its blocks' sums of squares: dense, then by table."""
        averages = self._programs_for(buckets).averages
        if weight not in averages:
            if len(averages) > 1:  # an epoch has two sizes of batch, but masks make any number
                averages.popitem()
            averages[weight] = devices.program_on(*buckets)
            self.append_average(averages[weight], buckets, weight, self._squares)
        averages[weight].run()
        squares = [self._squares.copy()]
        for table, rows in zip(self._spec.tables, tables, strict=True):
            blocks = rows.ids // block_rows(table.columns)
            is_edge = np.ones(len(blocks) + 1, bool)
            np.not_equal(blocks[1:], blocks[:-1], is_edge[1:-1])
            edges = np.flatnonzero(is_edge) * table.columns
            squares.append(np.empty(len(edges) - 1))
            divide_and_square(program := Program(), squares[-1], rows.values, edges, weight)
            program.run()
        return squares

    def update(
        self,
        buckets: Sequence[np.ndarray],
        tables: Sequence[Rows],
        clip: float,
        rate: float,
        count: int,
    ) -> None:
        """Make update number `count`, from 1. The ids of `tables` are places in the planes."""
        updater = self._updater
        np.multiply(self.scales, updater.numbers(clip, rate, count), self._numbers)
        self._programs_for(buckets).update.run()
        for index, rows in enumerate(tables):
            if len(rows.ids):
                program = devices.program_on(self.planes[0].tables[index])
                own = self._numbers[index - len(tables)]
                updater.rule(program, [p.tables[index].reshape(-1) for p in self.planes], rows, own)
                program.run()

    def _programs_for(self, buckets: Sequence[np.ndarray]) -> _Programs:
        """A gradient usually lies where an earlier one did, and then the same calls serve."""
        addresses = tuple(map(address, buckets))
        if addresses not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
            update = devices.program_on(self.planes[0].dense)
            self.append_update(update, buckets, self._numbers)
            self._programs[addresses] = _Programs(update, {})
        return self._programs[addresses]

    def append_average(
        self, program: Program, buckets: Sequence[np.ndarray], weight: float, squares: np.ndarray
    ) -> None:
        """The dense part of `average`."""
        start = 0
        for bucket, values in zip(self._buckets, map(_unowned, buckets), strict=True):
            own = squares[start : (start := start + len(bucket.edges) - 1)]
            divide_and_square(program, own, values, bucket.edges, weight)

    def append_update(
        self, program: Program, buckets: Sequence[np.ndarray], numbers: np.ndarray
    ) -> None:
        """The dense part of `update`. When it runs, `numbers` is `scales` times the updater's."""
        by_tensor = iter(numbers)
        for bucket, values in zip(self._buckets, map(_unowned, buckets), strict=True):
            for tensor in bucket.tensors:
                own = [_within(p.dense, self._spec.dense, tensor.elements) for p in self.planes]
                gradient = _within(values, bucket.elements, tensor.elements)
                self._updater.rule(program, own, gradient, next(by_tensor))


def _within(values: np.ndarray, place: slice, wanted: slice) -> np.ndarray:
    return values[wanted.start - place.start : wanted.stop - place.start]


def _unowned(values: np.ndarray) -> np.ndarray:
    """A view that does not keep the memory alive, so that a kept program holds no gradient."""
    memory = (ctypes.c_float * len(values)).from_address(address(values))
    return np.frombuffer(memoryview(memory), np.float32)
