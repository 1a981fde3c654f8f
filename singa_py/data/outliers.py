"""Remarks on numbers that look wrong: outliers, codes for a missing value, and extrapolation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Encoding, Quantity, Targets
from singa_py.data.examples import Examples
from singa_py.data.normalize import Numbers, by_channel, channel_extremes, largest_magnitudes
from singa_py.data.sample import Sample, common_features, sampled
from singa_py.data.sparse import SparseRows
from singa_py.mapped import chunks

Range = tuple[np.ndarray, np.ndarray]
"""The lowest and highest value of each column or channel, or of all."""

OUTLIER_WIDTHS = 20  # how far an outlier is from its column's usual range, in that range's widths
_EXTRAPOLATED_WIDTHS = 3  # likewise for a new cell, and training's whole range
FEWEST_DISTINCT, _FEWEST_CODES = 5, 3
_NINES = [sign * (10**digits - 1) for sign in (1, -1) for digits in range(2, 10)]
_NAMED = 3


class Suspects(NamedTuple):
    notes: list[str]
    has_outlying_inputs: bool


@dataclass(frozen=True)
class _Column:
    """The inputs or the targets, with what it takes to speak of them as the user wrote them."""

    key: str
    name: Callable[[int], str]
    numbers: Numbers = np.asarray
    units: Quantity | None = None

    def in_units(self, values: np.ndarray) -> np.ndarray:
        if self.units is None:
            return values
        return values.astype(np.float64) * self.units.scale + self.units.shift

    def written(self, value: float, dtype: np.dtype[np.generic]) -> float:
        """The number with the fewest digits that may have been stored as `value`."""
        error = abs(value - (self.units.shift if self.units else 0)) * 2.0**-23
        rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        return next(x for x in rounded if abs(x - value) <= error * (dtype == np.float32))


def suspects(splits: dict[str, Examples], encoding: Encoding, is_quantity: bool) -> Suspects:
    """What looks wrong in any split's vectors and quantities, judged by the training rows."""
    notes, has_outlying_inputs = [], False
    for column, own_splits in _columns(splits, encoding, is_quantity):
        values = own_splits["train"].columns.get(column.key)
        if isinstance(values, SparseRows):
            positions, rows = common_features(values)
        elif isinstance(values, np.ndarray) and values.ndim <= 2 and _may_measure(column, values):
            rows = column.numbers(sampled(values))
            positions = np.arange(values[0].size)
        else:
            continue
        if not (len(positions) and (sample := Sample(column.in_units(rows))).distinct.max() > 1):
            continue
        codes = _codes(sample)
        for at in np.flatnonzero(~np.isnan(codes))[:_NAMED]:
            share = np.count_nonzero(sample.values[at] == codes[at]) / sample.present[at]
            notes.append(
                f"{column.name(positions[at])} is {column.written(codes[at], values.dtype):.15g} "
                f"in {share:.1%} of the training rows, apart from all its other values. If that "
                f"stands for a missing value, {encoding.cure_for_gaps}."
            )
        low, high, skipped = known = np.full((3, np.prod(values.shape[1:], dtype=int)), np.nan)
        is_varied = sample.distinct >= FEWEST_DISTINCT
        known[:, positions] = np.where(is_varied, (*sample.usual_range(), codes), np.nan)
        is_outlying = bool((abs(skipped - low) / OUTLIER_WIDTHS > high - low).any())
        for split, examples in own_splits.items():
            if found := _far(examples, column, (low, high), OUTLIER_WIDTHS, "most are", skipped):
                is_outlying = True
                notes.append(
                    f"{split}: {found[0]:,} cell(s) lie far from the rest of their column: "
                    f"{found[1]}. Correct any that are mistakes."
                )
        has_outlying_inputs |= is_outlying and column.key == INPUT
    return Suspects(notes, has_outlying_inputs)


def _columns(
    splits: dict[str, Examples], encoding: Encoding, is_quantity: bool
) -> Iterator[tuple[_Column, dict[str, Examples]]]:
    """Each of several targets has its own units, and so comes as if it were the only one."""

    def target(position: int, meaning: object) -> _Column:
        units = meaning if isinstance(meaning, Quantity) else None
        return _Column(TARGET, lambda _: encoding.target_name(position), units=units)

    yield _Column(INPUT, encoding.input_name, encoding.numbers), splits
    if isinstance(encoding.target, Targets):
        for at, each in enumerate(encoding.target.each):
            if isinstance(each.meaning, Quantity):
                alone = {name: x.with_column(TARGET, x.y[:, at]) for name, x in splits.items()}
                yield target(at, each.meaning), alone
    elif is_quantity:
        yield target(0, encoding.target), splits


