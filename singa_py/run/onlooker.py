"""A run's folder as other commands see it. They take no lock and write nothing."""

from pathlib import Path

from singa_py.errors import JobError
from singa_py.run import checkpoints, stored_job
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.folder import CHECKPOINTS, JOB, RESULT
from singa_py.run.tensors import Malformed


class Onlooker:
    def __init__(self, path: Path) -> None:
        job = stored_job.read(path / JOB)
        if job is None:
            problem = "is not the folder of a run" if path.exists() else "does not exist"
            raise JobError(f"{path} {problem}. Name a folder that `singa-py train --out` wrote.")
        self.path, self.job = path, job
        self.is_finished = (path / RESULT).exists()
        self.mode = job.get("train", {}).get("mode", "sync")
        self.saved = checkpoints.newest_first(path / CHECKPOINTS)

    def checkpoint(self, step: int) -> Checkpoint:
        try:
            return checkpoints.read(self.saved[step])[0]
        except FileNotFoundError:
            raise Malformed("the run has just pruned it") from None
