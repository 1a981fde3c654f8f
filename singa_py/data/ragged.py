"""A column of sequences whose lengths differ."""

import functools
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.graph.lengths import Lengths

_Column = TypeVar("_Column")
LARGEST_FLOAT64 = 2.0**1020  # leaves room for differences
_SPARE_DEVIATIONS = 3  # of a pass's tokens, so that few passes have to be halved


class TimeAxis(NamedTuple):
    """What is known of a ragged column's lengths, over all of a job's splits."""

    like: str
    """The first column that has the same length in every example. It may be this one."""
    longest: int
    usual: int
    """The length in the training set that is nearest to its mean."""


class ColumnLengths(Lengths):
    """The lengths of some examples of a column."""

    def __init__(self, counts: np.ndarray, axis: TimeAxis, capacity: int | None) -> None:
        super().__init__(counts, axis.longest, f"len({axis.like})", capacity)
        self.column = axis.like


@dataclass(frozen=True, eq=False)
class RaggedRows:
    """Example i has the tokens values[starts[i] : starts[i + 1]]. None is empty."""

    values: np.ndarray
    starts: np.ndarray
    _capacities: dict[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray) -> "RaggedRows":
        return cls(values, np.append(0, np.cumsum(counts, dtype=np.int64)))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of examples, and then the shape of a token."""
        return len(self), *self.values.shape[1:]

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    def token_rows(self, examples: np.ndarray) -> np.ndarray:
        """The rows of `values` that hold these examples, in order."""
        counts = self.counts[examples]
        ends = np.cumsum(counts)
        shifts = self.starts[examples] - (ends - counts)
        return np.asarray(shifts.repeat(counts) + np.arange(ends[-1]))

    def tokens_of(self, examples: np.ndarray) -> np.ndarray:
        return np.asarray(self.values[self.token_rows(examples)])

    def with_values(self, values: np.ndarray) -> "RaggedRows":
        return RaggedRows(values, self.starts)

    def split(self) -> list[np.ndarray]:
        return np.split(self.values, self.starts[1:-1])

    def capacity(self, examples: int, grain: int) -> int:
        """The tokens for which a pass over so many examples has room.

        Any one grain fits. Several grains nearly always do, and are otherwise taken in halves.
        """
        if (examples, grain) not in self._capacities:
            spread = _SPARE_DEVIATIONS * math.sqrt(examples * self.counts.var())
            usual = math.ceil(examples * self.counts.mean() + spread)
            least, most = self._most_tokens(min(examples, grain)), self._most_tokens(examples)
            self._capacities[examples, grain] = min(most, max(least, usual))
        return self._capacities[examples, grain]

    def _most_tokens(self, examples: int) -> int:
        """A batch that wraps around a small data set has some examples twice."""
        rounds, rest = divmod(examples, len(self))
        longest = np.partition(self.counts, -rest)[-rest:].sum() if rest else 0
        return rounds * len(self.values) + int(longest)


def flat(column: _Column | RaggedRows) -> _Column | np.ndarray:
    """The tokens of a ragged column, and any other column as it is."""
    return column.values if isinstance(column, RaggedRows) else column


def time_axes(splits: Sequence[Mapping[str, object]]) -> dict[str, TimeAxis]:
    """The axes of the columns that are ragged. The first split is the training set."""
    ragged: dict[str, list[RaggedRows]] = {}
    # The targets come last, so that no input depends on them for its lengths.
    for name in sorted(splits[0], key=lambda name: (name in (TARGET, MASK), name != INPUT)):
        if own := [x for split in splits if isinstance(x := split[name], RaggedRows)]:
            ragged[name] = own

    def axis(own: list[RaggedRows]) -> TimeAxis:
        like = next(
            name
            for name, theirs in ragged.items()
            if all(np.array_equal(a.starts, b.starts) for a, b in zip(own, theirs, strict=True))
        )
        counts = own[0].counts
        usual = counts[abs(counts - counts.mean()).argmin()]
        return TimeAxis(like, max(int(x.counts.max()) for x in own), int(usual))

    return {name: axis(own) for name, own in ragged.items()}


def holds_sequences(column: object) -> bool:
    """Whether a column from Python code is a list that begins with a list or an array."""
    return isinstance(column, list) and is_sequence(column[0])


def is_sequence(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def _as_numbers(cell: object) -> np.ndarray:
    """One example's value as int64, float32 or float64. Raises ValueError, which says why not."""
    try:
        array = np.asarray(cell)
    except ValueError:
        raise ValueError("its tokens differ in shape. Give each as many numbers") from None
    kind = array.dtype.kind
    if kind not in "biuf" and not all(type(x) in (int, float) for x in array.flat):
        raise ValueError(f"{reprlib.repr(cell)} is not numbers. Give ids or vectors")
    if not array.size:
        raise ValueError("it is empty. Give every sequence a token, or remove the example")
    if kind in "bi" or (kind == "u" and int(array.max()) < 2**63):
        return array.astype(np.int64, copy=False)
    if not abs(array).max(keepdims=True).item() <= LARGEST_FLOAT64:  # NaN fails this too
        raise ValueError("a value is not finite, or too large. Correct it")
    return array.astype(np.float32 if np.can_cast(array.dtype, "f4") else np.float64, copy=False)


def joined(
    sequences: Iterable[object],
    error: Callable[[int, str], Exception],
    token: tuple[int, ...] | None = None,
) -> RaggedRows:
    """The column of these sequences. `error` makes the exception for an example and a problem.

    `token` is the shape of the tokens in the column's earlier examples, if there are any.
    """
    arrays: list[np.ndarray] = []
    for number, sequence in enumerate(sequences):
        try:
            arrays.append(array := _as_numbers(sequence))
        except ValueError as problem:
            raise error(number, str(problem)) from None
        if not array.ndim:
            raise error(number, "it is one number, not a sequence. Make it a list")
        token = array.shape[1:] if token is None else token
        if array.shape[1:] != token:
            shapes = f"{array.shape[1:]}, and those of the first example {token}"
            raise error(number, f"its tokens have shape {shapes}. Give all one shape")
    return RaggedRows.of(np.concatenate(arrays), np.array([len(array) for array in arrays]))
