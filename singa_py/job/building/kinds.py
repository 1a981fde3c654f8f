"""The choice between the kinds of model, and the grain that goes with a model."""

from singa_py.data.loading import Source
from singa_py.job.building.earlier import Earlier
from singa_py.job.building.models import Fitted, fit_model
from singa_py.job.spec.schema import MAX_DEFAULT_GRAIN, Job, default_grain
from singa_py.nn.model import Model


def fit(job: Job, source: Source, earlier: Earlier | None) -> Fitted:
    """The job's model, built for its data. A kind's code is imported only by its own jobs."""
    match job.model.kind:
        case "pretrained":
            from singa_py.job.building.pretrained import fit_pretrained

            return fit_pretrained(job, source)
        case "torch":
            from singa_py.job.building.modules.fitting import fit_module

            return fit_module(job, source, earlier)
    return fit_model(job, source, job.train.grain or default_grain(job.train.batch), earlier)


def grain_for(job: Job, model: Model) -> tuple[int, list[str]]:
    """The grain, and a remark if it is not the usual default.

    Models that come from other libraries were designed for examples that see their whole batch.
    """
    train = job.train
    crosses_examples = any(node.op.crosses_examples for node in model.sample_graph._nodes)
    if train.grain or job.model.kind in ("layers", "python") or not crosses_examples:
        return train.grain or default_grain(train.batch), []
    grain = min(train.batch, MAX_DEFAULT_GRAIN)
    return grain, [
        f"The examples of a grain see each other in this model, so train.grain is {grain}. "
        "A smaller one gives work to more workers, and changes the result."
    ]