def _may_measure(column: _Column, values: np.ndarray) -> bool:
    return column.key == TARGET or values.dtype.kind == "f"


def _codes(sample: Sample) -> np.ndarray:
    """Each column's extreme if it looks like a code: frequent, and set apart. Otherwise NaN."""
    (lowest, highest), (low, high) = sample.extremes(), sample.extremes(1)
    codes = np.full(len(low), np.nan)
    for code, gap in (highest, highest - high), (lowest, low - lowest):
        count = np.count_nonzero(sample.values == code[:, None], axis=1)
        is_frequent = (count >= _FEWEST_CODES) & (count * sample.distinct > sample.present / 2)
        is_nines = np.isin(code.round(2), _NINES) & (4 * gap > high - low)
        is_only_negative = (code <= -0.99) & (low > -0.01)
        is_apart = (gap > high - low) | is_nines | is_only_negative
        codes = np.where(is_frequent & is_apart & (sample.distinct > FEWEST_DISTINCT), code, codes)
    return codes


def training_range(x: np.ndarray | SparseRows, by_last_axis: bool) -> Range | None:
    """What `extrapolated` needs to know of the training inputs. Bytes cannot stray far."""
    if not isinstance(x, SparseRows):
        return channel_extremes(by_channel(x, by_last_axis)) if x.dtype.kind == "f" else None
    largest = largest_magnitudes(x)
    largest = largest if (largest != 1).any() else largest[:1]
    return -largest, largest


def extrapolated(
    examples: Examples, encoding: Encoding, known: Range, by_last_axis: bool
) -> list[str]:
    """A remark, if new inputs lie far outside the range of the training inputs."""
    x = examples.columns[INPUT]
    assert not isinstance(x, list)
    if len(known[0]) > 1 or len(x.shape) > 2:
        spread, times = np.tile if by_last_axis else np.repeat, np.prod(x.shape[1:])
        known = spread(known[0], times // len(known[0])), spread(known[1], times // len(known[1]))
    column = _Column(INPUT, encoding.input_name, encoding.numbers)
    if found := _far(examples, column, known, _EXTRAPOLATED_WIDTHS, "training had"):
        return [
            f"{found[0]:,} cell(s) lie far outside the range of training, so their predictions "
            f"are unreliable: {found[1]}."
        ]
    return []


def _far(
    examples: Examples,
    column: _Column,
    known: Range,
    widths: int,
    known_as: str,
    codes: np.ndarray | None = None,
) -> tuple[int, str] | None:
    """The count of cells that are over `widths` times the range beyond it, and the first few.

    Cells that hold their column's entry of `codes` have a remark of their own, and do not count.
    """
    values = examples.columns[column.key]
    assert isinstance(values, np.ndarray | SparseRows)
    width = int(np.prod(values.shape[1:]))
    low, high = (np.broadcast_to(end.astype(np.float64), width) for end in known)
    with np.errstate(over="ignore"):
        margin = np.where(high > low, (high - low) * widths, np.inf)
        bounds = low - margin, high + margin
    count, named = 0, list[str]()
    for rows, positions, cells in _outside(values, column, *bounds):
        if codes is not None:
            is_new = cells != codes[positions]
            rows, positions, cells = rows[is_new], positions[is_new], cells[is_new]
        count += len(rows)
        for row, at, cell in zip(rows[: _NAMED - len(named)], positions, cells, strict=False):
            shown = [f"{column.written(x, values.dtype):.15g}" for x in (cell, low[at], high[at])]
            named.append(
                f"{examples.place(row, with_file=True)}, {column.name(at)} is {shown[0]} "
                f"({known_as} {shown[1]} to {shown[2]})"
            )
    return (count, "; ".join(named) + "; and others" * (count > _NAMED)) if count else None


def _outside(
    values: np.ndarray | SparseRows, column: _Column, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The rows, positions and values of the cells outside the bounds, a chunk at a time."""
    if isinstance(values, SparseRows):
        features, cells = values.features, values.values
        found = np.flatnonzero((cells < low[features]) | (cells > high[features]))
        rows = values.starts.searchsorted(found, "right") - 1
        yield rows, features[found], cells[found].astype(np.float64)
        return
    start = 0
    for chunk in chunks(values):
        part = column.in_units(chunk.reshape(len(chunk), -1))
        if (part.min(0) < low).any() or (part.max(0) > high).any():
            part = column.numbers(part).astype(np.float64)
            rows, positions = np.nonzero((part < low) | (part > high))
            yield start + rows, positions, part[rows, positions]
        start += len(chunk)
