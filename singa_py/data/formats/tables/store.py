"""The last pass: typed columns become the arrays that a model reads, on disk."""

import contextlib
import reprlib
from collections import Counter
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Quantity
from singa_py.data.formats.tables.cells import as_numpy, string_array
from singa_py.data.formats.tables.encoding import StoredSplit, TableEncoding
from singa_py.data.formats.tables.fit import numeric_inputs
from singa_py.data.formats.tables.parse import ParsedChunk, ParsedTable, canonical

_MOST_VALUES = 1 << 22  # of x at a time, which one-hot columns make far larger than its text


def store(
    table: TableEncoding,
    parsed: ParsedTable,
    folder: Path,
    split: str,
    chosen: np.ndarray | None = None,
) -> StoredSplit:
    """Write the `chosen` rows into `folder`."""
    count = parsed.count if chosen is None else int(np.count_nonzero(chosen))
    names = (
        [INPUT] * bool(table.width)
        + [f.key for f in table.embedded]
        + [TARGET] * parsed.has_targets
    )
    stored = StoredSplit(split, names, parsed.units[0], [], [])
    encoder = _Encoder(table, parsed, is_holdout=chosen is not None and split != "train")
    sizes, step = [0] * len(parsed.files), max(1, _MOST_VALUES // max(1, table.width))
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(path.open("wb")) for path in stored.paths(folder)]
        for rows in parsed.rows(chosen):
            sizes[rows.file] += len(rows.places)
            for start in range(0, len(rows.places), step):
                columns = {name: c[start : start + step] for name, c in rows.columns.items()}
                part = ParsedChunk(rows.file, rows.places[start : start + step], columns)
                for output, array in zip(outputs, encoder.encode(part), strict=True):
                    if not output.tell():
                        header = np.lib.format.header_data_from_array_1_0(array)
                        header["shape"] = (count, *array.shape[1:])
                        np.lib.format.write_array_header_1_0(output, header)
                    output.write(array.data)
    stored.starts.extend(accumulate(sizes[:-1], initial=0))
    stored.notes.extend(parsed.notes * (chosen is None or split == "train") + encoder.notes())
    return stored


class _Codes:
    """Finds a category's number, or -1."""

    def __init__(self, categories: list[str] | tuple[str, ...]) -> None:
        # Each format and spreadsheet has its own spelling of true and false.
        truths = [n for n, name in enumerate(categories) if name.lower() in ("true", "false")]
        cases = (str.lower, str.title, str.upper)
        self._known = string_array(
            [*categories, *(case(categories[n]) for n in truths for case in cases)]
        )
        self._codes = np.array([*range(len(categories)), *(n for n in truths for _ in cases), -1])

    def __call__(self, column: pa.Array) -> np.ndarray:
        return np.asarray(self._codes[as_numpy(pc.index_in(column, self._known).fill_null(-1))])


class _Encoder:
    def __init__(self, table: TableEncoding, parsed: ParsedTable, is_holdout: bool) -> None:
        self._table, self._parsed, self._is_holdout = table, parsed, is_holdout
        self._codes = {f.name: _Codes(f.categories) for f in table.inputs if not f.is_numeric}
        if isinstance(table.target, Classes):
            labels = canonical(string_array(table.target.labels)).to_pylist()
            self._codes[table.target_field.name] = _Codes(labels)
        self._unseen: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()
        self._held: Counter[str] = Counter()

    def encode(self, rows: ParsedChunk) -> list[np.ndarray]:
        """The places, and then the columns."""
        x, at, ids = np.zeros((self._table.width, len(rows.places)), np.float32), 0, []
        for field in self._table.inputs:
            column, own = rows.columns[field.name], x[at : at + field.width]
            at += field.width
            if field.is_numeric:
                own[: len(field.means)] = numeric_inputs(field, column)
                if (is_missing := np.isnan(own[0])).any():
                    own[:, is_missing] = np.array([*field.means, *[1] * field.has_flag])[:, None]
                    self._gaps[field.name] += 0 if field.has_flag else int(is_missing.sum())
                if parts := list(field.constant_parts):
                    held = np.array(field.means, np.float32)[parts, None]
                    differs = own[parts] != held
                    self._held[field.name] += int(differs.any(axis=0).sum())
                    own[parts] = np.where(differs, held, own[parts])
                continue
            codes = self._codes[field.name](column)
            seen = np.flatnonzero(codes >= 0)
            self._unseen[field.name] += len(codes) - len(seen)
            if field.units:
                ids.append(codes + 1)
            elif len(own) == 1:  # training never saw it 0
                own[:] = 1
            else:
                own[codes[seen], seen] = 1
        inputs = [np.ascontiguousarray(x.T)] if len(x) else []
        targets = [self._targets(rows)] if self._parsed.has_targets else []
        return [rows.places, *inputs, *ids, *targets]

    def _targets(self, rows: ParsedChunk) -> np.ndarray:
        name, target = self._table.target_field.name, self._table.target
        column = rows.columns[name]
        if isinstance(target, Quantity):
            standard = (as_numpy(column).astype(np.float64) - target.shift) / target.scale
            return standard.astype(np.float32)
        if target is None:
            return as_numpy(column)
        if (unseen := (codes := self._codes[name](column)) < 0).any():
            at = int(unseen.argmax())
            cure = "Correct it, rename it in data.labels, or add training rows of that class."
            if self._is_holdout:
                cure = (
                    "The holdout took all its rows. Lower data.holdout, change the seed, add rows "
                    "of that class, or merge it with another in data.labels. If the target is a "
                    'quantity, give init --task regression, or set model.loss = "mse".'
                )
            raise self._parsed.files[rows.file].error(
                f"{self._parsed.units[rows.file]} {rows.places[at]}, column {name!r}: the training "
                f"rows never have the label {reprlib.repr(column[at].as_py())}, only "
                f"{reprlib.repr(target.labels)}. {cure}"
            )
        return codes

    def notes(self) -> list[str]:
        kinds = (
            (self._unseen, "with an unseen category, which training never had"),
            (self._gaps, "missing where training had none, and filled with the mean"),
            (self._held, "that vary where training never did, and are held at its value"),
        )
        return [
            f"{counts.total():,} cell(s) {what}: "
            + ", ".join(f"{count:,} in {name!r}" for name, count in counts.items() if count)
            + "."
            for counts, what in kinds
            if counts.total()
        ]
