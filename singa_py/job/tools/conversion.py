"""`singa-py convert DATA`: labelled images as a KVFile, and their mean as another."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.decoding import NotTextError, open_text
from singa_py.data.encoding import Classes
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile, expand
from singa_py.data.formats.arrays import read_arrays
from singa_py.data.formats.images import cifar
from singa_py.data.formats.images.images import (
    ImageEncoding,
    Picture,
    classes_of,
    list_pictures,
    usual_shape,
)
from singa_py.data.formats.npz import NpzEncoding, members, splits_in, with_channels_first
from singa_py.data.formats.registry import format_of
from singa_py.data.formats.singa.kvfile import write_records
from singa_py.data.formats.singa.records import as_bytes_if_exact
from singa_py.errors import JobError
from singa_py.random import Stream
from singa_py.run.durable import make_directory, sync

_CLASSES = "classes.txt"


def convert_data(
    names: Sequence[str],
    out: Path,
    *,
    mean: Path | None = None,
    split: str | None = None,
    classes: Path | None = None,
    resize: int | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
) -> str:
    """Write the files, and return what to tell the user."""
    files = expand(names, Path(), "convert")
    kind = _kind_of(files)
    _check_options(kind, split, classes, resize)
    classes = classes or out.parent / _CLASSES
    lists_classes = kind == "images" and not classes.exists()
    _check_new([path for path in (out, mean, classes if lists_classes else None) if path])
    if kind == "images":
        examples, labels = _read_pictures(files, classes, resize)
    else:
        examples = _read_others(kind, files, split)
    x, y = examples.x, _class_numbers(examples)
    x = x[:, None] if x.ndim == 3 else x
    if x.dtype != np.uint8:
        x = as_bytes_if_exact(x)
    if shuffle is None:
        # A store is read in file order, so data that is sorted by class must be shuffled.
        shuffle = kind == "images" or int(np.count_nonzero(y[1:] != y[:-1])) < len(np.unique(y))
    order = Stream(seed).split("convert").permutation(len(y)) if shuffle else np.arange(len(y))
    lines = [
        *examples.notes,
        f"Wrote {out}: {len(y):,} record(s) of shape {list(x.shape[1:])}, with labels {y.min()} to "
        f"{y.max()}, {f'shuffled by seed {seed}' if shuffle else 'in the order given'}.",
    ]
    with contextlib.ExitStack() as stack:
        write_records(stack.enter_context(_new_file(out)), ((x[i], int(y[i])) for i in order))
        if mean:
            write_records(stack.enter_context(_new_file(mean)), [(_mean_of(x), None)])
            lines.append(f"Wrote {mean}: their mean.")
        if lists_classes:
            listed = "".join(f"{label}\n" for label in labels)
            stack.enter_context(_new_file(classes)).write(listed.encode())
    if kind == "images":
        lines.append(f"The labels count the lines of {classes}, from 0.")
    return "\n".join(lines)


def _kind_of(files: list[DataFile]) -> str:
    for file in files:
        if not file.path.exists():
            raise file.error("no such file or folder. Correct the path.")
    if (kind := format_of(files[0])) in ("images", "cifar", "npz"):
        return kind
    if len(files) != 2:
        raise files[0].error(
            "give a folder of pictures, CIFAR's batches, a .npz file, or two IDX or .npy files: "
            "the images and then their labels."
        )
    return "arrays"


def _check_options(kind: str, split: str | None, classes: Path | None, resize: int | None) -> None:
    for option, value in ("--classes", classes), ("--resize", resize):
        if value is not None and kind != "images":
            raise JobError(f"{option} is for picture files, and none is given. Leave it out.")
    if split is not None and kind != "npz":
        raise JobError("--split is for a .npz file, and none is given. Leave it out.")


def _check_new(paths: list[Path]) -> None:
    for number, path in enumerate(paths):
        if os.path.lexists(path):
            raise JobError(f"{path} exists already. Delete it, or choose another name.")
        if path.resolve() in [other.resolve() for other in paths[:number]]:
            raise JobError(f"{path} is named for two outputs. Give each a name of its own.")


def _read_pictures(
    files: list[DataFile], classes: Path, resize: int | None
) -> tuple[Examples, list[str]]:
    """An existing list of classes sets their numbers, so a test set agrees with training."""
    listing = list_pictures(files)
    labels = (
        _listed(classes, listing.pictures) if classes.exists() else classes_of(listing.pictures)
    )
    channels, height, width = usual_shape([picture.file for picture in listing.pictures])
    shape = channels, resize or height, resize or width
    return ImageEncoding(target=Classes(labels), shape=shape).encode(listing, True), labels


def _listed(classes: Path, pictures: list[Picture]) -> list[str]:
    file = DataFile(classes, "convert")
    with file.open() as stream:
        try:
            lines = open_text(stream, errors="replace").read().splitlines()
        except NotTextError:
            raise file.error("this is not text. Give a file with one class a line.") from None
    labels = [line for line in lines if line]
    if len(set(labels)) < len(labels):
        raise file.error("lists a class twice. Give each one line.")
    if unknown := {picture.label for picture in pictures} - set(labels):
        raise file.error(
            f"does not list the class {min(unknown)!r}. Add a line for it at the end or, for "
            "another data set, name a new list with --classes."
        )
    return labels


def _read_others(kind: str, files: list[DataFile], split: str | None) -> Examples:
    if kind == "cifar":
        return cifar.fit(files[0]).read(files, need_targets=True)
    if kind == "arrays":
        return with_channels_first(read_arrays(files[0], files[1]), INPUT)
    held = splits_in(files[0])
    if split not in held and (split or len(held) > 1):
        cure = f"Choose with --split {' or '.join(held)}" if held else "Leave --split out"
        raise files[0].error(f"holds the arrays {list(members(files[0]))}. {cure}.")
    chosen = split or next(iter(held), "train")
    return NpzEncoding(keep_integers=False).read_split(files, chosen, need_targets=True)


def _class_numbers(examples: Examples) -> np.ndarray:
    y = examples.y
    if MASK in examples.columns:
        raise examples.files[MASK].error("a record has no place for a mask. Leave it out.")
    if y[0].size != 1:
        raise examples.files[TARGET].error(
            f"each example has targets of shape {y.shape[1:]}, but a record has one label. Give "
            "the images first, and then their class numbers (the argmax of one-hot rows)."
        )
    if (wrong := (y % 1 != 0) | (y < 0) | (y >= 2**31)).any():
        raise examples.error(
            TARGET, wrong, "the label {} is not a class number. Number them from 0."
        )
    return y.ravel().astype(np.int64)


def _mean_of(x: np.ndarray) -> np.ndarray:
    total = np.zeros(x.shape[1:])
    for values in x:  # in one order on every machine
        total += values
    return total / len(x)


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[io.BufferedWriter]:
    """A file to write, which appears under `path` only once it is complete."""
    try:
        make_directory(path.parent)
        with tempfile.TemporaryDirectory(prefix=".singa-py-", dir=path.parent) as scratch:
            with (partial := Path(scratch, path.name)).open("wb") as file:
                yield file
            sync(partial)
            partial.replace(path)
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
