"""CIFAR's binary batches: for each picture, one or two bytes of labels and then three planes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.images.images import ENDINGS, ImageEncoding
from singa_py.data.loading import Request, Source, read_splits

_SHAPE = 3, 32, 32


class _Variant(NamedTuple):
    classes: int
    label_bytes: int
    """CIFAR-100 has a coarse label before the fine one, which is the target."""
    names_file: str


_VARIANTS = _Variant(10, 1, "batches.meta.txt"), _Variant(100, 2, "fine_label_names.txt")


class CifarEncoding(ImageEncoding, tag="cifar", frozen=True, kw_only=True):
    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        if files[0].path.is_dir() or files[0].path.name.lower().endswith(ENDINGS):
            return super().read(files, need_targets)
        batches, classes = [], len(self.target.labels)
        for file in files:
            kind, records = _records(file)
            if kind.classes != classes:
                raise file.error(
                    f"this is CIFAR-{kind.classes}, but training began with CIFAR-{classes}. "
                    "Give batches of one kind."
                )
            batches.append(records)
        x = np.concatenate([batch[:, kind.label_bytes :] for batch in batches])
        y = np.concatenate([batch[:, kind.label_bytes - 1] for batch in batches], dtype=np.int64)
        return Examples.of({INPUT: x.reshape(-1, *_SHAPE), TARGET: y}, files[0])


def load(request: Request) -> Source:
    return read_splits(request, fit(request.files["train"][0]))


def fit(first: DataFile) -> CifarEncoding:
    """Class names come from the text file beside the batches. Without it they are numbers."""
    kind, _ = _records(first)
    names = DataFile(first.path.with_name(kind.names_file), first.named_by)
    labels = list(map(str, range(kind.classes)))
    if names.path.exists():
        with names.open() as stream:
            labels = stream.read().decode("utf-8-sig", errors="replace").split()
        if not len(labels) == len(set(labels)) == kind.classes:
            raise names.error(f"must list {kind.classes} different names. Correct or remove it.")
    return CifarEncoding(target=Classes(labels), shape=_SHAPE)


def _records(file: DataFile) -> tuple[_Variant, np.ndarray]:
    with file.open() as stream:
        content = np.frombuffer(stream.read(), np.uint8)
    problem = f"its {len(content):,} bytes are not a whole number of CIFAR's records"
    for kind in _VARIANTS:
        size = kind.label_bytes + math.prod(_SHAPE)
        if len(content) and len(content) % size == 0:
            records = content.reshape(-1, size)
            if not (wrong := records[:, kind.label_bytes - 1] >= kind.classes).any():
                return kind, records
            problem = f"row {wrong.argmax()} has a label that CIFAR-{kind.classes} lacks"
    raise file.error(
        f"{problem}. Download the binary version again or, if this is a KVFile, set "
        'data.format = "kvfile" and data.shape.'
    )
