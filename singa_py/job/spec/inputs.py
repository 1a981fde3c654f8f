"""Files that stand for a job's Python objects. They lie beside the job file, and a run keeps them.

A job names one as "run:inputs/NAME", which stays true when its run is moved.
"""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from singa_py.run.files import INPUTS, MODULE

_REFERENCE = re.compile(rf"run:{INPUTS}/\w[\w.-]*")


def reference_to(name: str) -> str:
    return f"run:{INPUTS}/{name}"


def is_stored_module(named: str) -> bool:
    """Whether `model.torch` names an imported module, as a run's own job does, and not code."""
    return os.path.basename(named) == MODULE


def with_paths(table: dict[str, Any], job_file: Path) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The job with an absolute path for each reference, and those paths."""
    found = []

    def to_path(text: str) -> str:
        if not _REFERENCE.fullmatch(text):
            return text
        found.append(os.path.realpath(job_file.parent / text.removeprefix("run:")))
        return found[-1]

    return _with_texts(table, to_path), tuple(found)


def with_references(table: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The inverse of `with_paths`."""
    changed: dict[str, Any] = _with_texts(
        table, lambda text: reference_to(Path(text).name) if text in paths else text
    )
    return changed


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
