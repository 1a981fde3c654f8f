"""Which pictures some paths hold, and the class of each."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from singa_py.data.files import DataFile

# The last three cannot be decoded. They are listed so that they are refused, not skipped.
ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jxl"),
)
_SHOWN = 3


class Picture(NamedTuple):
    file: DataFile
    label: str
    """The first folder below the one that was given, or else the folder that it lies in."""
    depth: int
    """How many folders lie between it and the path that was given."""


class Listing(NamedTuple):
    pictures: list[Picture]
    notes: list[str]


def list_pictures(files: Sequence[DataFile]) -> Listing:
    """The pictures of each folder or file in turn. Names in a folder are sorted bytewise."""
    pictures, stray = [], list[Path]()
    for given in files:
        try:
            found = list(_walk(given.path, (), stray))
        except OSError as error:
            raise DataFile(Path(error.filename), given.named_by).error(
                f"cannot be read: {error.strerror}. Correct the path or its permissions."
            ) from None
        for path in found:
            folders = path.relative_to(given.path).parts[:-1]
            label = folders[0] if folders else Path(os.path.abspath(path)).parent.name
            pictures.append(Picture(DataFile(path, given.named_by), label, len(folders)))
    if not pictures:
        raise files[0].error(
            "found no pictures. Give a folder with a folder of pictures (such as .jpg or .png) for "
            'each class, or CIFAR\'s batches by a pattern such as "data_batch_*.bin".'
        )
    if not stray:
        return Listing(pictures, [])
    shown = ", ".join(repr(str(path)) for path in stray[:_SHOWN])
    more = ", ..." if len(stray) > _SHOWN else ""
    note = f"Passed over {len(stray):,} hidden, empty or other item(s): {shown}{more}"
    return Listing(pictures, [note])


def _walk(path: Path, above: tuple[Path, ...], stray: list[Path]) -> Iterator[Path]:
    if above and (path.name.startswith(".") or path.name == "__MACOSX"):
        stray.append(path)
    elif path.is_dir():
        real, names = path.resolve(), sorted(os.listdir(path), key=os.fsencode)
        if real in above or not names:  # a link may lead back to a folder above it
            stray.append(path)
            return
        for name in names:
            yield from _walk(path / name, (*above, real), stray)
    elif path.name.lower().endswith(ENDINGS):
        yield path
    else:
        path.lstat()  # a misspelt path is an error, not a stray file
        stray.append(path)


def classes_of(pictures: Sequence[Picture]) -> list[str]:
    """The classes of a training set, sorted bytewise."""
    is_by_class = any(picture.depth for picture in pictures)
    for file, label, depth in pictures:
        if is_by_class and not depth:
            raise file.error("lies beside the classes' folders. Move it into one, or remove it.")
        if depth > 1 and label.lower() == "train":
            folder = DataFile(file.path.parents[depth], file.named_by)
            raise folder.error(f"its folders are splits, not classes. Name its folder {label!r}.")
        if not label.isprintable() and label != label.encode(errors="replace").decode():
            raise file.error("the name of its class's folder is not UTF-8. Rename the folder.")
    classes = sorted({picture.label for picture in pictures}, key=str.encode)
    if len(classes) < 2:
        raise pictures[0].file.error(
            f"this and all the other pictures are of one class, {classes[0]!r}. "
            "Give a folder that has a folder of pictures for each class."
        )
    return classes
