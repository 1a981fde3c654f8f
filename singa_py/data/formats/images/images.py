"""Examples from picture files, with a folder for each class."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.images.preparation import Resizing, preparation_of
from singa_py.data.loading import Request, Source, source_of
from singa_py.data.normalize import Scaling

# The last three cannot be decoded. They are listed so that they are refused, not skipped.
ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jxl"),
)
_SHOWN = 3
_SAMPLED = 200  # pictures whose headers `init` reads
_LARGEST_STARTER_SIDE = 64
_SPLIT_FOLDERS = {
    "train": ["train"],
    "validation": ["validation", "valid", "val"],
    "test": ["test"],
}


class Picture(NamedTuple):
    file: DataFile
    label: str
    """The first folder below the one that was given, or else the picture's own folder."""
    depth: int
    """How many folders lie between the picture and the path that was given."""


class Listing(NamedTuple):
    pictures: list[Picture]
    notes: list[str]


class ImageEncoding(Encoding, tag="images", frozen=True, kw_only=True):
    target: Classes
    shape: tuple[int, int, int]
    """Channels (1 or 3), height and width."""
    resizing: Resizing | None = None
    """A pretrained model's way to that shape. Otherwise a picture is stretched to it."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return self.encode(list_pictures(files), need_targets)

    def encode(self, listing: Listing, need_targets: bool) -> Examples:
        from singa_py.data.formats.images.pixels import pixels_of

        pictures = listing.pictures
        targets: dict[str, Column] = {TARGET: self._class_numbers(pictures)} if need_targets else {}
        x, notes = pixels_of([picture.file for picture in pictures], self.shape, self.resizing)
        names = [str(picture.file.path) for picture in pictures]
        notes = listing.notes + notes
        return Examples.of({INPUT: x, **targets}, pictures[0].file, notes=notes, names=names)

    def describe(self) -> list[str]:
        return [describe_shape(self.shape), self.target.describe()]

    def _class_numbers(self, pictures: list[Picture]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.target.labels)}
        for file, label, _ in pictures:
            if label not in numbers:
                raise file.error(
                    f"its class {label!r} is one that training never saw. Move it to the folder "
                    "of a known class, remove it, or train on pictures of this class too."
                )
        return np.array([numbers[picture.label] for picture in pictures], np.int64)


def load(request: Request, resize: int | tuple[int, ...] | None) -> Source:
    listings = {split: list_pictures(own) for split, own in request.files.items()}
    pictures, notes = listings["train"]
    classes_of(pictures)  # a misplaced picture is refused, whether or not it is held out
    if request.shares:
        labels = [picture.label for picture in pictures]
        for split, rows in request.split_rows(len(pictures), labels).items():
            listings[split] = Listing([pictures[i] for i in rows], notes * (split == "train"))
    pictures = listings["train"].pictures
    shape, resizing, scaling = form_for(request, [picture.file for picture in pictures], resize)
    encoding = ImageEncoding(target=Classes(classes_of(pictures)), shape=shape, resizing=resizing)
    splits = {split: encoding.encode(own, need_targets=True) for split, own in listings.items()}
    return source_of(splits, encoding)._replace(scaling=scaling)


def starter_keys(path: str, files: list[DataFile]) -> dict[str, Any]:
    """The splits, if the folder has one folder for each, then a small size and augmentation."""
    keys = {}
    inside = {entry.name.lower(): entry.name for entry in files[0].path.glob("*/")}
    if len(files) == 1 and "train" in inside:
        for split, names in _SPLIT_FOLDERS.items():
            if name := next((inside[n] for n in names if n in inside), None):
                keys[split] = os.path.join(path, name)
        files = [DataFile(files[0].path / inside["train"], files[0].named_by)]
    return keys | starter_size(likely_shape(files))


def starter_size(usual: tuple[int, int, int]) -> dict[str, Any]:
    _, *size = usual
    resize = [max(1, min(n, n * _LARGEST_STARTER_SIDE // max(size))) for n in size]
    return {"resize": resize, "crop": min(resize) // 16, "flip": True}


def describe_shape(shape: tuple[int, int, int]) -> str:
    channels, height, width = shape
    return f"Pictures: {'grey' if channels == 1 else 'colour'}, {height} high and {width} wide."


def form_for(
    request: Request, pictures: Sequence[DataFile], resize: int | tuple[int, ...] | None
) -> tuple[tuple[int, int, int], Resizing | None, Scaling | None]:
    """The shape of the model's pictures. A pretrained model also says how they are prepared."""
    if (model := request.pretrained) and not model.reads_text:
        own = preparation_of(model.repository, resize)
        return (model.channels, *own.shape), own.resizing, own.scaling
    channels, *usual = usual_shape(pictures)
    height, width = (resize, resize) if isinstance(resize, int) else resize or usual
    return (channels, height, width), None, None


def usual_shape(pictures: Sequence[DataFile]) -> tuple[int, int, int]:
    """One channel if all pictures are grey, and the commonest size (the first seen, in a tie)."""
    from singa_py.data.formats.images.pixels import shape_of

    shapes = list(map(shape_of, pictures))
    (height, width), _ = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    return max(shape[0] for shape in shapes), height, width


def likely_shape(files: Sequence[DataFile]) -> tuple[int, int, int]:
    """The usual shape of a sample of the pictures."""
    pictures = list_pictures(files).pictures
    return usual_shape([x.file for x in pictures[:: len(pictures) // _SAMPLED + 1]])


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
            folders = path.parts[len(given.path.parts) : -1]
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
