"""The second pass: means, categories and classes, from the training rows alone."""

import math
import re
import reprlib
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from singa_py.data.encoding import Classes, Quantity
from singa_py.data.formats.tables.cells import as_numpy, rule
from singa_py.data.formats.tables.dates import date_parts
from singa_py.data.formats.tables.encoding import TableEncoding
from singa_py.data.formats.tables.fields import DATE_PARTS, Field
from singa_py.data.formats.tables.kinds import FEWEST_UNIQUE
from singa_py.data.formats.tables.parse import Parsed

_MOST_ONE_HOT = 64
_UNITS = 16
_MOST_CATEGORIES, _MOST_CATEGORY_BYTES = 1_000_000, 1 << 26


def measures(field: Field, column: pa.Array) -> list[np.ndarray]:
    """The float32 inputs that a number or a date makes."""
    return date_parts(as_numpy(column)) if field.kind == "date" else [as_numpy(column)]


def exact_sum(values: np.ndarray) -> Fraction:
    """Of up to 2**29 float32 values. Those of one exponent add up with no rounding in a float64.

    So the sum has no order, and cannot depend on how the rows were cut into chunks.
    """
    sums = np.bincount((values.view(np.uint32) >> 23) & 0xFF, weights=values)
    return sum(map(Fraction, sums[sums != 0].tolist()), Fraction())


class _Means:
    def __init__(self, field: Field) -> None:
        self._field, self.present, self.missing = field, 0, 0
        self._sums = [Fraction()] * (len(DATE_PARTS) if field.kind == "date" else 1)
        self._extremes: list[set[float]] = [set() for _ in self._sums]

    def add(self, column: pa.Array) -> None:
        parts = measures(self._field, column)
        is_present = ~np.isnan(parts[0])
        self.present += (count := int(np.count_nonzero(is_present)))
        self.missing += len(column) - count
        for at, part in enumerate(parts):
            values = part if count == len(part) else part[is_present]
            self._sums[at] += exact_sum(values)
            if count and len(self._extremes[at]) < 2:
                self._extremes[at] |= {float(values.min()), float(values.max())}

    def constant_parts(self) -> tuple[int, ...]:
        return tuple(at for at, extremes in enumerate(self._extremes) if len(extremes) == 1)

    def result(self) -> tuple[float, ...]:
        return tuple(float(np.float32(float(total / self.present))) for total in self._sums)


class _Categories:
    def __init__(self) -> None:
        self._seen: list[pa.Array] = []
        self.present, self.too_many = 0, False

    def add(self, column: pa.Array) -> None:
        self.present += pc.not_equal(column, "").true_count
        if not self.too_many:
            self._seen.append(pc.unique(column))
            if sum(map(len, self._seen)) > 2 * len(self._seen[0]):
                self._merge()

    def _merge(self) -> None:
        seen = pc.unique(pa.chunked_array(self._seen))
        self.too_many |= len(seen) > _MOST_CATEGORIES or seen.nbytes > _MOST_CATEGORY_BYTES
        self._seen = [seen[:0] if self.too_many else seen]

    def result(self) -> tuple[str, ...]:
        self._merge()
        return tuple(self._seen[0].sort().to_pylist())


def fit(
    draft: TableEncoding, parsed: Parsed, chosen: np.ndarray | None, standardise: bool
) -> TableEncoding:
    """Fit on the `chosen` rows. Without `standardise`, a target of numbers stays as it is."""
    fields = [*draft.inputs, draft.target_field]
    tallies = {f.name: _Means(f) if f.is_numeric else _Categories() for f in fields}
    for rows in parsed.rows(chosen):
        for name, column in rows.columns.items():
            tallies[name].add(column)

    inputs, left_out = [], dict(draft.left_out)
    for field in draft.inputs:
        if isinstance(fitted := _input(field, tallies[field.name], parsed), str):
            left_out[field.name] = fitted
        else:
            inputs.append(fitted)
    if not inputs:
        reasons = "; ".join(f"{name}: {why}" for name, why in left_out.items())
        raise parsed.files[0].error(
            f"no column is left to learn from ({reasons}). Check the separator and data.target, "
            "or give a column's kind in [data.columns]."
        )
    tally = tallies[draft.target_field.name]
    target: Classes | Quantity | None = None
    if isinstance(tally, _Categories):
        target = _classes(draft.target_field, tally, parsed, chosen is not None)
    elif standardise:
        target = _quantity(draft.target_field, tally, parsed, chosen)
    # A stated mark describes the training files, and reaches others through `marks`.
    spelling = replace(draft.spelling, decimal=None)
    return replace(
        draft,
        inputs=inputs,
        left_out=left_out,
        target=target,
        spelling=spelling,
        marks=parsed.marks,
    )


def _input(field: Field, tally: _Means | _Categories, parsed: Parsed) -> Field | str:
    """The fitted field, or why it is left out."""
    if not tally.present:
        return "it is empty in the training rows"
    if isinstance(tally, _Means):
        return replace(
            field,
            means=tally.result(),
            constant_parts=tally.constant_parts(),
            has_flag=tally.missing > 0,
            shown_orders=parsed.orders.get(field.name, {}),
        )
    categories = tally.result()
    if tally.too_many:
        if field.is_stated:
            raise _too_many(field, parsed, f"Group its values, or {rule(field.name, 'ignore')}.")
        return "it has too many different values"
    if not field.is_stated and tally.present >= FEWEST_UNIQUE:
        words = sum(category.count(" ") + 1 for category in categories)
        if 2 * len(categories) > tally.present and words > 3 * len(categories):
            return "it is free text"
        if len(categories) > 0.9 * tally.present:
            return "nearly every row has a value of its own"
    is_embedded = field.kind == "id" or len(categories) > _MOST_ONE_HOT
    units = field.units or (_UNITS if is_embedded else None)
    return replace(field, categories=categories, units=units)


def _too_many(field: Field, parsed: Parsed, cure: str) -> Exception:
    return parsed.files[0].error(
        f"the column {field.name!r} has over {_MOST_CATEGORIES:,} different values, or over "
        f"{_MOST_CATEGORY_BYTES >> 20} MiB of them. {cure}"
    )


def _classes(field: Field, tally: _Categories, parsed: Parsed, has_holdout: bool) -> Classes:
    labels = list(tally.result())
    if tally.too_many:
        raise _too_many(field, parsed, "Check that it is the target.")
    if len(labels) == 1:
        raise parsed.files[0].error(
            f"every training row has the label {reprlib.repr(labels[0])} in the target "
            f"{field.name!r}, so there is nothing to learn. Check data.target, or add rows of "
            f"another class{' that data.holdout does not take' * has_holdout}."
        )
    if all(re.fullmatch("-?[0-9]{1,20}", label) for label in labels):
        labels.sort(key=int)
    return Classes([parsed.spellings.get(label) or label for label in labels])


def _quantity(field: Field, tally: _Means, parsed: Parsed, chosen: np.ndarray | None) -> Quantity:
    (mean,), squares = tally.result(), Fraction()
    for rows in parsed.rows(chosen):
        # A square may be past a float32's range, so exponents are set aside.
        fractions, exponents = np.frexp(as_numpy(rows.columns[field.name]) - np.float64(mean))
        for exponent in np.unique(exponents).tolist():
            own = fractions[exponents == exponent]
            squares += exact_sum((own * own).astype(np.float32)) * Fraction(4) ** exponent
    return Quantity(mean, float(np.float32(math.sqrt(squares / tally.present))) or 1.0)
