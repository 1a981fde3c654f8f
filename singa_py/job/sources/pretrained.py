"""The pretrained model that a job names."""

from singa_py.hub import Repository
from singa_py.job.spec.schema import Job


def repository_of(job: Job) -> Repository:
    assert job.model.pretrained is not None
    return Repository(job.model.pretrained, job.origin.where("model.pretrained"))
