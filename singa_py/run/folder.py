"""The folder of one run: who may use it, and in what order its files are written."""

import fcntl
import math
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

import msgspec
import numpy as np

from singa_py.errors import JobError, RunError
from singa_py.run import checkpoints, durable, metrics, stored_job, trail
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.durable import PARTIAL, failure_stops_run
from singa_py.run.files import (
    CHECKPOINTS,
    DESCRIPTION,
    FORMAT,
    JOB,
    LOCK,
    METRICS,
    MODEL,
    PROCESSES,
    REPLAYED_TRAIL,
    RESULT,
    STATUS,
    TRACE,
    TRAIL,
    Malformed,
    checksum_of,
    refuse_newer_format,
)
from singa_py.run.health import Health
from singa_py.run.rows import Delta
from singa_py.run.tensors import digest, encode, read_metadata
from singa_py.run.writer import Writer


class RunFolder:
    """Holds a run's folder for the length of a `with` block, creating it if need be.

    `job` is the resolved job as TOML-able data. `identity` maps such data to the dotted keys and
    values that decide the result; a folder whose job has another identity is refused. `keep` is
    the number of checkpoints that stay.
    """

    def __init__(
        self,
        path: str | Path,
        job: Mapping[str, Any],
        identity: Callable[[dict[str, Any]], Mapping[str, object]],
        keep: int = 3,
    ) -> None:
        self.path = Path(path)
        self.keeps_trail = False
        """For a replay, which follows the trail and records its own steps beside it."""
        self._job_text = stored_job.encode(job)
        self._identity, self._keep = identity, keep
        self._health, self._trail = Health(self.path), trail.Buffer()
        self._writer = self._new_writer((), partial(self.log_fault, None))

    def __enter__(self) -> Self:
        try:
            with ExitStack() as held:
                _claim(self.path, held)
                self._refuse_other_runs()
                self._prepare()
                self._health.begin(held)
                self._held = held.pop_all()
        except OSError as error:
            raise JobError(
                f"Cannot keep the run in {self.path}: {error}. "
                "Put that right, or choose another folder with --out."
            ) from error
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._writer.close()
            with failure_stops_run("write", self._trail_path):
                self._trail.flush(self._trail_path)
        except RunError as failure:
            if error is None:  # a disk that has failed must not hide the error that ends the run
                error = failure
                raise
        finally:
            with self._held, suppress(OSError):
                self._health.end(error)

    def resume(self, notify: Callable[[str], None], before: int | None = None) -> Checkpoint | None:
        """Return the newest good checkpoint, and cut the metrics and the trail back to its step.

        Checkpoints of later steps than `before` are set aside.
        """

        def report(text: str) -> None:
            self.log_fault(None, text)
            notify(text)

        self._writer.close()
        with failure_stops_run("resume from", self.path):
            checkpoint = self._newest_good_checkpoint(report, before)
            step = checkpoint.step if checkpoint else -1
            metrics.truncate(self.path / METRICS, step)
            self._trail.flush(self._trail_path)
            trail.truncate(self._trail_path, step, report)
        self._writer = self._new_writer(checkpoint.chain.deltas if checkpoint else (), report)
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        """Write on a thread, once the save before is done. The arrays must not change."""
        with failure_stops_run("write", self._trail_path):
            self._trail.flush(self._trail_path)
        # Resuming never records these steps again, so what was recorded must be safe first.
        self._writer.save(checkpoint, after=[self.path / METRICS, self._trail_path])

    @property
    def is_saving(self) -> bool:
        return self._writer.is_saving

    def check_saves(self) -> None:
        """Raise if a save has failed."""
        self._writer.check()

    def wait(self) -> None:
        """Return when every save is durable."""
        self._writer.wait()

    def name_tensors(self, names: Sequence[str]) -> None:
        """The tensors whose marks `record_step` takes."""
        self._trail.names = list(names)

    def record_step(
        self, step: int, batch: int, group: int, version: int, rate: float, marks: np.ndarray
    ) -> None:
        """Add to the trail what made `step`, counted from 1. Steps come in order."""
        if self._trail.add(step, batch, group, version, rate, marks):
            with failure_stops_run("write", self._trail_path):
                self._trail.flush(self._trail_path)

    def recorded_order(self, after_step: int) -> Iterator[tuple[int, int, int]]:
        """The batch, group and version of each later step, as far as the trail has no gap."""
        return trail.order(self.path / TRAIL, after_step)

    def log_fault(self, step: int | None, text: str) -> None:
        self._health.log_fault(step, text)

    def write_status(self, status: Mapping[str, object]) -> None:
        self._health.write_status(status)

    def log(self, record: Mapping[str, object]) -> None:
        """Append a line to the metrics; `record` has a "step"."""
        with failure_stops_run("write", self.path / METRICS):
            metrics.append(self.path / METRICS, record)

    def list_processes(self, processes: Sequence[Mapping[str, object]]) -> None:
        self._write(PROCESSES, _json(processes))

    def write_trace(self, trace: bytes) -> Path:
        self._write(TRACE, trace)
        return self.path / TRACE

    def scratch(self, shape: tuple[int, ...]) -> np.ndarray:
        """Zeros of float32 that lie on the folder's disk, in a file that goes when they do."""
        with failure_stops_run("write in", self.path), TemporaryFile(dir=self.path) as file:
            # Room is taken now, since a mapped page that finds none kills the process.
            os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))
            return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))

    def finish(
        self,
        tensors: Mapping[str, np.ndarray],
        description: Mapping[str, Any],
        result: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Write the model, then the result that vouches for it; return the full result."""
        self._writer.close()  # a merge would only take the model's room
        full = {"format": FORMAT, "digest": digest(tensors), **result}
        described = {"format": FORMAT, "digest": full["digest"], **description}
        self._write(DESCRIPTION, _json(described | {"checksum": checksum_of(described)}))
        self._write(MODEL, *encode(tensors))
        self._write(RESULT, _json(full))
        return full

    def _refuse_other_runs(self) -> None:
        """Refuse what we would spoil by going on: another job, or any file of a newer format."""
        stored = stored_job.read(self.path / JOB)
        if stored is not None and (differences := self._differences(stored)):
            raise JobError(
                f"{self.path} holds the run of a different job:\n{differences}"
                "To resume that run, undo these changes. "
                "To start a new one, choose another folder with --out, or delete this one."
            )
        saved = checkpoints.newest_first(self.path / CHECKPOINTS)
        for path in (self.path / MODEL, *saved.values()):
            read_metadata(path)
        with suppress(Malformed):
            trail.read_names(self.path / TRAIL)
        for path in (self.path / DESCRIPTION, self.path / RESULT):
            # `finish` replaces a damaged one.
            with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
                stated = msgspec.json.decode(path.read_bytes(), type=dict).get("format")
                refuse_newer_format(path, stated)

    def _prepare(self) -> None:
        """Clear what a killed run left, and make what it had not made yet."""
        for name in (JOB, METRICS, TRAIL, PROCESSES, STATUS, DESCRIPTION, MODEL, RESULT, TRACE):
            (self.path / (name + PARTIAL)).unlink(missing_ok=True)
        for path in (self.path / CHECKPOINTS).rglob("*.safetensors" + PARTIAL):
            path.unlink()
        # Written again on resuming, since paths and the cluster may have changed.
        durable.replace(self.path / JOB, self._job_text.encode())
        (self.path / METRICS).touch()
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        durable.sync(self.path)

    @property
    def _trail_path(self) -> Path:
        return self.path / (REPLAYED_TRAIL if self.keeps_trail else TRAIL)

    def _new_writer(self, deltas: Sequence[Delta], report: Callable[[str], None]) -> Writer:
        return Writer(self.path / CHECKPOINTS, self._job_text, self._keep, deltas, report)

    def _newest_good_checkpoint(
        self, report: Callable[[str], None], before: int | None
    ) -> Checkpoint | None:
        for step, path in checkpoints.newest_first(self.path / CHECKPOINTS).items():
            if before is not None and step > before:
                durable.set_aside(path, "suspect")
                continue
            try:
                checkpoint, job_text = checkpoints.read(path)
            except Malformed as error:
                # Under its own name it would push good checkpoints out of the newest few.
                aside = durable.set_aside(path, "damaged")
                report(f"Checkpoint {path} is damaged: {error}. It is set aside as {aside.name}.")
                continue
            if differences := self._differences(tomllib.loads(job_text)):
                raise JobError(
                    f"{path} is a checkpoint of a different job:\n{differences}"
                    "Move it out of the folder, then run the same command."
                )
            return checkpoint
        return None

    def _differences(self, stored: dict[str, Any]) -> str:
        # Both sides pass through TOML, which makes lists of tuples.
        ours = tomllib.loads(self._job_text)
        return stored_job.differences(self._identity(stored), self._identity(ours))

    def _write(self, name: str, *pieces: bytes | memoryview) -> None:
        with failure_stops_run("write", self.path / name):
            durable.replace(self.path / name, *pieces)


def _claim(path: Path, held: ExitStack) -> None:
    """Make or recognise the folder first, so that not even the lock is left in a stranger's."""
    if path.exists() and not path.is_dir():
        raise JobError(f"{path} is not a folder. Choose a folder for the run with --out.")
    durable.make_directory(path)
    # Only these two can exist before the job's file does.
    names = {entry.name for entry in path.iterdir()} - {LOCK, JOB + durable.PARTIAL}
    if names and stored_job.read(path / JOB) is None:
        raise JobError(
            f"{path} is not empty and does not hold a singa-py run. "
            "Choose a new or empty folder with --out."
        )
    # A file open for writing, not the directory, because NFS locks nothing else across hosts.
    # It is never deleted: two runs could then each lock a file of that name.
    file = held.enter_context((path / LOCK).open("ab"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JobError(
            f"{path} is in use by another singa-py run. "
            "Wait for that run to end, or choose another folder with --out."
        ) from None


def _json(value: object) -> bytes:
    """Strict JSON: msgspec writes null for NaN and the infinities."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
