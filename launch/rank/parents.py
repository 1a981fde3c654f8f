"""How a branch's processes come to read the same checkpoint of a parent that may be training."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from singa_py.errors import JobError
from singa_py.job import Job
from singa_py.job.spec.load import reading_parent_in, resuming
from singa_py.launch.specs import ProcessSpec
from singa_py.run.files import PARENT
from singa_py.run.history.kept import split_step
from singa_py.run.history.parent import copy_parent


@contextlib.contextmanager
def with_copied_parent(job: Job, spec: ProcessSpec) -> Iterator[tuple[Job, ProcessSpec]]:
    """The job on a copy of its parent's checkpoint, and a spec with which a child finds that.

    The parent could prune it while the data is read, and the run's folder is made only later.
    """
    run = spec.run
    if job.train.branch_from and run.out:
        job = resuming(job, Path(run.out))
    if run.parent:
        job = reading_parent_in(job, Path(run.parent))
    if not job.train.branch_from or job.origin.parent or not spec.coordinates:
        yield job, spec
        return
    folder, step = split_step(job.train.branch_from)
    if os.path.realpath(folder) == os.path.realpath(run.out):
        raise JobError(f"A branch of {run.out} needs a folder of its own. Name one with --out.")
    with TemporaryDirectory(prefix="singa-py-parent-") as scratch:
        copy = Path(scratch, PARENT)
        for remark in copy_parent(folder, step, copy):
            print(remark, flush=True)
        yield reading_parent_in(job, copy), spec._replace(run=run._replace(parent=str(copy)))
