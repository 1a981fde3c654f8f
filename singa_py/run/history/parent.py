"""The checkpoint that a branch starts from, and the copy of it that the branch keeps.

The copy is a run folder of its own, cut back to that checkpoint.
"""

import hashlib
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from singa_py.errors import JobError
from singa_py.run import checkpoints, durable, files, stored_job, tensors, trail
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.history.kept import read_kept, state_of
from singa_py.run.history.lengthening import going_on, has_short_round, metrics_until
from singa_py.run.view import RunView

FINGERPRINT = "parent"


class Parent(NamedTuple):
    folder: Path
    """Where it was read: the run itself, or a copy."""
    checkpoint: Checkpoint
    """As a longer run would have written it."""
    job: dict[str, Any]
    fingerprint: str


def read_parent(folder: Path, step: int | None) -> Parent:
    def read(path: Path) -> Parent:
        checkpoint, text = checkpoints.read(path)
        job = stored_job.migrated(tomllib.loads(text), text)
        return Parent(folder, going_on(checkpoint), job, _fingerprint(checkpoint))

    return read_kept(folder, _chosen(folder, step), read)[0]


def copy_parent(folder: Path, step: int | None, target: Path) -> list[str]:
    """Make `target` a copy of the run as it was at this step. Returns remarks for the user."""

    def copy(path: Path) -> Checkpoint:
        shutil.rmtree(target, ignore_errors=True)
        (target / files.CHECKPOINTS).mkdir(parents=True)
        checkpoint = checkpoints.copy(path, target / files.CHECKPOINTS)
        job_text = checkpoints.read_job_text(target / files.CHECKPOINTS / path.name)
        (target / files.JOB).write_bytes(job_text.encode())
        return checkpoint

    chosen = _chosen(folder, step)
    checkpoint, remarks = read_kept(folder, chosen, copy)
    if step is None and chosen is not None:
        remarks.append(f"{folder} ended with a short round, so the branch starts before that.")
    for name in (files.DESCRIPTION, files.FROZEN, files.TRAIL):
        with suppress(FileNotFoundError):
            shutil.copyfile(folder / name, target / name)
    trail.truncate(target / files.TRAIL, checkpoint.step, remarks.append)
    (target / files.METRICS).write_bytes(metrics_until(folder / files.METRICS, checkpoint, True))
    with suppress(FileNotFoundError):
        shutil.copytree(folder / files.SOURCES, target / files.SOURCES)
    while (folder := folder / files.PARENT).is_dir() and (folder / files.JOB).exists():
        (target := target / files.PARENT).mkdir()  # of earlier ancestors, only the jobs
        shutil.copyfile(folder / files.JOB, target / files.JOB)
    return remarks


def keep_copy(run: Path, parent: Parent, check: durable.Check) -> None:
    """Give the branch in `run` its copy, whole or not at all."""
    target, partial = run / files.PARENT, run / (files.PARENT + durable.PARTIAL)
    if copied_step(target) == parent.checkpoint.step:
        return
    copy_parent(parent.folder, parent.checkpoint.step, partial)
    for path in (*partial.rglob("*"), partial):
        durable.sync(path)
    check()
    shutil.rmtree(target, ignore_errors=True)
    partial.replace(target)
    durable.sync(run)


def copied_step(copy: Path) -> int | None:
    """None unless this folder is a copy with its checkpoint."""
    return next(iter(checkpoints.newest_first(copy / files.CHECKPOINTS)), None)


def ancestry(run: Path) -> list[str]:
    """The RUN@STEP that the run branched from, the one that this branched from, and so on."""
    found = []
    with suppress(JobError, OSError):
        while named := (stored_job.read(run / files.JOB) or {}).get("train", {}).get("branch_from"):
            found.append(str(named))
            run /= files.PARENT
    return found


def _chosen(folder: Path, step: int | None) -> int | None:
    """By default the newest, but no longer run passes through the end of a short round."""
    saved = list(RunView(folder).saved.items())
    if step is None and len(saved) > 1:
        newest = checkpoints.read_heading(saved[0][1])
        return saved[1][0] if newest and has_short_round(newest) else None
    return step


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of the step and the weights, however their rows are cut into files."""
    ids, values = hashlib.sha256(), hashlib.sha256()
    for rows in checkpoint.chain.merged():
        if rows.key.startswith("model/"):
            ids.update(rows.ids.tobytes())
            values.update(rows.values.tobytes())
    dense = tensors.digest(state_of(checkpoint, "model"))
    return files.checksum_of([checkpoint.step, dense, ids.hexdigest(), values.hexdigest()])
