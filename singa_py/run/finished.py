"""Reads a finished run. It takes no lock and writes nothing."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from singa_py.errors import JobError
from singa_py.run import stored_job, tensors
from singa_py.run.folder import DESCRIPTION, JOB, MODEL, RESULT, checksum_of
from singa_py.run.version import refuse_newer_format

_WRITE_AGAIN = "Copy the run again, or repeat its `singa-py train` command, which rewrites it."


class Finished(NamedTuple):
    job: dict[str, Any]
    description: dict[str, Any]
    tensors: dict[str, np.ndarray]
    result: dict[str, Any]


def read_finished(folder: Path) -> Finished:
    try:
        return _read(folder)
    except FileNotFoundError as error:
        raise JobError(f"{error.filename} is missing. {_WRITE_AGAIN}") from None
    except OSError as error:
        raise JobError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None


def _read(folder: Path) -> Finished:
    job = stored_job.read(folder / JOB)
    if job is None:
        raise JobError(
            f"{folder} does not hold a singa-py run. Give the folder that `singa-py train` wrote."
        )
    if not (folder / RESULT).exists():
        raise JobError(
            f"The run in {folder} has not finished. Wait for it, or resume it with the "
            "`singa-py train` command that began it."
        )
    result, description = _json(folder / RESULT), _json(folder / DESCRIPTION)
    try:
        values, _ = tensors.load(folder / MODEL)
    except tensors.Malformed as error:
        raise _damaged(folder / MODEL, str(error)) from None
    if tensors.digest(values) != result.get("digest"):
        raise _damaged(folder / MODEL, f"its tensors do not have the digest in {RESULT}")
    if description.pop("checksum", None) != checksum_of(description):
        raise _damaged(folder / DESCRIPTION, "its checksum does not match its content")
    if description["digest"] != result["digest"]:
        raise _damaged(folder / DESCRIPTION, "it describes the model of another run")
    return Finished(job, description, values, result)


def _json(path: Path) -> dict[str, Any]:
    try:
        found = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, str(error)) from None
    refuse_newer_format(path, found.get("format"))
    return found


def _damaged(path: Path, how: str) -> JobError:
    return JobError(f"{path} is damaged: {how}. {_WRITE_AGAIN}")
