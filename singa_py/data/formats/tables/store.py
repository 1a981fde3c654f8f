"""The third pass: encode the typed columns as the arrays that a model reads, and write them."""

import contextlib
import reprlib
from collections import Counter
from collections.abc import Hashable
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.encoding import Classes, Quantity
from singa_py.data.formats.tables.cells import strings
from singa_py.data.formats.tables.fields import Role, StoredSplit, TableSchema
from singa_py.data.formats.tables.parse import ParsedChunk, ParsedTable, canonical
from singa_py.data.formats.tables.roles import LEAST_WEIGHT, role_key
from singa_py.data.formats.tables.splits import numbered
from singa_py.data.formats.tables.text_features import FeatureIds
from singa_py.data.formats.tables.values import OUT_OF_RANGE, numeric_inputs
from singa_py.data.loading import lost_differences
from singa_py.errors import JobError

_MOST_VALUES = 1 << 22  # values of x encoded at a time; one-hot columns are far larger than text


def store(
    table: TableSchema, parsed: ParsedTable, folder: Path, split: str, chosen: np.ndarray | None
) -> StoredSplit:
    """Write the `chosen` rows into `folder`, or all rows if it is None."""
    count = parsed.count if chosen is None else int(np.count_nonzero(chosen))
    names = [INPUT] if table.width else []
    names += [field.key for field in table.embedded]
    if parsed.has_targets:
        names.append(TARGET)
    if parsed.has_targets and "weight" in table.roles:
        names.append(MASK)
    roles: list[Role] = [role for role in table.roles if role != "weight" and split == "train"]
    stored = StoredSplit(split, names, parsed.units[0], [], [], roles)
    stored.texts.extend(field.key for field in table.inputs if field.kind == "text")
    is_holdout = chosen is not None and split != "train"
    encoder = _Encoder(table, parsed, is_holdout, roles, is_training=split == "train")
    sizes, step = [0] * len(parsed.files), max(1, _MOST_VALUES // max(1, table.width))
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(path.open("wb")) for path in stored.paths(folder)]
        for name in stored.texts:
            encoder.tokens[name] = stack.enter_context(stored.tokens_path(folder, name).open("wb"))
        for rows in parsed.chunks(chosen, step):
            sizes[rows.file] += len(rows.places)
            for output, array in zip(outputs, encoder.encode(rows), strict=True):
                if not output.tell():
                    header = np.lib.format.header_data_from_array_1_0(array)
                    header["shape"] = (count, *array.shape[1:])
                    np.lib.format.write_array_header_1_0(output, header)
                output.write(array.data)
    stored.starts.extend(accumulate(sizes[:-1], initial=0))
    stored.notes.extend(encoder.notes() if is_holdout else parsed.notes + encoder.notes())
    if split == "train" and TARGET in table.float64 and None in table.meanings:
        stored.notes.append(lost_differences(table.target_name(table.meanings.index(None))))
    if MASK in names and encoder.largest_weight < LEAST_WEIGHT:
        which = "row" if chosen is None else f"row of the {split} set"
        raise parsed.files[0].error(
            f"every {which} has a weight of 0, or below {LEAST_WEIGHT:g}, in the column "
            f"{table.roles['weight'].name!r}. Give some rows a larger one."
        )
    return stored


class _Codes:
    """Maps categories to their indices, and unseen ones to -1."""

    def __init__(self, categories: list[str] | tuple[str, ...]) -> None:
        # Each format and spreadsheet has its own spelling of true and false.
        truths = [n for n, name in enumerate(categories) if name.lower() in ("true", "false")]
        cases = (str.lower, str.title, str.upper)
        self._known = strings(
            [*categories, *(case(categories[n]) for n in truths for case in cases)]
        )
        self._codes = np.array([*range(len(categories)), *(n for n in truths for _ in cases), -1])

    def __call__(self, column: pa.Array) -> np.ndarray:
        return np.asarray(self._codes[np.asarray(pc.index_in(column, self._known).fill_null(-1))])


