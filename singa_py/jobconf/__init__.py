"""Translates a job.conf of Apache SINGA v0.3 into the plain data of an ordinary job."""

from singa_py.jobconf.translation import Translation as Translation
from singa_py.jobconf.translation import is_job_conf as is_job_conf
from singa_py.jobconf.translation import translate as translate

__all__: list[str] = []
