"""Finding the columns that a job names, and guessing the kinds of all from the first rows."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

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
from singa_py.data.formats.tables.fields import (
    FEWEST_IN_CLASS,
    ColumnRule,
    Field,
    Settings,
    Spelling,
    TableSchema,
    TargetKind,
    find_columns,
)
from singa_py.data.formats.tables.parse import canonical, positions, renamed
from singa_py.data.formats.tables.readers import Hints, open_sheet
from singa_py.data.formats.tables.values import NUMBER_LIKE, date_readings

FEW_VALUES = 12  # numbers mixed with text are categories if they have no more values
FEWEST_UNIQUE = 20  # in fewer rows, values may all differ by chance
_SAMPLE_ROWS, _SAMPLE_CELLS = 10_000, 1_000_000
_ID_NAME = re.compile(
    r"(?i:^(row)?id|[ _.-]id|^index|^unnamed.*|^__index_level_\d+__)$|[a-z]I[dD]$"
)
_SECOND = re.compile("[12](?:[.,]00?)?")  # the number of the second row
_WHOLE = "-?[0-9]{1,18}"
_UNIT = r"[\pL\p{Sc}°][\pL°/²³]{0,11}[23.]?"
_WITH_UNIT = f"(?:{NUMBER_LIKE})[ \xa0]?{_UNIT}|(?:[A-Z]{{3}} |\\p{{Sc}} ?)(?:{NUMBER_LIKE})"
_ORDINAL = "[0-9]+(?:st|nd|rd|th)"
# In a script that sets no spaces, about two characters make a word.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,2}|\S*\pL\S*"
_MOST_WORDS_IN_NAME = 3
_MOST_UNITS = 3  # with more different suffixes, the values are codes such as 12A


def infer_kinds(files: Sequence[DataFile], settings: Settings) -> TableSchema:
    """Decide each column's kind from the job's rules and the first rows. Nothing is fitted yet."""
    file, (table, rules) = files[0], _columns(files[0], settings)
    names, targets = table.names, [field.name for field in table.target_fields]
    apart = {*table.texts, *(field.name for role, field in table.roles.items() if role != "time")}
    needed = {*targets, *(field.name for role, field in table.roles.items() if role == "time")}
    inputs = [name for name in names if name not in targets and name not in apart]
    if table.texts:
        table.left_out.update(dict.fromkeys(inputs, f"the model reads {table.texts[0]} instead"))
        inputs = []
    needed.update(name for name in inputs if name not in rules)
    sampled = [name for name in names if name in needed]
    sample = _sample(files, table, settings, sampled, len(sampled))
    numbers = _columns_of_numbers(sample)
    for name in inputs:
        if rule := rules.get(name):
            if rule.type == "ignore":
                table.left_out[name] = "data.columns ignores it"
            else:
                table.inputs.append(
                    _under(rule, Field(name, rule.type, True, rule.order, units=rule.units))
                )
        elif len(inputs) > 1 and _counts_rows(name, sample[name]):
            table.left_out[name] = "it only numbers the rows"
        else:
            table.inputs.append(_guess_input(name, sample[name], name in numbers, table.spelling))
    for role, field in table.roles.items():
        rule = rules.get(field.name)
        if role == "time" and rule and rule.type in ("number", "date"):
            field = Field(field.name, rule.type, True, rule.order)
        elif role == "time":
            field = _guess_values(field.name, sample[field.name], table.spelling)
        table.roles[role] = _under(rule, field) if rule else field
    fields = []
    for target, kind in zip(targets, settings.target_kinds, strict=True):
        if rule := rules.get(target):
            sample[target] = without_missing(cleaned(sample[target], rule), ()).drop_null()
        field = _guess_target(file, target, sample[target], rule, kind)
        fields.append(_under(rule, field) if rule else field)
    return replace(table, target_field=fields[0], other_targets=fields[1:])


def has_classes(files: Sequence[DataFile], settings: Settings) -> bool | None:
    """Whether the target's first rows are classes or a quantity. None if they leave a doubt."""
    table, rules = _columns(files[0], settings)
    if (target := table.target_field.name) in rules or table.other_targets:
        return None
    values = _sample(files, table, settings, [target], len(table.names) - len(rules))[target]
    if _guess_target(files[0], target, values, None, "as it looks").kind != "number":
        return True
    is_varied = len(pc.unique(values)) > FEW_VALUES
    are_plain = not matches(values, r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?").false_count
    are_not_class_numbers = matches(values, r"-?[1-9][0-9]{2,}(?:\.0*)?|[^eE]*\.0*[1-9][0-9]*")
    return False if is_varied and are_plain and are_not_class_numbers.true_count else None


def rows_and_texts(files: Sequence[DataFile], settings: Settings) -> tuple[int, list[str]]:
    """The number of first rows that have a target, and the inputs without a rule that are prose."""
    table, rules = _columns(files[0], settings)
    taken = {*rules, *(field.name for field in (*table.target_fields, *table.roles.values()))}
    names, target = [name for name in table.names if name not in taken], table.target_field.name
    sample = _sample(files, table, settings, [*names, target], len(names) + 1)
    numbers = _columns_of_numbers(sample)
    return len(sample[target]), [
        name
        for name in names
        if name not in numbers
        and _is_prose(sample[name], is_all_there_is=len(table.names) == 2)
        and _guess_input(name, sample[name], False, table.spelling).kind == "category"
    ]


def _is_prose(values: pa.Array, is_all_there_is: bool) -> bool:
    """Beside other columns, names and codes are not worth reading as text."""
    different = pc.unique(values)
    if len(values) < FEWEST_UNIQUE or 2 * len(different) <= len(values):
        return False
    words = pc.sum(pc.count_substring_regex(different, _WORD)).as_py()
    return bool(words > (0 if is_all_there_is else _MOST_WORDS_IN_NAME) * len(different))


def _columns(file: DataFile, settings: Settings) -> tuple[TableSchema, dict[str, ColumnRule]]:
    """A table with only its names, targets and roles, and the rules by those names."""
    with open_sheet(file, _first_hints(settings)) as sheet:
        names = sheet.names or [f"column_{at}" for at in range(sheet.width)]
        named = [*(("target", target) for target in settings.targets), *settings.roles.items()]
        keys: dict[str, str] = {}  # by the column that each names
        for key, stated in named:
            if (name := names[_position(sheet, names, stated, f"data.{key}")]) in keys:
                raise file.error(
                    f"data.{keys[name]} and data.{key} both name the column {name!r}. Give each "
                    "column one use."
                )
            keys[name] = key
    first, *others = (Field(name, "number") for name, key in keys.items() if key == "target")
    texts = tuple(names[at] for at in find_columns(file, names, [*settings.texts], "the job names"))
    if taken := [name for name in texts if keys.get(name) in ("target", "weight")]:
        raise file.error(f"the column {taken[0]!r} is both an input and data.{keys[taken[0]]}.")
    columns = {key: name for name, key in keys.items()}
    found = find_columns(file, names, list(settings.rules), "the job names")
    table = TableSchema(
        spelling=settings.spelling,
        names=names,
        has_header=sheet.names is not None,
        inputs=[],
        target_field=first,
        other_targets=others,
        left_out={},
        roles={
            r: Field(columns[r], "category" if r == "group" else "number") for r in settings.roles
        },
        texts=texts,
    )
    return table, {names[at]: rule for at, rule in zip(found, settings.rules.values(), strict=True)}


def _first_hints(settings: Settings) -> Hints:
    names = [*map(str, settings.targets), *settings.roles.values(), *settings.texts]
    return Hints(settings.spelling, names, is_new=True)


def _under(rule: ColumnRule, field: Field) -> Field:
    return replace(field, missing=rule.missing, strip=rule.strip)


def _columns_of_numbers(sample: dict[str, pa.Array]) -> set[str]:
    """The columns that hold only numbers. One call to Arrow serves a table of any width."""
    (joined,) = pa.table([pa.chunked_array(sample.values())], [""]).combine_chunks().columns
    is_other = ~np.asarray(matches(joined, NUMBER_LIKE))
    owners = np.repeat(np.arange(len(sample)), list(map(len, sample.values())))
    others = np.bincount(owners[is_other], minlength=len(sample))
    return set(itertools.compress(sample, others == 0))


def _position(sheet: Sheet, names: list[str], target: str | int, key: str) -> int:
    """Of the column that `key` gives by its name or its position."""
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
                f"{key} is {target}, but the table has {sheet.width} columns. "
                f"Give a position from 0 to {sheet.width - 1}, or -1 for the last. "
                "If it is a name on the first line, set data.header = true."
            )
        return target
    if sheet.names is None and target not in names:
        raise sheet.file.error(
            f"{key} names the column {target!r}, but no header was found. Give the "
            "column's position, or set data.header = true if the first row holds names."
        )
    return find_columns(sheet.file, names, [target], f"{key} names")[0]


