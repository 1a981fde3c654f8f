"""The second pass: fitting means, categories and classes on the training rows."""

import itertools
import math
import re
import reprlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Quantity, Target, Targets
from singa_py.data.formats.tables.fields import (
    DATE_PARTS,
    Field,
    TableSchema,
    TargetKind,
    rule_advice,
)
from singa_py.data.formats.tables.kinds import FEWEST_UNIQUE
from singa_py.data.formats.tables.parse import ParsedTable
from singa_py.data.formats.tables.text_features import FeatureCounts
from singa_py.data.formats.tables.values import numeric_inputs
from singa_py.data.sample import LARGEST, Sample, sample_rows

_MOST_ONE_HOT = 64
_EXPONENT_BIAS = 1074  # makes the exponent of any float64 positive
_UNITS = 16  # the default size of an embedding
_MOST_CATEGORIES, _MOST_CATEGORY_BYTES = 1_000_000, 1 << 26


def exact_sum(values: np.ndarray) -> Fraction:
    """The exact sum of up to 2**25 floats, independent of order and of chunk boundaries.

    Float32 values that share an exponent add up without rounding in a float64, and so do the
    halves of float64 values.
    """
    if values.dtype == np.float64:
        fractions, exponents = np.frexp(values)
        halves = np.modf(fractions * 2**26)
        return sum(
            (
                Fraction(sums[at]) * Fraction(2) ** (at - _EXPONENT_BIAS - 26)
                for sums in (np.bincount(exponents + _EXPONENT_BIAS, half) for half in halves)
                for at in np.flatnonzero(sums).tolist()
            ),
            Fraction(),
        )
    sums = np.bincount((values.view(np.uint32) >> 23) & 0xFF, weights=values)
    # Every float32 is a whole multiple of 2**-149, and integers add faster than fractions.
    return Fraction(sum(map(int, (sums[sums != 0] * 2.0**149).tolist())), 2**149)


class _Means:
    def __init__(self, field: Field, is_float64: bool) -> None:
        self._field, self.is_float64, self.present, self.missing = field, is_float64, 0, 0
        self._sums = [Fraction()] * (len(DATE_PARTS) if field.kind == "date" else 1)
        self._extremes: list[set[float]] = [set() for _ in self._sums]

    def add(self, column: pa.Array) -> None:
        parts = numeric_inputs(self._field, column)
        is_present = ~np.isnan(parts[0])
        self.present += (count := int(np.count_nonzero(is_present)))
        self.missing += len(column) - count
        for at, part in enumerate(parts):
            values = self.rounded(part if count == len(part) else part[is_present])
            self._sums[at] += exact_sum(values)
            if count and len(self._extremes[at]) < 2:
                self._extremes[at] |= {float(values.min()), float(values.max())}

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """The values as they will be stored. Storing refuses those that overflow."""
        if self._field.bounds:
            values = values.clip(*self._field.bounds)
        if self.is_float64:
            return values
        largest = LARGEST["float32"]
        return np.asarray(np.maximum(np.minimum(values, largest), -largest), np.float32)

    def constant_parts(self) -> tuple[int, ...]:
        return tuple(at for at, extremes in enumerate(self._extremes) if len(extremes) == 1)

    def result(self) -> tuple[float, ...]:
        means = (float(total / self.present) for total in self._sums)
        return tuple(mean if self.is_float64 else float(np.float32(mean)) for mean in means)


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


def float64_columns(draft: TableSchema, parsed: ParsedTable) -> tuple[str, ...]:
    """Which of x and y have numbers whose differences float32 would lose."""
    keys = {field.name: INPUT for field in draft.inputs if field.kind == "number"}
    keys |= {field.name: TARGET for field in draft.target_fields if field.kind == "number"}
    if not keys:
        return ()
    is_sampled = np.zeros(parsed.count, np.bool_)
    is_sampled[sample_rows(parsed.count, len(keys))] = True
    parts = [[np.asarray(x.columns[name]) for name in keys] for x in parsed.chunks(is_sampled)]
    needs = Sample(np.hstack(parts).T).needs_float64()
    return tuple(sorted(set(itertools.compress(keys.values(), needs))))


def fit(
    draft: TableSchema, parsed: ParsedTable, chosen: np.ndarray | None, kinds: Sequence[TargetKind]
) -> TableSchema:
    """Fit on the `chosen` rows. A target of numbers stays as it is, unless it is a quantity."""
    by_column: dict[str, _Means | _Categories] = {}
    texts = {field.name: FeatureCounts() for field in draft.inputs if field.kind == "text"}
    for key, fields in (INPUT, draft.inputs), (TARGET, draft.target_fields):
        for field in (field for field in fields if field.name not in texts):
            is_float64 = key in draft.float64
            by_column[field.name] = _Means(field, is_float64) if field.is_numeric else _Categories()
    for rows in parsed.chunks(chosen):
        for name, stats in (by_column | texts).items():
            stats.add(rows.columns[name])

    inputs, left_out = [], dict(draft.left_out)
    for field in draft.inputs:
        if field.name in texts:
            fitted = _fit_text(field, texts[field.name])
        else:
            fitted = _fit_input(field, by_column[field.name], parsed)
        if isinstance(fitted, str):
            left_out[field.name] = fitted
        else:
            inputs.append(fitted)
    if not inputs and not draft.texts:
        reasons = "; ".join(f"{name}: {why}" for name, why in left_out.items())
        raise parsed.files[0].error(
            f"no column is left to learn from ({reasons}). Check the separator and data.target, "
            "or give a column's kind in [data.columns]."
        )
    each = [
        _fit_target(field, by_column[field.name], kind, parsed, chosen)
        for field, kind in zip(draft.target_fields, kinds, strict=True)
    ]
    target = Targets(each) if each[1:] else each[0].meaning
    table = replace(draft, inputs=inputs, left_out=left_out, target=target, marks=parsed.marks)
    # data.decimal describes only the training files. Other files learn of it through `marks`.
    return replace(table, spelling=replace(draft.spelling, decimal=None))


