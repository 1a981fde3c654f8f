"""In mode "local", a group's own copy of the model and its updater, during one round."""

from collections.abc import Sequence

import numpy as np

from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime.program import aligned
from singa_py.step.partition import NOTHING, Slab, cut_parameters
from singa_py.step.update import OptimizerStep, Plane, must_skip, norm_of
from singa_py.workers.pulls import merged


class LocalGroup:
    def __init__(self, training: Training, start: Slab, states: Sequence[np.ndarray]) -> None:
        """Of the tables it holds only the rows that `add_rows` brings."""
        self._training, self._start_dense, self._running = training, start.dense, start.beside
        (whole,) = cut_parameters(training.model.declarations, 1)
        self._planes = [Plane(aligned(start.dense.shape), []) for _ in range(1 + len(states))]
        for plane, values in zip(self._planes, (start.dense, *states), strict=True):
            plane.dense[:] = values
        self._optimizer = OptimizerStep(whole, self._planes, training.job.updater, scaled=True)
        self._start_rows = whole.no_rows
        self._rows = [whole.no_rows for _ in self._planes]
        self.skipped: list[int] = []
        self._touched = [[rows.ids] for rows in whole.no_rows]
        self._tally = training.model.metric_layout.make(
            [0.0] * len(training.model.metric_layout.names)
        )

    @property
    def model(self) -> Slab:
        return Slab(self._planes[0].dense, self._running, self._rows[0])

    def add_rows(self, planes: list[list[Rows]]) -> None:
        self._start_rows = merged(self._start_rows, planes[0])
        self._rows = [merged(*pair) for pair in zip(self._rows, planes, strict=True)]
        for plane, tables in zip(self._planes, self._rows, strict=True):
            plane.tables = [rows.values for rows in tables]

    def step(self, step: int, gradient: Slab) -> None:
        """The rate follows the run's steps, and the updater counts the group's own."""
        training, (dense, metrics, tables) = self._training, gradient
        updater, metric_layout = training.job.updater, training.model.metric_layout
        squares = self._optimizer.average([dense], tables, metric_layout.weight(metrics))
        norm = norm_of(squares)
        if must_skip(training.job, step + 1, metrics[0], norm):
            self.skipped.append(step)
            return
        placed = [
            Rows(held.ids.searchsorted(rows.ids), rows.values)
            for held, rows in zip(self._start_rows, tables, strict=True)
        ]
        rate = training.rate(step)
        count = step // (training.job.train.groups or 1) + 1
        self._optimizer.update([dense], placed, updater.clip_factor(norm), rate, count)
        for touched, rows in zip(self._touched, tables, strict=True):
            touched.append(rows.ids)
        self._running, self._tally = (
            metric_layout.moved(self._running, metrics),
            self._tally + metrics,
        )

    def result(self) -> tuple[Slab, list[Slab]]:
        """Minus the change, with a tally whose statistics are the group's; and the updater."""
        model, (weights, *states) = self._training.model, self._planes
        running = model.declarations.views(self._running, "running")
        sums = self._tally[: len(model.metric_layout.names)].tolist()
        metrics = model.metric_layout.make(sums, [(name, x, 1) for name, x in running.items()])
        ids = [np.unique(np.concatenate(touched)) for touched in self._touched]
        before, after, *state_rows = (rows_at(x, ids) for x in (self._start_rows, *self._rows))
        changes = [Rows(a.ids, a.values - b.values) for a, b in zip(before, after, strict=True)]
        kept = [Slab(x.dense, NOTHING, rows) for x, rows in zip(states, state_rows, strict=True)]
        return Slab(self._start_dense - weights.dense, metrics, changes), kept


def rows_at(held: Sequence[Rows], ids: Sequence[np.ndarray]) -> list[Rows]:
    return [
        Rows(own, rows.values[rows.ids.searchsorted(own)])
        for rows, own in zip(held, ids, strict=True)
    ]
