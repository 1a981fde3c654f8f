"""A job's examples from stores, and the scaling that a job states."""

import itertools
import math

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.singa.stores import KvFileEncoding, StoreEncoding, TextFileEncoding
from singa_py.data.loading import Source, fingerprints_of, with_holdout
from singa_py.data.normalize import Scaling
from singa_py.data.sparse import SparseRows
from singa_py.job.memory import check_batch
from singa_py.job.sources.absent import Absent
from singa_py.job.spec.schema import Job


def load(job: Job, files: dict[str, list[DataFile]], absent: Absent) -> Source:
    shape = job.data.shape
    assert shape is not None
    check_batch(job, "data.shape", 4 * math.prod(shape) + 16)  # with its label and place
    encoding, splits = _encoding(job, shape, job.data.header), {}
    for split, own in files.items():
        if absent.lacks(*(file.path for file in own)):
            splits[split] = _blank(encoding, job.train.batch, own[0])
        else:
            splits[split] = encoding.read(own, need_targets=True)
    if not absent.lacks(*(file.path for file in files["train"])):
        splits = with_holdout(job, splits)
    return Source(splits, {}, fingerprints_of(splits), encoding)


def _encoding(job: Job, shape: tuple[int, ...], header: bool | None) -> StoreEncoding:
    labelled = job.data.labelled is not False
    if job.data.format != "textfile":
        return KvFileEncoding(shape=shape, labelled=labelled)
    delimiters = job.data.delimiters
    return TextFileEncoding(shape=shape, labelled=labelled, delimiters=delimiters, header=header)


def _blank(encoding: StoreEncoding, count: int, file: DataFile) -> Examples:
    columns: dict[str, Column] = {INPUT: np.zeros((count, *encoding.shape), np.uint8)}
    if encoding.labelled:
        columns[TARGET] = np.zeros(count, np.int64)
    return Examples(columns, dict.fromkeys(columns, file), np.arange(count), encoding.unit)


def fixed_scaling(job: Job, x: Column | None, absent: Absent) -> Scaling:
    """`data.scale` goes into the divisor."""
    data = job.data
    if x is None or isinstance(x, list) or (isinstance(x, SparseRows) and data.mean):
        problem = '"fixed" is for an array x, and sparse rows take no mean. Use another.'
        raise job.origin.error("data.normalize", problem)
    mean, std = np.broadcast_arrays(
        _stated(job, "mean", 0, x.shape[1:], absent), _stated(job, "std", 1, x.shape[1:], absent)
    )
    with np.errstate(all="ignore"):
        shift = mean.astype(np.float32)
        divisor = (std / (1 if data.scale is None else data.scale)).astype(np.float32)
    if not np.isfinite(shift).all():
        raise job.origin.error("data.mean", "is too large for a float32. Correct it.")
    if (wrong := (divisor == 0) | ~np.isfinite(divisor)).any():
        at = int(wrong.argmax())
        raise job.origin.error(
            "data.scale" if std[at] and data.scale is not None else "data.std",
            f"{f'at value {at}, ' * (len(std) > 1)}the inputs would be divided by {divisor[at]}. "
            "Give 1 to leave them as they are.",
        )
    return Scaling(shift, divisor)


def _stated(job: Job, key: str, usual: int, shape: tuple[int, ...], absent: Absent) -> np.ndarray:
    """One float64 for all of an example's values, or one for each from a store of one record."""
    stated = getattr(job.data, key)
    if not isinstance(stated, str):
        return np.array([usual if stated is None else stated], np.float64)
    file = DataFile(job.data.path(stated), job.origin.where(f"data.{key}"))
    if absent.lacks(file.path):
        return np.array([usual], np.float64)
    records = list(itertools.islice(_encoding(job, shape, None).records(file, labelled=False), 2))
    if len(records) != 1:
        raise file.error(
            f"holds {'several records' if records else 'no record'}. Name a file of one, such as "
            "`singa-py convert` writes with --mean."
        )
    return records[0].values.astype(np.float64)
