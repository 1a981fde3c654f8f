"""What a format's loader is given and what it returns, and the steps that loaders share."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT, TARGET
from singa_py.data import splitting
from singa_py.data.encoding import Encoding, Quantity
from singa_py.data.examples import Examples, converted, integer_extremes, narrowed
from singa_py.data.files import DataFile
from singa_py.data.fingerprints import fingerprint, plain_fingerprint
from singa_py.data.normalize import Scaling
from singa_py.data.ragged import RaggedRows, holds_sequences
from singa_py.data.sample import needs_float64, sampled
from singa_py.data.shared import shared
from singa_py.data.splitting import class_numbers
from singa_py.errors import JobError
from singa_py.hub import Repository
from singa_py.machine import granted_memory
from singa_py.mapped import chunks, mapping_of
from singa_py.random import Stream
from singa_py.run.legacy import Legacy, remark

_Target = TypeVar("_Target")
_Value = TypeVar("_Value")
TargetUse = Literal["classes", "class numbers", "binary", "quantity", "unused", "unknown"]
"""How the loss uses the targets. "class numbers" must stay as stored, because the loss ignores one
of them. "unknown" is for a model in Python, and leaves numbers as they are."""

SHARE_KEYS = {"test": "data.holdout", "validation": "data.validation_share"}
NARROWED = remark("float32", "numbers become float32 before they are centred, and lose differences")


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


class PretrainedInputs(NamedTuple):
    """What a job's pretrained model reads. A model of pictures has no tokens."""

    repository: Repository
    task: str
    texts: tuple[str, ...]
    """The columns of data.text."""
    max_tokens: int | None
    """As the job states it."""
    most_tokens: int = 0
    vocab_size: int = 0
    has_types: bool = False
    channels: int = 0

    @property
    def reads_text(self) -> bool:
        return not self.channels


