"""Compares the states of two runs bit for bit, however their rows are split into files."""

import heapq
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from singa_py.mapped import release
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.divergence import some_of
from singa_py.run.history.lengthening import ENDING, going_on
from singa_py.run.rows import RowRange, align

Initial = Callable[[str, np.ndarray], np.ndarray]
"""The initial values of some rows of the named table."""

_WEIGHT_PREFIXES = ("model/", "best/")  # the rows of all other tensors start as zeros
# These depend on timing, on which worker computed, and on log_every.
_INCIDENTAL_PROGRESS = {"async", "unaudited", "unlogged", ENDING}
_BLOCK = 1 << 20


@dataclass
class Differences:
    found: dict[str, str] = field(default_factory=dict)
    """How each tensor differs."""
    unknown: set[str] = field(default_factory=set)
    """Tables with rows that only one run has saved."""

    def describe(self) -> str:
        if not self.found:
            tables = some_of(sorted(self.unknown))
            return (
                f"the same, except for rows of {tables} that only one has" if tables else "the same"
            )
        first, *others = sorted(self.found, key=lambda name: (not name.startswith("model/"), name))
        return f"{first} {self.found[first]}" + (f"; also {some_of(others)}" if others else "")


def compare_tensors(a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray]) -> Differences:
    found = {name: "is in only one" for name in a.keys() ^ b.keys()}
    for name in a.keys() & b.keys():
        if how := _difference(a[name], b[name]):
            found[name] = how
        release(a[name])
        release(b[name])
    return Differences(found)


def compare_checkpoints(
    a: Checkpoint, b: Checkpoint, mode: str, initial: Initial | None = None
) -> Differences:
    """Without `initial`, a row of weights that only one checkpoint has cannot be compared."""
    tables: set[str] = set()
    if a.tensors.keys() != b.tensors.keys():  # format 1 stores sparse tables as whole tensors
        tables = {key for x in (a, b) for chunk in x.chain.chunks() for key in chunk}
    ignored = (*_ignored_prefixes(a, mode), *_ignored_prefixes(b, mode))
    frozen = next((x.frozen.names for x in (a, b) if x.frozen), [])
    apart = tables | {f"model/{name}" for name in frozen}
    whole = (
        {n: x.tensors[n] for n in x.tensors.keys() - apart if not n.startswith(ignored)}
        for x in (a, b)
    )
    differences = compare_tensors(*whole)
    if a.frozen_digest(frozen) != b.frozen_digest(frozen):
        differences.found["the digest of the frozen tensors"] = "differs"
    for ours, theirs in align([_rows(a, tables), _rows(b, tables)]):
        if ours.key not in differences.found and not ours.key.startswith(ignored):
            _compare_rows(ours, theirs, initial, differences)
    for key in (a.progress.keys() & b.progress.keys()) - _INCIDENTAL_PROGRESS:
        # One may be of a run that ended here and was lengthened afterwards.
        texts = [
            [json.dumps(y.progress[key], sort_keys=True) for y in (x, going_on(x))] for x in (a, b)
        ]
        if set(texts[0]).isdisjoint(texts[1]):
            differences.found[f"progress/{key}"] = f"is {texts[0][0]} against {texts[1][0]}"
    return differences


def _ignored_prefixes(checkpoint: Checkpoint, mode: str) -> tuple[str, ...]:
    """The tensors that may differ between two runs that agree."""
    prefixes = []
    if mode == "async":  # which past versions are kept depends on timing
        prefixes.append("past/")
    standing = checkpoint.progress.get("early_stopping", {})
    # There is no best model yet, or it is the model itself, which a run's last step need not copy.
    if standing.get("score") is None or standing.get("step") == checkpoint.step:
        prefixes.append("best/")
    return tuple(prefixes)


def _rows(checkpoint: Checkpoint, tables: set[str]) -> Iterator[RowRange]:
    whole = (
        RowRange(key, np.arange(len(table)), table.reshape(len(table), -1))
        for key, table in sorted(checkpoint.tensors.items())
        if key in tables
    )
    return heapq.merge(whole, checkpoint.chain.merged(), key=lambda rows: rows.key)


def _compare_rows(a: RowRange, b: RowRange, initial: Initial | None, out: Differences) -> None:
    key, ids, width = a.key, np.union1d(a.ids, b.ids), a.values.shape[1:]
    if width != b.values.shape[1:]:
        out.found[key] = f"has rows of shape {width} against {b.values.shape[1:]}"
        return
    start = np.zeros((len(ids), *width), np.float32)
    if key.startswith(_WEIGHT_PREFIXES) and min(len(a.ids), len(b.ids)) < len(ids):
        if initial is None:
            out.unknown.add(key)
            ids, ours, theirs = np.intersect1d(a.ids, b.ids, True, return_indices=True)
            a, b = RowRange(key, ids, a.values[ours]), RowRange(key, ids, b.values[theirs])
            start = start[: len(ids)]
        else:
            start = initial(key.partition("/")[2], ids).reshape(start.shape)
    filled = start.copy(), start
    for values, saved in zip(filled, (a, b), strict=True):
        values[np.searchsorted(ids, saved.ids)] = saved.values
    if how := _difference(*filled, ids):
        out.found[key] = how


def _difference(a: np.ndarray, b: np.ndarray, ids: np.ndarray | None = None) -> str | None:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"is {a.dtype} {list(a.shape)} against {b.dtype} {list(b.shape)}"
    ours, theirs = (x.reshape(-1).view(f"u{x.itemsize}") for x in (a, b))
    for start in range(0, a.size, _BLOCK):
        if (differs := ours[start : start + _BLOCK] != theirs[start : start + _BLOCK]).any():
            at = np.unravel_index(start + differs.argmax(), a.shape)
            place = [int(i) for i in (at if ids is None else (ids[at[0]], *at[1:]))]
            return f"differs first at {place}, {a[at]!s} against {b[at]!s}"
    return None
