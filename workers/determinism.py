"""Checks, before training, that a model written in Python can keep the same bits."""

import functools

import numpy as np

from singa_py.graph.partial_table import RowsMissing
from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.step.gradient import add_slabs
from singa_py.step.partition import Slab
from singa_py.step.passes import EagerPasses, PlannedPasses, Task
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights

_IMPURE = (
    "the first grain gave different results when computed twice, so no run could be repeated. "
    "Keep no state between calls, and draw random numbers from scope.stream or scope.dropout alone."
)
_NOT_STATIC = (
    "its graph depends on the examples, or on how many there are (dim.batch), so it cannot be "
    "captured once. Remove model.static, or the dependence."
)


class _Check:
    def __init__(self, training: Training) -> None:
        self._training, self._weights = training, Weights(training.model, whole_tables=False)
        self._weights.load(training.initial)
        self._count = training.batches.examples

    def _task(self, chosen: np.ndarray, address: tuple[int, int] | None) -> Task:
        size = self._training.model.declarations.size("dense")
        return Task("train", chosen, address, None if address is None else aligned((size,)))

    def eagerly(self, grains: int, learning: bool) -> list[bytes]:
        passes, grain = (
            EagerPasses(self._training, self._weights, Stopwatch()),
            self._training.grain,
        )
        tasks = [
            self._task(
                np.arange(start, min(self._count, start + grain)), (0, start) if learning else None
            )
            for start in range(0, min(self._count, grains * grain), grain)
        ]
        return _bits(functools.reduce(add_slabs, (self._run(passes, task) for task in tasks)))

    def by_plan(self, grains: int, learning: bool) -> list[bytes]:
        """Captured on other examples and another step, so that whatever it froze shows."""
        passes = PlannedPasses(self._training, self._weights, Stopwatch())
        chosen = np.arange(min(self._count, grains * self._training.grain))
        task = self._task(chosen, (0, 0) if learning else None)
        other = task._replace(chosen=self._count - 1 - chosen, address=task.address and (1, 1))
        self._run(passes, other)
        return _bits(self._run(passes, task))

    def _run(self, passes: EagerPasses | PlannedPasses, task: Task) -> Slab:
        dense = np.empty(0, np.float32) if task.dense is None else task.dense
        while True:
            try:
                return Slab(dense, *passes.run(task))
            except RowsMissing as missing:
                self._hold_too(missing.ids)

    def _hold_too(self, wanted: list[np.ndarray]) -> None:
        model, given, tables = self._training.model, self._training.initial, []
        declared = model.declarations.of_kind("sparse").items()
        for (name, table), held, more in zip(declared, self._weights.held, wanted, strict=True):
            ids = np.union1d(held.ids, more)
            values = given[name][ids] if name in given else model.initial_rows_at(name, ids)
            tables.append(Rows(ids, values.reshape(len(ids), table.columns)))
        self._weights.hold(tables)


def _bits(sums: Slab) -> list[bytes]:
    return [x.tobytes() for x in (sums.dense, sums.beside, *(x for t in sums.tables for x in t))]


def _fault(training: Training) -> str | None:
    rehearsal, model = _Check(training), training.model
    if rehearsal.eagerly(1, learning=True) != rehearsal.eagerly(1, learning=True):
        return _IMPURE
    grains = 2 if model.takes_many_grains else 1
    for learning in (True, False) if model.is_static else ():
        if rehearsal.by_plan(grains, learning) != rehearsal.eagerly(grains, learning):
            return _NOT_STATIC
    return None


def check_repeatable(training: Training) -> None:
    """Raises JobError. A list of layers needs no such check."""
    code, origin = training.code, training.job.origin
    if code is None:
        return
    try:
        fault = _fault(training)
    except Exception as error:
        raise origin.error("model.python", code.describe(error)) from error
    if fault:
        raise origin.error("model.python", f"{code.path}: {fault}")
