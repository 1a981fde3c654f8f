"""A job's training batches: the order of their examples, and their random crops and flips."""

from dataclasses import replace

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.batches import Batches, Lanes, Wrapping
from singa_py.data.feed import Augmentation, Dataset
from singa_py.data.formats.images.images import ImageEncoding
from singa_py.data.formats.images.listed import PictureTableEncoding
from singa_py.data.loading import Source
from singa_py.job.spec.schema import Job
from singa_py.random import Stream

_RESIZED = (ImageEncoding, PictureTableEncoding)
_NOT_IMAGES = "is for images: an x of bytes or floats, as (N, H, W) or (N, C, H, W). Remove it."


def batches_of(job: Job, examples: int) -> Batches:
    train, stream = job.train, Stream(job.seed)
    if train.order == "wrap":
        skip = stream.split("skip").integers(1, 0, (train.random_skip or 0) + 1).item()
        return Wrapping(examples, train.batch, None, skip=skip)
    if train.order == "lanes":
        batches: Batches = Lanes(examples, train.batch, None, context=job.data.context or 1)
        key, cure = "train.order", "Give more text, or lower train.batch or data.context."
    else:
        shuffle = stream.split("shuffle") if train.shuffle else None
        batches = Batches(examples, train.batch, shuffle, train.drop_last)
        key, cure = "train.drop_last", "Use a smaller train.batch."
    if batches.per_epoch < 1:
        raise job.origin.error(key, f"leaves no batch of the {examples:,} examples. {cure}")
    return batches


def check_crops(job: Job, source: Source) -> None:
    """Refuse keys for images that do not fit the data, which is known only once it is read."""
    data, x = job.data, source.splits["train"].columns.get(INPUT)
    if data.resize is not None and type(source.encoding) not in _RESIZED:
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
    """The training set, with the job's random crops and flips."""
    if not (key := _augmenting_key(job)):
        return train
    if train.scaling is None:
        raise job.origin.error(key, _NOT_IMAGES)
    stream = Stream(job.seed).split("augment")
    augmentation = Augmentation(job.data.crop or 0, bool(job.data.flip), stream)
    return replace(train, augmentation=augmentation)


def _augmenting_key(job: Job) -> str | None:
    return next((f"data.{x}" for x in ("crop", "crop_to", "flip") if getattr(job.data, x)), None)
