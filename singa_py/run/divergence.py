"""Finds the first step at which two runs' records differ. Equal records do not prove equality."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singa_py.run import metrics, trail
from singa_py.run.files import Malformed
from singa_py.run.rows import align

_MOST_NAMED = 4
_FIELDS = {"batch": "batch", "group": "group", "version": "version read", "rate": "rate"}


class Divergence(NamedTuple):
    lines: list[str]
    is_found: bool


class _Mismatch(NamedTuple):
    first: int
    last: int
    how: str


def some_of(names: Sequence[str]) -> str:
    """The first few names, and a count of the rest."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def find_divergence(
    trails: Sequence[Path], logs: Sequence[Path], by_rounds: bool, after_step: int = 0
) -> Divergence:
    """Compare two trails after `after_step`, and two metrics logs where the trails have gaps.

    In mode "local" (`by_rounds`), a record covers all steps since the version that it read.
    """
    agreed, found = _compare_trails(trails, by_rounds, after_step)
    spans = some_of([_span(*steps) for steps in agreed])
    lines = [f"The trails agree on steps {spans}."] if agreed else []
    unknown = after_step + 1  # the first step on which the trails are not known to agree
    if agreed and agreed[0][0] == unknown:
        unknown = agreed[0][1] + 1
    if found is None or found.first > unknown:
        found = min(filter(None, [found, _compare_logs(logs, unknown)]), default=None)
    if found is None:
        return Divergence(lines or ["No step is in the trails of both."], False)
    place = ("step " if found.first == found.last else "the round of steps ") + _span(*found[:2])
    if found.first <= unknown:
        return Divergence(
            [*lines, f"The first recorded difference is at {place}: {found.how}."], True
        )
    gap = f"Step {unknown:,} is not in both trails, so they may diverge earlier."
    return Divergence([*lines, f"They differ at {place}: {found.how}.", gap], True)


def _span(first: int, last: int) -> str:
    return f"{first:,} to {last:,}" if first < last else f"{last:,}"


def _compare_trails(
    paths: Sequence[Path], by_rounds: bool, after_step: int
) -> tuple[list[list[int]], _Mismatch | None]:
    """The spans of steps that agree, and then the first record that does not."""
    agreed: list[list[int]] = []
    try:
        names = [trail.read_names(path) or [] for path in paths]
    except Malformed:
        return agreed, None
    shared = [name for name in names[0] if name in names[1]]
    columns = [[own.index(name) for name in shared] for own in names]
    for a, b in _shared_steps(paths, after_step):
        marks = a["marks"][:, columns[0]] != b["marks"][:, columns[1]]
        differs = marks.any(axis=1) | (a[list(_FIELDS)] != b[list(_FIELDS)])
        at = int(differs.argmax()) if differs.any() else len(a)
        firsts = a["version"].astype(np.int64) + 1 if by_rounds else a["step"]
        for first, last in zip(firsts[:at].tolist(), a["step"][:at].tolist(), strict=True):
            if not agreed or agreed[-1][1] + 1 != first:
                agreed.append([first, last])
            agreed[-1][1] = last
        if at < len(a):
            ways = [
                f"the {word} is {a[at][field]} against {b[at][field]}"
                for field, word in _FIELDS.items()
                if a[at][field] != b[at][field]
            ]
            if tensors := [shared[i] for i in np.flatnonzero(marks[at])]:
                ways.append(f"the gradient of {some_of(tensors)}")
            return agreed, _Mismatch(int(firsts[at]), int(a["step"][at]), "; ".join(ways))
    return agreed, None


def _shared_steps(
    paths: Sequence[Path], after_step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for a, b in align([trail.read(path) for path in paths]):
        steps, ours, theirs = np.intersect1d(a.ids, b.ids, return_indices=True)
        if (later := steps > after_step).any():
            yield a.values[ours[later]], b.values[theirs[later]]


def _compare_logs(paths: Sequence[Path], first_step: int) -> _Mismatch | None:
    """Compare gradient norms. Unlike the logged loss, they do not depend on `log_every`."""
    ours, theirs = ({line.step: line.gradient_norm for line in metrics.read(p)} for p in paths)
    for step in sorted(ours.keys() & theirs.keys()):
        if step >= first_step and ours[step] != theirs[step]:
            return _Mismatch(
                step, step, f"the gradient's norm is {ours[step]} against {theirs[step]}"
            )
    return None
