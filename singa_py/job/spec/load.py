"""From a job file and its overrides to a valid Job."""

import copy
import io
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from singa_py.data.decoding import character_set
from singa_py.errors import JobError
from singa_py.job.spec.overrides import apply_override
from singa_py.job.spec.reading import check_reading
from singa_py.job.spec.schema import STORES, ArrayFiles, Data, Job, JobFile, Model, Origin, Train
from singa_py.job.spec.validate import InvalidKey, convert

if TYPE_CHECKING:
    from singa_py.jobconf import Translation

_MAX_BYTES = 1 << 20
# The keys that a table needs without `python`, may have only without it, and only with it.
_Kinds = tuple[list[str], list[str], list[str]]
_DATA_KINDS = ["train"], ["train", "validation", "test", "format"], ["options"]
_MODEL_KINDS = ["layers", "loss"], ["layers", "loss"], ["options", "static"]
# The keys that a mode needs, and those that it may have besides.
_MODE_KEYS = {
    "sync": ([], []),
    "stale": (["staleness"], []),
    "local": (["groups", "period"], ["merge", "outer_lr", "outer_momentum", "compression"]),
    "async": (["groups"], ["staleness", "compression"]),
}


def load_job(
    path: Path, overrides: Sequence[str] = (), text: str | None = None, ranks: int | None = None
) -> Job:
    """Read and check a job file, with each KEY=VALUE of `overrides` applied in turn.

    `text` is what `read_job` gave earlier: a pipe can be read only once, and a file may be edited.
    `ranks` is the size of an MPI world, which wins over the layout of a job.conf.
    """
    text = read_job(path) if text is None else text
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        from singa_py import jobconf  # protobuf is slow to import

        if not jobconf.is_job_conf(path, text):
            raise JobError(
                f"{path}: not valid TOML: {error}. Correct it there: write key = value, "
                "each key once, with strings in quotes."
            ) from None
    else:
        return job_from_dict(table, path, overrides)
    return job_from_translation(jobconf.translate(str(path), text, ranks), overrides)


def job_from_dict(table: dict[str, Any], path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job that a file at `path` would describe if it held `table`."""
    return _job(table, Origin(str(path)), path.parent, overrides)


def job_from_translation(translation: "Translation", overrides: Sequence[str]) -> Job:
    """Paths in `overrides` start from the working folder, as those of a job.conf do."""
    file, table, places, notices = translation
    return _job(table, Origin(file, places=places, notices=tuple(notices)), Path(), overrides)


def _job(table: dict[str, Any], origin: Origin, folder: Path, overrides: Sequence[str]) -> Job:
    table = copy.deepcopy(table)
    overridden = tuple(apply_override(table, item, origin.file) for item in overrides)
    origin = replace(origin, overridden=overridden)
    try:
        stated = convert(table, JobFile)
        _check_agreement(stated)
    except InvalidKey as error:
        raise origin.error(error.key, error.problem) from None

    def absolute(name: str) -> str:
        return os.path.realpath(folder / os.path.expanduser(name))

    def located(reference: str | None) -> str | None:
        file, _, function = (reference or "").rpartition(":")
        return reference and f"{absolute(file)}:{function}"

    data, model = stated.data, stated.model
    start = model.init_from
    return replace(
        Job(**asdict(stated), origin=origin),
        train=replace(
            stated.train, snapshot=stated.train.snapshot and absolute(stated.train.snapshot)
        ),
        data=replace(data, root=absolute(data.root), python=located(data.python)),
        model=replace(
            model,
            init_from=absolute(start)
            if isinstance(start, str)
            else start and (*map(absolute, start),),
            python=located(model.python),
        ),
    )


def read_job(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise JobError(f"{path}: over 1 MiB, too long for a job. Give a job file.")
        return io.TextIOWrapper(io.BytesIO(content), character_set(content)).read()
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}. Give the path of a job file.") from None
    except UnicodeDecodeError:
        raise JobError(
            f"{path}: not UTF-8 or other text. Give a job file saved as UTF-8."
        ) from None


def _check_agreement(job: JobFile) -> None:
    """The rules that span keys."""
    data, train = job.data, job.train
    _check_kind(data, "data", _DATA_KINDS)
    _check_kind(job.model, "model", _MODEL_KINDS)
    _check_mode(train)
    if not re.fullmatch(r"cpu|[cg]pu\([0-9]{1,9}\)", device := job.cluster.device):
        raise InvalidKey(
            "cluster.device", f'{device!r} is no device. Write "cpu" or, say, "gpu(0)".'
        )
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
    tables = [files for files in data.splits().values() if not isinstance(files, ArrayFiles)]
    if data.format and len(tables) < len(data.splits()):
        problem = 'is not for { x, y } arrays. Remove it, or name files as in train = "input.txt".'
        raise InvalidKey("data.format", problem)
    if 0 < len(tables) < len(data.splits()):
        problem = "some splits are { x, y } arrays and some are not. Give them all in one form."
        raise InvalidKey("data", problem)
    if (data.format == "text") != (data.context is not None):
        problem = 'goes with format = "text", as the characters in a window. Give both or neither.'
        raise InvalidKey("data.context", problem)
    check_reading(job)
    for name, other in ("snapshot_every", "snapshot"), ("snapshot_after", "snapshot_every"):
        if getattr(train, name) and not getattr(train, other):
            raise InvalidKey(f"train.{name}", f"needs train.{other}. Set that, or remove this.")
    if data.format in ("text", *STORES) or not tables:
        spelling = ("header", "separator", "decimal", "missing", "labels", "code_page")
        for name in ("target", "columns", *spelling):
            is_used = name == "header" and data.format == "textfile"
            if getattr(data, name) != getattr(Data(), name) and not is_used:
                raise InvalidKey(f"data.{name}", "is for CSV files, and none is given. Remove it.")


def _check_mode(train: Train) -> None:
    for name in train.__struct_fields__:
        modes = [mode for mode, (needs, takes) in _MODE_KEYS.items() if name in needs + takes]
        if getattr(train, name) is None:
            if name in _MODE_KEYS[train.mode][0]:
                raise InvalidKey(f"train.{name}", f'missing. Mode "{train.mode}" needs it.')
        elif modes and train.mode not in modes:
            choices = " or ".join(f'"{mode}"' for mode in modes)
            problem = f'is not for mode "{train.mode}". Remove it, or set train.mode = {choices}.'
            raise InvalidKey(f"train.{name}", problem)
        elif name.startswith("outer_") and train.merge != "nesterov":
            raise InvalidKey(f"train.{name}", 'needs train.merge = "nesterov". Add that.')


def _check_kind(table: Data | Model, key: str, kinds: _Kinds) -> None:
    """A table names Python code, or it does not, and each way has keys of its own."""
    required, plain, with_python = kinds
    if table.python is not None:
        file, _, function = table.python.rpartition(":")
        if not file or not function.isidentifier():
            raise InvalidKey(f"{key}.python", 'must name a file and a function, as "file.py:name".')
    for name in plain if table.python else with_python:
        if getattr(table, name):
            needs = "does not go with" if table.python else "needs"
            raise InvalidKey(f"{key}.{name}", f"{needs} {key}.python. Remove it.")
    for name in () if table.python else required:
        if getattr(table, name) is None:
            raise InvalidKey(f"{key}.{name}", f"missing. Add it, or {key}.python.")
