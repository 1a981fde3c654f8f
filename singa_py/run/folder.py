"""The folder of one run: locks it, and writes its files in an order that survives a crash."""

import filecmp
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from singa_py.errors import JobError, RunError
from singa_py.run import checkpoints, durable, files, metrics, stored_job, trail
from singa_py.run.checkpoints import Checkpoint, Heading
from singa_py.run.durable import PARTIAL, failure_stops_run
from singa_py.run.files import Malformed, checksum_of, refuse_newer_format
from singa_py.run.frozen import FrozenCopy, read_copy
from singa_py.run.health import Health
from singa_py.run.history.lengthening import STEPS, Length, going_on, metrics_until
from singa_py.run.history.parent import Parent, keep_copy
from singa_py.run.lock import Lock
from singa_py.run.rows import Delta
from singa_py.run.spool import Spool
from singa_py.run.tensors import digest, encode, read_metadata
from singa_py.run.writer import Keep, Writer

_KEEP = Keep()


class RunFolder:
    """Holds a run's folder for the length of a `with` block, creating it if need be.

    `job` is the resolved job as TOML-able data. `identity` maps such data to the dotted keys and
    values that decide the result; a folder whose job has another identity is refused. With
    `length`, the folder's job may have another length, if the steps so far are this job's too.
    """

    def __init__(
        self,
        path: str | Path,
        job: Mapping[str, Any],
        identity: Callable[[dict[str, Any]], Mapping[str, object]],
        keep: Keep = _KEEP,
        length: Length | None = None,
    ) -> None:
        self.path = Path(path)
        self.keeps_trail = False
        """True in a replay, which reads the original trail and records its steps in another."""
        self._job_text = stored_job.encode(job)
        self._identity, self._keep, self._length = identity, keep, length
        self.earlier_steps: int | None = None
        """The length that the run had, if this job changes it."""
        self._lock = Lock(self.path)
        self._health, self._trail = Health(self.path), trail.Buffer()
        self._writer = self._new_writer((), partial(self.log_fault, None))

    def __enter__(self) -> Self:
        try:
            with ExitStack() as held:
                _create(self.path)
                self._lock.refuse_if_in_use(held)
                self._refuse_other_runs()
                self._lock.claim(held)
                self._prepare()
                self._health.begin(self._lock.was_abandoned)
                self._held = held.pop_all()
        except OSError as error:
            raise JobError(
                f"Cannot keep the run in {self.path}: {error}. "
                "Fix that, or choose another folder with --out."
            ) from error
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._writer.close()
            with self._writing("write", self._trail_path):
                self._trail.flush(self._trail_path)
        except RunError as failure:
            if error is None:  # a disk that has failed must not hide the error that ends the run
                error = failure
                raise
        finally:
            with self._held, suppress(OSError, RunError):
                self.check_held()
                self._health.end(error)

    def resume(self, notify: Callable[[str], None], before: int | None = None) -> Checkpoint | None:
        """Return the newest good checkpoint, and truncate the metrics and the trail to its step.

        Checkpoints after step `before` are renamed, so that they are not used.
        """

        def report(text: str) -> None:
            self.log_fault(None, text)
            notify(text)

        self._writer.close()
        with self._writing("resume from", self.path):
            checkpoint = self._newest_good_checkpoint(report, notify, before)
            step = checkpoint.step if checkpoint else -1
            self.check_held()  # reading a checkpoint may take long
            goes_on = self._length is not None and self._length.steps > step
            logged = self.path / files.METRICS
            lines = metrics_until(logged, checkpoint, goes_on) if checkpoint else b""
            if lines != logged.read_bytes():
                durable.replace(logged, lines)
            self._trail.flush(self._trail_path)
            trail.truncate(self._trail_path, step, report)
        self._writer = self._new_writer(checkpoint.chain.deltas if checkpoint else (), report)
        return going_on(checkpoint) if checkpoint and goes_on else checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        """Write on a thread, after the previous save. The arrays must not change meanwhile."""
        with self._writing("write", self._trail_path):
            self._trail.flush(self._trail_path)
        # Resuming never records these steps again, so their records must be durable first.
        self._writer.save(checkpoint, after=[self.path / files.METRICS, self._trail_path])

    @property
    def is_saving(self) -> bool:
        return self._writer.is_saving

    @property
    def save_seconds(self) -> float | None:
        """How long the thread took to write the last checkpoint, if any, and to merge since."""
        return self._writer.save_seconds

    def check_held(self) -> None:
        """Raise if the folder has been deleted, moved or taken over since it was opened."""
        self._lock.check()

    def check_saves(self) -> None:
        """Raise if a save has failed."""
        self._writer.check()

    def wait(self) -> None:
        """Return when every save is durable."""
        self._writer.wait()

    def keep_sources(self, sources: Mapping[str, str]) -> None:
        """Keep a copy of a model's Python files, given the text of each by its relative path."""
        for name, text in sources.items():
            with self._writing("write in", self.path / files.SOURCES):
                durable.make_directory((self.path / files.SOURCES / name).parent)
            self._write(f"{files.SOURCES}/{name}", text.encode())

    def keep_inputs(self, paths: Sequence[str]) -> None:
        """Keep a copy of the files that stand for a job's Python objects."""
        for path in map(Path, paths):
            name = f"{files.INPUTS}/{path.name}"
            copy = self.path / name
            with self._writing("write", copy), path.open("rb") as file:
                if copy.exists() and (copy.samefile(path) or filecmp.cmp(copy, path, False)):
                    continue
                durable.make_directory(copy.parent)
                self._write(name, iter(partial(file.read, 1 << 20), b""))

    def keep_frozen(self, frozen: FrozenCopy) -> None:
        """Keep a copy of the frozen tensors, unless a sound one is there."""
        path = self.path / files.FROZEN
        try:
            with self._writing("read", path):
                kept = read_copy(path).digest
        except Malformed:
            self._write(files.FROZEN, frozen.encode())
            return
        if kept != frozen.digest:
            raise JobError(
                f"{path} holds other frozen tensors than the job now has. If it was copied in from "
                "another run, delete it. Otherwise choose another folder with --out."
            )

    def keep_parent(self, parent: Parent) -> None:
        with self._writing("write", self.path / files.PARENT):
            keep_copy(self.path, parent, self.check_held)

    def begin_branch(self, first: Checkpoint, parent: Parent) -> None:
        """Write a branch's first checkpoint, after the parent's records of the steps up to it."""
        copy = parent.folder if self.keeps_trail else self.path / files.PARENT
        with self._writing("read", copy), suppress(Malformed):
            self._write(files.METRICS, metrics.until(copy / files.METRICS, first.step))
            if not self.keeps_trail and trail.read_names(copy / files.TRAIL) == self._trail.names:
                self._write(files.TRAIL, (copy / files.TRAIL).read_bytes())
        self.save(first)
        self.wait()

    def name_tensors(self, names: Sequence[str]) -> None:
        """Name the tensors that the `marks` of `record_step` stand for, in order."""
        self._trail.names = list(names)

    def record_step(
        self, step: int, batch: int, group: int, version: int, rate: float, marks: np.ndarray
    ) -> None:
        """Add `step`, counted from 1, to the trail. Steps must be recorded in order."""
        if self._trail.add(step, batch, group, version, rate, marks):
            with self._writing("write", self._trail_path):
                self._trail.flush(self._trail_path)

    def recorded_order(self, after_step: int) -> Iterator[tuple[int, int, int]]:
        return trail.order(self.path / files.TRAIL, after_step)

    def log_fault(self, step: int | None, text: str) -> None:
        with suppress(OSError, RunError):
            self.check_held()
            self._health.log_fault(step, text)

    def write_status(self, status: Mapping[str, object]) -> None:
        with suppress(OSError):
            self.check_held()
            self._health.write_status(status)

    def log(self, record: Mapping[str, object]) -> None:
        """Append a line to the metrics; `record` has a "step"."""
        with self._writing("write", self.path / files.METRICS):
            metrics.append(self.path / files.METRICS, record)

    def list_processes(self, processes: Sequence[Mapping[str, object]]) -> None:
        self._write(files.PROCESSES, _json(processes))

    def write_trace(self, trace: bytes) -> Path:
        self._write(files.TRACE, trace)
        return self.path / files.TRACE

    def spool(self) -> Spool:
        self.check_held()
        return Spool(self.path)

    def describe_early(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        """Write model.json with no digest, once, so that other jobs can start from a checkpoint."""
        if not (self.path / files.DESCRIPTION).exists():
            self._describe(describe())

    def finish(
        self,
        tensors: Mapping[str, np.ndarray],
        description: Mapping[str, Any],
        result: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Write the model, and last result.json, which marks the run as finished. Returns it."""
        full = {"format": files.FORMAT, "digest": digest(tensors), **result}
        self._writer.close()  # a merge of row files could take disk space that the model needs
        self._describe({"digest": full["digest"], **description})
        self._write(files.MODEL, encode(tensors))
        self._write(files.RESULT, _json(full))
        return full

    def _describe(self, description: Mapping[str, Any]) -> None:
        described = {"format": files.FORMAT, **description}
        self._write(files.DESCRIPTION, _json(described | {"checksum": checksum_of(described)}))

    def _refuse_other_runs(self) -> None:
        """Refuse a folder that holds another job, or any file of a newer format."""
        stored = stored_job.read(self.path / files.JOB)
        if stored is not None and self._differences(stored):
            raise stored_job.different_job(self.path, self._differences(stored, with_length=True))
        saved = checkpoints.newest_first(self.path / files.CHECKPOINTS)
        for path in (self.path / files.MODEL, self.path / files.FROZEN, *saved.values()):
            read_metadata(path)  # raises for a newer format
        with suppress(Malformed):
            trail.read_names(self.path / files.TRAIL)
        for path in (self.path / files.DESCRIPTION, self.path / files.RESULT):
            if content := files.read_json(path, dict):  # `finish` replaces a damaged file
                refuse_newer_format(path, content.get("format"))
        if stored and self._length and (old := stored["train"]["steps"]) != self._length.steps:
            self._length.require_start(self.path, old)
            self.earlier_steps = old

    def _prepare(self) -> None:
        """Delete the partial files of a killed run, and create the files that are missing."""
        for name in files.REPLACED:
            (self.path / (name + PARTIAL)).unlink(missing_ok=True)
        for path in (self.path / files.CHECKPOINTS).rglob("*.safetensors" + PARTIAL):
            path.unlink()
        if self.earlier_steps:  # first, so that the longer job never looks finished
            (self.path / files.RESULT).unlink(missing_ok=True)
            durable.sync(self.path)
        # Written again on resuming, since paths and the cluster may have changed.
        durable.replace(self.path / files.JOB, self._job_text.encode())
        (self.path / files.METRICS).touch()
        (self.path / files.CHECKPOINTS).mkdir(exist_ok=True)
        durable.sync(self.path)

    @property
    def _trail_path(self) -> Path:
        return self.path / (files.REPLAYED_TRAIL if self.keeps_trail else files.TRAIL)

    def _new_writer(self, deltas: Sequence[Delta], report: Callable[[str], None]) -> Writer:
        return Writer(
            self.path / files.CHECKPOINTS,
            self._job_text,
            self._keep,
            deltas,
            report,
            self.check_held,
        )

    def _newest_good_checkpoint(
        self, report: Callable[[str], None], notify: Callable[[str], None], before: int | None
    ) -> Checkpoint | None:
        for step, path in checkpoints.newest_first(self.path / files.CHECKPOINTS).items():
            if before is not None and step > before:
                durable.set_aside(path, "suspect")
                continue
            try:
                checkpoint, job_text = checkpoints.read(path)
            except Malformed as error:
                # Renamed, or it would count among the kept checkpoints in place of a good one.
                self.check_held()
                aside = durable.set_aside(path, "damaged")
                report(f"Checkpoint {path} is damaged: {error}. It is set aside as {aside.name}.")
                continue
            saved = Heading(checkpoint.step, checkpoint.progress, tomllib.loads(job_text))
            if differences := self._differences(saved.job):
                raise JobError(
                    f"{path} is a checkpoint of a different job:\n{differences}"
                    "Move it out of the folder, then run the same command."
                )
            if self._length:
                self._length.require_fit(self.path, saved)
                if why := self._length.dead_end(saved):
                    self.check_held()
                    aside = durable.set_aside(path, "ended")
                    notify(f"The run goes back, as {why}. Its end is kept as {aside.name}.")
                    continue
            return checkpoint
        return None

    def _differences(self, stored: dict[str, Any], with_length: bool = False) -> str:
        # Both sides pass through TOML, which makes lists of tuples.
        old, new = (dict(self._identity(x)) for x in (stored, tomllib.loads(self._job_text)))
        if self._length and not with_length:
            old[STEPS] = new[STEPS]
        return stored_job.differences(old, new)

    @contextmanager
    def _writing(self, action: str, path: Path) -> Iterator[None]:
        with failure_stops_run(action, path):
            self.check_held()
            yield

    def _write(self, name: str, content: durable.Content) -> None:
        with self._writing("write", self.path / name):
            durable.replace(self.path / name, content, check=self.check_held)


def _create(path: Path) -> None:
    """Create the folder. A folder with other content is refused and left untouched."""
    if path.exists() and not path.is_dir():
        raise JobError(f"{path} is not a folder. Choose a folder for the run with --out.")
    durable.make_directory(path)
    # Only these files can exist before job.toml does.
    names = {entry.name for entry in path.iterdir()} - {
        files.LOCK,
        files.ALIVE,
        files.JOB + PARTIAL,
    }
    if names and stored_job.read(path / files.JOB) is None:
        raise JobError(
            f"{path} is not empty and does not hold a singa-py run. "
            "Choose a new or empty folder with --out."
        )


def _json(value: object) -> bytes:
    """Strict JSON: msgspec writes null for NaN and the infinities."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
