"""Read-only views of a run folder. They take no lock and write nothing."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from singa_py.errors import JobError
from singa_py.run import checkpoints, files, stored_job, tensors
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.files import Malformed, checksum_of, refuse_newer_format

_WRITE_AGAIN = "Copy the run again, or repeat its `singa-py train` command, which rewrites it."


class RunView:
    """A run that may be running, stopped or finished."""

    def __init__(self, path: Path) -> None:
        job = stored_job.read(path / files.JOB)
        if job is None:
            problem = "is not the folder of a run" if path.exists() else "does not exist"
            raise JobError(f"{path} {problem}. Name a folder that `singa-py train --out` wrote.")
        self.path, self.job = path, job
        self.is_finished = (path / files.RESULT).exists()
        self.mode = job.get("train", {}).get("mode", "sync")
        self.saved = checkpoints.newest_first(path / files.CHECKPOINTS)

    def checkpoint(self, step: int) -> Checkpoint:
        try:
            return checkpoints.read(self.saved[step])[0]
        except FileNotFoundError:
            raise Malformed("the run has just deleted it") from None


class FinishedRun(NamedTuple):
    job: dict[str, Any]
    description: dict[str, Any]
    tensors: dict[str, np.ndarray]
    result: dict[str, Any]


def read_finished(folder: Path) -> FinishedRun:
    try:
        return _read(folder)
    except FileNotFoundError as error:
        raise JobError(f"{error.filename} is missing. {_WRITE_AGAIN}") from None
    except OSError as error:
        raise JobError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None


def read_job(folder: Path) -> dict[str, Any]:
    try:
        job = stored_job.read(folder / files.JOB)
    except OSError as error:
        raise JobError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    if job is None:
        raise JobError(
            f"{folder} does not hold a singa-py run. Give the folder that `singa-py train` wrote."
        )
    return job


def read_description(folder: Path) -> dict[str, Any]:
    try:
        description = _json(folder / files.DESCRIPTION)
    except FileNotFoundError as error:
        raise JobError(f"{error.filename} is missing. {_WRITE_AGAIN}") from None
    if description.pop("checksum", None) != checksum_of(description):
        raise _damaged(folder / files.DESCRIPTION, "its checksum does not match its content")
    return description


def _read(folder: Path) -> FinishedRun:
    job = read_job(folder)
    if not (folder / files.RESULT).exists():
        raise JobError(
            f"The run in {folder} has not finished. Wait for it, or resume it with the "
            "`singa-py train` command that began it."
        )
    result, description = _json(folder / files.RESULT), read_description(folder)
    try:
        values, _ = tensors.load(folder / files.MODEL)
    except Malformed as error:
        raise _damaged(folder / files.MODEL, str(error)) from None
    if tensors.digest(values) != result.get("digest"):
        raise _damaged(
            folder / files.MODEL, f"its tensors do not have the digest in {files.RESULT}"
        )
    if description.get("digest") != result["digest"]:
        raise _damaged(folder / files.DESCRIPTION, "it describes the model of another run")
    return FinishedRun(job, description, values, result)


def _json(path: Path) -> dict[str, Any]:
    try:
        found = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, str(error)) from None
    refuse_newer_format(path, found.get("format"))
    return found


def _damaged(path: Path, how: str) -> JobError:
    return JobError(f"{path} is damaged: {how}. {_WRITE_AGAIN}")
