"""Checks, before training, that a model written in Python can keep the same bits."""

import hashlib

import numpy as np

from singa_py.graph.partial_table import RowsMissing
from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.step.executor import Executor
from singa_py.step.gradient import pack
from singa_py.step.passes import Selection
from singa_py.step.weights import Weights

_MOST_EAGER_FLOATS = 1 << 20
_IMPURE = (
    "the first grain gave different results when computed twice, so no run could be repeated. "
    "Keep no state between calls, and draw random numbers from scope.stream or scope.dropout alone."
)
_NOT_STATIC = (
    "its graph depends on the examples, or on how many there are (dim.batch), so it cannot be "
    "captured once. Remove model.static, or the dependence."
)


class FirstGrains:
    """Gives the bits of the first grains of the training set, under the initial weights."""

    def __init__(self, training: Training) -> None:
        self._training, frozen = training, training.frozen.tensors
        self._weights = Weights(training.declarations, whole_tables=False, frozen=frozen)
        self._weights.load(training.initial_value)
        self._gradient = aligned(self._weights.dense.shape)

    def eagerly(self, grains: int, learning: bool) -> list[bytes]:
        executor = Executor(self._training.model, self._weights, self._training.grain, eager=True)
        return self._bits(executor, self._select(grains, learning))

    def anew(self, grains: int, learning: bool) -> list[bytes]:
        """From a graph of these very examples. A large one is planned, as eager passes keep all."""
        model, grain, fit = self._training.model, self._training.grain, self._training.fit
        if grain * model.floats_per_example <= _MOST_EAGER_FLOATS:
            return self.eagerly(grains, learning)
        executor = Executor(model, self._weights, grain, fit=fit._replace(grains=1))
        return self._bits(executor, self._select(grains, learning))

    def by_plan(self, grains: int, learning: bool) -> list[bytes]:
        """The plan is captured on other examples and another step, to expose what it bakes in."""
        training = self._training
        executor = Executor(training.model, self._weights, training.grain, fit=training.fit)
        examples = self._select(grains, learning)
        last_rows = training.batches.examples - 1 - examples.chosen
        self._bits(executor, Selection(examples.dataset, last_rows, (1, 1) if learning else None))
        return self._bits(executor, examples)

    def _select(self, grains: int, learning: bool) -> Selection:
        dataset = self._training.data["train"]
        rows = range(min(len(dataset), grains * self._training.grain))
        return Selection(dataset, rows, (0, 0) if learning else None)

    def _bits(self, executor: Executor, examples: Selection) -> list[bytes]:
        while True:
            try:
                if examples.counter is None:
                    return [executor.evaluate(examples).tobytes()]
                gradient = executor.train(examples, into=self._gradient)
                return [hashlib.sha256(array.data).digest() for array in pack(gradient)]
            except RowsMissing as missing:
                self._hold_too(missing.ids)

    def _hold_too(self, wanted: list[np.ndarray]) -> None:
        declared, tables = self._training.declarations.of_kind("sparse").items(), []
        for (name, table), held, more in zip(declared, self._weights.held, wanted, strict=True):
            ids = np.union1d(held.ids, more)
            values = self._training.initial_rows(name, ids)
            tables.append(Rows(ids, values.reshape(len(ids), table.columns)))
        self._weights.hold(tables)


def _fault(training: Training) -> str | None:
    first, model = FirstGrains(training), training.model
    if first.anew(1, learning=True) != first.anew(1, learning=True):
        return _IMPURE
    grains = 2 if model.takes_many_grains else 1
    for learning in (True, False) if model.is_static else ():
        if first.by_plan(grains, learning) != first.anew(grains, learning):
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
