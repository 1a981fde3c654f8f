"""`file.py:function`: the one place where a job runs code."""

import functools
import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from singa_py.column_names import DICT_JOB_PREFIX
from singa_py.job.sources.imports import OwnModules
from singa_py.job.spec.schema import Job
from singa_py.run.files import JOB, SOURCES, read_json
from singa_py.tracebacks import Place, describe

_LOADED: dict[tuple[Path, Path, bool], tuple[OwnModules, ModuleType]] = {}
"""So that a file that holds both the data's function and the model's runs once."""


class Code(NamedTuple):
    function: Callable[..., Any]
    """The user's function, with the job's options already bound."""
    path: Path
    fingerprint: str
    """Of the function's name and its file."""
    modules: OwnModules

    @property
    def fingerprints(self) -> dict[str, str]:
        """A model's entries in the job's record: its file, and its own modules."""
        others = sorted(x for x in self.modules.texts.items() if x[0] != self.path.name)
        imports = hashlib.sha256(json.dumps(others).encode()).hexdigest()
        return {"model": self.fingerprint} | ({"imports": imports} if others else {})

    def describe(self, error: Exception) -> str:
        return _describe(error, self.path, self.modules.paths.values())


def _describe(error: Exception, path: Path, own: Collection[Path]) -> str:
    places = read_json(places_file(path), dict[int, Place]) if _is_scratch(path) else None
    moved = {(str(path), line): place for line, place in (places or {}).items()}
    return describe(error, path, own, moved)


def places_file(code: Path) -> Path:
    """Beside the file of an inline function: where each line was written. No run keeps it."""
    return code.with_suffix(".json")


def _is_scratch(path: Path) -> bool:
    """Whether `singa_py.train` wrote the file, for the length of one call."""
    return path.parent.parent.name.startswith(DICT_JOB_PREFIX)


def _forget_earlier_calls() -> None:
    """Or a loop of trials would keep the arrays of every inline function."""
    for key in [key for key in _LOADED if _is_scratch(key[0]) and not key[0].exists()]:
        _LOADED.pop(key)[0].forget()


def kept_copy(job: Job, key: str, file: str) -> Path | None:
    """For the job.toml of a run: the run's copy of `file`, if that is the model's file."""
    stored, model_file = Path(job.origin.file), (job.model.python or "").rpartition(":")[0]
    copy = stored.absolute().parent / SOURCES / Path(file).name
    is_of_run = stored.name == JOB and bool(job.fingerprints)
    is_overridden = {key, "model.python"} & set(job.origin.overridden)
    return (
        copy if is_of_run and file == model_file and not is_overridden and copy.exists() else None
    )


def load_code(
    job: Job, key: str, reference: str, options: dict[str, Any], trained: str | None = None
) -> Code:
    """`trained` is the fingerprint from training. A file that differs is refused, and not run."""
    file, _, name = reference.rpartition(":")
    copy = kept_copy(job, key, file)
    path = copy or Path(file)
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise job.origin.error(
            key, f"{path}: {cause}. Name a Python file, relative to the job file."
        ) from None
    fingerprint = hashlib.sha256(f"{name}\n{source}".encode()).hexdigest()
    if trained not in (None, fingerprint):
        cure = "Restore it" if copy else "Put the file as it was in the run's folder"
        raise job.origin.error(key, f"{path} has changed since training. {cure}, or train again.")
    _forget_earlier_calls()
    shares = "shared_imports" in job.legacy
    loaded = _LOADED.get((path, Path(file), shares))
    if loaded is None or not loaded[0].is_unchanged():
        modules = OwnModules(path, source, Path(file) if copy else None, shares)
        try:
            loaded = _LOADED[path, Path(file), shares] = modules, modules.run()
        except Exception as error:
            raise job.origin.error(key, _describe(error, path, modules.paths.values())) from error
    modules, module = loaded
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            n for n, f in vars(module).items() if getattr(f, "__module__", "") == module.__name__
        ]
        raise job.origin.error(key, f"{path} has no function {name!r}. It defines {own}.")
    return Code(functools.partial(function, **options), path, fingerprint, modules)
