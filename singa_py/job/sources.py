"""The examples that a job's [data] table names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singa_py.data import text
from singa_py.data.arrays import read_arrays
from singa_py.data.columns import check_plain, from_columns
from singa_py.data.examples import Examples, fingerprint
from singa_py.data.files import DataFile
from singa_py.data.table import Columns, read_table
from singa_py.job.code import load_code
from singa_py.job.schema import SPLITS, Job
from singa_py.nn.layers import Embedding
from singa_py.random import Stream


class Source(NamedTuple):
    splits: dict[str, Examples]
    """The "train" split, then "validation" and "test" where the job has them."""
    facts: dict[str, Any]
    fingerprints: dict[str, str]


def load_source(job: Job) -> Source:
    data = job.data
    if data.format == "text":
        splits, facts = _read_text(job)
    else:
        splits, facts = _call_python(job, data.python) if data.python else (_read_files(job), {})
        for examples in splits.values():
            _check_shapes(examples, splits["train"])
        if data.holdout is not None:
            splits["train"], splits["test"] = _hold_out(job, splits["train"])
    fingerprints = {split: fingerprint(examples) for split, examples in splits.items()}
    if facts:
        any_file = next(iter(splits["train"].files.values()))
        fingerprints["facts"] = check_plain("facts", facts, any_file)
    return Source(splits, facts, fingerprints)


def _file(job: Job, key: str, name: str) -> DataFile:
    return DataFile(job.data.path(name), job.origin.where(f"data.{key}"))


def _read_files(job: Job) -> dict[str, Examples]:
    data, layers = job.data, job.model.layers
    may_hold_ids = not layers or any(isinstance(layer, Embedding) for layer in layers)
    splits: dict[str, Examples] = {}
    columns: Columns | None = None
    for split, files in data.splits().items():
        if isinstance(files, str):
            splits[split], found = read_table(
                _file(job, split, files),
                target=data.target,
                header=data.header,
                decimal=data.decimal,
                like=columns,
            )
            if split == "train":
                columns = found
        else:
            x, y = _file(job, f"{split}.x", files.x), _file(job, f"{split}.y", files.y)
            mask = _file(job, f"{split}.mask", files.mask) if files.mask else None
            splits[split] = read_arrays(x, y, mask, keep_integers=may_hold_ids)
    return splits


def _read_text(job: Job) -> tuple[dict[str, Examples], dict[str, Any]]:
    """The vocabulary is the characters of all splits, in the order of their bytes."""
    files = {split: _file(job, split, str(name)) for split, name in job.data.splits().items()}
    texts = {split: text.read_characters(file) for split, file in files.items()}
    vocabulary = np.unique(np.concatenate([np.unique(codes) for codes in texts.values()]))
    if job.data.holdout is not None:
        kept = len(texts["train"]) - _held_out(job, len(texts["train"]))
        texts["train"], texts["test"] = np.split(texts["train"], [kept])
        files["test"] = files["train"]
    assert job.data.context is not None
    splits = {
        split: text.windows(
            vocabulary.searchsorted(codes), job.data.context, files[split], split == "train"
        )
        for split, codes in texts.items()
    }
    return splits, {"vocabulary": "".join(map(chr, vocabulary))}


def _call_python(job: Job, reference: str) -> tuple[dict[str, Examples], dict[str, Any]]:
    code = load_code(job, "data.python", reference, job.data.options)
    try:
        made = code.function(Path(job.data.root))
    except Exception as error:
        raise job.origin.error("data.python", code.describe(error)) from error
    allowed = {*SPLITS, "facts"} - ({"test"} if job.data.holdout else set())
    if not isinstance(made, Mapping) or "train" not in made or not made.keys() <= allowed:
        found = (
            f"the keys {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        )
        raise job.origin.error(
            "data.python",
            f"the function returned {found}. Return a dict with 'train' and, if you like, "
            "'validation', 'facts', and 'test' unless data.holdout makes it.",
        )
    if not isinstance(facts := made.get("facts", {}), dict):
        raise job.origin.error("data.python", "'facts' must be a dict.")
    where = job.origin.where("data.python")
    splits = {
        split: from_columns(made[split], DataFile(code.path, f"{where}, split {split!r}"))
        for split in SPLITS
        if split in made
    }
    return splits, facts


def _check_shapes(examples: Examples, train: Examples) -> None:
    if examples.columns.keys() != train.columns.keys():
        raise next(iter(examples.files.values())).error(
            f"this split has {list(examples.columns)}, but the training set has "
            f"{list(train.columns)}. Give every split the same columns."
        )
    for name, column in examples.columns.items():
        if isinstance(column, list) and isinstance(train.columns[name], list):
            continue
        ours, theirs = examples.array(name)[0], train.array(name)[0]
        if name == "y" and ours.size != theirs.size:
            raise examples.files[name].error(
                f"each example has {ours.size} target value(s), but those of data.train "
                f"have {theirs.size}. Give every split targets of one shape."
            )
        if name != "y" and ours.shape != theirs.shape:
            raise examples.files[name].error(
                f"each example has shape {ours.shape}, but those of data.train have "
                f"{theirs.shape}. Give every split examples of one shape."
            )


def _held_out(job: Job, count: int) -> int:
    share = job.data.holdout or 0
    held = round(count * share)
    if not 0 < held < count:
        raise job.origin.error(
            "data.holdout",
            f"{share} of {count} example(s) leaves none to {'train' if held else 'test'} on. "
            "Change the share, or remove it.",
        )
    return held


def _hold_out(job: Job, examples: Examples) -> tuple[Examples, Examples]:
    held = _held_out(job, len(examples))
    order = Stream(job.seed).split("holdout").permutation(len(examples))
    return examples.take(np.sort(order[held:])), examples.take(np.sort(order[:held]))
