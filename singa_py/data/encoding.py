"""What a reader fitted on the training rows. It is stored with the run, and reads new files."""

from collections.abc import Sequence

from msgspec import Struct

from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.formats import text
from singa_py.data.formats.arrays import read_arrays


class Classes(Struct, tag="classes", frozen=True):
    """Class number i stands for `labels[i]`, as the user wrote it."""

    labels: list[str]


class Quantity(Struct, tag="quantity", frozen=True):
    """The model learns (y - shift) / scale."""

    shift: float
    scale: float


class Encoding(Struct, tag_field="format", frozen=True, kw_only=True):
    """Each reader has a subclass, which is listed in job/sources/encodings.py."""

    target: Classes | Quantity | None = None
    """With None, the targets are used as they are stored."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """One example for each input row, in order. "y" may be absent unless it is needed."""
        raise NotImplementedError

    def describe(self) -> list[str]:
        """What was inferred, as lines to print."""
        return []


class ArrayEncoding(Encoding, tag="arrays", frozen=True, kw_only=True):
    keep_integers: bool

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        if not 1 + need_targets <= len(files) <= 3:
            raise files[0].error(
                "this run reads arrays. Give the file of inputs, then that of targets "
                "(which predicting does without), then that of the mask if there is one."
            )
        x, y, mask = (*files, None, None)[:3]
        assert x is not None
        return read_arrays(x, y, mask, self.keep_integers)


class TextEncoding(Encoding, tag="text", frozen=True, kw_only=True):
    vocabulary: str
    """The characters, in the order of their ids."""
    context: int
    is_bytes: bool = False
    """Whether a character of the vocabulary stands for the byte with its number."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        ids = text.read_ids(files, self.vocabulary, self.is_bytes)
        return text.windows(ids, self.context, files[0], overlap=False)


class PythonEncoding(Encoding, tag="python", frozen=True):
    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        raise files[0].error(
            "this run's examples were made by data.python, so it reads no files. "
            "Give a dict of columns to the run that singa_py.load returns."
        )