@dataclass(frozen=True)
class Request:
    """What any loader may need to know of a job."""

    files: dict[str, list[DataFile]]
    """By split, with "train" first."""
    shares: dict[str, float]
    """The share of the training rows that each split takes from them, with "test" first."""
    stratify: bool
    seed: int
    batch: int
    target_use: TargetUse
    has_soft_labels: bool
    """If so, a held-out set's targets may have another shape: that of class numbers."""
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
    legacy: tuple[Legacy, ...] = ()
    loss_reads_y: bool = True
    """False if the model's own code reads the targets, by whatever name, or if nothing does."""
    target_uses: tuple[TargetUse, ...] = ()
    """In place of `target_use`, if each of several targets has a loss of its own."""
    pretrained: PretrainedInputs | None = None
    fold: tuple[int, ...] | None = None
    """As data.fold. If set, the validation set of `shares` is this fold."""

    def file(self, key: str, name: str) -> DataFile:
        """The file that the job names under `key`."""
        return DataFile(self.path(name), self.where(key))

    def error(self, key: str, problem: str) -> JobError:
        return JobError(f"{self.where(key)}: {problem}")

    @property
    def earlier_float64(self) -> tuple[str, ...]:
        return self.earlier.float64 if self.earlier else ()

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

    def held_out_sizes(self, count: int) -> dict[str, int]:
        """How many of the training set's `count` examples each of `shares` takes."""
        sizes = {split: round(count * share) for split, share in self.shares.items()}
        for split, size in sizes.items():
            if not size or sum(sizes.values()) >= count:
                use = "train" if size else {"validation": "validate"}.get(split, split)
                raise self.error(
                    self._key_of(split),
                    f"{self.shares[split]:g} of {count} example(s) leaves none to {use} on. "
                    "Change the share, or remove it.",
                )
        return sizes

    def _key_of(self, split: str) -> str:
        return "data.fold" if self.fold and split == "validation" else SHARE_KEYS[split]

    def mark_splits(
        self,
        parts: np.ndarray,
        classes: np.ndarray | None,
        groups: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> dict[str, int]:
        """Numbers the held-out rows in `parts`, which holds zeros. Returns each split's number."""
        sizes = list(self.held_out_sizes(len(parts)).values())
        stream, lack = Stream(self.seed).split("holdout"), "examples"
        if self.fold:
            sizes.pop()  # the fold is dealt from the rows that the test set leaves
        if times is not None:
            splitting.by_time(parts, sizes, times)
            lack = "different times in the column of data.time"
        elif groups is not None:
            splitting.by_group(parts, sizes, stream, groups, classes)
            lack = "groups in the column of data.group"
            lack += "" if classes is None else ", as data.stratify keeps every class in training"
        else:
            splitting.at_random(parts, sizes, stream, classes)
        numbers = {split: number for number, split in enumerate(["train", *self.shares])}
        if self.fold:
            fold, count = self.fold
            rows = splitting.fold_rows(parts, fold, count, stream.split("folds"), groups, classes)
            parts[rows] = numbers["validation"]
        for split in self.shares:
            if not splitting.count_of(parts, numbers[split]):
                problem = f"the {split} set would be empty: there are too few {lack}."
                raise self.error(self._key_of(split), f"{problem} Add some, or hold out less.")
        return in_order(numbers)

    def split_rows(
        self, count: int, labels: Sequence[Hashable] | None = None
    ) -> dict[str, np.ndarray]:
        """Which of `count` rows stay for training and which each share takes, in file order."""
        classes = class_numbers(labels, {}) if self.stratify and labels is not None else None
        return self._parted(count, classes)

    def _parted(self, count: int, classes: np.ndarray | None) -> dict[str, np.ndarray]:
        numbers = self.mark_splits(parts := np.zeros(count, np.uint8), classes)
        return {split: splitting.rows_of(parts, number) for split, number in numbers.items()}

    def with_holdout(self, splits: dict[str, Examples]) -> dict[str, Examples]:
        """The splits, and the validation and test sets that the job takes from the training set."""
        if not self.shares:
            return splits
        y = splits["train"].columns.get(TARGET) if self.stratify else None
        classes, seen = None, dict[Hashable, int]()
        if isinstance(y, np.ndarray) and y[0].size == 1 and integer_extremes([y]):
            classes = converted(y.ravel(), np.int64, lambda x: class_numbers(x.tolist(), seen))
        rows = self._parted(len(splits["train"]), classes)
        return in_order(splits | {split: splits["train"].take(own) for split, own in rows.items()})


def in_order(splits: dict[str, _Value]) -> dict[str, _Value]:
    return {split: splits[split] for split in ("train", "validation", "test") if split in splits}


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
    remarks: tuple[str, ...] = ()
    """Notes that concern every split."""
    repository: Repository | None = None
    """The pretrained model that the data was prepared for."""


def source_of(
    splits: dict[str, Examples], encoding: Encoding, facts: dict[str, Any] | None = None
) -> Source:
    fingerprints = {split: fingerprint(examples) for split, examples in splits.items()}
    if facts:
        any_file = next(iter(splits["train"].files.values()))
        fingerprints["facts"] = plain_fingerprint("facts", facts, any_file)
    return Source(in_order(splits), facts or {}, fingerprints, encoding)


def read_splits(request: Request, encoding: Encoding) -> Source:
    """A whole loader, for a format whose encoding does not depend on which rows are held out."""
    splits = {split: encoding.read(own, need_targets=True) for split, own in request.files.items()}
    check_shapes(splits)
    return source_of(request.with_holdout(splits), encoding)


def source_of_arrays(
    request: Request,
    splits: dict[str, Examples],
    encoding: Encoding,
    facts: dict[str, Any] | None = None,
) -> Source:
    """The rest of a loader of arrays, which are float64 where float32 would lose differences.

    Such an x stays so until it is scaled, and such a quantity is standardised.
    """
    check_shapes(splits, any_targets=request.has_soft_labels)
    splits, kept, remarks = request.with_holdout(splits), [], list[str]()
    is_scaled = {INPUT: not request.may_read_ids, TARGET: request.target_use == "quantity"}
    for name, column in splits["train"].columns.items():
        if not isinstance(column, np.ndarray):
            continue
        is_wide = column.dtype == np.float64
        if not is_wide and is_scaled.get(name):
            is_wide = name in request.earlier_float64 or needs_float64(column)
        if not is_wide:
            continue
        if "float32" in request.legacy:
            remarks = [NARROWED]
            for split, examples in splits.items() if column.dtype == np.float64 else ():
                splits[split] = examples.with_column(name, narrowed(examples, name))
            continue
        target = request.kept(Quantity.fit(column)) if name == TARGET and is_scaled[name] else None
        for split, examples in splits.items():
            values = examples.array(name)
            if target:
                values = converted(values, np.float32, target.standardised)
                encoding = replace(encoding, target=target)
            elif name == INPUT:
                values = converted(values, np.float64)
            else:
                values = narrowed(examples, name)
            splits[split] = examples.with_column(name, values)
        if target or name == INPUT:
            kept.append(name)
        if name != INPUT and (not target or loses_differences(target, column)):
            splits["train"].notes.append(lost_differences(name))
    if is_scaled[TARGET] and holds_sequences(splits["train"].columns.get(TARGET)):
        splits = as_ragged(splits, TARGET)
        if needs_float64(splits["train"].values(TARGET)):
            splits, quantity = with_standard_targets(request, splits)
            encoding = replace(encoding, target=quantity)
    splits = {split: _with_shared_columns(examples) for split, examples in splits.items()}
    source = source_of(splits, replace(encoding, float64=tuple(kept)), facts)
    return source._replace(remarks=tuple(remarks))


def as_ragged(splits: dict[str, Examples], name: str) -> dict[str, Examples]:
    """The splits with a ragged column in place of a list of sequences."""
    splits = {split: own.with_column(name, own.ragged(name)) for split, own in splits.items()}
    check_shapes(splits)
    return splits


def with_standard_targets(
    request: Request, splits: dict[str, Examples]
) -> tuple[dict[str, Examples], Quantity]:
    target = request.kept(Quantity.fit(y := splits["train"].values(TARGET)))
    if loses_differences(target, y):
        splits["train"].notes.append(lost_differences(TARGET))
    return {split: target.applied_to(own) for split, own in splits.items()}, target


def loses_differences(target: Quantity, y: np.ndarray) -> bool:
    """All of a target's columns share one shift and scale, which may not suit each."""
    return needs_float64((sampled(y) - np.float64(target.shift)) / target.scale)


def _with_shared_columns(examples: Examples) -> Examples:
    """Each process has called the function of `data.python`, and need not keep its own arrays."""
    for name, column in examples.columns.items():
        if isinstance(column, np.ndarray) and mapping_of(column) is None:
            pieces = functools.partial(chunks, column)
            examples = examples.with_column(name, shared(column.shape, column.dtype, pieces))
    return examples


def lost_differences(name: str) -> str:
    return (
        f"the model gets {name} as float32, which loses the differences between its values. "
        "Subtract each column's mean and divide by its deviation first."
    )


def check_shapes(splits: dict[str, Examples], any_targets: bool = False) -> None:
    """Refuse a split whose columns or shapes differ from those of the training set."""
    for examples in splits.values():
        _check_like(examples, splits["train"], any_targets)


def _check_like(examples: Examples, train: Examples, any_targets: bool) -> None:
    if examples.columns.keys() != train.columns.keys():
        raise next(iter(examples.files.values())).error(
            f"this split has {list(examples.columns)}, but the training set has "
            f"{list(train.columns)}. Give every split the same columns."
        )
    for name, column in examples.columns.items():
        if name == TARGET and any_targets:
            continue
        if isinstance(column, list) and isinstance(train.columns[name], list):
            continue
        ours, theirs = examples.values(name)[0], train.values(name)[0]
        if isinstance(column, RaggedRows) and ours.shape != theirs.shape:
            raise examples.files[name].error(
                f"each token of {name} has shape {ours.shape}, but those of data.train have "
                f"{theirs.shape}. Give every split tokens of one shape."
            )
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
