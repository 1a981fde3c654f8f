"""Examples from SINGA's stores: files of records, whose shape the job states."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Column, Examples, Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.singa import textfile
from singa_py.data.formats.singa.records import Record, collect
from singa_py.data.loading import Request, Source, source_of


class StoreEncoding(Encoding, frozen=True, kw_only=True):
    shape: tuple[int, ...]
    labelled: bool
    unit: ClassVar[Unit]

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        """If `labelled` is None, the file itself shows whether its records have labels."""
        raise NotImplementedError

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        labelled = self.labelled if need_targets else None
        read = functools.partial(self.records, labelled=labelled)
        examples = collect(files, read, (self, labelled), self.shape, self.unit)
        if not labelled:
            return replace(examples, columns={INPUT: examples.x}, files={INPUT: files[0]})
        return examples if examples.y.any() else replace(examples, notes=["Every label is 0."])


class KvFileEncoding(StoreEncoding, tag="kvfile", frozen=True, kw_only=True):
    unit: ClassVar[Unit] = "row"

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        from singa_py.data.formats.singa import kvfile  # protobuf is slow to import

        return kvfile.read_records(file, self.shape)


class TextFileEncoding(StoreEncoding, tag="textfile", frozen=True, kw_only=True):
    delimiters: str | None
    header: bool | None
    unit: ClassVar[Unit] = "line"

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        return textfile.read_records(file, self.shape, self.delimiters, self.header, labelled)


def load_kvfile(request: Request, shape: tuple[int, ...], labelled: bool | None) -> Source:
    return _load(request, KvFileEncoding(shape=shape, labelled=labelled is not False))


def load_textfile(request: Request, labelled: bool | None, **keys: Any) -> Source:
    return _load(request, TextFileEncoding(labelled=labelled is not False, **keys))


def _load(request: Request, encoding: StoreEncoding) -> Source:
    # An example takes its float32 values, and an int64 each for its label and its place.
    request.check_batch("data.shape", 4 * math.prod(encoding.shape) + 16)
    splits = {}
    for split, own in request.files.items():
        if request.is_absent(split):
            splits[split] = _blank(encoding, request.batch, own[0])
        else:
            splits[split] = encoding.read(own, need_targets=True)
    if not request.is_absent("train"):
        splits = request.with_holdout(splits)
    return source_of(splits, encoding)


def _blank(encoding: StoreEncoding, count: int, file: DataFile) -> Examples:
    columns: dict[str, Column] = {INPUT: np.zeros((count, *encoding.shape), np.uint8)}
    if encoding.labelled:
        columns[TARGET] = np.zeros(count, np.int64)
    return Examples.of(columns, file)
