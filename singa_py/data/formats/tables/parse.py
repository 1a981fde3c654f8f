"""The first pass: convert table files of any format to one temporary file of typed columns."""

import contextlib
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.examples import Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.cells import (
    LAST_EXACT_DOUBLE,
    Cells,
    Chunk,
    Sheet,
    cleaned,
    groups,
    is_missing,
    matches,
    strings,
    without_missing,
)
from singa_py.data.formats.tables.fields import (
    DateOrder,
    Field,
    Role,
    TableSchema,
    find_columns,
    folded,
    rule_advice,
)
from singa_py.data.formats.tables.readers import Hints, open_sheet
from singa_py.data.formats.tables.roles import check_role, periods, role_key
from singa_py.data.formats.tables.values import Dates, Numbers
from singa_py.errors import JobError

_Value = TypeVar("_Value")


class ParsedChunk(NamedTuple):
    file: int
    places: np.ndarray
    columns: dict[str, pa.Array]
    """Float64 numbers or seconds, NaN if missing; or categories, "" if missing."""


@dataclass
class ParsedTable:
    path: Path
    files: Sequence[DataFile]
    has_targets: bool
    is_training: bool
    count: int = 0
    units: list[Unit] = field(default_factory=list)
    file_of_chunk: list[int] = field(default_factory=list)
    # What the files showed. None marks a key for which they disagree.
    orders: dict[str, dict[str, DateOrder | None]] = field(default_factory=dict)  # by column, shape
    marks: dict[str, str | None] = field(default_factory=dict)  # decimal marks, by separator
    spellings: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """By target and label: how the label is written, such as "+1" for "1"."""
    notes: list[str] = field(default_factory=list)

    def chunks(self, chosen: np.ndarray | None, most_rows: int = 2**62) -> Iterator[ParsedChunk]:
        """Read the chunks back, with only the rows for which `chosen` is true."""
        start = 0
        with pa.OSFile(str(self.path)) as source:
            for file, batch in zip(self.file_of_chunk, pa.ipc.open_stream(source), strict=True):
                start += (count := len(batch))
                if chosen is not None:
                    batch = batch.filter(pa.array(chosen[start - count : start]))
                for at in range(0, len(batch), most_rows):
                    places, *columns = batch.slice(at, most_rows).columns
                    named = dict(zip(batch.schema.names[1:], columns, strict=True))
                    yield ParsedChunk(file, places.to_numpy(), named)


def _is_by_name(sheet: Sheet, table: TableSchema) -> bool:
    known = set(map(folded, table.names))
    return bool(sheet.names and (table.has_header or known.intersection(map(folded, sheet.names))))


def positions(sheet: Sheet, table: TableSchema, names: list[str], has_targets: bool) -> list[int]:
    """Find the columns in a file: by name if its header has the table's names, else by position."""
    if sheet.names and _is_by_name(sheet, table):
        found = find_columns(sheet.file, sheet.names, names, "data.train has")
        if len(set(found)) == len(found):
            return found
    elif sheet.width == len(table.names):
        may_be_one = sheet.width == 2 and sheet.separator in (",", " ") and not has_targets
        if may_be_one and table.has_header:
            raise sheet.file.error(
                f"has no header, so {sheet.separator!r} may stand between two columns or within "
                "the cells of one. Put the names of its columns on the first line."
            )
        return find_columns(sheet.file, table.names, names, "data.train has")
    elif not has_targets:
        for others in table.layouts:
            if sheet.width == len(others):
                return find_columns(sheet.file, others, names, "data.train has")
    raise sheet.file.error(
        f"has {sheet.width} columns that do not match the {len(table.names)} of data.train. "
        "Give both tables the same columns."
    )


