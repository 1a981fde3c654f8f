"""A group's own copy of the model and of its updater's state, during one round."""

from collections.abc import Sequence

import numpy as np

from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.step.gradient import NOTHING, Gradient, Parameters
from singa_py.step.partition import cut_parameters
from singa_py.step.update import OptimizerStep, judge
from singa_py.workers.pulls import merged


class LocalGroup:
    """Of each sparse table, it holds only the rows that `add_rows` has brought."""

    def __init__(
        self, training: Training, start: Parameters[Rows], updater_states: Sequence[np.ndarray]
    ) -> None:
        (whole,) = cut_parameters(training.declarations, 1)
        self._training, self._start = training, start._replace(tables=whole.no_rows)
        self._states: list[Parameters[np.ndarray]] = []
        """The weights, then the updater's states."""
        for dense in (start.dense, *updater_states):
            running = NOTHING if self._states else start.running.copy()
            self._states.append(Parameters(aligned(dense.shape), running, []))
            self._states[-1].dense[:] = dense
        self._optimizer = OptimizerStep(training, whole, self._states)
        self._rows = [whole.no_rows for _ in self._states]
        self._touched = [[rows.ids] for rows in whole.no_rows]
        self._terms = np.zeros(len(training.metric_layout.names))
        self.skipped: list[int] = []

    @property
    def model(self) -> Parameters[Rows]:
        weights = self._states[0]
        return Parameters(weights.dense, weights.running, self._rows[0])

    def add_rows(self, by_state: list[list[Rows]]) -> None:
        self._start = self._start._replace(tables=merged(self._start.tables, by_state[0]))
        self._rows = [merged(*pair) for pair in zip(self._rows, by_state, strict=True)]
        for state, tables in zip(self._states, self._rows, strict=True):
            state.tables[:] = [rows.values for rows in tables]

    def step(self, step: int, gradient: Gradient, lr: float | None) -> None:
        """The rate follows the run's steps, while the updater counts the group's own."""
        squares = self._optimizer.average(gradient)
        verdict = judge(self._training, step, gradient.metrics, squares, lr)
        if verdict.is_skipped:
            self.skipped.append(step)
            return
        stored = [
            Rows(held.ids.searchsorted(rows.ids), rows.values)
            for held, rows in zip(self._start.tables, gradient.tables, strict=True)
        ]
        count = step // (self._training.job.train.groups or 1) + 1
        self._optimizer.apply(gradient._replace(tables=stored), verdict, count)
        for touched, rows in zip(self._touched, gradient.tables, strict=True):
            touched.append(rows.ids)
        self._terms += gradient.metrics[: len(self._terms)]

    def result(self) -> tuple[Gradient, list[Parameters[Rows]]]:
        """The group's leaf of the merge, and its updater's states.

        The leaf's gradient is minus the change of the weights. Its statistics are the group's
        running ones, which the merge averages.
        """
        training, (weights, *states) = self._training, self._states
        running = training.declarations.views(weights.running, "running")
        statistics = [(name, values, 1) for name, values in running.items()]
        metrics = training.metric_layout.make(self._terms.tolist(), statistics)
        ids = [np.unique(np.concatenate(touched)) for touched in self._touched]
        before, after, *state_rows = (rows_at(x, ids) for x in (self._start.tables, *self._rows))
        changes = [Rows(a.ids, a.values - b.values) for a, b in zip(before, after, strict=True)]
        kept = [
            Parameters(x.dense, NOTHING, rows) for x, rows in zip(states, state_rows, strict=True)
        ]
        return Gradient(self._start.dense - weights.dense, metrics, changes), kept


def rows_at(held: Sequence[Rows], ids: Sequence[np.ndarray]) -> list[Rows]:
    return [
        Rows(own, rows.values[rows.ids.searchsorted(own)])
        for rows, own in zip(held, ids, strict=True)
    ]
