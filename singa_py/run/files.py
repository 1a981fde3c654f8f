"""The names and the format version of a run's files. See docs/reference/run-folder.md."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from singa_py.errors import JobError

T = TypeVar("T")

FORMAT = 4

JOB = "job.toml"
METRICS = "metrics.jsonl"
DATES = "dates.jsonl"
TRAIL = "trail.bin"
REPLAYED_TRAIL = "trail-replayed.bin"
TRACE = "trace.json"
MODEL = "model.safetensors"
FROZEN = "frozen.safetensors"
DESCRIPTION = "model.json"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
SOURCES = "sources"
INPUTS = "inputs"
PARENT = "parent"
MODULE = "module.safetensors"
"""Among the inputs: an imported PyTorch module, with its initial tensors."""
PROGRAM = "module.json"
"""Among the sources: what that module computes, which is all that a finished run needs of it."""
LOCK = ".singa-py.lock"
ALIVE = ".singa-py.alive"
STATUS = "status.json"
FAULTS = "faults.jsonl"
PROCESSES = "processes.json"
REPLACED = (JOB, METRICS, TRAIL, PROCESSES, STATUS, DESCRIPTION, MODEL, FROZEN, RESULT, TRACE)
"""The files that are written under a temporary name, which a kill can leave behind."""
ENTRIES = (
    *REPLACED,
    REPLAYED_TRAIL,
    DATES,
    FAULTS,
    LOCK,
    ALIVE,
    CHECKPOINTS,
    SOURCES,
    INPUTS,
    PARENT,
)
"""The names in a run's folder that belong to the run."""


class Malformed(Exception):
    """A file's content cannot be used; the message says why."""


def refuse_newer_format(path: Path, stated: object) -> None:
    """Raise if the format that a file states, as a number or as text, is newer than FORMAT."""
    if str(stated).isdecimal() and float(str(stated)) > FORMAT:
        raise JobError(
            f"{path} has format {stated}, and this singa-py reads up to format {FORMAT}. "
            "Upgrade singa-py to use it."
        )


def checksum_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def read_json(path: Path, kind: type[T]) -> T | None:
    """The content of a file, or None if the file is missing or damaged."""
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def read_lines(path: Path, kind: type[T]) -> Iterator[tuple[T, bytes]]:
    """Each record of a JSON Lines file with its text. Damaged lines are skipped."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.json.decode(line, type=kind), line
