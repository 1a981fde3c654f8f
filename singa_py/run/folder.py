"""The folder of one run: who may use it, and in what order its files are written."""

import fcntl
import hashlib
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from singa_py.errors import JobError
from singa_py.run import checkpoints, durable, metrics, stored_job
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.durable import PARTIAL, failure_stops_run
from singa_py.run.tensors import Malformed, check_format, digest, encode
from singa_py.run.version import FORMAT, refuse_newer_format

LOCK = ".singa-py.lock"
JOB = "job.toml"
METRICS = "metrics.jsonl"
PROCESSES = "processes.json"
MODEL = "model.safetensors"
DESCRIPTION = "model.json"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"


class RunFolder:
    """Holds a run's folder for the length of a `with` block, creating it if need be.

    `job` is the resolved job as TOML-able data. `identity` maps such data to the dotted keys and
    values that decide the result; a folder whose job has another identity is refused.
    """

    def __init__(
        self,
        path: str | Path,
        job: Mapping[str, Any],
        identity: Callable[[dict[str, Any]], Mapping[str, object]],
    ) -> None:
        self.path = Path(path)
        self._job_text = stored_job.encode(job)
        self._identity = identity

    def __enter__(self) -> Self:
        try:
            with ExitStack() as held:
                self._make_or_recognise()
                self._lock(held)
                self._refuse_other_runs()
                self._prepare()
                self._held = held.pop_all()
        except OSError as error:
            raise JobError(
                f"Cannot keep the run in {self.path}: {error}. "
                "Put that right, or choose another folder with --out."
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        # A disk that has failed must not hide the error that ends the run.
        with self._held, suppress(OSError):
            (self.path / PROCESSES).unlink()

    def resume(self, notify: Callable[[str], None]) -> Checkpoint | None:
        """Return the newest good checkpoint, and cut the metrics back to its step."""
        with failure_stops_run("resume from", self.path):
            checkpoint = self._newest_good_checkpoint(notify)
            metrics.cut_back(self.path / METRICS, checkpoint.step if checkpoint else -1)
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        with failure_stops_run(f"save step {checkpoint.step} in", self.path / CHECKPOINTS):
            # Resuming never logs these steps again, so their lines must be safe first.
            durable.sync(self.path / METRICS)
            checkpoints.write(self.path / CHECKPOINTS, checkpoint, self._job_text)

    def log(self, record: Mapping[str, object]) -> None:
        """Append a line to the metrics; `record` has a "step"."""
        with failure_stops_run("write", self.path / METRICS):
            metrics.append(self.path / METRICS, record)

    def list_processes(self, processes: Sequence[Mapping[str, object]]) -> None:
        self._write(PROCESSES, _json(processes))

    def finish(
        self,
        tensors: Mapping[str, np.ndarray],
        description: Mapping[str, Any],
        result: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Write the model, then the result that vouches for it; return the full result."""
        full = {"format": FORMAT, "digest": digest(tensors), **result}
        described = {"format": FORMAT, "digest": full["digest"], **description}
        self._write(DESCRIPTION, _json(described | {"checksum": checksum_of(described)}))
        self._write(MODEL, encode(tensors))
        self._write(RESULT, _json(full))
        return full

    def _make_or_recognise(self) -> None:
        """Come before the lock, so that not even its file is left in somebody else's folder."""
        if self.path.exists() and not self.path.is_dir():
            raise JobError(f"{self.path} is not a folder. Choose a folder for the run with --out.")
        durable.make_directory(self.path)
        # Only these two can exist before job.toml does.
        names = {entry.name for entry in self.path.iterdir()} - {LOCK, JOB + PARTIAL}
        if names and stored_job.read(self.path / JOB) is None:
            raise JobError(
                f"{self.path} is not empty and does not hold a singa-py run. "
                "Choose a new or empty folder with --out."
            )

    def _lock(self, held: ExitStack) -> None:
        # A file open for writing, not the directory, because NFS locks nothing else across hosts.
        # It is never deleted: two runs could then each lock a file of that name.
        file = held.enter_context((self.path / LOCK).open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(
                f"{self.path} is in use by another singa-py run. "
                "Wait for that run to end, or choose another folder with --out."
            ) from None

    def _refuse_other_runs(self) -> None:
        """Refuse what we would spoil by going on: another job, or any file of a newer format."""
        stored = stored_job.read(self.path / JOB)
        if stored is not None and (differences := self._differences(stored)):
            raise JobError(
                f"{self.path} holds the run of a different job:\n{differences}"
                "To resume that run, undo these changes. "
                "To start a new one, choose another folder with --out, or delete this one."
            )
        for path in (self.path / MODEL, *checkpoints.newest_first(self.path / CHECKPOINTS)):
            check_format(path)
        for path in (self.path / DESCRIPTION, self.path / RESULT):
            # `finish` replaces a damaged one.
            with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
                stated = msgspec.json.decode(path.read_bytes(), type=dict).get("format")
                refuse_newer_format(path, stated)

    def _prepare(self) -> None:
        """Clear what a killed run left, and make what it had not made yet."""
        for name in (JOB, METRICS, PROCESSES, DESCRIPTION, MODEL, RESULT):
            (self.path / (name + PARTIAL)).unlink(missing_ok=True)
        for path in (self.path / CHECKPOINTS).glob("step-*" + PARTIAL):
            path.unlink()
        (self.path / PROCESSES).unlink(missing_ok=True)
        # Written again on resuming, since paths and the cluster may have changed.
        durable.replace(self.path / JOB, self._job_text.encode())
        (self.path / METRICS).touch()
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        durable.sync(self.path)

    def _newest_good_checkpoint(self, notify: Callable[[str], None]) -> Checkpoint | None:
        for path in checkpoints.newest_first(self.path / CHECKPOINTS):
            try:
                checkpoint, job_text = checkpoints.read(path)
            except Malformed as error:
                # Under its own name it would push good checkpoints out of the newest few.
                aside = path.replace(path.with_name(path.name + ".damaged"))
                notify(f"Checkpoint {path} is damaged: {error}. It is set aside as {aside.name}.")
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

    def _write(self, name: str, content: bytes) -> None:
        with failure_stops_run("write", self.path / name):
            durable.replace(self.path / name, content)


def checksum_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def _json(value: object) -> bytes:
    """Strict JSON: msgspec writes null for NaN and the infinities."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
