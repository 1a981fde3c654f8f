"""Where the records of two runs part. They can show a difference, but never prove equality."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singa_py.run import metrics, trail
from singa_py.run.stretches import side_by_side
from singa_py.run.tensors import Malformed

_MOST_NAMED = 4
_FIELDS = {"batch": "batch", "group": "group", "version": "version read", "rate": "rate"}


class Parting(NamedTuple):
    lines: list[str]
    is_found: bool


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def find_parting(trails: Sequence[Path], logs: Sequence[Path], after_step: int = 0) -> Parting:
    """What two trails say of the later steps, and two logs of metrics where the trails cannot."""
    agreed, step, what = _compare_trails(trails, after_step)
    spans = some_of([f"{a:,} to {b:,}" if a < b else f"{a:,}" for a, b in agreed])
    lines = [f"The trails agree on steps {spans}."] if agreed else []
    whole_to = agreed[0][1] if agreed and agreed[0][0] == after_step + 1 else after_step
    if step == whole_to + 1:
        return Parting([*lines, f"Step {step:,} is the first that differs: {what}."], True)
    logged = _compare_logs(logs, whole_to)
    if logged and (step is None or logged[0] < step):
        step, what = logged
    if step is None:
        return Parting(lines or ["No step is in the trails of both."], False)
    lines.append(f"Step {step:,} differs: {what}.")
    if step > whole_to + 1:
        lines.append(f"Step {whole_to + 1:,} is not in both trails, so they may part earlier.")
    return Parting(lines, True)


def _compare_trails(
    paths: Sequence[Path], after_step: int
) -> tuple[list[list[int]], int | None, str]:
    """The spans of steps that agree, then the first step that does not, and how."""
    agreed: list[list[int]] = []
    try:
        names = [trail.read_names(path) or [] for path in paths]
    except Malformed:
        return agreed, None, ""
    shared = [name for name in names[0] if name in names[1]]
    columns = [[own.index(name) for name in shared] for own in names]
    for a, b in _shared_steps(paths, after_step):
        marks = a["marks"][:, columns[0]] != b["marks"][:, columns[1]]
        differs = marks.any(axis=1) | (a[list(_FIELDS)] != b[list(_FIELDS)])
        first = int(differs.argmax()) if differs.any() else len(a)
        _extend(agreed, a["step"][:first])
        if first < len(a):
            ways = [
                f"the {word} is {a[first][field]} against {b[first][field]}"
                for field, word in _FIELDS.items()
                if a[first][field] != b[first][field]
            ]
            if tensors := [shared[i] for i in np.flatnonzero(marks[first])]:
                ways.append(f"the gradient of {some_of(tensors)}")
            return agreed, int(a["step"][first]), "; ".join(ways)
    return agreed, None, ""


def _shared_steps(
    paths: Sequence[Path], after_step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for a, b in side_by_side([trail.read(path) for path in paths]):
        steps, ours, theirs = np.intersect1d(a.ids, b.ids, return_indices=True)
        if (later := steps > after_step).any():
            yield a.values[ours[later]], b.values[theirs[later]]


def _extend(spans: list[list[int]], steps: np.ndarray) -> None:
    for run in np.split(steps, np.flatnonzero(np.diff(steps) != 1) + 1) if len(steps) else ():
        if not spans or spans[-1][1] + 1 != run[0]:
            spans.append([int(run[0]), 0])
        spans[-1][1] = int(run[-1])


def _compare_logs(paths: Sequence[Path], after_step: int) -> tuple[int, str] | None:
    """The norm is of one step, unlike the loss, so it does not depend on how often a run logs."""
    ours, theirs = ({line.step: line.gradient_norm for line in metrics.read(p)} for p in paths)
    for step in sorted(ours.keys() & theirs.keys()):
        if step > after_step and ours[step] != theirs[step]:
            return step, f"the gradient's norm is {ours[step]} against {theirs[step]}"
    return None