def _fit_target(
    field: Field,
    stats: _Means | _Categories,
    kind: TargetKind,
    parsed: ParsedTable,
    chosen: np.ndarray | None,
) -> Target:
    if isinstance(stats, _Categories):
        classes = _classes(field, stats, parsed, chosen is not None)
        # A binary loss reads the target "as it looks", and has one score for two classes.
        return Target(field.name, classes, 1 if kind == "as it looks" else len(classes.labels))
    # These are no probabilities, and as they are they might not fit a float32.
    is_large = kind == "as it looks" and stats.is_float64 and abs(stats.result()[0]) > 1
    if kind == "quantity" or is_large:
        return Target(field.name, _quantity(field, stats, parsed, chosen), 1)
    return Target(field.name, None, 1)


def _fit_text(field: Field, counts: FeatureCounts) -> Field | str:
    if not (features := counts.result()):
        return "no word of it recurs in the training rows"
    units = field.units or _UNITS
    return replace(field, features=features, units=units, was_empty=counts.missing > 0)


def _fit_input(field: Field, stats: _Means | _Categories, parsed: ParsedTable) -> Field | str:
    """The fitted field, or why it is left out."""
    if not stats.present:
        return "it is empty in the training rows"
    if isinstance(stats, _Means):
        return replace(
            field,
            means=stats.result(),
            constant_parts=stats.constant_parts(),
            has_flag=stats.missing > 0,
            shown_orders=parsed.orders.get(field.name, {}),
        )
    categories = stats.result()
    if stats.too_many:
        if field.is_stated:
            advice = f"Group its values, or {rule_advice(field.name, 'ignore')}."
            raise _too_many(field, parsed, advice)
        return "it has too many different values"
    if not field.is_stated and stats.present >= FEWEST_UNIQUE:
        words = sum(category.count(" ") + 1 for category in categories)
        if 2 * len(categories) > stats.present and words > 3 * len(categories):
            return "it is free text"
        if len(categories) > 0.9 * stats.present:
            return "nearly every row has a value of its own"
    is_embedded = field.kind == "id" or len(categories) > _MOST_ONE_HOT
    units = field.units or (_UNITS if is_embedded else None)
    return replace(field, categories=categories, units=units)


def _too_many(field: Field, parsed: ParsedTable, advice: str) -> Exception:
    return parsed.files[0].error(
        f"the column {field.name!r} has over {_MOST_CATEGORIES:,} different values, or over "
        f"{_MOST_CATEGORY_BYTES >> 20} MiB of them. {advice}"
    )


def _classes(field: Field, stats: _Categories, parsed: ParsedTable, has_holdout: bool) -> Classes:
    labels = list(stats.result())
    if stats.too_many:
        raise _too_many(field, parsed, "Check that it is the target.")
    if len(labels) == 1:
        outside = " that data.holdout does not take" if has_holdout else ""
        raise parsed.files[0].error(
            f"every training row has the label {reprlib.repr(labels[0])} in the target "
            f"{field.name!r}, so there is nothing to learn. Check data.target, or add rows of "
            f"another class{outside}."
        )
    if all(re.fullmatch("-?[0-9]{1,20}", label) for label in labels):
        labels.sort(key=int)
    return Classes([parsed.spellings.get(field.name, {}).get(label) or label for label in labels])


def _quantity(
    field: Field, stats: _Means, parsed: ParsedTable, chosen: np.ndarray | None
) -> Quantity:
    (mean,), squares = stats.result(), Fraction()
    for rows in parsed.chunks(chosen):
        # A square may overflow a float32, so square the fractions and scale them exactly.
        fractions, exponents = np.frexp(
            stats.rounded(np.asarray(rows.columns[field.name])) - np.float64(mean)
        )
        for exponent in np.unique(exponents).tolist():
            own = fractions[exponents == exponent]
            squares += exact_sum((own * own).astype(np.float32)) * Fraction(4) ** exponent
    variance = squares / stats.present
    half = (variance.numerator.bit_length() - variance.denominator.bit_length()) // 2
    deviation = math.ldexp(math.sqrt(variance / Fraction(4) ** half), half)
    return Quantity(mean, stats.rounded(np.array(deviation)).item() or 1.0)
