"""What `init` makes of columns that look like numbers, but hold other text too."""

import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import Cells, groups, matches, without_missing
from singa_py.data.formats.tables.dialect import Hints
from singa_py.data.formats.tables.fields import Settings, folded
from singa_py.data.formats.tables.fit import infer_kinds
from singa_py.data.formats.tables.parse import positions, renamed
from singa_py.data.formats.tables.readers import open_sheet

_NUMBER = "[-+\u2212]?[.,]?[0-9](?:[0-9., '\xa0\u202f\u2019]*[0-9.,])?(?:[eE][-+]?[0-9]+)?"
_AFFIXED = re.compile(rf"-?([^\d\s.(-]{{0,3}})\s?{_NUMBER}\s?([^\d\s.)-]\S{{0,11}})?")
_NEGATIVE = re.compile(rf"\(\D?{_NUMBER}\)|{_NUMBER}-")
_MOST_KEPT = 10_000  # different texts that are counted in a column
_FEW_VALUES, _MOST_MARKERS = 12, 50


def survey(files: Sequence[DataFile], settings: Settings) -> list[tuple[str, Any, str]]:
    table, stated = infer_kinds(files, settings), set(map(folded, settings.rules))
    target, spelling = table.target_field.name, table.spelling
    fields = [f for f in (*table.inputs, table.target_field) if f.kind in ("number", "whole")]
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
                        if name == target:
                            own = without_missing(renamed(own, spelling.labels), ())
                            mask = ~np.asarray(matches(own, _NUMBER).fill_null(True))
                        if mask.any() and len(texts[name]) < _MOST_KEPT:
                            texts[name].update(own.filter(mask).to_pylist())
                        if len(numbers[name]) < _MOST_KEPT // len(names) + 100:
                            numbers[name].update(pc.unique(own.filter(~mask)).to_pylist()[:1000])
                        opening.append(mask[0] and not mask[1:].any())
                if not rows and len(opening) > 1 and all(opening):
                    raise file.error(
                        f"{sheet.unit} {chunk.places[0]} has text above every column of numbers, "
                        "like a row of units. Remove it."
                    )
                rows += count
    return [
        (name, *suggestion)
        for name in names
        if texts[name]
        and (suggestion := _rule(texts[name], len(numbers[name]), rows, name == target))
    ]


def _rule(texts: Counter[str], numbers: int, rows: int, is_target: bool) -> tuple[Any, str] | None:
    """`numbers` counts the column's different numbers, up to a bound."""
    if all(map(_NEGATIVE.fullmatch, texts)):
        return None  # as gaps, an accountant's negative numbers would bias the column
    count, different = texts.total(), len(texts) + numbers
    seen = f"has {count:,} cell(s) that are not numbers, such as {reprlib.repr(next(iter(texts)))}"
    if different <= min(_FEW_VALUES, rows / 2) and any(c.isalnum() for c in "".join(texts)):
        return "category", f"{seen}, and is read as a category"
    affixes = {t: m[1] + (m[2] or "") for t in texts if (m := _AFFIXED.fullmatch(t))}
    others = sorted(texts.keys() - affixes.keys())
    (affix, *more) = set(affixes.values()) or {""}
    is_unit = not more and all(affix in text for text in affixes) and len(others) <= 2
    if affix and is_unit and len(affixes) > numbers:
        rule = {"type": "number", "strip": affix} | ({"missing": others} if others else {})
        gaps = f", with {others} as missing" if others else ""
        return rule, f"{seen}, and is read as numbers without {affix!r}{gaps}"
    are_words = len(texts) <= 2 and not any(c.isdigit() for c in "".join(texts))
    if are_words or (len(texts) <= _MOST_MARKERS and 10 * count <= rows):
        return {"type": "number", "missing": sorted(texts)}, f"{seen}, which count as missing"
    if 2 * different <= rows and len(texts) < _MOST_KEPT:
        return "category", f"{seen}, and is read as a category"
    return None if is_target else ("ignore", f"{seen}, and is left out, as its values seldom recur")
