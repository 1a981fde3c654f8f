"""The version that the files of a run carry; docs/reference/run-folder.md describes the format."""

import hashlib
from pathlib import Path

import msgspec

from singa_py.errors import JobError

FORMAT = 2

JOB = "job.toml"
METRICS = "metrics.jsonl"
TRAIL = "trail.bin"
REPLAYED_TRAIL = "trail-replayed.bin"
TRACE = "trace.json"
MODEL = "model.safetensors"
DESCRIPTION = "model.json"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
LOCK = ".singa-py.lock"
ALIVE = ".singa-py.alive"
STATUS = "status.json"
FAULTS = "faults.jsonl"
PROCESSES = "processes.json"


class Malformed(Exception):
    """A file's content cannot be used; the message says why."""


def refuse_newer_format(path: Path, stated: object) -> None:
    """Raise if the version that a file states, as a number or as text, is above ours."""
    if str(stated).isdecimal() and float(str(stated)) > FORMAT:
        raise JobError(
            f"{path} has format {stated}, and this singa-py reads up to format {FORMAT}. "
            "Upgrade singa-py to use it."
        )


def checksum_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()
