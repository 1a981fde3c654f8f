"""What a format's loader is given and what it returns, and the steps that loaders share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from singa_py.column_names import TARGET
from singa_py.data.encoding import Encoding, Quantity
from singa_py.data.examples import Examples, fingerprint, plain_fingerprint
from singa_py.data.files import DataFile
from singa_py.data.normalize import Scaling
from singa_py.errors import JobError
from singa_py.machine import granted_memory
from singa_py.random import Stream

_Target = TypeVar("_Target")
TargetUse = Literal["classes", "class numbers", "binary", "quantity", "unused", "unknown"]
"""How the loss uses the targets. "class numbers" must stay as stored, because the loss ignores one
of them. "unknown" is for a model in Python."""


@dataclass
class Absent:
    """Collects the missing files of a job whose model is wanted without its data."""

    is_allowed: bool = False
    paths: list[Path] = field(default_factory=list)

    def lacks(self, *paths: Path) -> bool:
        """Whether to skip these files. If skipping is not allowed, reading them raises an error."""
        gone = [path for path in paths if self.is_allowed and not os.path.exists(path)]
        self.paths += [path for path in gone if path not in self.paths]
        return bool(gone)

    def describe(self) -> list[str]:
        return [f"Absent, and so not read: {path}" for path in self.paths]


@dataclass(frozen=True)
class Request:
    """What any loader may need to know of a job."""

    files: dict[str, list[DataFile]]
    """By split, with "train" first."""
    holdout: float | None
    seed: int
    batch: int
    target_use: TargetUse
    may_read_ids: bool
    """Whether the model may read integer inputs as ids, so that they must not become floats."""
    id_columns: list[str]
    """The columns that embedding layers read by name."""
    absent: Absent
    path: Callable[[str], Path]
    """Resolves a path that the job's [data] table gives."""
    where: Callable[[str], str]
    """Gives the start of a message about one of the job's dotted keys."""
    earlier: Encoding | None = None
    """That of the run that the job starts from, whose weights expect what it fitted."""

    def file(self, key: str, name: str) -> DataFile:
        """The file that the job names under `key`."""
        return DataFile(self.path(name), self.where(key))

    def error(self, key: str, problem: str) -> JobError:
        return JobError(f"{self.where(key)}: {problem}")

    def kept(self, target: _Target) -> _Target | Quantity:
        """For a target with no name: the earlier run's scale, if both are quantities."""
        earlier = self.earlier.target if self.earlier else None
        return earlier if isinstance(target, Quantity) and isinstance(earlier, Quantity) else target

    def is_absent(self, split: str) -> bool:
        return self.absent.lacks(*(file.path for file in self.files[split]))

    def check_batch(self, key: str, example_bytes: int) -> None:
        """Refuse a batch too large for memory. `key` is the setting that sizes an example."""
        if (needed := self.batch * example_bytes) > (memory := granted_memory()):
            raise self.error(
                key if example_bytes > self.batch else "train.batch",
                f"a batch takes {needed:,} bytes, and this machine grants {memory:,}. "
                f"Lower {key} or train.batch.",
            )

    def held_out_count(self, count: int) -> int:
        held = round(count * (self.holdout or 0))
        if not 0 < held < count:
            raise self.error(
                "data.holdout",
                f"{self.holdout} of {count} example(s) leaves none to "
                f"{'train' if held else 'test'} on. Change the share, or remove it.",
            )
        return held

    def holdout_rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of `count` rows are for training and which for the test, each in file order."""
        held = self.held_out_count(count)
        order = Stream(self.seed).split("holdout").permutation(count)
        return np.sort(order[held:]), np.sort(order[:held])

    def with_holdout(self, splits: dict[str, Examples]) -> dict[str, Examples]:
        """The splits, with a test set taken from the training set if the job asks for one."""
        if self.holdout is None:
            return splits
        kept, held = self.holdout_rows(len(splits["train"]))
        return splits | {"train": splits["train"].take(kept), "test": splits["train"].take(held)}


class Source(NamedTuple):
    """A job's data, as a loader returns it."""

    splits: dict[str, Examples]
    """The "train" split, then "validation" and "test" where the job has them."""
    facts: dict[str, Any]
    """Values for a model in Python, such as a vocabulary."""
    fingerprints: dict[str, str]
    encoding: Encoding
    scaling: Scaling | None = None
    """Set only where the job states the scaling, instead of having it fitted."""


def source_of(
    splits: dict[str, Examples], encoding: Encoding, facts: dict[str, Any] | None = None
) -> Source:
    fingerprints = {split: fingerprint(examples) for split, examples in splits.items()}
    if facts:
        any_file = next(iter(splits["train"].files.values()))
        fingerprints["facts"] = plain_fingerprint("facts", facts, any_file)
    return Source(splits, facts or {}, fingerprints, encoding)


def read_splits(request: Request, encoding: Encoding) -> Source:
    """A whole loader, for a format whose encoding does not depend on which rows are held out."""
    splits = {split: encoding.read(own, need_targets=True) for split, own in request.files.items()}
    check_shapes(splits)
    return source_of(request.with_holdout(splits), encoding)


def check_shapes(splits: dict[str, Examples]) -> None:
    """Refuse a split whose columns or shapes differ from those of the training set."""
    for examples in splits.values():
        _check_like(examples, splits["train"])


def _check_like(examples: Examples, train: Examples) -> None:
    if examples.columns.keys() != train.columns.keys():
        raise next(iter(examples.files.values())).error(
            f"this split has {list(examples.columns)}, but the training set has "
            f"{list(train.columns)}. Give every split the same columns."
        )
    for name, column in examples.columns.items():
        if isinstance(column, list) and isinstance(train.columns[name], list):
            continue
        ours, theirs = examples.array(name)[0], train.array(name)[0]
        if name == TARGET and ours.size != theirs.size:
            raise examples.files[name].error(
                f"each example has {ours.size} target value(s), but those of data.train "
                f"have {theirs.size}. Give every split targets of one shape."
            )
        if name != TARGET and ours.shape != theirs.shape:
            raise examples.files[name].error(
                f"each example has shape {ours.shape}, but those of data.train have "
                f"{theirs.shape}. Give every split examples of one shape."
            )
