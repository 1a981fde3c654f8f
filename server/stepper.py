"""The arithmetic of a step on a part of the model: the mean, its norm, and the update."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.errors import RunError
from singa_py.job import Job
from singa_py.kernels.program import Program
from singa_py.kernels.sparse import Rows
from singa_py.kernels.update import NUMBERS, divide_and_square
from singa_py.optim.updaters import Updater
from singa_py.server.partition import Part, block_rows

CURE = "Lower updater.lr, set updater.clip_norm, or scale the data, and use a new --out."
_MOST_PROGRAMS = 256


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


def norm_of(squares: np.ndarray) -> float:
    """From the blocks' sums of squares, added by the tree. A zero for a sibling changes nothing."""
    level = np.zeros(1 << (len(squares) - 1).bit_length())
    level[: len(squares)] = squares
    while len(level) > 1:
        level = level[::2] + level[1::2]
    return math.sqrt(level[0])


class Stepper:
    def __init__(self, part: Part, planes: list[Plane], updater: Updater, scaled: bool) -> None:
        """`planes` are the weights and the updater's states. Layers' scales apply if `scaled`."""
        self._part, self._planes, self._updater = part, planes, updater
        self._sections = list(part.sections.values())
        pieces = [tensor.declaration for section in self._sections for tensor in section.tensors]
        pieces += [table.declaration for table in part.tables]
        self._scales = np.ones((len(pieces), NUMBERS))
        for scales, piece in zip(self._scales, pieces if scaled else (), strict=False):
            scales[1:3] = piece.decay_scale, piece.lr_scale
        self._numbers = np.empty_like(self._scales)
        self._programs: dict[tuple[int, ...], Program] = {}

    def average(
        self, sections: Sequence[np.ndarray], tables: Sequence[Rows], weight: float
    ) -> list[np.ndarray]:
        """Divide a gradient in place. Returns its blocks' sums of squares: dense, then by table."""
        program = Program()
        dense = np.empty(sum(len(section.edges) - 1 for section in self._sections))
        squares, start = [dense], 0
        for section, values in zip(self._sections, sections, strict=True):
            stop = start + len(section.edges) - 1
            divide_and_square(program, dense[start:stop], values, section.edges, weight)
            start = stop
        for table, rows in zip(self._part.tables, tables, strict=True):
            blocks = rows.ids // block_rows(table.columns)
            edges = np.flatnonzero(np.diff(blocks, prepend=-1, append=-2)) * table.columns
            squares.append(np.empty(len(edges) - 1))
            divide_and_square(program, squares[-1], rows.values, edges, weight)
        program.run()
        return squares

    def update(
        self,
        sections: Sequence[np.ndarray],
        tables: Sequence[Rows],
        clip: float,
        rate: float,
        count: int,
    ) -> None:
        """Make update number `count`, from 1. The ids of `tables` are places in the planes."""
        updater = self._updater
        numbers = clip, updater.weight_decay, rate, *updater.coefficients(count)
        np.multiply(self._scales[:, : len(numbers)], numbers, out=self._numbers[:, : len(numbers)])
        self._dense_update(sections).run()
        for index, rows in enumerate(tables):
            if len(rows.ids):
                program, own = Program(), self._numbers[index - len(tables)]
                updater.rule(
                    program, [p.tables[index].reshape(-1) for p in self._planes], rows, own
                )
                program.run()

    def _dense_update(self, sections: Sequence[np.ndarray]) -> Program:
        """A gradient usually lies where an earlier one did, and then the same calls serve."""
        addresses = tuple(values.ctypes.data for values in sections)
        if addresses not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
            program = self._programs[addresses] = Program()
            numbers, first = iter(self._numbers), self._part.dense.start
            for section, address in zip(self._sections, addresses, strict=True):
                for tensor in section.tensors:
                    start, stop = tensor.elements.start, tensor.elements.stop
                    own = [plane.dense[start - first : stop - first] for plane in self._planes]
                    at = address + 4 * (start - section.elements.start)
                    self._updater.rule(program, own, _floats_at(at, stop - start), next(numbers))
        return self._programs[addresses]


def _floats_at(address: int, count: int) -> np.ndarray:
    """A view that does not keep the memory alive, so that a kept program holds no gradient."""
    return np.frombuffer(memoryview((ctypes.c_float * count).from_address(address)), np.float32)
