"""Turns a job that names PyTorch code into one that names files, which any process can train.

The files are the imported module and, if the job has `data.python`, the examples that it makes.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from singa_py.data import in_memory
from singa_py.data.loading import Absent
from singa_py.errors import JobError
from singa_py.job.building.modules.stored import Provenance, StoredModule, options_of, text_digest
from singa_py.job.sources.sources import made_by_python
from singa_py.job.spec.inputs import is_stored_module
from singa_py.job.spec.schema import SPLITS, Job
from singa_py.random import Stream
from singa_py.run import stored_job
from singa_py.run.files import INPUTS, MODULE


@contextlib.contextmanager
def stored(
    job: Job,
    folder: Path | None,
    run: Path | None,
    fetch: Callable[[Path], None] | None = None,
    absent: Absent | None = None,
) -> Iterator[tuple[Job, Path]]:
    """The job on its files, with the remarks among its notices, and the folder of those files.

    With no `folder`, they last as long as the `with` block. The rest is as for `store`.
    """
    with contextlib.ExitStack() as stack:
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="singa-py-module-")))
        notices = (*job.origin.notices, *store(job, folder, run, fetch=fetch, absent=absent))
        yield _on_files(replace(job, origin=replace(job.origin, notices=notices)), folder), folder


def store(
    job: Job,
    folder: Path,
    run: Path | None = None,
    *,
    given: object | None = None,
    fetch: Callable[[Path], None] | None = None,
    absent: Absent | None = None,
) -> list[str]:
    """Put in `folder` the files that it lacks. Returns remarks for the user.

    `run` is the folder that the job would resume. `given` is the module, if it came as an object.
    `fetch` writes the module of a run that this process joins, which spares it the import.
    """
    target, named, remarks = folder / MODULE, Path(job.model.torch or ""), list[str]()
    if given is None and not target.exists():
        if is_stored_module(str(named)) and (named.exists() or not fetch):
            _link_to_stored(job, named, target)
        elif fetch:
            fetch(target)
        elif run and _is_kept(job, run):
            target.symlink_to(run.absolute() / INPUTS / MODULE)
            remarks.append(f"The module is the run's copy, as imported from {named.name}.")
    if job.data.python and not _file_of(folder, "train").exists():
        remarks += _store_examples(job, folder, run)
    if not target.exists():
        _imported(_on_files(job, folder, module=False), given, absent or Absent()).write(target)
    return remarks


def _link_to_stored(job: Job, stored: Path, link: Path) -> None:
    if not stored.is_file():
        problem = f"{stored} is gone. Restore it, or repeat the command that began the run."
        raise job.origin.error("model.torch", problem)
    link.symlink_to(stored)


def _on_files(job: Job, folder: Path, module: bool = True) -> Job:
    """The job on the files that `store` has put in `folder`."""
    data, model, paths = job.data, job.model, list[str]()
    if data.python:
        files = {split: _file_of(folder, split) for split in SPLITS}
        splits = {split: os.path.realpath(path) for split, path in files.items() if path.exists()}
        data = replace(data, python=None, options={}, format="named_arrays", **splits)
        paths += splits.values()
    if module:
        model = replace(model, torch=os.path.realpath(folder / MODULE))
        paths.append(os.path.realpath(folder / MODULE))
    others = [path for path in job.origin.inputs if path != job.model.torch]
    return replace(
        job, data=data, model=model, origin=replace(job.origin, inputs=(*others, *paths))
    )


def _file_of(folder: Path, split: str) -> Path:
    return folder / f"data.{split}.npz"


def _imported(job: Job, given: object | None, absent: Absent) -> StoredModule:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise job.origin.error(
            "model.torch",
            f"importing a module needs PyTorch ({error}). Run `pip install 'singa-py[torch]'`. "
            "A run that has begun resumes without it.",
        ) from None
    from singa_py.job.building.modules.importing import imported

    return imported(job, given, absent)


def _is_kept(job: Job, run: Path) -> bool:
    """Whether the run has the job's module. Raises JobError if it has another one.

    No code runs for this, and no CPU can compute the module's buffers differently.
    """
    try:
        kept = StoredModule.read(job, run / INPUTS / MODULE).provenance
    except JobError:
        return False  # importing it again gives the same, or the run's folder refuses the job
    if not kept.files:
        return False
    if changes := _changes(job, kept):
        raise stored_job.different_job(run, "".join(f"  {change}\n" for change in changes))
    return True


def _changes(job: Job, kept: Provenance) -> list[str]:
    file, _, function = (job.model.torch or "").rpartition(":")
    path, old_file, old_function = Path(file), *kept.name.rsplit(":", 1)
    changes = []
    if function != old_function or (path.name != old_file and not path.exists()):
        changes.append(f"model.torch: was {kept.name}, now {path.name}:{function}")
    for name, known in kept.files.items():
        own = path if name == old_file else path.parent / name
        if own.is_file() and known not in _digests_of(own):
            changes.append(f"model.torch: {own} has been edited")
    if kept.options != options_of(job):
        changes.append(f"model.options: was {kept.options}, now {options_of(job)}")
    return changes


def _digests_of(path: Path) -> list[str]:
    """None for a file that is no longer Python's text."""
    try:
        return [text_digest(importlib.util.decode_source(path.read_bytes()))]
    except (SyntaxError, UnicodeError):
        return []


def _store_examples(job: Job, folder: Path, run: Path | None) -> list[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")  # so that it is seeded too
    try:
        with in_memory.seeded_libraries(Stream(job.seed).split("data.python")):
            _, made = made_by_python(job)
    except JobError as error:
        file = Path((job.data.python or "").rpartition(":")[0])
        cannot_run = isinstance(error.__cause__, ImportError) or not file.exists()
        if not (cannot_run and run and _file_of(run / INPUTS, "train").exists()):
            raise
        for split in SPLITS:
            if (kept := _file_of(run.absolute() / INPUTS, split)).exists():
                _file_of(folder, split).symlink_to(kept)
        return [f"The examples are the run's copy, as {file.name} cannot be run here."]
    remarks = []
    for split in filter(made.__contains__, SPLITS):
        examples, key = in_memory.as_columns(made[split]), f"data.{split}"
        try:
            notes = in_memory.write_npz(examples, _file_of(folder, split), key, job.seed)
        except JobError as error:
            raise job.origin.error("data.python", str(error)) from error
        remarks += [f"{split}: {note}" for note in notes]
    return remarks
