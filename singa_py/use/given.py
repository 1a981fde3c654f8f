"""The data that a user hands to a run: files, or arrays and columns in memory."""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Quantity, Targets
from singa_py.data.examples import Examples
from singa_py.data.files import IN_MEMORY, DataFile, expand
from singa_py.data.formats.columns import from_columns
from singa_py.data.formats.images.listed import PictureTableEncoding
from singa_py.data.formats.named_arrays import NamedArraysEncoding
from singa_py.data.formats.sequences.load import SequenceEncoding
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.data.in_memory import as_array, names_by_position, write_npz
from singa_py.errors import JobError
from singa_py.job.building.description import Description

_TABLE_PATH = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|xlsx)(\.gz)?", re.IGNORECASE)


def files_of(data: object) -> list[DataFile] | None:
    """The files that `data` names, or None if `data` is in memory."""
    names: Any = data if isinstance(data, list | tuple) else [data]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        return None
    files = expand(map(os.fspath, names), Path(), "data")
    for file in files:
        if not file.path.exists():
            raise file.error("no such file or folder. Correct the path.")
    return files


def _are_texts(data: object) -> bool:
    """For a model of text: whether these are strings to read, and not the names of files."""
    strings: Any = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(x, str) for x in strings) and not all(
        os.path.isfile(x) or (os.sep in x and os.path.isdir(x)) or _TABLE_PATH.fullmatch(x)
        for x in strings
    )


def read(description: Description, data: Any, need_targets: bool) -> Examples:
    are_texts = isinstance(description.encoding, TokenEncoding) and _are_texts(data)
    if not are_texts and (files := files_of(data)):
        return description.encoding.read(files, need_targets)
    if isinstance(description.encoding, TableEncoding | PictureTableEncoding | TokenEncoding):
        from singa_py.use.frames import read_frame  # Arrow is slow to import

        return read_frame(description.encoding, data, need_targets)
    encoding = description.encoding
    is_list_of_dicts = isinstance(data, list) and all(isinstance(x, Mapping) for x in data)
    if any(cls.__name__ == "Dataset" for cls in type(data).__mro__) or (is_list_of_dicts and data):
        data = _columns_of_dataset(data)
    elif description.module and isinstance(data, tuple) and all(hasattr(x, "shape") for x in data):
        in_order = names_by_position(len(description.columns) + 1)
        data = dict(zip(filter(description.columns.__contains__, in_order), data, strict=False))
    # A data frame is not a Mapping, but it has keys.
    columns = dict(data) if hasattr(data, "keys") else {INPUT: data}
    if isinstance(encoding, NamedArraysEncoding) and encoding.target_array in columns:
        columns[TARGET] = columns.pop(encoding.target_array)
    if isinstance(encoding, SequenceEncoding) and encoding.attention_mask in columns:
        raise IN_MEMORY.error(
            f"{encoding.attention_mask} is read only from files. Leave it out, and the padding too."
        )
    ragged = [name for name, form in description.columns.items() if form.time_axis]
    if TARGET in columns and need_targets and TARGET in ragged:
        sequences = _sequences(TARGET, columns[TARGET])
        columns[TARGET] = [
            _encoded(description.encoding.target, y, i) for i, y in enumerate(sequences)
        ]
    elif TARGET in columns and need_targets:
        columns[TARGET] = _encoded(description.encoding.target, columns[TARGET])
    elif TARGET in description.columns and description.columns[TARGET].dtype != "list":
        columns.pop(TARGET, None)
    for name in columns:
        if name in ragged:
            columns[name] = _sequences(name, columns[name])
        elif name in description.columns and description.columns[name].dtype != "list":
            columns[name] = _array(name, columns[name])
    return from_columns(columns, IN_MEMORY, {INPUT}.intersection(description.encoding.float64))


def _columns_of_dataset(dataset: object) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory(prefix="singa-py-") as scratch:
        write_npz(dataset, path := Path(scratch, "examples.npz"), IN_MEMORY.named_by, seed=0)
        with np.load(path) as arrays:
            return dict(arrays)


def _sequences(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise IN_MEMORY.error(f"{name} is one value. Make it a list of sequences.")
    return list(values)


def _array(name: str, values: Any) -> np.ndarray:
    try:
        return as_array(values, name)
    except JobError:
        problem = f"{name} is not an array of numbers of one shape. Make it one."
        raise IN_MEMORY.error(problem) from None


def _encoded(target: Classes | Quantity | Targets | None, y: Any, row: int | None = None) -> Any:
    """Converts targets from the user's labels or units to those that the model learned.

    With a `row`, they are those of that example's tokens.
    """
    if isinstance(target, Quantity):
        return (_array(TARGET, y).astype(np.float64) - target.shift) / target.scale
    if not isinstance(target, Classes):  # only a table has several, and it is read as a table
        return y
    numbers: dict[str | float, int] = {}
    for number, label in enumerate(target.labels):
        numbers[label] = number
        with contextlib.suppress(ValueError):
            numbers.setdefault(float(label), number)  # so that 1 finds the label "+1"
    given = np.asarray(y)
    labels = given.ravel().tolist()
    for place, label in enumerate(labels):
        if label not in numbers:
            at = place * len(given) // len(labels) if row is None else row
            raise IN_MEMORY.error(
                f"row {at}: training never saw the label {label!r}. Use one of the run's `classes`."
            )
    return np.array([numbers[label] for label in labels]).reshape(given.shape)