def _sample(
    files: Sequence[DataFile], table: TableSchema, settings: Settings, names: list[str], width: int
) -> dict[str, pa.Array]:
    """The non-missing values of the first rows, independent of file and chunk boundaries.

    The larger `width` is, the fewer rows are taken.
    """
    left, spelling = max(100, min(_SAMPLE_ROWS, _SAMPLE_CELLS // width)), table.spelling
    empty, hints = strings([]), _first_hints(settings)
    parts = {name: [empty] for name in names}
    target_names = {field.name for field in table.target_fields}
    for file in files:
        with open_sheet(file, hints) as sheet:
            found = dict(zip(positions(sheet, table, names, has_targets=True), names, strict=True))
            targets = {at: name for at, name in found.items() if name in target_names}
            inputs = {at: name for at, name in found.items() if at not in targets}
            while left > 0 and (chunk := next(sheet.chunks, None)):
                count = len(chunk.places)
                for group in [*groups(chunk, inputs), *({at: n} for at, n in targets.items())]:
                    text = Cells(sheet, chunk, group).text
                    if group.keys() <= targets.keys():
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
    if len(values) < (2 if _ID_NAME.search(name) else FEWEST_UNIQUE):
        return False
    numbers = _whole_numbers(values) if _SECOND.fullmatch(values[1].as_py()) else None
    return numbers is not None and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _guess_input(name: str, values: pa.Array, is_all_numbers: bool, spelling: Spelling) -> Field:
    is_named_id = _ID_NAME.search(name) and len(values) > 0
    if is_named_id and not matches(canonical(values), r".*[.,].*").true_count:
        return Field(name, "id")
    return Field(name, "number") if is_all_numbers else _guess_values(name, values, spelling)


def _guess_values(name: str, values: pa.Array, spelling: Spelling) -> Field:
    if _is_numeric(values):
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