def parse(
    table: TableSchema,
    files: Sequence[DataFile],
    path: Path,
    has_targets: bool,
    is_training: bool = False,
) -> ParsedTable:
    """Check every cell of the files, and write the typed columns to `path`.

    Weights are read with the targets, and groups and times only from the training files.
    """
    targets = table.target_fields if has_targets else []
    fields = [*table.inputs, *targets]
    roles = {r: f for r, f in table.roles.items() if is_training or (has_targets and r == "weight")}
    types = {"number": pa.float64(), "date": pa.float64()}
    columns = [(f.name, types.get(f.kind, pa.string())) for f in fields]
    columns += [(role_key(r), pa.string() if r == "group" else pa.float64()) for r in roles]
    schema = pa.schema([("", pa.int64()), *columns])
    dated = [f for f in (*roles.values(), *fields) if f.kind == "date"]
    orders = {f.name: dict(f.shown_orders) for f in dated}
    parsed = ParsedTable(
        path, files, has_targets, is_training, orders=orders, marks=dict(table.marks)
    )
    optional = [f.name for f in table.inputs if f.had_gaps and table.has_header]
    notes: Counter[str] = Counter()
    left_out, where = 0, ""
    with pa.ipc.new_stream(str(path), schema) as writer:
        for number, file in enumerate(files):
            with open_sheet(file, Hints(table.spelling, table.names, False, optional)) as sheet:
                parser = _ChunkParser(sheet, table, fields, roles, parsed)
                for chunk in sheet.chunks:
                    batch = pa.record_batch([chunk.places, *parser.read(chunk)], schema)
                    if (lacks := _lacking(batch, targets)).any():
                        first = f"{sheet.unit} {chunk.places[lacks][0]}"
                        where = where or (f"{first} of {file.path}" if files[1:] else first)
                        left_out += int(lacks.sum())
                        batch = batch.filter(pa.array(~lacks))
                    for role, own in roles.items():
                        check_role(sheet, role, own.name, batch[role_key(role)], batch[0])
                    writer.write(batch)
                    parsed.file_of_chunk.append(number)
                    parsed.count += len(batch)
            parsed.units.append(sheet.unit)
            notes.update(sheet.notes)
            if not table.is_fitted:
                parser.record_conventions()
    target = " or ".join(repr(own.name) for own in targets)
    if left_out and not parsed.count:
        raise files[0].error(f"the target {target} is missing in every row. Fill it in.")
    if not parsed.count:
        raise files[0].error("has a header but no examples. Export the table again.")
    parsed.notes = [f"in {n} file(s), {note}" if files[1:] else note for note, n in notes.items()]
    if left_out:
        note = f"{left_out:,} row(s) with no {target} are left out, the first on {where}."
        if any(own.kind == "category" for own in targets):
            note += ' If a word such as "NA" is a class, rename it in data.labels.'
        parsed.notes.append(note)
    return parsed


def _lacking(batch: pa.RecordBatch, targets: list[Field]) -> np.ndarray:
    """Whether each row lacks one of its targets."""
    return np.asarray(np.any([is_missing(batch[own.name]) for own in targets], axis=0))


def canonical(text: pa.Array) -> pa.Array:
    """Give each category one spelling: 3.0 and +3 become 3, and accents are composed."""
    if pc.string_is_ascii(text).false_count:
        # Arrow's own normalisation does not compose.
        composed = strings(c and unicodedata.normalize("NFC", c) for c in text.to_pylist())
        text = pc.replace_substring(composed, "\xa0", " ")
    return pc.replace_substring_regex(text, r"^\+?(-?[0-9]+)(?:[.,]00?)?$", r"\1")


def renamed(text: pa.Array, labels: dict[str, str]) -> pa.Array:
    if not labels:
        return text
    found = pc.index_in(canonical(text), canonical(strings(map(str.strip, labels))))
    return pc.coalesce(strings(labels.values()).take(found), text)


def _record(seen: dict[str, _Value | None], key: str, value: _Value) -> None:
    if seen.setdefault(key, value) != value:
        seen[key] = None


