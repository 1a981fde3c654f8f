"""What every reader shares: the result that it returns, and the seeded holdout."""

from typing import Any, NamedTuple

import numpy as np

from singa_py.column_names import TARGET
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples, fingerprint
from singa_py.data.formats.columns import check_plain
from singa_py.data.normalize import Scaling
from singa_py.job.spec.schema import Job
from singa_py.random import Stream


class Source(NamedTuple):
    splits: dict[str, Examples]
    """The "train" split, then "validation" and "test" where the job has them."""
    facts: dict[str, Any]
    fingerprints: dict[str, str]
    encoding: Encoding
    scaling: Scaling | None = None
    """If the job states it."""


def source_of(splits: dict[str, Examples], facts: dict[str, Any], encoding: Encoding) -> Source:
    fingerprints = fingerprints_of(splits)
    if facts:
        any_file = next(iter(splits["train"].files.values()))
        fingerprints["facts"] = check_plain("facts", facts, any_file)
    return Source(splits, facts, fingerprints, encoding)


def fingerprints_of(splits: dict[str, Examples]) -> dict[str, str]:
    return {split: fingerprint(examples) for split, examples in splits.items()}


def held_out_count(job: Job, count: int) -> int:
    share = job.data.holdout or 0
    held = round(count * share)
    if not 0 < held < count:
        raise job.origin.error(
            "data.holdout",
            f"{share} of {count} example(s) leaves none to {'train' if held else 'test'} on. "
            "Change the share, or remove it.",
        )
    return held


def holdout_rows(job: Job, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `count` rows are for training and which for the test, each in file order."""
    held = held_out_count(job, count)
    order = Stream(job.seed).split("holdout").permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])


def with_holdout(job: Job, splits: dict[str, Examples]) -> dict[str, Examples]:
    """The splits, with a test set taken from the training set if the job asks for one."""
    if job.data.holdout is None:
        return splits
    kept, held = holdout_rows(job, len(splits["train"]))
    return splits | {"train": splits["train"].take(kept), "test": splits["train"].take(held)}


def check_shapes(splits: dict[str, Examples]) -> None:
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
