"""A job's examples from picture files, or from CIFAR's batches, and their augmentation."""

from dataclasses import replace

import numpy as np

from singa_py.data import cifar
from singa_py.data.augment import Augmentation
from singa_py.data.encoding import Classes
from singa_py.data.feed import Dataset
from singa_py.data.files import DataFile
from singa_py.data.images import ImageEncoding, usual_form
from singa_py.data.picture_files import Listing, classes_of, list_pictures
from singa_py.job.schema import Job
from singa_py.job.splits import Source, fingerprints_of, holdout_rows, with_holdout
from singa_py.random import Stream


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


def augmented(job: Job, source: Source, train: Dataset) -> Dataset:
    """The training set with the job's crops and flips, in whatever format its images came."""
    data, x = job.data, train.columns.get("x")
    if data.resize is not None and type(source.encoding) is not ImageEncoding:
        raise job.origin.error("data.resize", "is for picture files, and none is given. Remove it.")
    padding, flip = data.crop or 0, bool(data.flip)
    if not padding and not flip:
        return train
    if not isinstance(x, np.ndarray) or x.ndim not in (3, 4) or train.scaling is None:
        raise job.origin.error(
            "data.crop" if padding else "data.flip",
            "is for images: an x of bytes or floats, as (N, H, W) or (N, C, H, W). Remove it.",
        )
    if padding >= min(x.shape[-2:]):
        raise job.origin.error(
            "data.crop",
            f"is the padding, and {padding} pixels could push all of an image of {x.shape[-2]} x "
            f"{x.shape[-1]} out of view. Lower it: an eighth of the side is usual.",
        )
    stream = Stream(job.seed).split("augment")
    return replace(train, augmentation=Augmentation(padding, flip, stream))
