"""What guessing would score, which `train` prints beside a model's accuracy."""

import numpy as np

from singa_py.column_names import MASK, TARGET
from singa_py.data.encoding import Classes, Encoding
from singa_py.data.feed import Dataset
from singa_py.data.ragged import flat
from singa_py.job.spec.schema import Job
from singa_py.mapped import chunks
from singa_py.nn.losses import BinaryCrossEntropy, CrossEntropy

_LABELS_AT_A_TIME = 1 << 16


def baselines(job: Job, encoding: Encoding, data: dict[str, Dataset]) -> dict[str, float]:
    """The accuracy of always guessing each held-out set's commonest class, if it has classes."""
    loss = None if job.model.python else job.model.full_loss
    is_binary = isinstance(loss, BinaryCrossEntropy)
    if isinstance(loss, CrossEntropy):
        has_classes = loss.top_k == loss.accuracy_scale == 1
    else:
        has_classes = is_binary or (loss is None and isinstance(encoding.target, Classes))
    if not has_classes:
        return {}
    held_out = {split: own for split, own in data.items() if split != "train"}
    is_soft = job.model.has_soft_labels
    return {split: _share(own, is_binary, is_soft) for split, own in held_out.items()}


def _share(dataset: Dataset, is_binary: bool, is_soft: bool) -> float:
    y, mask = flat(dataset.columns[TARGET]), flat(dataset.columns.get(MASK))
    assert isinstance(y, np.ndarray)
    if is_soft:
        y = np.concatenate([part.argmax(-1) for part in chunks(y)])
    # Each output of a binary loss has two classes of its own.
    outputs = y.shape[-1] if is_binary else 1
    totals = np.zeros(2 * outputs if is_binary else max(0, int(y.max())) + 1)
    step = max(1, _LABELS_AT_A_TIME // y[0].size)
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        labels = ((y[rows] > 0.5) + 2 * np.arange(outputs) if is_binary else y[rows]).ravel()
        weights = mask[rows].repeat(outputs) if isinstance(mask, np.ndarray) else 1
        totals += np.bincount(labels.clip(0), weights * (labels >= 0), len(totals))
    return float(totals.reshape(outputs, -1).max(1).sum() / (totals.sum() or 1))
