"""Examples from picture files, with a folder for each class."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.images.picture_files import Listing, Picture, classes_of, list_pictures
from singa_py.data.loading import Request, Source, source_of

_SAMPLED = 200  # pictures whose headers `init` reads
_LARGEST_STARTER_SIDE = 64
_SPLIT_FOLDERS = {
    "train": ["train"],
    "validation": ["validation", "valid", "val"],
    "test": ["test"],
}


class ImageEncoding(Encoding, tag="images", frozen=True, kw_only=True):
    target: Classes
    shape: tuple[int, int, int]
    """Channels (1 or 3), height and width."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return self.encode(list_pictures(files), need_targets)

    def encode(self, listing: Listing, need_targets: bool) -> Examples:
        from singa_py.data.formats.images.pixels import pixels_of

        pictures = listing.pictures
        targets: dict[str, Column] = {TARGET: self._class_numbers(pictures)} if need_targets else {}
        x, notes = pixels_of([picture.file for picture in pictures], self.shape)
        return Examples(
            {INPUT: x, **targets},
            dict.fromkeys([INPUT, *targets], pictures[0].file),
            np.arange(len(pictures)),
            "row",
            notes=listing.notes + notes,
            names=[str(picture.file.path) for picture in pictures],
        )

    def describe(self) -> list[str]:
        channels, height, width = self.shape
        return [
            f"Pictures: {'grey' if channels == 1 else 'colour'}, {height} high and {width} wide.",
            self.target.describe(),
        ]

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
    if request.holdout is not None:
        kept, held = ([pictures[i] for i in rows] for rows in request.holdout_rows(len(pictures)))
        listings |= {"train": Listing(kept, notes), "test": Listing(held, [])}
    pictures = listings["train"].pictures
    channels, *usual = usual_shape(pictures)
    height, width = (resize, resize) if isinstance(resize, int) else resize or usual
    encoding = ImageEncoding(target=Classes(classes_of(pictures)), shape=(channels, height, width))
    splits = {split: encoding.encode(own, need_targets=True) for split, own in listings.items()}
    return source_of(splits, encoding)


def starter_keys(path: str, files: list[DataFile]) -> dict[str, Any]:
    """The splits, if the folder has one folder for each, then a small size and augmentation."""
    keys = {}
    inside = {entry.name.lower(): entry.name for entry in files[0].path.glob("*/")}
    if len(files) == 1 and "train" in inside:
        for split, names in _SPLIT_FOLDERS.items():
            if name := next((inside[n] for n in names if n in inside), None):
                keys[split] = os.path.join(path, name)
        files = [DataFile(files[0].path / inside["train"], files[0].named_by)]
    _, *size = likely_shape(files)
    resize = [max(1, min(n, n * _LARGEST_STARTER_SIDE // max(size))) for n in size]
    return {**keys, "resize": resize, "crop": min(resize) // 16, "flip": True}


def usual_shape(pictures: Sequence[Picture]) -> tuple[int, int, int]:
    """One channel if all pictures are grey, and the commonest size (the first seen, in a tie)."""
    from singa_py.data.formats.images.pixels import shape_of

    shapes = [shape_of(picture.file) for picture in pictures]
    (height, width), _ = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    return max(shape[0] for shape in shapes), height, width


def likely_shape(files: Sequence[DataFile]) -> tuple[int, int, int]:
    """The usual shape of a sample of the pictures."""
    pictures = list_pictures(files).pictures
    return usual_shape(pictures[:: len(pictures) // _SAMPLED + 1])
