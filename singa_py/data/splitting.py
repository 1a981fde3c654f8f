"""Choosing the rows of the test and validation sets: at random, by class, by group or by time.

Each function sets numbers in `parts`, which has a 0 for each row: 1 for the rows of the first
held-out set and 2 for those of the second. `sizes` has the rows that each set should get. A set may
end up empty, and its caller then refuses the job. The first set never depends on the second's size.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from singa_py.data.shared import shared
from singa_py.mapped import chunks
from singa_py.random import Stream

_ROWS_AT_A_TIME = 1 << 20
_NEAR_ENOUGH = 0.001  # of a set's size
_SWEEPS = 3  # over the groups, so that a set can trade some for others of the classes it lacks


def class_numbers(labels: Sequence[Hashable], seen: dict[Hashable, int]) -> np.ndarray:
    """Numbers the labels in order of first appearance, going on from those in `seen`."""
    return np.array([seen.setdefault(label, len(seen)) for label in labels], np.int64)


def count_of(parts: np.ndarray, number: int) -> int:
    return sum(int(np.count_nonzero(part == number)) for part in chunks(parts))


def rows_of(parts: np.ndarray, number: int) -> np.ndarray:
    """In file order."""

    def pieces() -> Iterator[np.ndarray]:
        for start in range(0, len(parts), _ROWS_AT_A_TIME):
            yield start + np.flatnonzero(parts[start : start + _ROWS_AT_A_TIME] == number)

    return shared((count_of(parts, number),), np.int64, pieces)


def at_random(
    parts: np.ndarray, sizes: Sequence[int], stream: Stream, classes: np.ndarray | None
) -> None:
    """Stratified, if each row's class is given. Both arrays may be mapped, and are never copied."""
    count, remaining = len(parts), None
    if classes is not None:
        remaining = np.zeros(classes.max() + 1, np.int64)
        for part in chunks(classes):
            remaining += np.bincount(part, minlength=len(remaining))
    for number, left in enumerate(sizes, 1):
        quotas, start = None, 0
        # If no two labels are equal, they are not classes.
        if remaining is not None and (own_quotas := _quotas(remaining, left)).any():
            quotas, left, remaining = own_quotas, int(own_quotas.sum()), remaining - own_quotas
        while left and start < count:
            wanted = sum(sizes[:number]) if quotas is None else count
            stop = min(count, start + min(_ROWS_AT_A_TIME, wanted))
            rows, start = stream.permutation(count, start, stop), stop
            rows = rows[parts[rows] == 0]
            if classes is not None and quotas is not None:
                # Each class gives its first rows in the shuffle, until its quota is met.
                rows = rows[np.argsort(classes[rows], kind="stable")]
                own = classes[rows]
                rows = rows[np.arange(len(own)) - own.searchsorted(own) < quotas[own]]
                quotas -= np.bincount(classes[rows], minlength=len(quotas))
            parts[rows[:left]] = number
            left -= len(rows[:left])


def _quotas(sizes: np.ndarray, held: int) -> np.ndarray:
    """Shares `held` rows among the classes by largest remainder, but never takes a class's last."""
    total = int(sizes.sum())
    quotas, remainders = np.array([divmod(size * held, total) for size in sizes.tolist()]).T
    order = np.argsort(-remainders, kind="stable")
    quotas[order[(quotas < sizes - 1)[order]][: held - quotas.sum()]] += 1
    return np.asarray(quotas)


def by_group(
    parts: np.ndarray,
    sizes: Sequence[int],
    stream: Stream,
    groups: np.ndarray,
    classes: np.ndarray | None,
) -> None:
    """A set takes each group, in a random order, that brings it nearer to its share of each class.

    Groups and classes are numbered from 0. Training keeps at least one row of each class.
    """
    width = 1 if classes is None else int(classes.max()) + 1
    pairs = groups if classes is None else groups * width + classes
    pairs, counts = np.unique(pairs, return_counts=True)
    owners, kinds = np.divmod(pairs, width)
    starts = owners.searchsorted(np.arange(owners[-1] + 2))
    totals = np.bincount(kinds, counts).tolist()
    spare, part_of = [total - 1 for total in totals], np.zeros(len(starts) - 1, np.uint8)

    def change(group: int) -> list[tuple[int, int]]:
        """The rows of each class that a set gains by taking the group, or by giving it back."""
        span, sign = slice(starts[group], starts[group + 1]), -1 if part_of[group] else 1
        return list(zip(kinds[span].tolist(), (sign * counts[span]).tolist(), strict=True))

    def cost(group: int) -> float:
        """What that adds to the squared distance from the quotas, relative to class sizes."""
        own = change(group)
        if any(rows > spare[kind] for kind, rows in own):
            return math.inf
        size = sum(rows for _, rows in own)
        terms = [rows * (rows - 2 * lacking[kind]) / totals[kind] for kind, rows in own]
        return math.fsum([*terms, size * (size - 2 * lacking[-1]) / len(parts)])

    def move(group: int) -> None:
        for kind, rows in change(group):
            lacking[kind] -= rows
            lacking[-1] -= rows
            spare[kind] -= rows
        part_of[group] = 0 if part_of[group] else number

    order = stream.permutation(len(part_of))
    for number, size in enumerate(sizes, 1):
        lacking = [*(total * size / len(parts) for total in totals), size]  # by class, and in all
        free = order[part_of[order] == 0].tolist()
        near = 1 if classes is None else max(1, size * _NEAR_ENOUGH)
        room = len(free) - 1 - len(sizes[number:])  # every other split needs a group too
        for group in free * (1 if classes is None else _SWEEPS):
            if (room > 0 or part_of[group]) and cost(group) < 0:
                move(group)
                room += -1 if part_of[group] else 1
                if abs(lacking[-1]) < near and max(map(abs, lacking)) < near:
                    break
        # Where every group is too large, the least harmful one will do.
        if number not in part_of and cost(best := min(free, key=cost)) < math.inf:
            move(best)
    np.take(part_of, groups, out=parts)


def by_time(parts: np.ndarray, sizes: Sequence[int], times: np.ndarray) -> None:
    """The first set gets the latest rows, and the second those before them. Equal times stay."""
    moments, counts = np.unique(times, return_counts=True)
    from_here = np.cumsum(counts[::-1])[::-1]  # the rows at each moment or later
    end = len(moments)
    for number, rows in enumerate(itertools.accumulate(sizes), 1):
        if end < 2:  # the first moment is for training
            return
        start = 1 + int(abs(from_here[1:end] - rows).argmin())
        parts[(times >= moments[start]) & (times <= moments[end - 1])] = number
        end = start


def fold_rows(
    parts: np.ndarray,
    fold: int,
    folds: int,
    stream: Stream,
    groups: np.ndarray | None,
    classes: np.ndarray | None,
) -> np.ndarray:
    """The rows of one fold, counted from 1, among those that `parts` still leaves for training.

    Rows or whole groups are shuffled, ordered by class, and dealt to the folds in turn.
    """
    rows = np.flatnonzero(parts == 0)
    units = rows if groups is None else groups[rows]
    distinct, first_rows = np.unique(units, return_index=True)
    if len(distinct) < folds:
        return rows[:0]
    order = stream.permutation(len(distinct))
    if classes is not None:  # a group counts as the class of its first row
        order = order[np.argsort(classes[rows[first_rows[order]]], kind="stable")]
    return rows[np.isin(units, distinct[order[fold - 1 :: folds]])]
