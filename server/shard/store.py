"""What a shard holds: planes of weights and updater state, and the versions still to be read."""

from collections.abc import Sequence

import numpy as np

from singa_py.job import Training
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import aligned
from singa_py.step.modes import (
    BEST,
    MODEL,
    PAST,
    group_planes,
    planes_of,
    server_updater,
    state_planes,
)
from singa_py.step.partition import NOTHING, ShardSpec, Slab, TableShard
from singa_py.step.protocol import Commit
from singa_py.step.update import OptimizerStep, Plane

_CHUNK_FLOATS = 1 << 22


class Store:
    def __init__(
        self,
        spec: ShardSpec,
        training: Training,
        dense: np.ndarray | None = None,
        tables: list[np.ndarray] | None = None,
    ) -> None:
        """The model's plane is `dense` and `tables` if given, which a worker reads in place.

        Tables start at their initial values, so a checkpoint needs only the rows that changed.
        """
        self._spec, self._training, job = spec, training, training.job
        self._is_local = job.train.mode == "local"
        self._is_read_later = job.train.mode in ("stale", "async")
        self.version = 0
        self.model = Plane(
            self._new_dense() if dense is None else dense, tables or self._new_tables()
        )
        for table, values in zip(spec.tables, self.model.tables, strict=True):
            self._draw(table, devices.to_host(values, to_write=True))
        self._planes = {MODEL: self.model}
        for name in planes_of(job)[1:]:
            plane = self._planes[name] = Plane(self._new_dense(), self._new_tables())
            plane.dense.fill(0)
            for values, initial in zip(plane.tables, self.model.tables, strict=True):
                values[:] = initial if name == BEST else 0
        self._running: dict[str, np.ndarray] = {}
        """By plane. These arrays are replaced and never changed, so they need no copy to travel."""
        self._past: dict[int, Slab] = {}
        """By version, oldest first. Its rows are those that the next update overwrote."""
        self._lasting_dense: np.ndarray | None = None
        self._unsaved = [np.zeros(len(table.rows), bool) for table in spec.tables]
        self._since_best = [np.zeros_like(x) for x in self._unsaved if job.train.early_stopping]
        stepped = [self._planes[name] for name in (MODEL, *state_planes(job))]
        if any(map(devices.home, (self.model.dense, *self.model.tables))):
            devices.make_resident(*(x for plane in stepped for x in (plane.dense, *plane.tables)))
        self.optimizer = OptimizerStep(
            spec, stepped, server_updater(job), scaled=not self._is_local
        )

    @property
    def running(self) -> np.ndarray:
        return self._running[MODEL]

    def has(self, version: int) -> bool:
        return version == self.version or version in self._past

    def parameters(self, version: int, group: int | None) -> list[Slab]:
        """Without a copy where no update can come before the worker has answered."""
        no_rows = self._spec.no_rows
        if version != self.version:
            return [self._past[version]._replace(tables=no_rows)]
        dense = self._lasting() if self._is_read_later else self.model.dense
        states = [Slab(self._planes[name].dense, NOTHING, no_rows) for name in self._of(group)]
        return [Slab(dense, self._running[MODEL], no_rows), *states]

    def rows(self, ids: Sequence[np.ndarray], version: int, group: int | None) -> list[Slab]:
        slabs = [Slab(NOTHING, NOTHING, self._read(x, ids)) for x in (MODEL, *self._of(group))]
        for earlier in range(self.version - 1, version - 1, -1):
            for rows, undo in zip(slabs[0].tables, self._past[earlier].tables, strict=True):
                _, ours, theirs = np.intersect1d(rows.ids, undo.ids, True, return_indices=True)
                rows.values[ours] = undo.values[theirs]
        return slabs

    def commit(self, commit: Commit, buckets: list[np.ndarray], mean: Slab) -> None:
        running = self._running[MODEL]
        if commit.keep_from <= self.version:
            overwritten = self._read(MODEL, [rows.ids for rows in mean.tables])
            self._past[self.version] = Slab(self._lasting(), running, overwritten)
        while self._past and (oldest := next(iter(self._past))) < commit.keep_from:
            del self._past[oldest]
        self.advance_to(commit.version)
        if commit.is_skipped:
            return
        placed = self._placed(mean.tables) if mean.tables else []
        self.optimizer.update(buckets, placed, commit.clip, commit.rate, commit.version)
        if placed:
            self._mark(placed, is_saved=False)
        if running.size:
            metric_layout = self._training.model.metric_layout
            self._running[MODEL] = metric_layout.moved(running, mean.beside, self._is_local)

    def advance_to(self, version: int) -> None:
        """The planes are that version's, or are about to be."""
        self.version, self._lasting_dense = version, None

    def load(self, name: str, slab: Slab, is_saved: bool = False) -> None:
        """A slab of rows alone leaves the rest of the plane as it is."""
        if name.startswith(PAST):
            self._past[int(name.removeprefix(PAST))] = slab
            return
        plane, placed = self._planes[name], self._placed(slab.tables)
        if slab.dense.size:
            devices.to_host(plane.dense, to_write=True)[:], self._lasting_dense = slab.dense, None
        if slab.beside.size or name not in self._running:
            self._running[name] = slab.beside
        for values, rows in zip(plane.tables, placed, strict=True):
            devices.to_host(values, to_write=True)[rows.ids] = rows.values
        self._mark(placed, is_saved)

    def changes(self) -> dict[str, Slab]:
        """A copy of all but the rows that have not changed since the last call."""
        ids = self._take_marked(self._unsaved)
        past = {f"{PAST}{version}": slab for version, slab in self._past.items()}
        return {name: self._copy(name, ids) for name in self._planes} | past

    def copy_best(self, restore: bool) -> None:
        source, target = (BEST, MODEL) if restore else (MODEL, BEST)
        self.load(target, self._copy(source, self._take_marked(self._since_best)))
        for marks in self._since_best:
            marks.fill(False)

    def chunk(self, number: int) -> Slab:
        """The first has the dense parameters. One without rows is the last."""
        ids = []
        for table in self._spec.tables:
            rows = table.rows[number * _chunk_rows(table) :][: _chunk_rows(table)]
            ids.append(np.arange(rows.start, rows.stop))
        if number:
            return Slab(NOTHING, NOTHING, self._read(MODEL, ids))
        return self._copy(MODEL, ids)

    def _of(self, group: int | None) -> list[str]:
        return [] if group is None else group_planes(self._training.job, group)

    def _lasting(self) -> np.ndarray:
        if self._lasting_dense is None:
            self._lasting_dense = devices.to_host(self.model.dense).copy()
        return self._lasting_dense

    def _copy(self, name: str, ids: Sequence[np.ndarray]) -> Slab:
        dense = devices.to_host(self._planes[name].dense).copy()
        return Slab(dense, self._running.get(name, NOTHING), self._read(name, ids))

    def _read(self, name: str, ids: Sequence[np.ndarray]) -> list[Rows]:
        return [
            Rows(own, devices.to_host(values).take(own - table.rows.start, axis=0))
            for table, values, own in zip(
                self._spec.tables, self._planes[name].tables, ids, strict=True
            )
        ]

    def _placed(self, tables: Sequence[Rows]) -> list[Rows]:
        pairs = zip(self._spec.tables, tables, strict=True)
        return [Rows(rows.ids - table.rows.start, rows.values) for table, rows in pairs]

    def _mark(self, placed: Sequence[Rows], is_saved: bool) -> None:
        for marked in (self._since_best, () if is_saved else self._unsaved):
            for marks, rows in zip(marked, placed, strict=False):
                marks[rows.ids] = True

    def _take_marked(self, marked: list[np.ndarray]) -> list[np.ndarray]:
        ids = []
        for table, marks in zip(self._spec.tables, marked, strict=True):
            places = np.flatnonzero(marks)
            marks[places] = False
            ids.append(places + table.rows.start)
        return ids

    def _new_dense(self) -> np.ndarray:
        return aligned((self._spec.dense.stop - self._spec.dense.start,))

    def _new_tables(self) -> list[np.ndarray]:
        return [aligned((len(table.rows), table.columns)) for table in self._spec.tables]

    def _draw(self, table: TableShard, out: np.ndarray) -> None:
        given, model = self._training.initial.get(table.name), self._training.model
        for first in range(0, len(table.rows), _chunk_rows(table)):
            rows = table.rows[first : first + _chunk_rows(table)]
            if given is None:
                values = model.initial_rows(table.name, rows.start, rows.stop)
            else:
                values = given[rows.start : rows.stop]
            out[first : first + len(rows)] = values.reshape(len(rows), -1)


def _chunk_rows(table: TableShard) -> int:
    return max(1, _CHUNK_FLOATS // table.columns)
