"""The table of data formats. The job's schema, loading, run folders and `init` all read it."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from singa_py.data.encoding import Encoding
from singa_py.data.files import DataFile
from singa_py.data.formats import libsvm, named_arrays, npz, text
from singa_py.data.formats.arrays import ArrayEncoding
from singa_py.data.formats.columns import PythonEncoding
from singa_py.data.formats.images import cifar, images, listed
from singa_py.data.formats.sequences import load as sequences
from singa_py.data.formats.singa import stores
from singa_py.data.formats.tables import load as tables
from singa_py.data.formats.tables.fields import ROLES, SPELLING_KEYS
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.formats.tokenized import load as tokenized
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.data.loading import Source

_FALLBACK = "table"
_FOLDER = "/"
_SNIFFED_BYTES = 1 << 16


@dataclass(frozen=True)
class Format:
    """A row of the table. Every run imports all rows, so import heavy libraries on first use."""

    noun: str
    """What messages call the files."""
    load: Callable[..., Source]
    """Called with a `Request`, and with the value of each of `keys` as a keyword argument."""
    encoding: type[Encoding]
    """The class that a run folder stores, and that reads new files for a trained model."""
    endings: tuple[str, ...] = ()
    """In lower case, without ".gz". "/" stands for a folder."""
    sniff: Callable[[bytes], bool] | None = None
    """Recognises a file by its first bytes, if no format claims its ending."""
    keys: tuple[str, ...] = ()
    """The keys of [data] that the format takes, besides those that all formats take."""
    required: Mapping[str, str] = field(default_factory=dict)
    """The `keys` that a job must give, each with the words that ask for it."""
    always_classes: bool = False
    """Whether the targets are always classes, so that `init` need not guess the task."""
    starter_keys: Callable[[str, list[DataFile]], dict[str, Any]] = lambda path, files: {}
    """Further keys of [data] for `init` to write, given the user's path and its files."""


_SHAPE = {"shape": "one example's shape, such as [1, 28, 28]"}
_TABLE_KEYS = ("target", "columns", "clip_targets", *ROLES, *SPELLING_KEYS)

FORMATS = {
    "table": Format(
        "CSV files",
        tables.load,
        TableEncoding,
        keys=_TABLE_KEYS,
    ),
    "tokenized": Format("texts", tokenized.load, TokenEncoding, keys=_TABLE_KEYS),
    "images": Format(
        "picture files",
        images.load,
        images.ImageEncoding,
        endings=(_FOLDER, *images.ENDINGS),
        keys=("resize",),
        always_classes=True,
        starter_keys=images.starter_keys,
    ),
    "picture_table": Format(
        "tables of pictures",
        listed.load,
        listed.PictureTableEncoding,
        keys=(*_TABLE_KEYS, "pictures", "picture_folder", "resize"),
        required={"pictures": "the column that names each picture's file"},
    ),
    "cifar": Format(
        "CIFAR batches",
        cifar.load,
        cifar.CifarEncoding,
        endings=(".bin",),
        always_classes=True,
        starter_keys=lambda path, files: {"crop": 2, "flip": True},
    ),
    "libsvm": Format("LIBSVM files", libsvm.load, libsvm.LibsvmEncoding, sniff=libsvm.sniff),
    "npz": Format(".npz files", npz.load, npz.NpzEncoding, endings=(".npz",)),
    "named_arrays": Format("named arrays", named_arrays.load, named_arrays.NamedArraysEncoding),
    "text": Format(
        "text files",
        text.load,
        text.TextEncoding,
        keys=("context", "vocabulary"),
        required={"context": "the number of characters in a window"},
        always_classes=True,
        starter_keys=lambda path, files: {"context": 64, "holdout": 0.1},
    ),
    "sequences": Format("sequences", sequences.load, sequences.SequenceEncoding, keys=("fields",)),
    "kvfile": Format(
        "KVFiles",
        stores.load_kvfile,
        stores.KvFileEncoding,
        keys=("shape", "labelled"),
        required=_SHAPE,
    ),
    "textfile": Format(
        "text stores",
        stores.load_textfile,
        stores.TextFileEncoding,
        keys=("shape", "labelled", "delimiters", "header"),
        required=_SHAPE,
    ),
}

# msgspec reads these two types at run time. A type checker cannot compute them from the table.
if TYPE_CHECKING:
    FormatName = str
    AnyEncoding = Encoding
else:
    FormatName = Literal[*FORMATS]
    # Arrays and Python code have no row, because data.format does not choose them.
    AnyEncoding = functools.reduce(
        operator.or_, [ArrayEncoding, PythonEncoding, *(row.encoding for row in FORMATS.values())]
    )


def is_recognised(name: str) -> bool:
    """Whether `format_of` can find this format. If not, a job must name it in data.format."""
    return name == _FALLBACK or bool(FORMATS[name].endings or FORMATS[name].sniff)


def format_of(file: DataFile) -> str:
    """The name of a file's format, by its ending or else by its first bytes."""
    ending = _FOLDER if file.path.is_dir() else file.ending
    for name, row in FORMATS.items():
        if ending in row.endings:
            return name
    with file.open() as stream:
        head = stream.read(_SNIFFED_BYTES)
    return next((name for name, row in FORMATS.items() if row.sniff and row.sniff(head)), _FALLBACK)
