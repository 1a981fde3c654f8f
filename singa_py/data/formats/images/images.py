"""Examples from picture files, with a folder for each class."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.images.decode import Form, form_of
from singa_py.data.formats.images.picture_files import Listing, Picture, list_pictures
from singa_py.data.formats.images.pixels import pixels_of

_SURVEYED = 200  # pictures whose headers a survey reads
_SHOWN_CLASSES = 20


class ImageEncoding(Encoding, tag="images", frozen=True, kw_only=True):
    target: Classes
    shape: tuple[int, int, int]
    """Channels (1 or 3), height and width."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return self.encode(list_pictures(files), need_targets)

    def encode(self, listing: Listing, need_targets: bool) -> Examples:
        pictures = listing.pictures
        targets: dict[str, Column] = {TARGET: self._class_numbers(pictures)} if need_targets else {}
        x, notes = pixels_of([picture.file for picture in pictures], Form(*self.shape))
        return Examples(
            {INPUT: x, **targets},
            dict.fromkeys([INPUT, *targets], pictures[0].file),
            np.arange(len(pictures)),
            "row",
            notes=listing.notes + notes,
            names=[str(picture.file.path) for picture in pictures],
        )

    def describe(self) -> list[str]:
        (channels, height, width), labels = self.shape, self.target.labels
        shown = ", ".join(labels[:_SHOWN_CLASSES]) + ", ..." * (len(labels) > _SHOWN_CLASSES)
        return [
            f"Pictures: {'grey' if channels == 1 else 'colour'}, {height} high and {width} wide.",
            f"{len(labels):,} classes: {shown}",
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


def usual_form(pictures: Sequence[Picture]) -> Form:
    """Grey if all are, and of the commonest size; of sizes that are as common, the first seen."""
    forms = [form_of(picture.file) for picture in pictures]
    (height, width), _ = Counter(form[1:] for form in forms).most_common(1)[0]
    return Form(max(form.channels for form in forms), height, width)


def likely_form(files: Sequence[DataFile]) -> Form:
    """The usual form of a sample of the pictures, from their headers."""
    pictures = list_pictures(files).pictures
    return usual_form(pictures[:: len(pictures) // _SURVEYED + 1])
