"""When and where `train.snapshot` is written. Steps are counted from the run's own start."""

import re

from singa_py.job.spec.schema import Job, Train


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
    train = job.train
    for path in job.model.initial_paths:
        shown = [int(digits) - (train.first_step or 0) for digits in re.findall(r"\d{1,12}", path)]
        due = [n for n in shown if n > 0 and next_snapshot(train, n - 1, last) == n]
        if any(snapshot_path(train, step) == path for step in (*due, last)):
            problem = f"would replace {path}, which the run starts from. Choose another place."
            raise job.origin.error("train.snapshot", problem)
