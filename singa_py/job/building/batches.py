"""The order in which a job takes its training examples."""

from singa_py.data.batches import Batches, Lanes, Wrapping
from singa_py.job.spec.schema import Job
from singa_py.random import Stream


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
