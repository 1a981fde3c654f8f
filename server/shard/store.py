"""What a shard holds: its weights, its updater's states, and past versions still to be read."""

from collections.abc import Sequence

import numpy as np

from singa_py.job import TrainingSpec
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import Program
from singa_py.server.shard.averaging import Averaging
from singa_py.step.gradient import NOTHING, Gradient, Parameters
from singa_py.step.modes import (
    AVERAGE,
    BEST,
    MODEL,
    PAST,
    group_states,
    state_names,
    updater_states,
)
from singa_py.step.partition import ShardSpec, TableShard
from singa_py.step.protocol import Verdict
from singa_py.step.update import OptimizerStep

_CHUNK_FLOATS = 1 << 22


class Store:
    def __init__(
        self, spec: ShardSpec, training: TrainingSpec, model: Parameters[np.ndarray]
    ) -> None:
        """`model` is the memory for the weights, which a worker may be reading in place.

        Tables start at their initial values, so a checkpoint needs only the rows that changed.
        """
        self._spec, self._training, self._model, job = spec, training, model, training.job
        self._has_stale_readers = job.train.mode in ("stale", "async")
        self.version = 0
        for table, values in zip(spec.tables, model.tables, strict=True):
            self._initialise(table, devices.to_host(values, to_write=True))
        self._states = {MODEL: model}
        for name in state_names(job)[1:]:
            state = self._states[name] = spec.allocate(with_running=name == BEST)
            _clear(state.dense)
            for values, initial in zip(state.tables, model.tables, strict=True):
                values[:] = initial if name == BEST or (name == AVERAGE and job.train.ema) else 0
        self._past: dict[int, Parameters[Rows]] = {}
        """By version, oldest first. Each has only the table rows that the next update overwrote."""
        self._dense_copy: np.ndarray | None = None
        self._unsaved = [np.zeros(len(table.rows), bool) for table in spec.tables]
        self._since_best = [np.zeros_like(x) for x in self._unsaved if job.train.early_stopping]
        self._ever_touched = [np.zeros_like(x) for x in self._unsaved if job.train.ema]
        """The rows whose average moves at every step, whether or not the step touches them."""
        updated = [self._states[name] for name in (MODEL, *updater_states(job))]
        if any(map(devices.home, (model.dense, *model.tables))):
            resident = (x for state in updated for x in (state.dense, *state.tables))
            devices.make_resident(*resident)
        self._averaging = None
        if job.train.is_averaged:
            self._averaging = Averaging(job.train, model, self._states[AVERAGE])
        self._shows_average = False
        self.optimizer = OptimizerStep(training, spec, updated, merges=job.train.mode == "local")

    def has(self, version: int) -> bool:
        return version == self.version or version in self._past

    def parameters(
        self, version: int, group: int | None, evaluates: bool = False
    ) -> list[Parameters[Rows]]:
        """The weights and the group's updater states, without table rows.

        They are not copied in the modes where no update can come before the worker has answered.
        """
        no_rows = self._spec.no_rows
        if version != self.version:
            return [self._past[version]._replace(tables=no_rows)]
        dense = self._states[MODEL if evaluates else self._trained].dense
        if self._has_stale_readers:
            dense = dense.copy() if evaluates and self._shows_average else self._copied_dense()
        states = [Parameters(self._states[x].dense, NOTHING, no_rows) for x in self._of(group)]
        return [Parameters(dense, self._model.running.copy(), no_rows), *states]

    def rows(
        self, ids: Sequence[np.ndarray], version: int, group: int | None, evaluates: bool
    ) -> list[Parameters[Rows]]:
        """Table rows of the weights as they were at `version`, and of the group's states."""
        may_be_swapped = self._training.job.train.ema and not evaluates
        names = self._trained if may_be_swapped else MODEL, *self._of(group)
        states = [Parameters(NOTHING, NOTHING, self._read(name, ids)) for name in names]
        for earlier in range(self.version - 1, version - 1, -1):
            for rows, undo in zip(states[0].tables, self._past[earlier].tables, strict=True):
                _, ours, theirs = np.intersect1d(rows.ids, undo.ids, True, return_indices=True)
                rows.values[ours] = undo.values[theirs]
        return states

    def keep_versions(self, oldest: int, gradient: Gradient) -> None:
        """Before an update by this gradient: keep the versions from `oldest` on readable."""
        if oldest <= self.version:
            overwritten = self._read(MODEL, [rows.ids for rows in gradient.tables])
            running = self._model.running.copy()
            self._past[self.version] = Parameters(self._copied_dense(), running, overwritten)
        while self._past and (first := next(iter(self._past))) < oldest:
            del self._past[first]

    def update(
        self, version: int, mean: Gradient, verdict: Verdict, later: Sequence[np.ndarray] = ()
    ) -> None:
        """Make `version` from the averaged gradient, whose other buckets are `later`."""
        before = self.version
        self.advance_to(version)
        if mean.tables:
            mean = mean._replace(tables=self._as_stored(mean.tables))
            if not verdict.is_skipped:
                self._mark(mean.tables, is_saved=False)
        self.optimizer.apply(mean, verdict, version, later)
        if self._averaging:
            self._averaging.move(before, version)

    def change_marks(self, table: int) -> list[np.ndarray]:
        """The flags for each row of a table, which an update must set if it bypasses `update`."""
        marked = self._unsaved, self._since_best, self._ever_touched
        return [by_table[table] for by_table in marked if by_table]

    def swap_average(self) -> None:
        """Workers may read MODEL in place, so that is where the average must lie to be scored."""
        assert self._averaging is not None
        self._averaging.swap()
        self._shows_average = not self._shows_average

    def advance_to(self, version: int) -> None:
        self.version, self._dense_copy = version, None

    def load(
        self, name: str, given: Parameters[Rows], is_saved: bool = False, start: int = 0
    ) -> None:
        """Whatever `given` leaves out of the state stays as it is. `start` is as in `LoadState`."""
        first = self._place(start)
        if name.startswith(PAST):
            if (version := int(name.removeprefix(PAST))) not in self._past:
                copies = [Rows(ids.copy(), values.copy()) for ids, values in given.tables]
                dense = np.empty_like(self._model.dense)
                self._past[version] = Parameters(dense, given.running.copy(), copies)
            self._past[version].dense[first : first + len(given.dense)] = given.dense
            return
        state, tables = self._states[name], self._as_stored(given.tables)
        if given.dense.size:
            dense = devices.to_host(state.dense, to_write=True)
            dense[first : first + len(given.dense)] = given.dense
            self._dense_copy = None
            self.optimizer.forget_states()
        if given.running.size:
            state.running[:] = given.running
        for values, rows in zip(state.tables, tables, strict=True):
            devices.to_host(values, to_write=True)[rows.ids] = rows.values
        self._mark(tables, is_saved)

    def changes(self) -> dict[str, Parameters[Rows]]:
        """A copy of every state, with only the table rows that changed since the last call."""
        ids = self._take_marked(self._unsaved)
        states = {name: self._view(name, ids) for name in self._states}
        copies = {name: x._replace(dense=x.dense.copy()) for name, x in states.items()}
        return copies | {f"{PAST}{version}": state for version, state in self._past.items()}

    def outline(self) -> dict[str, Parameters[Rows]]:
        """Like `changes`, without the values that `piece` gives. MODEL has the ids for all."""
        no_rows = self._spec.no_rows
        changed = zip(self._take_marked(self._unsaved), no_rows, strict=True)
        rows = dict.fromkeys(self._states, no_rows)
        rows[MODEL] = [Rows(ids, none.values) for ids, none in changed]
        rows |= {f"{PAST}{version}": state.tables for version, state in self._past.items()}
        return {name: Parameters(NOTHING, NOTHING, tables) for name, tables in rows.items()}

    def piece(
        self, name: str, start: int, stop: int, ids: Sequence[np.ndarray]
    ) -> Parameters[Rows]:
        """As `FetchState` asks. The dense elements are not copied."""
        if name.startswith(PAST):
            state = self._past[int(name.removeprefix(PAST))]._replace(tables=self._spec.no_rows)
        else:
            state = self._view(name, ids)
        return state._replace(dense=state.dense[self._place(start) : self._place(stop)])

    def copy_best(self, restore: bool) -> None:
        source, target = (BEST, MODEL) if restore else (MODEL, BEST)
        self.load(target, self._view(source, self._take_marked(self._since_best)))
        for marks in self._since_best:
            marks.fill(False)

    @property
    def _trained(self) -> str:
        """The state that now holds the weights themselves, for the steps that are in flight."""
        return AVERAGE if self._shows_average else MODEL

    def _place(self, element: int) -> int:
        """Where one of the model's dense elements lies in this shard, or 0 if it lies before."""
        return max(0, element - self._spec.dense.start)

    def _of(self, group: int | None) -> list[str]:
        return [] if group is None else group_states(self._training.job, group)

    def _copied_dense(self) -> np.ndarray:
        """This version's dense weights, safe from later updates. One copy serves all readers."""
        if self._dense_copy is None:
            self._dense_copy = devices.to_host(self._states[self._trained].dense).copy()
        return self._dense_copy

    def _view(self, name: str, ids: Sequence[np.ndarray]) -> Parameters[Rows]:
        dense, running, _ = self._states[name]
        return Parameters(devices.to_host(dense), running.copy(), self._read(name, ids))

    def _read(self, name: str, ids: Sequence[np.ndarray]) -> list[Rows]:
        tables = zip(self._spec.tables, self._states[name].tables, ids, strict=True)
        return [
            Rows(own, devices.to_host(values).take(own - table.rows.start, axis=0))
            for table, values, own in tables
        ]

    def _as_stored(self, tables: Sequence[Rows]) -> list[Rows]:
        """The same rows, with ids that count from this shard's first row."""
        pairs = zip(self._spec.tables, tables, strict=True)
        return [Rows(rows.ids - table.rows.start, rows.values) for table, rows in pairs]

    def _mark(self, changed: Sequence[Rows], is_saved: bool) -> None:
        for marked in (self._since_best, self._ever_touched, () if is_saved else self._unsaved):
            for marks, rows in zip(marked, changed, strict=False):
                marks[rows.ids] = True

    def _take_marked(self, marked: list[np.ndarray]) -> list[np.ndarray]:
        for marks, touched in zip(marked, self._ever_touched, strict=False):
            marks |= touched
        ids = []
        for table, marks in zip(self._spec.tables, marked, strict=True):
            places = np.flatnonzero(marks)
            marks[places] = False
            ids.append(places + table.rows.start)
        return ids

    def _initialise(self, table: TableShard, out: np.ndarray) -> None:
        for first in range(0, len(table.rows), _chunk_rows(table)):
            rows = table.rows[first : first + _chunk_rows(table)]
            values = self._training.initial_rows(table.name, rows)
            out[first : first + len(rows)] = values.reshape(len(rows), -1)


def _clear(values: np.ndarray) -> None:
    """Most of the time goes to the faults of new pages, which several threads can share."""
    if values.size < _CHUNK_FLOATS:
        values.fill(0)
    else:
        copy(program := Program(), values, 0.0)
        program.run()


def _chunk_rows(table: TableShard) -> int:
    return max(1, _CHUNK_FLOATS // table.columns)
