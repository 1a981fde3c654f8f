"""Checkpoints: one checksummed safetensors file each, the same from any layout."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.run import durable, tensors

KEEP = 3
NAME = re.compile(r"step-([0-9]+)\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after `step` steps: whole tensors, and `progress` as JSON-able data."""

    step: int
    numerics: int
    tensors: dict[str, np.ndarray]
    progress: dict[str, Any]


def newest_first(directory: Path) -> list[Path]:
    found = [
        (int(match[1]), path)
        for path in directory.glob("*")
        if (match := NAME.fullmatch(path.name))
    ]
    return [path for _, path in sorted(found, reverse=True)]


def write(directory: Path, checkpoint: Checkpoint, job_text: str) -> None:
    """Make the checkpoint durable, and only then let older ones go."""
    # The whole job is kept, not a hash of its identity, so that the file stays valid when a
    # later release gives jobs another key.
    state = json.dumps(
        {
            "step": checkpoint.step,
            "numerics": checkpoint.numerics,
            "progress": checkpoint.progress,
            "job": job_text,
        }
    )
    checksum = _checksum(state, checkpoint.tensors)
    durable.replace(
        directory / f"step-{checkpoint.step:09d}.safetensors",
        tensors.encode(checkpoint.tensors, state=state, checksum=checksum),
    )
    for path in newest_first(directory)[KEEP:]:
        path.unlink()


def read(path: Path) -> tuple[Checkpoint, str]:
    """A checkpoint and the text of the job that wrote it. Damage raises `Malformed`."""
    values, metadata = tensors.load(path)
    if metadata.get("checksum") != _checksum(metadata.get("state", ""), values):
        raise tensors.Malformed("its checksum does not match its content")
    state = json.loads(metadata["state"])
    return Checkpoint(state["step"], state["numerics"], values, state["progress"]), state["job"]


def _checksum(state: str, values: Mapping[str, np.ndarray]) -> str:
    return hashlib.sha256((state + tensors.digest(values)).encode()).hexdigest()
