"""A job with its data read and every check passed: all that a process needs to take part."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.data.batches import Batches
from singa_py.data.encoding import Encoding, Quantity
from singa_py.data.feed import Dataset
from singa_py.data.loading import Absent
from singa_py.job.building.batches import augmented, batches_of, check_crops
from singa_py.job.building.initial import initial_tensors
from singa_py.job.building.models import fit_model
from singa_py.job.building.snapshots import check_snapshots
from singa_py.job.memory import Load, check_memory
from singa_py.job.sources.code import Code
from singa_py.job.sources.sources import load_source
from singa_py.job.spec.identity import resolved
from singa_py.job.spec.schema import Job, default_grain
from singa_py.kernels.runtime.program import ceil_div
from singa_py.nn.model import Model
from singa_py.run import digest
from singa_py.step.weights import TRAINED

MOST_STEPS = 2**32  # a step is one word of a random draw's address


@dataclass(frozen=True, eq=False)
class Training:
    job: Job
    model: Model
    data: dict[str, Dataset]
    code: Code | None
    """The model's, if it is written in Python."""
    facts: dict[str, Any]
    batches: Batches
    steps: int
    grain: int
    initial: dict[str, np.ndarray]
    """The tensors that `model.init_from` gives. A float32 sparse table stays in its file."""
    record: dict[str, Any]
    """The job as the run folder stores it."""
    encoding: Encoding
    remarks: list[str]
    """What the reader inferred and noticed, as lines to print."""
    absent: list[Path]
    """The files that were not there to read."""

    def grains(self, step: int) -> int:
        return ceil_div(self.batches.size(step), self.grain)

    def rate(self, step: int) -> float:
        updater, first = self.job.updater, self.job.train.first_step or 0
        return updater.schedule.rate(updater.lr, first + step, first + self.steps)


def prepare(job: Job, load: Load | None = None, may_lack_files: bool = False) -> Training:
    """Raises JobError for anything that could be known to be wrong before training.

    With `may_lack_files`, the result may hold blanks, and is only for describing the model.
    """
    absent = Absent(may_lack_files)
    source, train = load_source(job, absent), job.train
    batches = batches_of(job, len(source.splits["train"]))
    grain = train.grain or default_grain(train.batch)
    steps = train.steps or (train.epochs or 1) * batches.per_epoch
    if steps > MOST_STEPS:
        key = "train.steps" if train.steps else "train.epochs"
        raise job.origin.error(
            key, f"{steps:,} steps is past the limit. Use {MOST_STEPS:,} at most."
        )
    check_snapshots(job, steps)
    check_crops(job, source)
    model, data, code = fit_model(job, source, grain)
    data["train"] = augmented(job, data["train"])
    if isinstance(source.encoding.target, Quantity) and job.model.reads_y:
        model.metric_layout.rmse_unit = source.encoding.target.scale
    _check_trainable(job, model)
    check_memory(job, model, min(grain, max(map(len, data.values()))), load)
    _check_early_stopping(job, model, data)
    initial, origins = initial_tensors(job, model.declarations, absent)
    fingerprints = dict(source.fingerprints)
    if initial:
        fingerprints["init_from"] = digest(initial)
    if code:
        fingerprints["model"] = code.fingerprint
    record = resolved(job, steps=steps, grain=grain, fingerprints=fingerprints)
    notes = [f"{split}: {note}" for split, each in source.splits.items() for note in each.notes]
    return Training(
        job=job,
        model=model,
        data=data,
        code=code,
        facts=source.facts,
        batches=batches,
        steps=steps,
        grain=grain,
        initial=initial,
        record=record,
        encoding=source.encoding,
        remarks=[
            *job.origin.notices,
            *source.encoding.describe(),
            *notes,
            *origins,
            *absent.describe(),
        ],
        absent=absent.paths,
    )


def _check_trainable(job: Job, model: Model) -> None:
    if not model.declarations.size(*TRAINED):
        problem = "there is nothing to train. Add a layer with parameters that are not frozen."
        raise job.origin.error("model.python" if job.model.python else "model.layers", problem)


def _check_early_stopping(job: Job, model: Model, data: dict[str, Dataset]) -> None:
    if (rule := job.train.early_stopping) is None:
        return
    if "validation" not in data:
        raise job.origin.error(
            "train.early_stopping",
            "needs a validation set, as choosing by the test set would spoil it. "
            "Add data.validation.",
        )
    if rule.metric not in (known := model.metric_layout.metric_names):
        problem = f"this model has no metric {rule.metric!r}. Use one of {known}."
        raise job.origin.error("train.early_stopping.metric", problem)
