"""Guessing each column's kind, and the second pass: fitting means, categories and classes."""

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
from singa_py.data.encoding import Classes, Quantity
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import (
    Cells,
    Sheet,
    cleaned,
    groups,
    matches,
    strings,
    without_missing,
)
from singa_py.data.formats.tables.dialect import Hints
from singa_py.data.formats.tables.fields import (
    DATE_PARTS,
    FEWEST_IN_CLASS,
    ColumnRule,
    Field,
    Settings,
    Spelling,
    TableSchema,
    TargetKind,
    find_columns,
    rule_advice,
)
from singa_py.data.formats.tables.parse import ParsedTable, canonical, positions, renamed
from singa_py.data.formats.tables.readers import open_sheet
from singa_py.data.formats.tables.values import NUMBER_LIKE, date_readings, numeric_inputs
from singa_py.data.sample import LARGEST, Sample, sample_rows

FEW_VALUES = 12  # numbers mixed with text are categories if they have no more values
_FEWEST_UNIQUE = 20  # in fewer rows, values may all differ by chance
_SAMPLE_ROWS, _SAMPLE_CELLS = 10_000, 1_000_000
_ID_NAME = re.compile(
    r"(?i:^(row)?id|[ _.-]id|^index|^unnamed.*|^__index_level_\d+__)$|[a-z]I[dD]$"
)
_SECOND = re.compile("[12](?:[.,]00?)?")  # the number of the second row
_WHOLE = "-?[0-9]{1,18}"
_UNIT = r"[\pL\p{Sc}°][\pL°/²³]{0,11}[23.]?"
_WITH_UNIT = f"(?:{NUMBER_LIKE})[ \xa0]?{_UNIT}|(?:[A-Z]{{3}} |\\p{{Sc}} ?)(?:{NUMBER_LIKE})"
_ORDINAL = "[0-9]+(?:st|nd|rd|th)"
_MOST_UNITS = 3  # with more different suffixes, the values are codes such as 12A
_MOST_ONE_HOT = 64
_EXPONENT_BIAS = 1074  # makes the exponent of any float64 positive
_UNITS = 16  # the default size of an embedding
_MOST_CATEGORIES, _MOST_CATEGORY_BYTES = 1_000_000, 1 << 26


def infer_kinds(files: Sequence[DataFile], settings: Settings) -> TableSchema:
    """Decide each column's kind from the job's rules and the first rows. Nothing is fitted yet."""
    file, (table, rules) = files[0], _columns(files[0], settings)
    names, target = table.names, table.target_field.name
    sampled = [name for name in names if name == target or name not in rules]
    sample = _sample(files, table, settings, sampled, len(sampled))
    numbers = _columns_of_numbers(sample)
    for name in names:
        if name == target:
            continue
        if rule := rules.get(name):
            if rule.type == "ignore":
                table.left_out[name] = "data.columns ignores it"
            else:
                table.inputs.append(
                    _under(rule, Field(name, rule.type, True, rule.order, units=rule.units))
                )
        elif len(names) > 2 and _counts_rows(name, sample[name]):
            table.left_out[name] = "it only numbers the rows"
        else:
            table.inputs.append(_guess_input(name, sample[name], name in numbers, table.spelling))
    if rule := rules.get(target):
        sample[target] = without_missing(cleaned(sample[target], rule), ()).drop_null()
    field = _guess_target(file, target, sample[target], rule, settings.target_kind)
    return replace(table, target_field=_under(rule, field) if rule else field)


