"""When and where `train.snapshot` is written. Steps are counted from the run's own start."""

import glob
import re
from pathlib import Path

from singa_py.job.spec.schema import Job, Train
from singa_py.run import files, stored_job


def snapshot_path(train: Train, step: int) -> str | None:
    return train.snapshot and train.snapshot.replace("{step}", str((train.first_step or 0) + step))


def next_snapshot(train: Train, step: int, last: int) -> int:
    """The step of the first snapshot after `step`. The `last` step always has a snapshot."""
    if not (every := train.snapshot_every):
        return last
    start = (train.snapshot_after or 0) - (train.first_step or 0)
    return min(last, max(start, step + every - (step - start) % every))


def check_snapshots(job: Job, last: int) -> None:
    """Refuse a snapshot that would overwrite `model.init_from`, which a resumed run needs."""
    for path in job.model.initial_paths:
        if path in _snapshots_numbered_in(path, job.train, last):
            problem = f"would replace {path}, which the run starts from. Choose another place."
            raise job.origin.error("train.snapshot", problem)


def refuse_snapshots_in_runs(job: Job, last: int, out: Path) -> None:
    """Refuse a snapshot in the place of a file of any run. `out` is the job's own folder."""
    if not job.train.snapshot:
        return
    # A folder's name may have {step} in it, so that only one of the snapshots lands in a run.
    folders = Path(glob.escape(job.train.snapshot).replace("{step}", "*")).parents
    runs = [
        x for folder in folders if "*" in str(folder) for x in glob.glob(f"{folder}/{files.JOB}")
    ]
    for run in (str(out), *runs):
        for path in _snapshots_numbered_in(run, job.train, last):
            if owner := stored_job.run_that_owns(Path(path), out):
                problem = f"{path} is part of the run in {owner}. Choose another place."
                raise job.origin.error("train.snapshot", problem)


def _snapshots_numbered_in(text: str, train: Train, last: int) -> list[str]:
    """The paths of the last snapshot, and of those whose {step} is one of the numbers in `text`."""
    shown = [int(digits) - (train.first_step or 0) for digits in re.findall(r"\d{1,12}", text)]
    due = [n for n in shown if n > 0 and next_snapshot(train, n - 1, last) == n]
    return [path for step in (*due, last) if (path := snapshot_path(train, step))]
