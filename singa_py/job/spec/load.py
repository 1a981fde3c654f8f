"""Reads a job file, applies its overrides, and returns a valid Job."""

import copy
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from singa_py.data.decoding import open_text
from singa_py.data.files import system_path
from singa_py.errors import JobError
from singa_py.hub import is_hub_name
from singa_py.job.spec.identity import identity
from singa_py.job.spec.inputs import is_stored_module, with_paths
from singa_py.job.spec.overrides import apply_override
from singa_py.job.spec.parsing import TooDeepError, check_depth, explain, parse
from singa_py.job.spec.rules import check_rules
from singa_py.job.spec.schema import PATH_KEYS, Job, JobFile, Origin, PathKind
from singa_py.job.spec.validate import InvalidKey, convert
from singa_py.run import files, stored_job
from singa_py.run.history.kept import split_step
from singa_py.run.history.lengthening import STEPS
from singa_py.run.history.parent import FINGERPRINT, copied_step
from singa_py.run.legacy import Legacy

if TYPE_CHECKING:
    from singa_py.jobconf import Translation

_MAX_BYTES = 1 << 20


class _Kept(Struct):
    legacy: tuple[Legacy, ...]


def load_job(
    path: Path,
    overrides: Sequence[str] = (),
    text: str | None = None,
    ranks: int | None = None,
    paths_from: str | None = None,
) -> Job:
    """Read and check a job file, with each KEY=VALUE of `overrides` applied in turn.

    Pass `text` if `read_job` has read the file already: a pipe can be read only once, and a file
    may be edited meanwhile. `ranks` is the number of MPI ranks, which overrides the number of
    workers in a job.conf. A TOML job's paths start from `paths_from`, or else from its own folder.
    """
    text = read_job(path) if text is None else text
    try:
        table = parse(text)
    except TooDeepError as error:
        raise JobError(f"{path}: {error}. Give a job file.") from None
    except ValueError as error:
        from singa_py import jobconf  # protobuf is slow to import

        if not jobconf.is_job_conf(path, text):
            raise JobError(f"{path}: not valid TOML: {explain(error, text)}") from None
    else:
        table = stored_job.migrated(table, text)
        return _job(table, Origin(str(path)), Path(paths_from or path.parent), overrides)
    return job_from_translation(jobconf.translate(str(path), text, ranks), overrides)


def resuming(job: Job, out: Path | None) -> Job:
    """The job with the `legacy`, commit and parent of the run in `out`, so that it resumes it."""
    path = out and out / files.JOB
    job = _with_new_epochs(job, path)
    stored = stored_job.read(path) if path and os.access(path, os.R_OK) else None
    if not (out and stored):
        return job
    if job.train.branch_from and is_copy_of(out / files.PARENT, job.train.branch_from):
        job = reading_parent_in(job, out / files.PARENT)
    name, _, revision = (job.model.pretrained or "").partition("@")
    begun = str(stored.get("model", {}).get("pretrained"))
    if is_hub_name(name) and revision in ("", "main") and begun.startswith(f"{name}@"):
        job = replace(job, model=replace(job.model, pretrained=begun))
    if not stored.get("legacy"):
        return job
    try:
        kept = convert({"legacy": stored["legacy"]}, _Kept).legacy
    except InvalidKey as error:
        raise Origin(str(path)).error(error.key, error.problem) from None
    return replace(job, legacy=tuple(dict.fromkeys([*kept, *job.legacy])))


def _with_new_epochs(job: Job, stored: Path | None) -> Job:
    """Lets `--set train.epochs` lengthen or branch a run by its own job file, which has steps."""
    overridden = job.origin.overridden
    if not job.fingerprints or "train.epochs" not in overridden or STEPS in overridden:
        return job
    is_same_run = stored and os.path.realpath(stored) == os.path.realpath(job.origin.file)
    if is_same_run or job.train.branch_from:
        return replace(job, train=replace(job.train, steps=None))
    return job


