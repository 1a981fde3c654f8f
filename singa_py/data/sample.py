"""A sample of rows, and what it shows of each column: its quantiles, and whether float32 serves.

Values are only sorted and compared, so every machine finds the same.
"""

import numpy as np

from singa_py.data.ragged import LARGEST_FLOAT64
from singa_py.data.sparse import SparseRows
from singa_py.mapped import chunks
from singa_py.random import Stream

LARGEST = {"float32": float(np.finfo(np.float32).max), "float64": LARGEST_FLOAT64}
"""The largest magnitude that a column may hold."""

_FEWEST_ROWS, _MOST_ROWS = 64, 1 << 15
_FEWEST_TO_TRIM, _TRIMMED_ONE_IN = 5, 20
_LEVELS = 4096  # float32 serves a column if its rounding is below the column's range over this
_NOISE = 2.0**-50  # relative differences this small are only float64's own rounding
_COMMON_ONE_IN = 10


def in_range(values: np.ndarray) -> np.ndarray:
    """Whether each value is finite, and small enough for a column of its type."""
    return abs(values) <= LARGEST["float64"] if values.dtype == np.float64 else np.isfinite(values)


def sample_rows(count: int, width: int, cells: int = 1 << 19) -> np.ndarray:
    """Ascending numbers of rows that hold about `cells` values. The job's seed has no say."""
    wanted = max(_FEWEST_ROWS, min(_MOST_ROWS, cells // width))
    if count <= wanted:
        return np.arange(count)
    return np.sort(Stream(0).split("sample").permutation(count, 0, wanted))


def sampled(column: np.ndarray, cells: int = 1 << 19) -> np.ndarray:
    return rows_at(column, sample_rows(len(column), column[0].size, cells))


def rows_at(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These ascending rows. Taking them all at once would map most of a mapped column."""
    parts = []
    for chunk in chunks(column):
        here, rows = np.split(rows, [rows.searchsorted(len(chunk))])
        parts.append(chunk[here])
        rows = rows - len(chunk)
    return np.concatenate(parts)


def common_features(x: SparseRows) -> tuple[np.ndarray, np.ndarray]:
    """The features that a tenth of the rows have, and a sample of them with NaN for a zero."""
    x = x[sample_rows(len(x), _COMMON_ONE_IN * len(x.values) // len(x) + 1)]
    features, column, counts = np.unique(x.features, return_inverse=True, return_counts=True)
    is_common = counts * _COMMON_ONE_IN >= len(x)
    rows, kept = np.full((len(x), np.count_nonzero(is_common)), np.nan), is_common[column]
    rows[x.row_of_each_entry()[kept], (np.cumsum(is_common) - 1)[column[kept]]] = x.values[kept]
    return features[is_common], rows


class Sample:
    """The sorted columns of some rows. NaN is a missing value. Results have one entry a column."""

    def __init__(self, rows: np.ndarray) -> None:
        columns = rows.reshape(len(rows), rows[0].size).T
        # Adding 0 removes -0, whose place among zeros would depend on the CPU.
        self.values = np.add(columns, 0.0, dtype=np.float64, order="C")
        self.values.sort()
        self._is_first = ~np.isnan(self.values)
        self.present = np.count_nonzero(self._is_first, axis=1)
        self._is_first[:, 1:] = self.values[:, 1:] > self.values[:, :-1]
        self._ranks = np.cumsum(self._is_first, axis=1, dtype=np.int32)
        self.distinct = self._ranks[:, -1]

    def _at(self, positions: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.values, positions[:, None], 1)[:, 0]

    def quantile(self, share: float) -> np.ndarray:
        position = np.maximum(self.present - 1, 0) * share
        below, above = (self._at(f(position).astype(np.intp)) for f in (np.floor, np.ceil))
        return np.asarray(below + (above - below) * (position % 1))

    def extremes(self, skipped: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values, after so many distinct ones are skipped at each end."""
        low, high = np.broadcast_arrays(skipped + 1, self.distinct - skipped)
        first, last = ((self._ranks >= rank[:, None]).argmax(1) for rank in (low, high))
        return self._at(first), self._at(last)

    def usual_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The range without outliers: of the middle 90% of the distinct values, if not too few."""
        trimmed = np.maximum(1, self.distinct // _TRIMMED_ONE_IN)
        return self.extremes(np.where(self.distinct >= _FEWEST_TO_TRIM, trimmed, 0))

    def needs_float64(self) -> np.ndarray:
        """Whether float32 would lose the differences between a column's values."""
        low, high = self.usual_range()
        is_usual = (self.values >= low[:, None]) & (self.values <= high[:, None])
        is_rare = 2 * np.count_nonzero(is_usual, axis=1) < self.present
        low, high = np.where(is_rare, self.extremes(), (low, high))
        # A single value past float32's range is taken for a mistake, which the readers refuse.
        is_large = abs(self.values) > LARGEST["float32"]
        overflows = np.count_nonzero(is_large & self._is_first, axis=1) > 1
        counted = np.where((is_usual | is_rare[:, None]) & ~is_large, self.values, 0)
        rounding = np.fmax.reduce(abs(counted.astype(np.float32) - counted), axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            varies = high - low > np.maximum(-low, high) * _NOISE
            return np.asarray(overflows | (varies & (rounding * _LEVELS > high - low)))


def needs_float64(column: np.ndarray) -> bool:
    """Whether float32 would lose the differences in any part of the column's examples."""
    if np.can_cast(column.dtype, np.float32):
        return False
    return bool(Sample(sampled(column)).needs_float64().any())
