"""Checkpoints: a checksummed safetensors file, which lists the row files of sparse tables."""

import hashlib
import json
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from singa_py.errors import JobError, RunError
from singa_py.run import durable, tensors
from singa_py.run.files import Malformed
from singa_py.run.frozen import FrozenDigest
from singa_py.run.rows import Chain, Chunk, Delta, RowFile

NAME = re.compile(r"step-([0-9]+)\.safetensors")
_MOST_LISTED = 40


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after `step` steps: whole tensors, and `progress` as JSON-able data."""

    step: int
    numerics: int
    tensors: dict[str, np.ndarray]
    progress: dict[str, Any]
    rows: Chunk = field(default_factory=dict)
    """When saving: the table rows that changed since the previous save or resume."""
    chain: Chain = field(default_factory=Chain)
    """After reading: the files that hold every table row saved so far."""
    frozen: FrozenDigest | None = None
    """Stands for the frozen tensors, if any. Before format 3 they are among `tensors` instead."""

    def frozen_digest(self, names: list[str]) -> FrozenDigest:
        """In any format. `names` are the tensors that the job freezes."""
        held = {
            name: self.tensors[key] for name in names if (key := f"model/{name}") in self.tensors
        }
        return self.frozen or FrozenDigest.of(held)

    def row_chunks(self) -> Iterator[Chunk]:
        """The saved rows in chunks. A later chunk wins; a row in no chunk has its initial value."""
        try:
            with durable.failure_stops_run("read", self.chain.directory):
                yield from self.chain.chunks()
        except Malformed as error:
            raise RunError(
                f"The checkpoint of step {self.step} in {self.chain.directory} changed while it "
                f"was read: {error}. Run the same command to resume."
            ) from None


class Heading(NamedTuple):
    """What a checkpoint says of itself, besides its tensors."""

    step: int
    progress: dict[str, Any]
    job: dict[str, Any]

    @property
    def steps(self) -> int:
        """The length of the job that wrote it."""
        return int(self.job.get("train", {}).get("steps", 0))


def read_heading(path: Path) -> Heading | None:
    """None if the file is gone or unreadable. Its checksum is not checked."""
    with suppress(KeyError, ValueError, TypeError):
        state = json.loads(tensors.read_metadata(path)["state"])
        return Heading(state["step"], state["progress"], tomllib.loads(state["job"]))
    return None


def read_job_text(path: Path) -> str:
    """Of a checkpoint that is known to be sound."""
    return str(json.loads(tensors.read_metadata(path)["state"])["job"])


def listed(steps: Iterable[int]) -> str:
    """Steps for a message, as a user would type them."""
    shown = [str(step) for step in sorted(steps)]
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED // 2 : -_MOST_LISTED // 2] = ["..."]
    return ", ".join(shown) or "none"


def newest_first(directory: Path) -> dict[int, Path]:
    """The checkpoint files by step."""
    found = [
        (int(match[1]), path)
        for path in directory.glob("step-*")
        if (match := NAME.fullmatch(path.name))
    ]
    return dict(sorted(found, reverse=True))


def write(
    directory: Path,
    checkpoint: Checkpoint,
    job_text: str,
    deltas: Sequence[Delta] = (),
    check: durable.Check = durable.unchecked,
) -> None:
    """Commit the checkpoint by writing its main file. The row files must be durable already."""
    # The whole job is kept, not a hash of its identity, so that the file stays valid when a
    # later release adds a key.
    state = json.dumps(
        {
            "step": checkpoint.step,
            "numerics": checkpoint.numerics,
            "progress": checkpoint.progress,
            "job": job_text,
            "frozen": msgspec.to_builtins(checkpoint.frozen),
        }
    )
    metadata = {"state": state, "rows": msgspec.json.encode(deltas).decode()}
    checksum = _checksum(metadata, checkpoint.tensors)
    durable.replace(
        directory / f"step-{checkpoint.step:09d}.safetensors",
        tensors.encode(checkpoint.tensors, metadata | {"checksum": checksum}),
        check=check,
    )


def read(path: Path) -> tuple[Checkpoint, str]:
    """A checkpoint and the text of the job that wrote it. Damage to any part raises `Malformed`."""
    values, metadata = tensors.load(path)
    if metadata.get("checksum") != _checksum(metadata, values):
        raise Malformed("its checksum does not match its content")
    chain = _chain(path, metadata)
    chain.verify()
    state = json.loads(metadata["state"])
    frozen = msgspec.convert(state.get("frozen"), FrozenDigest | None)
    step, numerics, progress = state["step"], state["numerics"], state["progress"]
    return Checkpoint(step, numerics, values, progress, {}, chain, frozen), state["job"]


def copy(path: Path, directory: Path) -> Checkpoint:
    """Copy a checkpoint with its row files, and read the copy."""
    try:
        copied = shutil.copyfile(path, directory / path.name)
        for file in _chain(copied, tensors.read_metadata(copied)).files:
            (directory / file.name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path.parent / file.name, directory / file.name)
    except FileNotFoundError as error:
        raise Malformed(f"{error.filename} is missing") from None
    return read(copied)[0]


def listed_files(directory: Path) -> Iterator[RowFile]:
    """The row files that any checkpoint needs, even a checkpoint that was set aside."""
    for path in directory.glob("step-*.safetensors*"):
        with suppress(Malformed, JobError):
            yield from _chain(path, tensors.read_metadata(path)).files


def _chain(path: Path, metadata: Mapping[str, str]) -> Chain:
    try:
        deltas = msgspec.json.decode(metadata.get("rows", "[]"), type=tuple[Delta, ...])
    except msgspec.DecodeError as error:
        raise Malformed(f"its list of row files is broken ({error})") from None
    return Chain(path.parent, deltas)


def _checksum(metadata: Mapping[str, str], values: Mapping[str, np.ndarray]) -> str:
    text = metadata.get("state", "") + metadata.get("rows", "") + tensors.digest(values)
    return hashlib.sha256(text.encode()).hexdigest()
