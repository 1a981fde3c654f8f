"""From a job file and its overrides to a valid Job."""

import copy
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from singa_py.errors import JobError
from singa_py.job.overrides import apply_override
from singa_py.job.schema import Job, JobFile, Origin
from singa_py.job.validate import InvalidKey, convert

_MAX_CHARACTERS = 1 << 20


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """Read and check a job file, with each KEY=VALUE of `overrides` applied in turn."""
    return job_from_dict(_parse(path), path, overrides)


def job_from_dict(table: dict[str, Any], path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job that a file at `path` would describe if it held `table`."""
    table = copy.deepcopy(table)
    origin = Origin(str(path), tuple(apply_override(table, item, str(path)) for item in overrides))
    try:
        stated = convert(table, JobFile)
        _check_agreement(stated)
    except InvalidKey as error:
        raise origin.error(error.key, error.problem) from None

    def absolute(name: str) -> str:
        return os.path.realpath(path.parent / os.path.expanduser(name))

    data, model = stated.data, stated.model
    return replace(
        Job(**asdict(stated), origin=origin),
        data=replace(data, root=absolute(data.root)),
        model=replace(model, init_from=model.init_from and absolute(model.init_from)),
    )


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise JobError(f"{path}: over 1 MiB, too long for a job. Give a TOML job file.")
        return tomllib.loads(text)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}. Give the path of a TOML job file.") from None
    except UnicodeDecodeError:
        raise JobError(f"{path}: not UTF-8 text. Give a TOML job file saved as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(
            f"{path}: not valid TOML: {error}. Correct it there: write key = value, "
            "each key once, with strings in quotes."
        ) from None


def _check_agreement(job: JobFile) -> None:
    """The rules that span keys."""
    data, train = job.data, job.train
    if train.epochs is None and train.steps is None:
        raise InvalidKey("train.epochs", "missing. Add it, or train.steps, as a whole number.")
    if train.grain is not None and train.grain > train.batch:
        raise InvalidKey(
            "train.grain",
            f"{train.grain} is more than train.batch ({train.batch}), which is cut into grains. "
            "Lower it, or remove it to get the default.",
        )
    if data.holdout is not None and data.test is not None:
        raise InvalidKey("data.holdout", "makes a test set, and so does data.test. Remove one.")
    if not any(isinstance(files, str) for files in data.splits().values()):
        for name, default in (("target", -1), ("header", None), ("decimal", None)):
            if getattr(data, name) != default:
                raise InvalidKey(f"data.{name}", "is for CSV files, and none is given. Remove it.")
