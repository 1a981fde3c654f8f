"""Job files: their schema, and building everything that a run needs from one."""

from singa_py.job.load import load_job as load_job
from singa_py.job.schema import Job as Job
from singa_py.job.training import Training as Training
from singa_py.job.training import prepare as prepare

__all__: list[str] = []
