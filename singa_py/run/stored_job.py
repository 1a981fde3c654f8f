"""A run's job.toml, and the differences between two jobs."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from singa_py.errors import JobError
from singa_py.run.files import ENTRIES, FORMAT, INPUTS, JOB, MODEL, refuse_newer_format
from singa_py.run.legacy import BEFORE_FORMAT_3

# The version is a comment so that the file still loads as a job.
HEADING = "# singa-py run, format "
_ABSENT_FROM_OLDER_RUNS = {"fingerprints.imports"}


def encode(job: Mapping[str, Any]) -> str:
    return f"{HEADING}{FORMAT}\n\n{tomli_w.dumps(job)}"


def read(path: Path) -> dict[str, Any] | None:
    """The job that a run stored at `path`, or None if no run wrote such a file."""
    content = path.read_bytes() if path.is_file() else b""
    heading = re.match(HEADING.encode() + rb"([0-9]+)", content)
    if not heading:
        return None
    refuse_newer_format(path, heading[1].decode())
    try:
        text = content.decode()
        return migrated(tomllib.loads(text), text)
    except ValueError as error:
        raise JobError(
            f"{path} is damaged: {error}. Restore it, or choose another folder with --out."
        ) from error


def migrated(job: dict[str, Any], text: str) -> dict[str, Any]:
    """The job that `text` holds, with the keys that make an older run's mean what it did."""
    is_older = re.match(rf"{HEADING}[12]\b", text)
    return {"legacy": list(BEFORE_FORMAT_3)} | job if is_older else job


def run_that_owns(path: Path, own: Path | None) -> Path | None:
    """The run that writing to `path` would damage. The run in `own` may write its own model."""
    own = own and Path(os.path.realpath(own))
    for folder in path.parents:
        if (name := path.relative_to(folder).parts[0]) not in ENTRIES:
            continue
        if folder == own:
            if name != MODEL:
                return folder
        elif os.access(folder / JOB, os.R_OK) and read(folder / JOB) is not None:
            return folder
    return None


def differences(
    old: Mapping[str, object], new: Mapping[str, object], wording: str = "was {}, now {}"
) -> str:
    """An indented line for each key on which two identities differ; empty if they are equal."""
    lines = []
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) != new.get(key) and (key in old or key not in _ABSENT_FROM_OLDER_RUNS):
            cause = "the data or file differs: " if key.startswith("fingerprints.") else ""
            values = wording.format(_show(old.get(key)), _show(new.get(key)))
            lines.append(f"  {key}: {cause}{values}\n")
    return "".join(lines)


def different_job(run: Path, differences: str) -> JobError:
    """The refusal of a job that is not the one in the folder `run`."""
    cure = "To resume that run, undo these changes"
    if "fingerprints.initial_values" in differences:
        cure += " (call torch.manual_seed before you build a module, to get the same weights)"
    if "fingerprints.parent" in differences:
        cure += " (a branch resumes with the --from that began it, and another run with none)"
    if (run / INPUTS).is_dir():
        cure += f", or train {run / JOB}, which names the run's own copies"
    return JobError(
        f"{run} holds the run of a different job:\n{differences}{cure}. "
        "To start a new one, choose another folder with --out, or delete this one. "
        "With --from, the new run goes on from a checkpoint of this one."
    )


def _show(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)
