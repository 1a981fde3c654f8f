"""Sequences of ids or of vectors, from the lists in JSON Lines or Parquet files."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data import cache
from singa_py.data.decoding import open_text, read_lines
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.examples import Column, Examples, chunks, converted, where_wrong
from singa_py.data.files import DataFile
from singa_py.data.loading import Request, Source, check_shapes, source_of
from singa_py.data.ragged import RaggedRows, joined
from singa_py.data.shared import shared

_PARQUET = b"PAR1\x15"  # the fifth byte tells it from a CSV file whose first column is PAR1
_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 20, 1024
_USUAL_INPUTS = (INPUT, "input_ids")
_USUAL_TARGETS = (TARGET, "label", "labels")

Record = tuple[int, dict[str, Any]]
"""A line's or a row's number, from 1, and its fields."""


def _is_parquet(file: DataFile) -> bool:
    with file.open() as stream:
        return stream.read(len(_PARQUET)) == _PARQUET


def _records(file: DataFile) -> Iterator[Record]:
    return _rows(file) if _is_parquet(file) else _lines(file)


def _lines(file: DataFile) -> Iterator[Record]:
    with file.open() as stream:
        text, number = open_text(stream, encoding="utf-8-sig", errors="replace"), 0
        count = 0
        while lines := read_lines(text, _BLOCK_CHARACTERS):
            for line in lines:
                number += 1
                if line.isspace():
                    file.check_empty_lines(number, count)
                    continue
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise file.error(
                        f"line {number} ({reprlib.repr(line.strip())}) is not a JSON object. "
                        'Write one on each line, such as {"x": [4, 17, 2], "y": 1}, or use Parquet.'
                    )
                count += 1
                yield number, record


def _rows(file: DataFile) -> Iterator[Record]:
    import pyarrow as pa

    from singa_py.data.formats.tables import parquet

    with file.open() as stream:
        try:
            batches = parquet.batches(file, stream, parquet.open_parquet(stream), _BLOCK_ROWS)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pa.ArrowException as error:
            raise file.error(f"it is truncated or damaged ({error}). Export it again.") from None


def _first_record(file: DataFile) -> dict[str, Any]:
    for _, record in _records(file):
        return record
    raise file.error("it holds no examples. Name another file.")


def guess_fields(file: DataFile, target: str | None) -> dict[str, str] | None:
    """For `init`: the fields of x and y, or None if the file does not look like sequences."""
    with file.open() as stream:
        if not stream.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").startswith((_PARQUET, b"{")):
            return None
    first = _first_record(file)
    target = target or next((name for name in _USUAL_TARGETS if name in first), TARGET)
    lists = [
        name
        for name, cell in first.items()
        if name != target and isinstance(cell, list) and cell and not isinstance(cell[0], str)
    ]
    usual = [name for name in _USUAL_INPUTS if name in lists]
    return {INPUT: (usual or lists)[0], TARGET: target} if lists else None


def _parse(file: DataFile, fields: Mapping[str, str], folder: Path) -> None:
    """Stores each column as sequences, in which a single value has the length 1."""
    unit = "row" if _is_parquet(file) else "line"
    labels: dict[str, int] = {}
    places: list[int] = []
    cells: dict[str, list[Any]] = {column: [] for column in fields}
    kinds: dict[str, tuple[bool, bool]] = {}
    for place, record in _records(file):
        places.append(place)
        for column, name in fields.items():
            if (cell := record.get(name)) is None:
                raise file.error(
                    f"{unit} {place} has no {name!r}, only {reprlib.repr(list(record))}. "
                    f"Add it, or name the field of {column} in data.fields."
                )
            is_list = isinstance(cell, list)
            cell = cell if is_list else [cell]
            is_text = column == TARGET and bool(cell) and all(isinstance(x, str) for x in cell)
            if cell and kinds.setdefault(column, (is_list, is_text)) != (is_list, is_text):
                raise file.error(
                    f"{unit} {place}: {name} is {reprlib.repr(record[name])}, which is another "
                    f"kind of value than on {unit} {places[0]}. Write all alike."
                )
            if is_text:
                cell = [labels.setdefault(label, len(labels)) for label in cell]
            cells[column].append(_compact(cell))
    for number, (column, name) in enumerate(fields.items()):

        def error(example: int, problem: str, name: str = name) -> Exception:
            return file.error(f"{unit} {places[example]}: {name}: {problem}.")

        rows = joined(cells.pop(column), error)
        np.save(folder / f"{number}.values.npy", rows.values)
        np.save(folder / f"{number}.starts.npy", rows.starts)
    np.save(folder / "places.npy", np.array(places, np.int64))
    lists = [column for column, (is_list, _) in kinds.items() if is_list]
    (folder / "facts.json").write_text(json.dumps([unit, lists, list(labels)]))


def _compact(cell: list[Any]) -> Any:
    """Numbers take less memory as an array. Anything else is kept for the message."""
    try:
        array = np.array(cell)
    except ValueError:
        return cell
    return array if array.dtype.kind in "biuf" else cell


class _File:
    """One file's columns, as `_parse` stores them."""

    def __init__(self, file: DataFile, fields: Mapping[str, str]) -> None:
        _first_record(file)  # an empty file is refused
        settings = ["sequences", list(fields.items())]
        with cache.prepared(
            [file], settings, lambda folder: _parse(file, fields, folder)
        ) as folder:

            def stored(name: str) -> np.ndarray:
                return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

            columns: dict[str, Column] = {
                column: RaggedRows(stored(f"{number}.values"), stored(f"{number}.starts"))
                for number, column in enumerate(fields)
            }
            unit, self.lists, self.labels = json.loads((folder / "facts.json").read_text())
            self.examples = Examples(columns, dict.fromkeys(fields, file), stored("places"), unit)
        if INPUT not in self.lists:
            raise file.error(
                f"{fields[INPUT]} is not a list. Name a list of ids or of vectors in data.fields."
            )

    def rows(self, column: str) -> RaggedRows:
        rows = self.examples.columns[column]
        assert isinstance(rows, RaggedRows)
        return rows


