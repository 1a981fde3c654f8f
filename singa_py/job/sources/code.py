"""`file.py:function`: the one place where a job runs code."""

import functools
import hashlib
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from singa_py.job.spec.schema import Job


class Code(NamedTuple):
    function: Callable[..., Any]
    """The user's function, with the job's options already bound."""
    path: Path
    fingerprint: str

    def describe(self, error: Exception) -> str:
        return _describe(error, self.path)


def _describe(error: Exception, path: Path) -> str:
    """An exception in one line, with the last place in the user's file that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError):
        lines = [error.lineno]
    place = f"{path}, line {lines[-1]}" if lines and lines[-1] else path
    return f"{place}: {type(error).__name__}: {error}"


@functools.lru_cache(maxsize=8)
def _module(path: Path, source: str) -> types.ModuleType:
    """Runs the text that was fingerprinted, never cached bytecode."""
    module = types.ModuleType(f"_singa_py_job_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(source, path, "exec"), vars(module))
    return module


def load_code(
    job: Job, key: str, reference: str, options: dict[str, Any], trained: str | None = None
) -> Code:
    """`trained` is the fingerprint from training. A file that differs is refused, and not run."""
    file, _, name = reference.rpartition(":")
    path = Path(file)
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise job.origin.error(
            key, f"{path}: {cause}. Name a Python file, relative to the job file."
        ) from None
    fingerprint = hashlib.sha256(f"{name}\n{source}".encode()).hexdigest()
    if trained not in (None, fingerprint):
        raise job.origin.error(
            key,
            f"{path} has changed since training. Put the file as it was in the run's folder, "
            "or train again.",
        )
    try:
        module = _module(path, source)
    except Exception as error:
        raise job.origin.error(key, _describe(error, path)) from error
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            n for n, f in vars(module).items() if getattr(f, "__module__", "") == module.__name__
        ]
        raise job.origin.error(key, f"{path} has no function {name!r}. It defines {own}.")
    return Code(functools.partial(function, **options), path, fingerprint)
