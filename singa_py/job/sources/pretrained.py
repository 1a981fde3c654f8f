"""The pretrained model that a job names."""

from singa_py.data.loading import PretrainedInputs
from singa_py.hub import Repository
from singa_py.job.spec.schema import Job
from singa_py.pretrained.families import AnyFamily, family_of
from singa_py.pretrained.families.family import Decoder, PictureFamily


def repository_of(job: Job) -> Repository:
    assert job.model.pretrained is not None
    return Repository(job.model.pretrained, job.origin.where("model.pretrained"))


def inputs_of(job: Job) -> PretrainedInputs:
    """Raises JobError if the model cannot do the job's task, before any data is read."""
    repository, model, text = repository_of(job), job.model, job.data.text
    family = family_of(repository)
    _check_task(job, family)
    assert model.task is not None
    texts = (text,) if isinstance(text, str) else text or ()
    inputs = PretrainedInputs(repository, model.task, texts, model.max_tokens)
    if isinstance(family, PictureFamily):
        return inputs._replace(channels=family.num_channels)
    return inputs._replace(
        most_tokens=family.most_tokens, vocab_size=family.vocab_size, has_types=family.has_types
    )


def _check_task(job: Job, family: AnyFamily) -> None:
    task, name = job.model.task, family.class_name
    if task == "generate" and not isinstance(family, Decoder):
        problem = f'a {name} cannot generate. Choose a GPT-2, Llama or Qwen2, or "classify".'
        raise job.origin.error("model.task", problem)
    if task == "embed" and family.reads != "text":
        problem = f'"embed" learns from pairs of texts, and a {name} reads pictures. Change either.'
        raise job.origin.error("model.task", problem)
    if job.model.max_tokens and family.reads != "text":
        raise job.origin.error("model.max_tokens", f"a {name} reads pictures. Remove it.")
    if job.data.text and family.reads != "text":
        raise job.origin.error("data.text", f"a {name} reads pictures. Name a model of text.")