class _ChunkParser:
    """Converts the chunks of one file to typed columns."""

    def __init__(
        self,
        sheet: Sheet,
        table: TableSchema,
        fields: list[Field],
        roles: dict[Role, Field],
        parsed: ParsedTable,
    ) -> None:
        self._sheet, self._parsed = sheet, parsed
        self._spelling, self._target_names = table.spelling, {f.name for f in table.target_fields}
        found = positions(sheet, table, [f.name for f in fields], parsed.has_targets)
        self._fields = list(zip(fields, found, strict=True))
        self._roles = {role: (f, self._place(table, f)) for role, f in roles.items()}
        self._plain = {
            at: f.name
            for f, at in self._fields
            if f.kind == "number" and not (f.missing or f.strip or f.name in self._target_names)
        }
        self._numbers = Numbers(sheet, table.spelling, parsed.marks)
        self._dates = {
            f.name: Dates(f.order, parsed.orders[f.name], table.spelling)
            for f in (*roles.values(), *fields)
            if f.kind == "date"
        }

    def _place(self, table: TableSchema, field: Field) -> int | None:
        """Of a role's column. None for weights that a file other than training's lacks."""
        sheet = self._sheet
        is_absent = _is_by_name(sheet, table) and folded(field.name) not in map(
            folded, sheet.names or ()
        )
        if is_absent and not self._parsed.is_training:
            sheet.notes.append(f"there is no column {field.name!r}, so all rows weigh the same.")
            return None
        return positions(sheet, table, [field.name], has_targets=True)[0]

    def record_conventions(self) -> None:
        """Keep this file's decimal mark and date orders, to resolve ambiguity in later files."""
        if self._numbers.separator and self._numbers.mark:
            _record(self._parsed.marks, self._numbers.separator, self._numbers.mark)
        for name, dates in self._dates.items():
            if dates.shape and len(dates.orders) == 1:
                _record(self._parsed.orders[name], dates.shape, dates.orders[0])

    def read(self, chunk: Chunk) -> list[pa.Array | np.ndarray]:
        grouped = [(g, Cells(self._sheet, chunk, g)) for g in groups(chunk, self._plain)]
        single = {at: self._cells(chunk, f, at) for f, at in self._fields if at not in self._plain}
        numeric = [at for f, at in self._fields if f.kind in ("number", "whole") and at in single]
        roles = {
            r: self._cells(chunk, f, at) for r, (f, at) in self._roles.items() if at is not None
        }
        self._numbers.settle(
            [cells for _, cells in grouped]
            + [single[at] for at in numeric]
            + [cells for role, cells in roles.items() if self._roles[role][0].kind == "number"]
        )
        columns: dict[int, pa.Array | np.ndarray] = {}
        for group, cells in grouped:
            # The columns of a group that fails are read one by one below, for an exact message.
            with contextlib.suppress(JobError):
                numbers = self._numbers.read(cells, cells.text).reshape(len(group), -1)
                columns.update(zip(group, numbers, strict=True))
        for own, at in self._fields:
            if at not in columns:
                convert = self._targets if own.name in self._target_names else self._inputs
                columns[at] = convert(own, single.get(at) or self._cells(chunk, own, at))
        return [columns[at] for _, at in self._fields] + [
            self._role(role, roles[role]) if role in roles else np.ones(len(chunk.places))
            for role in self._roles
        ]

    def _role(self, role: Role, cells: Cells) -> pa.Array | np.ndarray:
        field = self._roles[role][0]
        if role == "group":  # a word such as NA may be a group's name
            return canonical(cells.text).fill_null("")
        if field.kind == "category":
            return periods(cells, without_missing(cells.text, self._spelling.missing))
        if field.kind == "date":
            return self._inputs(field, cells)
        advice = f"If it is another column, correct data.{role}."
        return self._numbers.read(cells, cells.text, advice, field.missing_numbers)

    def _cells(self, chunk: Chunk, field: Field, at: int) -> Cells:
        cells = Cells(self._sheet, chunk, {at: field.name})
        cells.text = cleaned(cells.text, field)
        return cells

    def _inputs(self, field: Field, cells: Cells) -> pa.Array | np.ndarray:
        if field.kind == "number":
            return self._numbers.read(cells, cells.text, codes=field.missing_numbers)
        if field.kind == "date":
            text = without_missing(cells.text, self._spelling.missing)
            return self._dates[field.name].read(cells, text)
        if field.kind == "text":
            return without_missing(cells.text, self._spelling.missing).fill_null("")
        return self._categories(field, cells.text)

    def _categories(self, field: Field, text: pa.Array) -> pa.Array:
        encoded = pc.dictionary_encode(text)
        markers = canonical(strings([*self._spelling.missing, *map(str, field.missing_numbers)]))
        kept = without_missing(canonical(encoded.dictionary), markers.to_pylist())
        return kept.take(encoded.indices).fill_null("")

    def _targets(self, field: Field, cells: Cells) -> pa.Array | np.ndarray:
        text = renamed(cells.text, self._spelling.labels)
        if field.kind != "number":
            written = pc.unique(text).drop_null()
            written = written.filter(matches(written, "[-+]?[0-9]+(?:[.,]00?)?"))
            for label, own in zip(canonical(written).to_pylist(), written.to_pylist(), strict=True):
                _record(self._parsed.spellings.setdefault(field.name, {}), label, own)
        if field.kind == "category":
            return self._categories(field, text)
        advice = ""
        if field.kind == "number":
            as_category = rule_advice(field.name, "category")
            advice = f'To predict classes, set model.loss = "cross_entropy" and {as_category}.'
        values = self._numbers.read(cells, text, advice, field.missing_numbers)
        if field.kind == "number":
            return values
        values = np.where(is_gap := np.isnan(values), 0, values)
        if (wrong := abs(values) >= LAST_EXACT_DOUBLE).any():
            advice = f"Correct it, or {rule_advice(field.name, 'category')}."
            raise cells.error(
                wrong, f"has too many digits to be read as a number exactly. {advice}"
            )
        if (wrong := values % 1 != 0).any():
            raise cells.error(
                wrong,
                'is not a whole number. Check that this is the target; set model.loss = "mse" to '
                f"predict a quantity, or {rule_advice(field.name, 'category')}.",
            )
        return pa.array(values.astype(np.int64), mask=is_gap).cast(pa.string()).fill_null("")
