"""What `init` makes of columns that look like numbers, but hold other text too."""

import json
import re
import reprlib
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import Cells, groups, matches, without_missing
from singa_py.data.formats.tables.fields import Settings, folded
from singa_py.data.formats.tables.kinds import FEW_VALUES, infer_kinds
from singa_py.data.formats.tables.parse import positions, renamed
from singa_py.data.formats.tables.readers import Hints, open_sheet

_NUMBER = "[-+\u2212]?[.,]?[0-9](?:[0-9., '\xa0\u202f\u2019]*[0-9.,])?(?:[eE][-+]?[0-9]+)?"
_AFFIXED = re.compile(
    rf"(?P<bound>[<>]=?|[≤≥])?\s?-?(?P<before>[^\d\s.(-]{{0,3}})\s?(?P<number>{_NUMBER})\s?"
    r"(?P<after>(?:[^\d\s.)-]\S{0,11})?)"
)
_UNIT = re.compile(r"\D*|\D*(?:m|ft|in)[23]")  # not the end of 3/4 or 10:30
_MULTIPLE = re.compile("k|m|b|mn|bn|thousand|million|billion", re.IGNORECASE)
# A few cells have one of these when it is not the column's unit, as with 6 months among ages.
_FRACTION = re.compile("%|‰|(?:month|mo|week|wk|day|hour|hr|minute|min|sec)s?", re.IGNORECASE)
_NEGATIVE = re.compile(rf"\(\D?{_NUMBER}\)|{_NUMBER}-")
_MOST_KEPT = 10_000  # different texts that are counted in a column
_MOST_MARKERS, _MOST_UNITS = 50, 4
_CURRENCIES = ("USD", "EUR", "GBP", "JPY", "CNY", "INR", "CHF", "CAD", "AUD", "Rs", "kr")


def survey(files: Sequence[DataFile], settings: Settings) -> list[tuple[str, Any, str]]:
    table, stated = infer_kinds(files, settings), set(map(folded, settings.rules))
    targets, spelling = {field.name for field in table.target_fields}, table.spelling
    fields = [f for f in (*table.inputs, *table.target_fields) if f.kind in ("number", "whole")]
    names = [f.name for f in fields if folded(f.name) not in stated]
    texts, numbers = {n: Counter[str]() for n in names}, {n: set[str]() for n in names}
    rows = 0
    for file in files:
        with open_sheet(file, Hints(spelling, table.names, False)) as sheet:
            found = dict(zip(positions(sheet, table, names, True), names, strict=True))
            for chunk in sheet.chunks:
                count, opening = len(chunk.places), []
                for group in groups(chunk, found):
                    text = without_missing(Cells(sheet, chunk, group).text, spelling.missing)
                    is_text = ~np.asarray(matches(text, _NUMBER).fill_null(True))
                    for at, name in enumerate(group.values()):
                        own, mask = text.slice(at * count, count), is_text[at * count :][:count]
                        if name in targets:
                            own = without_missing(renamed(own, spelling.labels), ())
                            mask = ~np.asarray(matches(own, _NUMBER).fill_null(True))
                        if mask.any() and len(texts[name]) < _MOST_KEPT:
                            texts[name].update(own.filter(mask).to_pylist())
                        if len(numbers[name]) < _MOST_KEPT // len(names) + 100:
                            unique = pc.unique(own.filter(~mask)).drop_null()
                            numbers[name].update(unique[:1000].to_pylist())
                        opening.append(mask[0] and not mask[1:].any())
                if not rows and len(opening) > 1 and all(opening):
                    raise file.error(
                        f"{sheet.unit} {chunk.places[0]} has text above every column of numbers, "
                        "like a row of units. Remove it."
                    )
                rows += count
    rules = []
    for name in filter(texts.get, names):
        try:
            rule = _rule(texts[name], numbers[name], rows, name in targets)
        except _Ambiguous as doubt:
            raise files[0].error(f"the column {name!r} {doubt}") from None
        rules += [(name, *rule)] if rule else []
    return rules


class _Ambiguous(Exception):
    """Any rule might bias the results, so the user must choose."""


