"""The examples that a job's [data] table names."""

import numpy as np

from singa_py.data.arrays import read_arrays
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.table import Columns, read_table
from singa_py.job.schema import Job
from singa_py.random import Stream


def load_examples(job: Job) -> dict[str, Examples]:
    """The "train" split, then "validation" and "test" where the job has them."""
    data = job.data

    def file(key: str, name: str) -> DataFile:
        return DataFile(data.path(name), job.origin.where(f"data.{key}"))

    splits: dict[str, Examples] = {}
    columns: Columns | None = None
    for split, files in data.splits().items():
        if isinstance(files, str):
            splits[split], found = read_table(
                file(split, files),
                target=data.target,
                header=data.header,
                decimal=data.decimal,
                like=columns,
            )
            if split == "train":
                columns = found
        else:
            splits[split] = read_arrays(file(f"{split}.x", files.x), file(f"{split}.y", files.y))
        _check_shapes(splits[split], splits["train"])
    if data.holdout is not None:
        splits["train"], splits["test"] = _hold_out(job, splits["train"], data.holdout)
    return splits


def _check_shapes(examples: Examples, train: Examples) -> None:
    if examples.x.shape[1:] != train.x.shape[1:]:
        raise examples.x_file.error(
            f"each example has shape {examples.x.shape[1:]}, but those of data.train have "
            f"{train.x.shape[1:]}. Give every split examples of one shape."
        )
    if examples.y[0].size != train.y[0].size:
        raise examples.y_file.error(
            f"each example has {examples.y[0].size} target value(s), but those of data.train "
            f"have {train.y[0].size}. Give every split targets of one shape."
        )


def _hold_out(job: Job, examples: Examples, share: float) -> tuple[Examples, Examples]:
    count = len(examples)
    held = round(count * share)
    if not 0 < held < count:
        raise job.origin.error(
            "data.holdout",
            f"{share} of {count} example(s) leaves none to {'train' if held else 'test'} on. "
            "Change the share, or remove it.",
        )
    order = Stream(job.seed).split("holdout").permutation(count)
    return examples.take(np.sort(order[held:])), examples.take(np.sort(order[:held]))
