"""Finds what makes a table's scores too good: columns that give its target away, and copied rows.

In a sample of the training rows, each row's target is predicted from one column alone: as that of
the other row whose value is nearest. An id predicts nothing in this way, as no two rows share one.
"""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.examples import Examples
from singa_py.data.formats.tables.fields import Field, TableSchema, rule_advice
from singa_py.data.ragged import RaggedRows
from singa_py.data.sample import rows_at, sample_rows
from singa_py.random import Stream

_MOST_COLUMNS = 2048
_NAMED = 5
_FEW_VALUES = 12
# A column gives the target away if it leaves at most this share of the errors of pure chance.
_MOST_MISTAKES, _MOST_SQUARED_ERROR = 0.05, 0.015
_FEWEST_VARYING_ROWS = 15
_LINEAR = 0.9999
_MANY_VALUES = 50  # rows of a few levels are equal by chance, and new rows will be too
_LEAST_COPIED, _MOST_DISAGREEMENT = 0.05, 0.1


def leaks(train: Examples, encoding: Encoding) -> list[str]:
    """A remark for each such column, and one for copies. The cost does not grow with the table."""
    if not isinstance(encoding, TableSchema) or TARGET not in train.columns:
        return []
    rows = sample_rows(len(train), min(_MOST_COLUMNS, encoding.width + len(encoding.names)))
    columns = list(itertools.islice(_values(train, encoding, rows), _MOST_COLUMNS))
    y = rows_at(train.y, rows).reshape(len(rows), -1).astype(np.float64)
    # Among equal values, the file's order must not choose the neighbour: it may be sorted.
    shuffled = Stream(0).split("leaks").permutation(len(rows))
    # From a column of many values, a repeated row would be predicted by its copy.
    cells = np.column_stack([y, *(values for _, values in columns)])
    distinct = np.array([*{cells[at].tobytes(): at for at in shuffled.tolist()}.values()])
    in_order, remarks = np.sort(distinct), []
    are_few = [len(np.unique(values)) <= _FEW_VALUES for _, values in columns]
    for at, meaning in enumerate(encoding.meanings):
        has_classes, own, found = isinstance(meaning, Classes), y[:, at], []
        of_all, of_distinct = (_Target(own, some, has_classes) for some in (shuffled, distinct))
        for (field, values), is_few in zip(columns, are_few, strict=True):
            is_told = (of_all if is_few else of_distinct).is_told_by(values, field.is_numeric)
            if is_told and (is_few or not _is_serial(field, values[in_order], own[in_order])):
                found.append(field.name)
        remarks += _remarks(found, encoding.target_name(at))
    measures = [values for field, values in columns if field.is_numeric]
    return remarks + _copies(train, encoding, rows, measures, y)


def _copies(
    train: Examples, table: TableSchema, rows: np.ndarray, measures: list[np.ndarray], y: np.ndarray
) -> list[str]:
    """A remark if many rows repeat others. Rows that were equal by chance would differ in y."""
    if train.groups is not None or train.times is not None:  # copies then stay together
        return []
    texts = [_checksums(train.ragged(f.key), rows) for f in table.inputs if f.kind == "text"]
    if not any(len(np.unique(values)) > _MANY_VALUES for values in (*measures, *texts)):
        return []
    keys = [INPUT, *(field.key for field in table.embedded if field.kind != "text")]
    others = [rows_at(train.array(key), rows) for key in keys if key in train.columns]
    first_of: dict[bytes, int] = {}
    inputs = np.column_stack([*texts, *others])
    firsts = np.array([first_of.setdefault(row.tobytes(), at) for at, row in enumerate(inputs)])
    repeats, disagreeing = len(rows) - len(first_of), np.count_nonzero((y != y[firsts]).any(1))
    shares = np.unique(y, axis=0, return_counts=True)[1] / len(y)
    by_chance = repeats * (1 - np.square(shares).sum())
    # Counting one more keeps a few repeats from passing by luck.
    if repeats < _LEAST_COPIED * len(rows) or 1 + disagreeing > _MOST_DISAGREEMENT * by_chance:
        return []
    return [
        f"Of {len(rows):,} training rows that were checked, {repeats - disagreeing:,} are copies "
        "of others. A held-out row whose copy is trained on scores too well, and hides "
        "overfitting. Remove the copies, or name a column that they share as data.group."
    ]


