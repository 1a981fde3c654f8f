"""A job's examples from picture files, or from CIFAR's batches, and their augmentation."""

from dataclasses import replace

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.augment import Augmentation
from singa_py.data.encoding import Classes
from singa_py.data.feed import Dataset
from singa_py.data.files import DataFile
from singa_py.data.formats.images import cifar
from singa_py.data.formats.images.images import ImageEncoding, usual_form
from singa_py.data.formats.images.picture_files import Listing, classes_of, list_pictures
from singa_py.data.loading import Source, fingerprints_of, holdout_rows, with_holdout
from singa_py.job.spec.schema import Job
from singa_py.random import Stream

_NOT_IMAGES = "is for images: an x of bytes or floats, as (N, H, W) or (N, C, H, W). Remove it."


def load(job: Job, files: dict[str, list[DataFile]]) -> Source:
    listings = {split: list_pictures(own) for split, own in files.items()}
    pictures, notes = listings["train"]
    classes_of(pictures)  # a misplaced picture is refused, whether or not it is held out
    if job.data.holdout is not None:
        kept, held = ([pictures[i] for i in rows] for rows in holdout_rows(job, len(pictures)))
        listings |= {"train": Listing(kept, notes), "test": Listing(held, [])}
    pictures, resize = listings["train"].pictures, job.data.resize
    channels, *usual = usual_form(pictures)
    height, width = (resize, resize) if isinstance(resize, int) else resize or usual
    encoding = ImageEncoding(target=Classes(classes_of(pictures)), shape=(channels, height, width))
    splits = {split: encoding.encode(own, need_targets=True) for split, own in listings.items()}
    return Source(splits, {}, fingerprints_of(splits), encoding)


def load_cifar(job: Job, files: dict[str, list[DataFile]]) -> Source:
    encoding = cifar.fit(files["train"][0])
    splits = {split: encoding.read(own, need_targets=True) for split, own in files.items()}
    splits = with_holdout(job, splits)
    return Source(splits, {}, fingerprints_of(splits), encoding)


def check_crops(job: Job, source: Source) -> None:
    data, x = job.data, source.splits["train"].columns.get(INPUT)
    if data.resize is not None and type(source.encoding) is not ImageEncoding:
        raise job.origin.error("data.resize", "is for picture files, and none is given. Remove it.")
    if not (key := _augmenting_key(job)):
        return
    if not isinstance(x, np.ndarray) or x.ndim not in (3, 4):
        raise job.origin.error(key, _NOT_IMAGES)
    height, width = x.shape[-2:]
    if (data.crop or 0) >= min(height, width):
        raise job.origin.error(
            "data.crop",
            f"is the padding, and {data.crop} pixels could push all of an image of {height} x "
            f"{width} out of view. Lower it: an eighth of the side is usual.",
        )
    if (data.crop_to or 0) > min(height, width):
        problem = f"{data.crop_to} is more than a side of the {height} x {width} images. Lower it."
        raise job.origin.error("data.crop_to", problem)


def augmented(job: Job, train: Dataset) -> Dataset:
    """The training set with the job's crops and flips, in whatever format its images came."""
    if not (key := _augmenting_key(job)):
        return train
    if train.scaling is None:
        raise job.origin.error(key, _NOT_IMAGES)
    stream = Stream(job.seed).split("augment")
    augmentation = Augmentation(job.data.crop or 0, bool(job.data.flip), stream)
    return replace(train, augmentation=augmentation)


def _augmenting_key(job: Job) -> str | None:
    return next((f"data.{x}" for x in ("crop", "crop_to", "flip") if getattr(job.data, x)), None)
