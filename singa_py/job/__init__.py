"""Job files: their schema, and building everything that a run needs from one."""

from singa_py.job.building.training import Training as Training
from singa_py.job.building.training import TrainingSpec as TrainingSpec
from singa_py.job.building.training import prepare as prepare
from singa_py.job.spec.load import load_job as load_job
from singa_py.job.spec.schema import Job as Job

__all__: list[str] = []