def _checksums(texts: RaggedRows, rows: np.ndarray) -> np.ndarray:
    spans = zip(texts.starts[rows].tolist(), texts.starts[rows + 1].tolist(), strict=True)
    return np.array([zlib.crc32(texts.values[start:stop].tobytes()) for start, stop in spans])


def _remarks(found: list[str], target: str) -> list[str]:
    remarks = [
        f"The column {name!r} gives the target away: it alone predicts {target} "
        "almost without error. If it is not known before the target is, the scores will be too "
        f"good to be true: {rule_advice(name, 'ignore')}."
        for name in found[:_NAMED]
    ]
    if found[_NAMED:]:
        remarks.append(f"So do {len(found) - _NAMED:,} more column(s).")
    return remarks


def _values(
    train: Examples, table: TableSchema, rows: np.ndarray
) -> Iterator[tuple[Field, np.ndarray]]:
    """Each column as one number a row: its value, a date's day, or a category's number."""
    x = rows_at(train.x, rows) if INPUT in train.columns else np.empty((len(rows), 0))
    start = 0
    for field in table.inputs:
        own, start = x[:, start : start + field.width], start + field.width
        if field.is_numeric:
            values = own[:, 0].astype(np.float64)
            if field.has_flag:  # a gap may be the leak, so it must not pass for the mean
                values[own[:, -1] != 0] = values.max() + 2 * np.ptp(values) + 1
            yield field, values
        elif field.categories:
            codes = rows_at(train.array(field.key), rows) if field.units else own.argmax(1)
            yield field, codes.ravel().astype(np.float64)


class _Target:
    """The targets of some of the sampled rows."""

    def __init__(self, y: np.ndarray, rows: np.ndarray, has_classes: bool) -> None:
        self._y = y = y[rows]
        self._rows, self._has_classes = rows, has_classes
        _, numbers, counts = np.unique(y, return_inverse=True, return_counts=True)
        self._mistakes_by_chance = len(y) - float(np.square(counts).sum()) / len(y)
        # Ranks show a leak in a target whose few largest values make up all its variance.
        ranks = (counts.cumsum() - counts / 2)[numbers]
        self._scales = [x - x.mean() for x in (y, ranks) if _varies_widely(x)]

    def is_told_by(self, values: np.ndarray, is_numeric: bool) -> bool:
        nearest = _nearest_rows(values := values[self._rows])
        is_alone = np.zeros(len(values), bool) if is_numeric else values[nearest] != values
        if self._has_classes:
            # Counting one more mistake keeps a small table from passing by luck.
            mistakes = 1 + np.count_nonzero(is_alone | (self._y[nearest] != self._y))
            return bool(mistakes <= _MOST_MISTAKES * self._mistakes_by_chance)
        for y in self._scales:
            # The difference of two targets has the noise of both.
            errors = np.where(is_alone, y * y, np.square(y - y[nearest]) / 2)
            if errors.sum() <= _MOST_SQUARED_ERROR * (y * y).sum():
                return True
        return False


def _varies_widely(y: np.ndarray) -> bool:
    """False if a few rows make up the variance, so that they could be neighbours by chance."""
    squares = np.square(y - y.mean())
    return bool(squares.sum() ** 2 > _FEWEST_VARYING_ROWS * np.square(squares).sum())


def _nearest_rows(values: np.ndarray) -> np.ndarray:
    """For each row, another row whose value is nearest to its own."""
    order = values.argsort(kind="stable")
    gaps = np.concatenate([[np.inf], np.diff(values[order]), [np.inf]])
    sides = np.where(gaps[:-1] <= gaps[1:], -1, 1)
    nearest = np.empty_like(order)
    nearest[order] = order[np.arange(len(order)) + sides]
    return nearest


def _is_serial(field: Field, values: np.ndarray, y: np.ndarray) -> bool:
    """Whether this is a serial number or a time, which tells only the order of a sorted file."""
    steps = np.diff(values)
    is_whole = field.kind == "date" or (field.kind == "number" and not (values % 1).any())
    if not is_whole or not ((steps > 0).all() or (steps < 0).all()):
        return False
    return bool(abs(np.corrcoef(values, y)[0, 1]) < _LINEAR)
