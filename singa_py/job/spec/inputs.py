"""Files that stand for a job's Python objects. They lie beside the job file, and a run keeps them.

A job names one as "run:inputs/NAME", which stays true when its run is moved. A function in such a
file is "run:inputs/NAME:function".
"""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from singa_py.run.files import INPUTS, MODULE

_REFERENCE = re.compile(rf"run:({INPUTS}/\w[\w.-]*)(:\w+)?")


def reference_to(name: str) -> str:
    return f"run:{INPUTS}/{name}"


def is_stored_module(named: str) -> bool:
    """Whether `model.torch` names an imported module, as a run's own job does, and not code."""
    return os.path.basename(named) == MODULE


def with_paths(table: dict[str, Any], job_file: Path) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The job with an absolute path for each reference, and those paths."""
    found = []

    def to_path(text: str) -> str:
        if not (reference := _REFERENCE.fullmatch(text)):
            return text
        found.append(os.path.realpath(job_file.parent / reference[1]))
        return found[-1] + (reference[2] or "")

    return _with_texts(table, to_path), tuple(found)


def with_references(table: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The inverse of `with_paths`."""

    def to_reference(text: str) -> str:
        is_input = text in paths or text.rpartition(":")[0] in paths
        return reference_to(Path(text).name) if is_input else text

    changed: dict[str, Any] = _with_texts(table, to_reference)
    return changed


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