def has_classes(files: Sequence[DataFile], settings: Settings) -> bool | None:
    """Whether the target's first rows are classes or a quantity. None if they leave a doubt."""
    table, rules = _columns(files[0], settings)
    if (target := table.target_field.name) in rules:
        return None
    values = _sample(files, table, settings, [target], len(table.names) - len(rules))[target]
    if _guess_target(files[0], target, values, None, "as it looks").kind != "number":
        return True
    is_varied = len(pc.unique(values)) > FEW_VALUES
    are_plain = not matches(values, r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?").false_count
    are_not_class_numbers = matches(values, r"-?[1-9][0-9]{2,}(?:\.0*)?|[^eE]*\.0*[1-9][0-9]*")
    return False if is_varied and are_plain and are_not_class_numbers.true_count else None


def _columns(file: DataFile, settings: Settings) -> tuple[TableSchema, dict[str, ColumnRule]]:
    """A table with only its names and its target, and the rules by those names."""
    with open_sheet(file, _first_hints(settings)) as sheet:
        names = sheet.names or [f"column_{at}" for at in range(sheet.width)]
        target = names[_target_position(sheet, names, settings.target)]
    found = find_columns(file, names, list(settings.rules), "the job names")
    table = TableSchema(
        spelling=settings.spelling,
        names=names,
        has_header=sheet.names is not None,
        inputs=[],
        target_field=Field(target, "number"),
        left_out={},
    )
    return table, {names[at]: rule for at, rule in zip(found, settings.rules.values(), strict=True)}


def _first_hints(settings: Settings) -> Hints:
    return Hints(settings.spelling, [str(settings.target)], is_new=True)


def _under(rule: ColumnRule, field: Field) -> Field:
    return replace(field, missing=rule.missing, strip=rule.strip)


def _columns_of_numbers(sample: dict[str, pa.Array]) -> set[str]:
    """The columns that hold only numbers. One call to Arrow serves a table of any width."""
    (joined,) = pa.table([pa.chunked_array(sample.values())], [""]).combine_chunks().columns
    is_other = ~np.asarray(matches(joined, NUMBER_LIKE))
    owners = np.repeat(np.arange(len(sample)), list(map(len, sample.values())))
    others = np.bincount(owners[is_other], minlength=len(sample))
    return set(itertools.compress(sample, others == 0))


def _target_position(sheet: Sheet, names: list[str], target: str | int) -> int:
    if sheet.width < 2:
        raise sheet.file.error(
            "found one column, but a table needs inputs and a target. Separate the columns "
            "with commas, semicolons, tabs, pipes or spaces."
        )
    is_position = isinstance(target, int) and -sheet.width <= target < sheet.width
    if not is_position and str(target) in names:
        return names.index(str(target))
    if isinstance(target, str) and re.fullmatch("-?[0-9]{1,9}", target):
        target = int(target)
    if isinstance(target, int):
        if not -sheet.width <= target < sheet.width:
            raise sheet.file.error(
                f"data.target is {target}, but the table has {sheet.width} columns. "
                f"Give a position from 0 to {sheet.width - 1}, or -1 for the last. "
                "If it is a name on the first line, set data.header = true."
            )
        return target
    if sheet.names is None and target not in names:
        raise sheet.file.error(
            f"data.target names the column {target!r}, but no header was found. Give the "
            "column's position, or set data.header = true if the first row holds names."
        )
    return find_columns(sheet.file, names, [target], "data.target names")[0]


def _sample(
    files: Sequence[DataFile], table: TableSchema, settings: Settings, names: list[str], width: int
) -> dict[str, pa.Array]:
    """The non-missing values of the first rows, independent of file and chunk boundaries.

    The larger `width` is, the fewer rows are taken.
    """
    left, spelling = max(100, min(_SAMPLE_ROWS, _SAMPLE_CELLS // width)), table.spelling
    empty, hints = strings([]), _first_hints(settings)
    parts = {name: [empty] for name in names}
    for file in files:
        with open_sheet(file, hints) as sheet:
            found = positions(sheet, table, names, has_targets=True)
            while left > 0 and (chunk := next(sheet.chunks, None)):
                count, target = len(chunk.places), table.target_field.name
                inputs = {at: n for at, n in zip(found, names, strict=True) if n != target}
                for group in [*groups(chunk, inputs), {found[names.index(target)]: target}]:
                    text = (cells := Cells(sheet, chunk, group)).text
                    if cells.name == target:
                        text = renamed(text, spelling.labels)
                    text = without_missing(text, spelling.missing)
                    for at, name in enumerate(group.values()):
                        own = text.slice(at * count, min(count, left))
                        parts[name].append(own.drop_null() if own.null_count else own)
                left -= len(chunk.places)
        if left <= 0:
            break
        hints = Hints(spelling, table.names, is_new=False)
    return {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}


def _is_numeric(values: pa.Array) -> bool:
    """Whether most values are numbers, perhaps with units. Parsing then refuses the others."""
    is_number = matches(values, NUMBER_LIKE)
    if 2 * is_number.true_count >= len(values):
        return True
    others = values.filter(pc.invert(is_number))
    # One or two other texts among varied numbers are markers of missing values, however frequent.
    if len(pc.unique(others)) <= 2 and len(pc.unique(values.filter(is_number))) >= 5:
        return True
    others = others.filter(pc.invert(matches(others, r"[\p{Pd}._*]+")))
    measures = others.filter(pc.and_not(matches(others, _WITH_UNIT), matches(others, _ORDINAL)))
    units = pc.unique(pc.replace_substring_regex(measures, r"[^\pL]", ""))
    count = is_number.true_count + len(measures) * (len(units) <= _MOST_UNITS)
    return bool(count and 2 * count >= is_number.true_count + len(others))


def _whole_numbers(values: pa.Array) -> np.ndarray | None:
    if not len(values) or matches(values := canonical(values), _WHOLE).false_count:
        return None
    return np.asarray(values.cast(pa.int64()))


def _counts_rows(name: str, values: pa.Array) -> bool:
    if len(values) < (2 if _ID_NAME.search(name) else _FEWEST_UNIQUE):
        return False
    numbers = _whole_numbers(values) if _SECOND.fullmatch(values[1].as_py()) else None
    return numbers is not None and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _guess_input(name: str, values: pa.Array, is_all_numbers: bool, spelling: Spelling) -> Field:
    is_named_id = _ID_NAME.search(name) and len(values) > 0
    if is_named_id and not matches(canonical(values), r".*[.,].*").true_count:
        return Field(name, "id")
    if is_all_numbers or _is_numeric(values):
        return Field(name, "number")
    readings = date_readings(values, is_loose="loose_dates" in spelling.legacy)
    dates = max(np.count_nonzero(~np.isnan(seconds)) for seconds in readings.values())
    return Field(name, "date" if 2 * dates > len(values) else "category")


def _guess_target(
    file: DataFile, name: str, values: pa.Array, rule: ColumnRule | None, kind: TargetKind
) -> Field:
    allowed = ("number",) if kind == "quantity" else ("number", "category")
    if rule and rule.type not in allowed:
        raise file.error(
            f'data.columns makes the target {name!r} "{rule.type}", which the loss cannot '
            "predict. Remove that entry, or change data.target or model.loss."
        )
    is_numeric = rule.type == "number" if rule else _is_numeric(values)
    if kind == "as it looks" and _look_like_classes(values):
        kind = "classes"
    if kind == "quantity" or (is_numeric and kind != "classes"):
        return Field(name, "number")
    # Codes such as 007 keep their spelling.
    are_codes = matches(values, "0[0-9]+").true_count and not matches(values, "[0-9]+").false_count
    # So do numbers that a float64 might round.
    are_long = matches(values, "-?[0-9]{16,}").true_count
    are_codes = are_codes or (are_long and not matches(values, "-?[0-9]+").false_count)
    return Field(name, "whole" if is_numeric and not are_codes else "category")


def _look_like_classes(values: pa.Array) -> bool:
    """Whether there are two whole numbers, or a few that count from 0 or 1 and are not rare."""
    if (numbers := _whole_numbers(values)) is None:
        return False
    seen, rows = np.unique(numbers, return_counts=True)
    counts = seen[0] in (0, 1) and seen[-1] - seen[0] < len(seen) <= 100
    return len(seen) <= 2 or bool(counts and rows.min() >= FEWEST_IN_CLASS)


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
    if draft.target_field.kind == "number":
        keys[draft.target_field.name] = TARGET
    if not keys:
        return ()
    is_sampled = np.zeros(parsed.count, np.bool_)
    is_sampled[sample_rows(parsed.count, len(keys))] = True
    parts = [[np.asarray(x.columns[name]) for name in keys] for x in parsed.chunks(is_sampled)]
    needs = Sample(np.hstack(parts).T).needs_float64()
    return tuple(sorted(set(itertools.compress(keys.values(), needs))))


def fit(
    draft: TableSchema, parsed: ParsedTable, chosen: np.ndarray | None, kind: TargetKind
) -> TableSchema:
    """Fit on the `chosen` rows. A target of numbers stays as it is, unless it is a quantity."""
    fields = [*draft.inputs, draft.target_field]
    by_column: dict[str, _Means | _Categories] = {}
    for field in fields:
        is_float64 = (TARGET if field is draft.target_field else INPUT) in draft.float64
        by_column[field.name] = _Means(field, is_float64) if field.is_numeric else _Categories()
    for rows in parsed.chunks(chosen):
        for name, column in rows.columns.items():
            by_column[name].add(column)

    inputs, left_out = [], dict(draft.left_out)
    for field in draft.inputs:
        if isinstance(fitted := _fit_input(field, by_column[field.name], parsed), str):
            left_out[field.name] = fitted
        else:
            inputs.append(fitted)
    if not inputs:
        reasons = "; ".join(f"{name}: {why}" for name, why in left_out.items())
        raise parsed.files[0].error(
            f"no column is left to learn from ({reasons}). Check the separator and data.target, "
            "or give a column's kind in [data.columns]."
        )
    stats = by_column[draft.target_field.name]
    target: Classes | Quantity | None = None
    if isinstance(stats, _Categories):
        target = _classes(draft.target_field, stats, parsed, chosen is not None)
    elif kind == "quantity" or (
        # These are no probabilities, and as they are they might not fit a float32.
        kind == "as it looks" and stats.is_float64 and abs(stats.result()[0]) > 1
    ):
        target = _quantity(draft.target_field, stats, parsed, chosen)
    table = replace(draft, inputs=inputs, left_out=left_out, target=target, marks=parsed.marks)
    # data.decimal describes only the training files. Other files learn of it through `marks`.
    return replace(table, spelling=replace(draft.spelling, decimal=None))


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
    if not field.is_stated and stats.present >= _FEWEST_UNIQUE:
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
    return Classes([parsed.spellings.get(label) or label for label in labels])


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
