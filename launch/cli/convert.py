"""`singa-py convert JOB.conf`: writes a SINGA job as a TOML job that is easy to edit."""

import copy
import os
import textwrap
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, Table

from singa_py.errors import JobError
from singa_py.job.spec.load import job_from_translation, read_job
from singa_py.job.spec.overrides import apply_override
from singa_py.job.spec.schema import PATH_KEYS
from singa_py.job.tools.toml_text import inline
from singa_py.jobconf import is_job_conf, translate


def convert_job(conf: Path, out: Path, overrides: Sequence[str]) -> str:
    """Write the job, and return what to tell the user."""
    if os.path.lexists(out):
        raise JobError(f"{out} exists already. Delete it, or choose another name with -o.")
    if not is_job_conf(conf, source := read_job(conf)):
        raise JobError(f"{conf} is no job.conf of SINGA. Give one, or for images use -o FILE.bin.")
    translation = translate(str(conf), source)
    job = job_from_translation(translation, overrides)
    table = copy.deepcopy(translation.table)
    for override in overrides:
        apply_override(table, override, str(conf))
    for key in PATH_KEYS:  # absolute, because the TOML job may lie in another folder
        if paths := attrgetter(key)(job):
            section, name = key.split(".")
            table[section][name] = list(paths) if isinstance(paths, tuple) else paths
    text = "\n".join([*_comments(translation.notices), "", _toml(table)])
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    return "\n".join([*translation.notices, f"wrote {out}. Next: singa-py train {out}"])


def _comments(notices: list[str]) -> Iterator[str]:
    for notice in notices:
        printable = "".join(each if each.isprintable() else "?" for each in notice)
        yield from (f"# {line}" for line in textwrap.wrap(printable, 98, subsequent_indent="  "))


def _toml(job: dict[str, Any]) -> str:
    """Top-level values such as `seed` come first, and empty tables are left out."""
    values = {key: value for key, value in job.items() if not isinstance(value, dict)}
    tables = {key: _table(keys) for key, keys in job.items() if keys and key not in values}
    return tomlkit.dumps(values | tables)


def _table(keys: dict[str, Any]) -> Table:
    """A line for each key and for each tensor, and then a [[table]] for each layer."""
    table = tomlkit.table()
    for key, value in keys.items():
        if key == "tensors":
            for name, settings in value.items():
                table.add(tomlkit.key([key, name]), inline(settings))
        elif key != "layers":
            table.add(key, inline(value))
    if "layers" in keys:
        table.add(tomlkit.nl()).add("layers", AoT([_table(layer) for layer in keys["layers"]]))
    return table