def reading_parent_in(job: Job, copy: Path) -> Job:
    return replace(job, origin=replace(job.origin, parent=os.path.abspath(copy)))


def is_copy_of(copy: Path, named: str) -> bool:
    """The run that is named may have gone on since the copy was made, or be gone."""
    folder, step = split_step(named)
    if (copied := copied_step(copy)) is None or step not in (None, copied):
        return False
    ours, theirs = (stored_job.read(run / files.JOB) for run in (copy, folder))
    if not (ours and theirs):
        return theirs is None
    return not stored_job.differences(identity(ours) | {STEPS: 0}, identity(theirs) | {STEPS: 0})


def job_from_dict(table: dict[str, Any], path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job that a file at `path` would describe if it held `table`."""
    return _job(table, Origin(str(path)), path.parent, overrides)


def job_from_translation(translation: "Translation", overrides: Sequence[str]) -> Job:
    """Paths in `overrides` are relative to the working folder, like the paths in a job.conf."""
    file, table, places, notices = translation
    return _job(table, Origin(file, places=places, notices=tuple(notices)), Path(), overrides)


def _job(table: dict[str, Any], origin: Origin, folder: Path, overrides: Sequence[str]) -> Job:
    try:
        check_depth(table)
    except TooDeepError as error:
        raise JobError(f"{origin.file}: {error}. Give a job file.") from None
    table = copy.deepcopy(table)
    overridden = tuple(apply_override(table, item, origin.file) for item in overrides)
    table, inputs = with_paths(table, Path(origin.file))
    origin = replace(origin, overridden=overridden, inputs=inputs)
    model, data = table.get("model"), table.get("data")
    if isinstance(model, dict) and "torch" in model and isinstance(data, dict):
        data.setdefault("normalize", "none")  # so that the weights serve the user's own inputs
    if isinstance(model, dict) and ("torch" in model or "pretrained" in model):
        model.setdefault("fast_algorithms", True)
    try:
        stated = convert(table, JobFile, free_form=("data.options", "model.options"))
        check_rules(stated)
    except InvalidKey as error:
        raise origin.error(error.key, error.problem) from None
    fields = asdict(stated)
    for key, kind in PATH_KEYS.items():
        section, name = key.split(".")
        if value := getattr(fields[section], name):
            fields[section] = replace(fields[section], **{name: _absolute(value, kind, folder)})
    job, file = Job(**fields, origin=origin), Path(origin.file)
    is_of_branch = file.name == files.JOB and FINGERPRINT in job.fingerprints
    if is_of_branch and job.train.branch_from and "train.branch_from" not in overridden:
        kept = file.with_name(files.PARENT)
        if copied_step(kept) == split_step(job.train.branch_from)[1]:
            return reading_parent_in(job, kept)
    return job


def _absolute(value: str | tuple[str, ...], kind: PathKind, folder: Path) -> object:
    """The value of a path key, with each path resolved from `folder`."""
    if isinstance(value, tuple):
        return tuple(_absolute(entry, kind, folder) for entry in value)
    if kind is PathKind.FUNCTION and not is_stored_module(value):
        file, _, function = value.rpartition(":")
        return f"{_absolute(file, PathKind.FILE, folder)}:{function}"
    path = os.path.realpath(folder / system_path(value))
    is_on_hub = kind is PathKind.FOLDER_OR_NAME and is_hub_name(value) and not os.path.exists(path)
    return value if is_on_hub else path


def read_job(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise JobError(f"{path}: over 1 MiB, too long for a job. Give a job file.")
        # Loading the detector would add 0.3 s and 34 MB to every start. UTF-16 has zero bytes.
        is_ascii = content.isascii() and b"\0" not in content
        return open_text(io.BytesIO(content), encoding="utf-8" if is_ascii else None).read()
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}. Give the path of a job file.") from None
    except UnicodeError:
        raise JobError(
            f"{path}: not UTF-8 or other text. Give a job file saved as UTF-8."
        ) from None
