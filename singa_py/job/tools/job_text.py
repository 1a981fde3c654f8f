"""The text of a job that `singa-py init` writes, and the keys of [data] that any such job has."""

import os
import textwrap
from pathlib import Path
from typing import Any

from singa_py.data.files import DataFile, job_path
from singa_py.data.formats.registry import FORMATS, is_recognised
from singa_py.errors import JobError
from singa_py.job.spec.overrides import apply_override
from singa_py.job.tools.toml_text import inline

SEED = 1  # the seed decides the holdout, so the data is read with the seed that the job gets
_HEADING_LINES = 12
_COMMENTS = {
    "root": "where the data's paths start, seen from this file",
    "target": "the column to predict",
    "fields": "the file's names for the inputs x and the targets y",
    "holdout": "the share that is kept back to test on",
    "validation_share": "a further share, to check on while training",
    "group": "rows with the same value stay in one split",
    "time": "the latest rows are held out",
    "weight": "how much each row counts",
    "pictures": "the column that names their files",
    "stratify": "hold out that share of each class",
    "normalize": "by median and quartiles, which a few wild inputs do not move",
    "clip_targets": "in training, a wild target counts as the nearest usual one",
    "soft_clip": "scaled inputs approach this bound",
    "context": "characters that the model sees at a time",
    "crop": "shift training pictures by up to this many pixels",
    "flip": "mirror some; turn it off if left and right matter, as in writing",
    "text": "the column that the model reads",
    "max_tokens": "longer examples are cut",
    "lora": "train only adapters",
    "epochs": "passes over the training set",
    "lr": "lower it if the loss jumps about or becomes NaN",
}


def stated_keys(overrides: list[str], out: Path) -> dict[str, Any]:
    """The keys of [data] that the user gives. Other keys, and an existing job, are refused."""
    if os.path.lexists(out):
        raise JobError(f"{out} exists already. Delete it, or choose another name with -o.")
    if any(not override.strip().startswith("data.") for override in overrides):
        raise JobError(
            "init's --set takes keys of data, such as data.header. Edit the job for others."
        )
    table: dict[str, Any] = {"data": {}}
    for override in overrides:
        apply_override(table, override, str(out))
    return dict(table["data"])


def data_keys(
    data: str, files: list[DataFile], kind: str, target: str | None, out: Path
) -> dict[str, Any]:
    path = os.path.expanduser(data)
    root = os.path.relpath(os.getcwd(), os.path.realpath(out.parent))
    keys: dict[str, Any] = {} if os.path.isabs(path) or root == "." else {"root": root}
    keys["train"] = path
    if not is_recognised(kind):
        keys["format"] = kind
    keys |= FORMATS[kind].starter_keys(path, files)
    if target is not None:
        keys["target"] = target
    if "test" not in keys:
        keys.setdefault("holdout", 0.2)
    return {key: job_path(x) if isinstance(x, str) else x for key, x in keys.items()}


def _line(key: str, value: Any) -> str:
    """One line of TOML, whatever the value holds."""
    comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
    return f"{key} = {inline(value).as_string()}{comment}"


def section(name: str, keys: dict[str, Any]) -> str:
    return "".join(f"{line}\n" for line in [f"[{name}]", *(_line(*item) for item in keys.items())])


def save(out: Path, found: list[str], data: dict[str, Any], rest: str) -> None:
    """What was `found` in the data opens the file, as comments. `rest` follows [data]."""
    heading = [line for text in found for line in textwrap.wrap(text, 98, subsequent_indent="  ")]
    comments = [f"# {line}" for line in heading[:_HEADING_LINES]]
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write("\n".join([*comments, f"seed = {SEED}\n", section("data", data), rest]))