def _rule(
    texts: Counter[str], numbers: set[str], rows: int, is_target: bool
) -> tuple[Any, str] | None:
    """`numbers` has the column's different numbers, up to a bound."""
    with_digits = [text for text in texts if any(map(str.isdigit, text))]
    words = sorted(texts.keys() - with_digits)
    if with_digits and all(map(_NEGATIVE.fullmatch, with_digits)):
        raise _Ambiguous(
            f"has cells such as {reprlib.repr(with_digits[0])}, which may be an accountant's "
            "negative numbers. Write them with a minus sign in front, or make the column a "
            '"category" in data.columns.'
        )
    count, different = texts.total(), len(texts) + len(numbers)
    example = reprlib.repr(next(iter(with_digits or words)))
    seen = f"has {count:,} cell(s) that are not numbers, such as {example}"
    if different <= min(FEW_VALUES, rows / 2) and any(c.isalnum() for c in "".join(texts)):
        return "category", f"{seen}, and is read as a category"

    measures = [m for text in with_digits if (m := _AFFIXED.fullmatch(text)) and _is_measure(m)]
    others = sorted(texts.keys() - {m[0] for m in measures})
    bounds = sorted({m["bound"] for m in measures} - {None}, key=lambda x: (-len(x), x))
    units = sorted({m[side] for m in measures for side in ("before", "after")} - {""})
    strip, doubt = [*bounds, *units], ""
    has_few_others = len(others) <= 2 and (others == words or not is_target)
    if strip and has_few_others and len(units) <= _MOST_UNITS:
        rule: dict[str, Any] = {"type": "number", "strip": strip if strip[1:] else strip[0]}
        is_usual = 2 * sum(texts[m[0]] for m in measures) > rows
        if not (doubt := _doubt(measures, numbers, is_usual, is_target, rule["strip"])):
            how = f"{seen}, and is read as numbers without {' and '.join(map(repr, strip))}"
            how += ", so a bound counts as its number" if bounds else ""
            if others:
                return rule | {"missing": others}, f"{how}, with {others} as missing"
            return rule, how

    is_rare = 10 * count <= rows
    do_recur = 2 * different <= rows and len(texts) < _MOST_KEPT
    if is_target and with_digits and (doubt or is_rare or not do_recur):
        doubt = doubt or "If they are mistakes, list them in missing"
        raise _Ambiguous(
            f"is the target, and {seen}. Leaving their rows out might bias the results. Correct "
            f"them, or give the column a rule in data.columns. {doubt}."
        )
    doubt = doubt and f". {doubt}"
    if (len(words) <= 2 and not with_digits) or (len(texts) <= _MOST_MARKERS and is_rare):
        rule = {"type": "number", "missing": sorted(texts)}
        return rule, f"{seen}, which count as missing{doubt}"
    if do_recur:
        return "category", f"{seen}, and is read as a category{doubt}"
    if is_target:
        return None
    return "ignore", f"{seen}, and is left out{doubt or ', as its values seldom recur'}"


def _is_measure(cell: re.Match[str]) -> bool:
    """A number may follow a currency, such as US$ or EUR. After other text it is part of a code."""
    before = cell["before"]
    is_price = before in _CURRENCIES or "Sc" in map(unicodedata.category, before)
    return (is_price or not before) and bool(_UNIT.fullmatch(cell["after"]))


def _doubt(
    measures: list[re.Match[str]], numbers: set[str], is_usual: bool, is_target: bool, strip: object
) -> str:
    """Why removing the cells' text might misread them, and the cure. Otherwise ""."""
    rule = f'{{ type = "number", strip = {json.dumps(strip, ensure_ascii=False)} }}'
    if is_target and any(m["bound"] or m["after"] == "+" for m in measures):
        return f"They are only bounds; {rule} takes each bound for the value"
    with_unit = [m for m in measures if m["before"] or m["after"]]
    if not with_unit:
        return ""
    (before, after), *more = {(m["before"], m["after"]) for m in with_unit}
    if more:
        return "Their units differ, so convert them to one"
    # Zero is the same in any unit.
    if not (bare := _magnitudes(numbers)) or after == "+":
        return ""
    fewer, most = sorted([bare, _magnitudes(m["number"] for m in with_unit) or bare], key=len)
    is_alike = min(most) / 2 <= statistics.median(fewer) <= 2 * max(most)
    if not is_alike or _MULTIPLE.fullmatch(after) or (_FRACTION.fullmatch(after) and not is_usual):
        return f"The cells without {before + after!r} may be in another unit; if not, use {rule}"
    return ""


def _magnitudes(numbers: Iterable[str]) -> list[float]:
    """Without signs and zeros. They are rough, as the file's decimal mark is not known here."""
    plain = (re.sub("[eE].*|[^0-9.,]|[.,](?=.*[.,])|,(?=[0-9]{3}$)", "", x[:30]) for x in numbers)
    return [size for x in plain if (size := float(x.replace(",", ".")))]