class _Encoder:
    def __init__(
        self,
        table: TableSchema,
        parsed: ParsedTable,
        is_holdout: bool,
        roles: list[Role],
        is_training: bool,
    ) -> None:
        self._roles, self._groups, self.largest_weight = roles, dict[Hashable, int](), 0.0
        self._table, self._parsed, self._is_holdout = table, parsed, is_holdout
        self._codes = {f.name: _Codes(f.categories) for f in table.inputs if f.categories}
        self._features = {f.name: FeatureIds(f.features) for f in table.inputs if f.features}
        self.tokens: dict[str, BinaryIO] = {}
        """The files that take the ids of the texts, by their columns."""
        self._bounds = {f.name: f.bounds for f in table.target_fields if f.bounds and is_training}
        self._clipped: Counter[str] = Counter()
        self._meanings = {
            f.name: x for f, x in zip(table.target_fields, table.meanings, strict=True)
        }
        for name, meaning in self._meanings.items():
            if isinstance(meaning, Classes):
                self._codes[name] = _Codes(canonical(strings(meaning.labels)).to_pylist())
        self._unseen: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()
        self._held: Counter[str] = Counter()

    @np.errstate(over="ignore")
    def encode(self, rows: ParsedChunk) -> list[np.ndarray]:
        """The rows' places, and then x, the columns of ids, the targets and the roles."""
        dtype = np.float64 if INPUT in self._table.float64 else np.float32
        x, at, ids = np.zeros((self._table.width, len(rows.places)), dtype), 0, []
        for field in self._table.inputs:
            column, own = rows.columns[field.name], x[at : at + field.width]
            at += field.width
            if field.is_numeric:
                own[: len(field.means)] = numeric_inputs(field, column)
                if (is_missing := np.isnan(own[0])).any():
                    fill = [*field.means, 1] if field.has_flag else field.means
                    own[:, is_missing] = np.array(fill)[:, None]
                    self._gaps[field.name] += 0 if field.has_flag else int(is_missing.sum())
                if parts := list(field.constant_parts):
                    held = np.array(field.means, dtype)[parts, None]
                    differs = own[parts] != held
                    self._held[field.name] += int(differs.any(axis=0).sum())
                    own[parts] = np.where(differs, held, own[parts])
                continue
            if field.kind == "text":
                (tokens, counts), file = self._features[field.name](column), self.tokens[field.key]
                ids.append(file.tell() // tokens.itemsize + np.cumsum(counts))
                file.write(tokens.data)
                continue
            codes = self._codes[field.name](column)
            seen = np.flatnonzero(codes >= 0)
            self._unseen[field.name] += len(codes) - len(seen)
            if field.units:
                ids.append(codes + 1)
            elif len(own) == 1:  # with a single category, the model only ever saw a 1 here
                own[:] = 1
            else:
                own[codes[seen], seen] = 1
        if np.isinf(x).any():
            for field in self._table.inputs:
                if field.kind == "number":
                    self._narrowed(rows, field.name)
        inputs = [np.ascontiguousarray(x.T)] if len(x) else []
        targets = self._labelling(rows) if self._parsed.has_targets else []
        return [rows.places, *inputs, *ids, *targets, *(self._role(rows, r) for r in self._roles)]

    def _labelling(self, rows: ParsedChunk) -> list[np.ndarray]:
        """y, and the weights if there are any."""
        each = [self._target(rows, name) for name in self._meanings]
        y = np.stack(each, axis=1).astype(np.float32) if each[1:] else each[0]
        if "weight" not in self._table.roles:
            return [y]
        weights = np.asarray(rows.columns[role_key("weight")], np.float32)
        self.largest_weight = max(self.largest_weight, float(weights.max()))
        return [y, weights[:, None]]

    def _role(self, rows: ParsedChunk, role: Role) -> np.ndarray:
        column = rows.columns[role_key(role)]
        return numbered(column, self._groups) if role == "group" else np.asarray(column)

    def _narrowed(self, rows: ParsedChunk, name: str) -> np.ndarray:
        values = np.asarray(rows.columns[name])
        if (wrong := np.isinf(narrow := values.astype(np.float32))).any():
            cell = str(values[at := int(wrong.argmax())]).replace("e+", "e")
            raise self._error(rows, at, name, f"{cell!r} {OUT_OF_RANGE}")
        return narrow

    def _error(self, rows: ParsedChunk, at: int, name: str, problem: str) -> JobError:
        place = f"{self._parsed.units[rows.file]} {rows.places[at]}, column {name!r}"
        return self._parsed.files[rows.file].error(f"{place}: {problem}")

    def _target(self, rows: ParsedChunk, name: str) -> np.ndarray:
        column, target = rows.columns[name], self._meanings[name]
        if isinstance(target, Quantity):
            is_float64 = TARGET in self._table.float64
            values = np.asarray(column) if is_float64 else self._narrowed(rows, name)
            if bounds := self._bounds.get(name):
                given, values = values, values.clip(*np.array(bounds, values.dtype))
                self._clipped[name] += int(np.count_nonzero(given != values))
            return target.standardised(values)
        if target is None:
            return self._narrowed(rows, name)
        if (unseen := (codes := self._codes[name](column)) < 0).any():
            at = int(unseen.argmax())
            advice = "Correct it, rename it in data.labels, or add training rows of that class."
            if self._is_holdout:
                is_timed = "time" in self._table.roles
                cure = "Hold out less" if is_timed else "Set data.stratify = true"
                advice = (
                    f"The holdout took all its rows. {cure}, add rows "
                    "of that class, or merge it with another in data.labels. If the target is a "
                    'quantity, give init --task regression, or set model.loss = "mse".'
                )
            label, known = reprlib.repr(column[at].as_py()), reprlib.repr(target.labels)
            problem = f"the training rows never have the label {label}, only {known}. {advice}"
            raise self._error(rows, at, name, problem)
        return codes

    def notes(self) -> list[str]:
        kinds = (
            (self._unseen, "with an unseen category, which training never had"),
            (self._gaps, "missing where training had none, and filled with the mean"),
            (self._held, "that vary where training never did, and are held at its value"),
            (self._clipped, "far from the other targets, which count as the nearest of those"),
        )
        return [
            f"{counts.total():,} cell(s) {what}: "
            + ", ".join(f"{count:,} in {name!r}" for name, count in counts.items() if count)
            + "."
            for counts, what in kinds
            if counts.total()
        ]