class SequenceEncoding(Encoding, tag="sequences", frozen=True, kw_only=True):
    fields: dict[str, str]
    """For each column, its field in the files."""
    ragged: tuple[str, ...]
    """The columns that have a value for each token. The others have one shape in all examples."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        unneeded = () if need_targets else (TARGET, MASK)
        fields = {column: name for column, name in self.fields.items() if column not in unneeded}
        return self.standardised(self.examples_of([_File(file, fields) for file in files]))

    def standardised(self, examples: Examples) -> Examples:
        if not isinstance(self.target, Quantity) or TARGET not in examples.columns:
            return examples
        y, values = examples.columns[TARGET], examples.values(TARGET)
        values = converted(values, np.float32, self.target.standardised)
        return examples.with_column(
            TARGET, y.with_values(values) if isinstance(y, RaggedRows) else values
        )

    def examples_of(self, files: Sequence[_File]) -> Examples:
        parts = [self._examples_in(file) for file in files]
        if len(parts) == 1:
            return parts[0]
        check_shapes({"train": parts[0]} | {str(i): part for i, part in enumerate(parts)})
        columns = {name: _joined([x.columns[name] for x in parts]) for name in parts[0].columns}
        firsts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
        return Examples(
            columns,
            parts[0].files,
            np.concatenate([part.places for part in parts]),
            parts[0].unit,
            starts=[(first, x.files[INPUT]) for first, x in zip(firsts, parts, strict=True)],
        )

    def _examples_in(self, file: _File) -> Examples:
        examples = file.examples
        for column in examples.columns:
            rows = self._classes(file) if column == TARGET else file.rows(column)
            if column in self.ragged:
                examples = examples.with_column(column, rows)
                continue
            if (wrong := rows.counts != rows.counts[0]).any():
                raise examples.files[column].error(
                    f"{examples.place(int(wrong.argmax()))}: {self.fields[column]} has another "
                    "length than in the first example, but in training it has one size. Correct it."
                )
            each = (-1, *rows.values.shape[1:]) if column in file.lists else ()
            examples = examples.with_column(column, rows.values.reshape(len(rows), *each))
        return examples

    def _classes(self, file: _File) -> RaggedRows:
        """The targets, with labels that are text as the numbers of their classes."""
        rows, tokens = file.rows(TARGET), file.examples.tokens(TARGET)
        if bool(file.labels) != isinstance(self.target, Classes):
            kinds = "text, but training's are not" if file.labels else "numbers, unlike training's"
            raise tokens.files[TARGET].error(f"its labels are {kinds}. Write all alike.")
        if not isinstance(self.target, Classes):
            return rows
        known = {label: number for number, label in enumerate(self.target.labels)}
        numbers = np.array([known.get(label, -1) for label in file.labels])
        if (wrong := where_wrong(rows.values, lambda part: numbers[part] < 0)) is not None:
            label = reprlib.repr(file.labels[rows.values[wrong.argmax()]])
            problem = f"training has no label {label}. Correct it, or remove the example."
            raise tokens.error(TARGET, wrong, problem)
        return rows.with_values(converted(rows.values, np.int64, numbers.__getitem__))

    def describe(self) -> list[str]:
        lines = []
        for column, name in self.fields.items():
            each = "token" if column in self.ragged else "example"
            lines.append(f"{column}: the field {name!r}, for each {each}")
        return lines + ([self.target.describe()] if isinstance(self.target, Classes) else [])


def _joined(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], RaggedRows):
        values = _joined([column.values for column in columns])
        assert isinstance(values, np.ndarray)
        return RaggedRows.of(values, np.concatenate([column.counts for column in columns]))
    shape = sum(map(len, columns)), *columns[0].shape[1:]
    dtype = np.float32 if any(column.dtype.kind == "f" for column in columns) else np.int64
    return shared(shape, dtype, lambda: (part for x in columns for part in chunks(x)))


def _is_ragged(files: Sequence[_File], column: str) -> bool:
    """A list is ragged if its length varies, or if it is always as long as x."""
    counts, of_x = (np.concatenate([f.rows(x).counts for f in files]) for x in (column, INPUT))
    return column in files[0].lists and bool((counts != counts[0]).any() or (counts == of_x).all())


def _usual_fields(request: Request) -> dict[str, str]:
    """A model in Python gets targets only if the files have some."""
    first = _first_record(request.files["train"][0])
    fields = {INPUT: next((name for name in _USUAL_INPUTS if name in first), INPUT)}
    target = next((name for name in _USUAL_TARGETS if name in first), None)
    if request.target_use != "unused" and (target or request.target_use != "unknown"):
        fields[TARGET] = target or TARGET
    return fields


def load(request: Request, fields: dict[str, str] | None) -> Source:
    fields = _usual_fields(request) | (fields or {})
    train = [_File(file, fields) for file in request.files["train"]]
    ragged = tuple(column for column in fields if _is_ragged(train, column))
    encoding = SequenceEncoding(fields=fields, ragged=ragged)
    if labels := {label for file in train for label in file.labels}:
        if request.target_use in ("quantity", "class numbers"):
            problem = "the targets are text, which are classes. Use a loss for classes"
            raise request.error("model.loss", f"{problem}, with no ignore_index.")
        encoding = replace(encoding, target=Classes(sorted(labels)))
    splits = {"train": encoding.examples_of(train)}
    for split, files in request.files.items():
        if split != "train":
            splits[split] = encoding.read(files, need_targets=True)
    check_shapes(splits)
    splits = request.with_holdout(splits)
    if request.target_use == "quantity":
        target = request.kept(Quantity.fit(splits["train"].values(TARGET)))
        encoding = replace(encoding, target=target)
        splits = {split: encoding.standardised(examples) for split, examples in splits.items()}
    return source_of(splits, encoding)
