"""What each column holds, from the job's rules and the table's first rows."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import Cells, Sheet, matches, texts, without_missing
from singa_py.data.formats.tables.dates import readings
from singa_py.data.formats.tables.dialect import Hints
from singa_py.data.formats.tables.encoding import TableEncoding
from singa_py.data.formats.tables.fields import (
    FEWEST_IN_CLASS,
    ColumnRule,
    Field,
    Spelling,
    Wanted,
    find_column,
)
from singa_py.data.formats.tables.formats import open_sheet
from singa_py.data.formats.tables.numbers import NUMBER_LIKE
from singa_py.data.formats.tables.parse import canonical, hints_for, positions, renamed

FEWEST_UNIQUE = 20  # in fewer rows, values may all differ by chance
_SAMPLE_ROWS, _SAMPLE_CELLS = 10_000, 1_000_000
_ID_NAME = re.compile(
    r"(?i:^(row)?id|[ _.-]id|^index|^unnamed.*|^__index_level_\d+__)$|[a-z]I[dD]$"
)
_WHOLE = "-?[0-9]{1,15}"
_UNIT = r"[\pL\p{Sc}°][\pL°/²³]{0,11}[23.]?"
_WITH_UNIT = f"(?:{NUMBER_LIKE})[ \xa0]?{_UNIT}|(?:[A-Z]{{3}} |\\p{{Sc}} ?)(?:{NUMBER_LIKE})"
_ORDINAL = "[0-9]+(?:st|nd|rd|th)"
_MOST_UNITS = 3  # with more, they are codes such as 12A


def infer_kinds(
    files: Sequence[DataFile],
    spelling: Spelling,
    target: str | int,
    rules: dict[str, ColumnRule],
    wanted: Wanted,
) -> TableEncoding:
    """The table with its columns' kinds, and nothing fitted."""
    file = files[0]
    hints = Hints(spelling, [target] if isinstance(target, str) else [], is_new=True)
    with open_sheet(file, spelling.code_page, hints) as sheet:
        names = sheet.names or [f"column_{at}" for at in range(sheet.width)]
        target = names[_target_position(sheet, names, target)]
    rules = {names[find_column(file, names, n, "the job names")]: r for n, r in rules.items()}
    table = TableEncoding(
        spelling=spelling,
        names=names,
        has_header=sheet.names is not None,
        inputs=[],
        target_field=Field(target, "number"),
        left_out={},
    )
    sample = _sample(files, table, hints, [n for n in names if n == target or n not in rules])
    for name in names:
        if name == target:
            continue
        if rule := rules.get(name):
            if rule.type == "ignore":
                table.left_out[name] = "as the job says"
            else:
                table.inputs.append(Field(name, rule.type, True, rule.order, units=rule.units))
        elif len(names) > 2 and _counts_rows(name, sample[name]):
            table.left_out[name] = "it only numbers the rows"
        else:
            table.inputs.append(_input(name, sample[name]))
    field = _target(file, target, sample[target], rules.get(target), wanted)
    return replace(table, target_field=field)


def _target_position(sheet: Sheet, names: list[str], target: str | int) -> int:
    if sheet.width < 2:
        raise sheet.file.error(
            "found one column, but a table needs inputs and a target. Separate the columns "
            "with commas, semicolons, tabs, pipes or spaces."
        )
    if isinstance(target, int):
        if not -sheet.width <= target < sheet.width:
            raise sheet.file.error(
                f"data.target is {target}, but the table has {sheet.width} columns. "
                f"Give a position from 0 to {sheet.width - 1}, or -1 for the last."
            )
        return target
    if sheet.names is None and target not in names:
        raise sheet.file.error(
            f"data.target names the column {target!r}, but no header was found. Give the "
            "column's position, or set data.header = true if the first row holds names."
        )
    return find_column(sheet.file, names, target, "data.target names")


def _sample(
    files: Sequence[DataFile], table: TableEncoding, hints: Hints, names: list[str]
) -> dict[str, pa.Array]:
    """The values in the first rows, however those are cut into files and chunks."""
    left, spelling = max(100, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(names))), table.spelling
    parts = {name: [texts([])] for name in names}
    for file in files:
        with open_sheet(file, spelling.code_page, hints) as sheet:
            found = positions(sheet, table, names, has_targets=True)
            while left > 0 and (chunk := next(sheet.chunks, None)):
                for name, at in zip(names, found, strict=True):
                    text = Cells(sheet, chunk, at, name).text[:left]
                    if name == table.target_field.name:
                        text = renamed(text, spelling.labels)
                    parts[name].append(without_missing(text, spelling.missing).drop_null())
                left -= len(chunk.places)
        if left <= 0:
            break
        hints = hints_for(table)
    return {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}


def _is_numeric(values: pa.Array) -> bool:
    """Mostly: the other cells are then errors."""
    is_number = matches(values, NUMBER_LIKE)
    if 2 * is_number.true_count >= len(values):
        return True
    others = values.filter(pc.invert(is_number))
    # However often a dash or a word stands for a gap, the rest are numbers.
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
    if len(values) < (2 if _ID_NAME.search(name) else FEWEST_UNIQUE):
        return False
    numbers = _whole_numbers(values) if values[1].as_py()[0] in "12" else None
    return numbers is not None and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _input(name: str, values: pa.Array) -> Field:
    if (
        _ID_NAME.search(name)
        and len(values)
        and not matches(canonical(values), r".*[.,].*").true_count
    ):
        return Field(name, "id")
    if _is_numeric(values):
        return Field(name, "number")
    dates = max(np.count_nonzero(~np.isnan(seconds)) for seconds in readings(values).values())
    return Field(name, "date" if 2 * dates > len(values) else "category")


def _target(
    file: DataFile, name: str, values: pa.Array, rule: ColumnRule | None, wanted: Wanted
) -> Field:
    if rule and rule.type not in (("category",) * (wanted != "quantity") + ("number",)):
        raise file.error(
            f'data.columns makes the target {name!r} "{rule.type}", which the loss cannot '
            "predict. Remove that entry, or change data.target or model.loss."
        )
    is_numeric = rule.type == "number" if rule else _is_numeric(values)
    if wanted == "as it looks" and _look_like_classes(values):
        wanted = "classes"
    if wanted == "quantity" or (is_numeric and wanted != "classes"):
        return Field(name, "number")
    # Codes such as 007 keep their spelling.
    are_codes = matches(values, "0[0-9]+").true_count and not matches(values, "[0-9]+").false_count
    return Field(name, "whole" if is_numeric and not are_codes else "category")


def _look_like_classes(values: pa.Array) -> bool:
    """Numbers look like classes if there are two, or a few, none rare, that count from 0 or 1."""
    if (numbers := _whole_numbers(values)) is None:
        return False
    seen, rows = np.unique(numbers, return_counts=True)
    counts = seen[0] in (0, 1) and seen[-1] - seen[0] < len(seen) <= 100
    return len(seen) <= 2 or bool(counts and rows.min() >= FEWEST_IN_CLASS)
