"""Examples from stores, whose records have a shape that the job states."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from singa_py.column_names import INPUT
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples, Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.records import Record, collect
from singa_py.data.formats.singa import textfile


class StoreEncoding(Encoding, frozen=True, kw_only=True):
    shape: tuple[int, ...]
    labelled: bool
    unit: ClassVar[Unit]

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        """With None, they may have labels or not."""
        raise NotImplementedError

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        labelled = self.labelled if need_targets else None
        read = functools.partial(self.records, labelled=labelled)
        examples = collect(files, read, f"{self} {labelled}", self.shape, self.unit)
        if not labelled:
            return replace(examples, columns={INPUT: examples.x}, files={INPUT: files[0]})
        return examples if examples.y.any() else replace(examples, notes=["Every label is 0."])


class KvFileEncoding(StoreEncoding, tag="kvfile", frozen=True, kw_only=True):
    unit: ClassVar[Unit] = "row"

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        from singa_py.data.formats.singa import kvfile

        return kvfile.read_records(file, self.shape)


class TextFileEncoding(StoreEncoding, tag="textfile", frozen=True, kw_only=True):
    delimiters: str | None
    header: bool | None
    unit: ClassVar[Unit] = "line"

    def records(self, file: DataFile, labelled: bool | None) -> Iterator[Record]:
        return textfile.read_records(file, self.shape, self.delimiters, self.header, labelled)
