"""Loading a job's sequences through the cache, and reading new files for a trained model."""

import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data import cache
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.examples import Column, Examples, converted, integer_extremes, where_wrong
from singa_py.data.files import DataFile
from singa_py.data.formats.arrays import standardised
from singa_py.data.formats.sequences.guess import ATTENTION_MASK, usual_fields
from singa_py.data.formats.sequences.parse import parse
from singa_py.data.formats.sequences.records import field_names
from singa_py.data.loading import Request, Source, check_shapes, source_of, with_standard_targets
from singa_py.data.ragged import RaggedRows
from singa_py.data.shared import concatenated
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.mapped import chunks


class _File:
    """One file's columns, as `parse` stores them."""

    def __init__(self, file: DataFile, fields: Mapping[str, str], marks: str | None) -> None:
        field_names(file)  # an empty file is refused
        settings = ["sequences", list(fields.items()), marks]
        build = functools.partial(parse, file, fields, marks)
        with cache.prepared([file], settings, build) as folder:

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
    attention_mask: str | None = None
    """The field that is 0 at the tokens to drop. New files may lack it."""
    has_numeric_labels: bool = False
    """Whether the files write the classes' labels as numbers, such as -1 and 1."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        unneeded = () if need_targets else (TARGET, MASK)
        fields = {column: name for column, name in self.fields.items() if column not in unneeded}
        parsed = [_File(file, fields, self.attention_mask) for file in files]
        return standardised(self.examples_of(parsed), self)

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
        """The targets, with labels as the numbers of their classes."""
        rows, tokens = file.rows(TARGET), file.examples.tokens(TARGET)
        if bool(file.labels) != (isinstance(self.target, Classes) and not self.has_numeric_labels):
            kinds = "text, but training's are not" if file.labels else "numbers, unlike training's"
            raise tokens.files[TARGET].error(f"its labels are {kinds}. Write all alike.")
        if not isinstance(self.target, Classes):
            return rows
        known = {label: number for number, label in enumerate(self.target.labels)}
        codes = _distinct([rows.values])
        labels = [file.labels[x] if file.labels else _label(x) for x in codes.tolist()]
        numbers = np.array([known.get(label, -1) for label in labels])

        def numbered(part: np.ndarray) -> np.ndarray:
            return np.asarray(numbers[codes.searchsorted(part)])

        if (wrong := where_wrong(rows.values, lambda part: numbered(part) < 0)) is not None:
            label = reprlib.repr(labels[codes.searchsorted(rows.values.flat[wrong.argmax()])])
            problem = f"training has no label {label}. Correct it, or remove the example."
            raise tokens.error(TARGET, wrong, problem)
        return rows.with_values(converted(rows.values, np.int64, numbered))

    def describe(self) -> list[str]:
        lines = []
        for column, name in self.fields.items():
            each = "token" if column in self.ragged else "example"
            lines.append(f"{column}: the field {name!r}, for each {each}")
        if self.attention_mask:
            lines.append(f"Tokens are dropped where the field {self.attention_mask!r} is 0.")
        return lines + ([self.target.describe()] if isinstance(self.target, Classes) else [])


def _joined(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], RaggedRows):
        values = concatenated([column.values for column in columns])
        return RaggedRows.of(values, np.concatenate([column.counts for column in columns]))
    return concatenated(columns)


def _is_ragged(files: Sequence[_File], column: str) -> bool:
    """A list is ragged if its length varies, or if it is always as long as x."""
    counts, of_x = (np.concatenate([f.rows(x).counts for f in files]) for x in (column, INPUT))
    return column in files[0].lists and bool((counts != counts[0]).any() or (counts == of_x).all())


def _distinct(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.unique(part) for x in arrays for part in chunks(x)]))


def _label(number: float) -> str:
    return str(int(number) if number % 1 == 0 else number)


def numeric_labels(targets: Sequence[np.ndarray], is_per_token: bool) -> list[str]:
    """The labels, if these numbers name classes but do not count them from 0.

    They are any two, or 1 to K, or for whole examples any that include a negative one.
    """
    if targets[0].ndim > 1 or not integer_extremes(targets):
        return []
    found = _distinct(targets)
    if len(found) < 2 or found[0] == 0 or IGNORED in found:
        return []
    counts_from_one = found[0] == 1 and found[-1] == len(found)
    are_labels = len(found) == 2 or counts_from_one or (found[0] < 0 and not is_per_token)
    return [_label(number) for number in found.tolist()] if are_labels else []


def _usual_fields(request: Request) -> dict[str, str]:
    """A model in Python gets targets only if the files have some."""
    fields = usual_fields(field_names(request.files["train"][0]))
    if request.target_use == "unused":
        fields.pop(TARGET, None)
    elif request.target_use != "unknown":
        fields.setdefault(TARGET, TARGET)
    return fields


def _numeric_classes(request: Request, train: Sequence[_File], is_per_token: bool) -> list[str]:
    if request.target_use not in ("classes", "binary") or request.has_soft_labels:
        return []
    if TARGET in train[0].lists and not is_per_token:
        return []
    labels = numeric_labels([file.rows(TARGET).values for file in train], is_per_token)
    return labels if request.target_use == "classes" or len(labels) == 2 else []


def load(request: Request, fields: dict[str, str] | None) -> Source:
    fields = _usual_fields(request) | (fields or {})
    marks = fields.pop(ATTENTION_MASK, None)
    train = [_File(file, fields, marks) for file in request.files["train"]]
    ragged = tuple(column for column in fields if _is_ragged(train, column))
    encoding = SequenceEncoding(fields=fields, ragged=ragged, attention_mask=marks)
    if labels := {label for file in train for label in file.labels}:
        if request.target_use in ("quantity", "class numbers"):
            problem = "the targets are text, which are classes. Use a loss for classes"
            raise request.error("model.loss", f"{problem}, with no ignore_index.")
        encoding = replace(encoding, target=Classes(sorted(labels)))
    elif numbers := _numeric_classes(request, train, TARGET in ragged):
        encoding = replace(encoding, target=Classes(numbers), has_numeric_labels=True)
    splits = {"train": encoding.examples_of(train)}
    for split, files in request.files.items():
        if split != "train":
            splits[split] = encoding.read(files, need_targets=True)
    check_shapes(splits)
    splits = request.with_holdout(splits)
    if request.target_use == "quantity":
        splits, target = with_standard_targets(request, splits)
        encoding = replace(encoding, target=target)
    return source_of(splits, encoding)
