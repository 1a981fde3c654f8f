"""The folds of the training set that an ensemble's members leave out, and are validated on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from singa_py.column_names import MASK
from singa_py.data.examples import Examples, pick
from singa_py.data.feed import Dataset
from singa_py.data.sample import rows_at, sampled
from singa_py.data.shared import shared
from singa_py.job.spec.schema import Job
from singa_py.mapped import chunks
from singa_py.nn.ensemble import FOLD
from singa_py.random import Stream

MOST_VALIDATED = 1 << 14  # more rows would cost time at every check, and tell little more
_ROWS_AT_A_TIME = 1 << 20


def with_folds(job: Job, train: Examples, data: dict[str, Dataset]) -> dict[str, Dataset]:
    """The splits with their column of folds, and a validation set if the job has none."""
    if job.model.folds is None:
        return data
    stream = Stream(job.seed).split("folds")
    weights = train.array(MASK) if job.data.weight else None
    folds = _column(len(train), _dealer(train, weights, job.model.folds, stream))
    if len(_folds_that_count(folds, weights)) < 2:
        raise job.origin.error(
            "model.folds",
            "all the training examples that count fall in one fold, as they are a single row, "
            "group or time. Remove it, or add examples.",
        )
    found = {}
    for split, own in data.items():
        column = folds if split == "train" else _column(len(own), lambda a, b: np.zeros(b - a))
        found[split] = replace(own, columns=own.columns | {FOLD: column})
    if "validation" in found:
        return found
    rows = _left_out(folds, job.model.members or 1, stream.split("validation"))
    if weights is not None and not rows_at(weights, rows).any():
        raise job.origin.error(
            "model.folds",
            "every row that the members leave out has a weight of 0, so nothing would validate "
            "them. Remove such rows from the table, or use as many members as folds.",
        )
    whole = found.pop("train")
    columns = {name: pick(column, rows) for name, column in whole.columns.items()}
    return {"train": whole, "validation": replace(whole, columns=columns)} | found


def _folds_that_count(folds: np.ndarray, weights: np.ndarray | None) -> set[float]:
    parts = chunks(folds)
    if weights is not None:
        parts = (part[own.ravel() > 0] for part, own in zip(parts, chunks(weights), strict=True))
    return {fold for part in parts for fold in np.unique(part).tolist()}


_Stretch = Callable[[int, int], np.ndarray]
"""Gives the values of the rows from one to another."""


def _dealer(train: Examples, weights: np.ndarray | None, count: int, stream: Stream) -> _Stretch:
    """A group stays in one fold. With times, the folds are periods, and the first is the latest."""
    if (groups := train.groups) is not None:
        numbers = np.unique(np.concatenate([np.unique(part) for part in chunks(groups)]))
        dealt = 1 + stream.permutation(len(numbers)) % count
        return lambda start, stop: dealt[numbers.searchsorted(groups[start:stop])]
    if (times := train.times) is not None:
        known = sampled(times)
        if weights is not None and (counts := sampled(weights).ravel() > 0).any():
            known = known[counts]  # a period whose rows all weigh 0 would validate nothing
        known = np.sort(known)
        edges = np.unique(known[np.arange(1, count) * len(known) // count])
        if edges[0] == known[0]:  # the earliest period must have rows too
            edges = np.union1d(edges[1:], known[known > known[0]][:1])
        return lambda start, stop: 1 + len(edges) - edges.searchsorted(times[start:stop], "right")
    return lambda start, stop: 1 + stream.permutation(len(train), start, stop) % count


def _column(rows: int, values: _Stretch) -> np.ndarray:
    starts = range(0, rows, _ROWS_AT_A_TIME)
    return shared(
        (rows, 1),
        np.float32,
        lambda: (values(start, min(rows, start + _ROWS_AT_A_TIME)) for start in starts),
    )


def _left_out(folds: np.ndarray, members: int, stream: Stream) -> np.ndarray:
    """The rows that some member leaves out, or a sample of them, in order."""
    count = sum(int(np.count_nonzero(part <= members)) for part in chunks(folds))
    wanted = np.sort(stream.permutation(count, 0, min(count, MOST_VALIDATED)))
    rows, start = [], 0
    for part in chunks(folds):
        candidates = start + np.flatnonzero(part <= members)
        here, wanted = np.split(wanted, [wanted.searchsorted(len(candidates))])
        rows.append(candidates[here])
        wanted, start = wanted - len(candidates), start + len(part)
    return np.concatenate(rows)
