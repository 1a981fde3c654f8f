"""A job's examples from text."""

import numpy as np

from singa_py.data.encoding import TextEncoding
from singa_py.data.files import DataFile
from singa_py.data.formats import text
from singa_py.data.loading import Source, held_out_count, source_of
from singa_py.job.memory import check_batch
from singa_py.job.sources.absent import Absent
from singa_py.job.spec.schema import Job

_Texts = dict[str, np.ndarray]


def load(job: Job, files: dict[str, list[DataFile]], absent: Absent) -> Source:
    context, listed = job.data.context, job.data.vocabulary
    assert context is not None
    first = {split: own[0] for split, own in files.items()}
    vocabulary, texts = _by_file(job, listed, files, absent) if listed else _by_characters(files)
    if job.data.holdout is not None and not absent.paths:
        kept = len(texts["train"]) - held_out_count(job, len(texts["train"]))
        texts["train"], texts["test"] = np.split(texts["train"], [kept])
        first["test"] = first["train"]
    splits = {
        split: text.windows(ids, context, first[split], split == "train")
        for split, ids in texts.items()
    }
    encoding = TextEncoding(vocabulary=vocabulary, context=context, is_bytes=bool(listed))
    return source_of(splits, {"vocabulary": vocabulary}, encoding)


def _by_characters(files: dict[str, list[DataFile]]) -> tuple[str, _Texts]:
    """The vocabulary is the characters of all splits, in the order of their bytes."""
    texts = {
        split: np.concatenate([text.read_characters(file) for file in own])
        for split, own in files.items()
    }
    known = np.unique(np.concatenate([np.unique(codes) for codes in texts.values()]))
    ids: _Texts = {split: known.searchsorted(codes) for split, codes in texts.items()}
    return "".join(map(chr, known)), ids


def _by_file(
    job: Job, name: str, files: dict[str, list[DataFile]], absent: Absent
) -> tuple[str, _Texts]:
    listing = DataFile(job.data.path(name), job.origin.where("data.vocabulary"))
    is_unlisted = absent.lacks(listing.path)
    vocabulary, texts = "\n" if is_unlisted else text.read_vocabulary(listing), {}
    for split, own in files.items():
        if absent.lacks(*(file.path for file in own)) or is_unlisted:
            window = (job.data.context or 0) + 1
            check_batch(job, "data.context", 16 * window)  # ids, and the places of their windows
            texts[split] = np.zeros(job.train.batch * window, np.int64)
        else:
            texts[split] = text.read_ids(own, vocabulary, is_bytes=True)
    return vocabulary, texts
