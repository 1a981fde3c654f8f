"""A job's examples from LIBSVM files. Its loss says whether the labels are classes."""

from singa_py.data.encoding import Classes, Quantity
from singa_py.data.files import DataFile
from singa_py.data.formats import libsvm
from singa_py.data.formats.libsvm_text import Lines, read_lines
from singa_py.data.loading import Source, fingerprints_of, holdout_rows
from singa_py.job.spec.schema import Job
from singa_py.nn.losses import Mse


def load(job: Job, files: dict[str, list[DataFile]]) -> Source:
    lines = {split: read_lines(own) for split, own in files.items()}
    if job.data.holdout is not None:
        whole = lines["train"]
        lines["train"], lines["test"] = map(whole.take, holdout_rows(job, len(whole.x)))
    encoding = libsvm.fit(lines["train"], _target(job, lines["train"]))
    splits = {split: encoding.encode(own, need_targets=True) for split, own in lines.items()}
    return Source(splits, {}, fingerprints_of(splits), encoding)


def _target(job: Job, train: Lines) -> Classes | Quantity | None:
    if job.model.python or not job.model.reads_y:
        return None
    is_quantity = isinstance(job.model.full_loss, Mse)
    return libsvm.fit_quantity(train) if is_quantity else libsvm.fit_classes(train)
