"""Turns a job with Python objects in it into a job file, and a file for each object.

Everything after this reads files, so any number of processes can take part, and a run that keeps
the files needs neither the objects nor their libraries again.
"""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from singa_py.column_names import INPUT, STANDARD_COLUMNS
from singa_py.data import in_memory
from singa_py.errors import JobError
from singa_py.job.building.modules.storing import store
from singa_py.job.sources.code import places_file
from singa_py.job.spec.inputs import reference_to
from singa_py.job.spec.load import load_job
from singa_py.job.spec.schema import SPLITS, Job
from singa_py.job.tools.inline.values import Writer
from singa_py.run.files import INPUTS, JOB, MODULE

Save = Callable[[Path, Job], Sequence[str] | None]
"""Writes an object to a file, given the checked job. It may return remarks for the user."""


def write_job(
    table: Mapping[str, Any], folder: Path, overrides: Sequence[str], is_first: bool = True
) -> list[str]:
    """Write `folder`/job.toml and its inputs. Returns remarks for the user.

    Under mpirun only the first rank imports a module, and the others get it from that one.
    """
    saves: dict[str, Save] = {}

    def saved_as(name: str, save: Save) -> str:
        saves[name] = save
        return reference_to(name)

    table = dict(table)
    for section, reference in _functions(table, saved_as).items():
        table[section] = {**table[section], "python": reference}
    if isinstance(data := table.get("data"), Mapping):
        table["data"] = {**data, **_splits(data, saved_as)}
    model = table.get("model")
    module = model.get("torch") if isinstance(model, Mapping) else None
    if isinstance(model, Mapping) and not isinstance(module, str | os.PathLike | None):
        # It comes last, as it is imported on the first examples.
        save = functools.partial(_save_module, module) if is_first else lambda path, job: None
        table["model"] = {**model, "torch": saved_as(MODULE, save)}
    (folder / JOB).write_text(tomli_w.dumps(_plain(table, "")), encoding="utf-8")
    # A misspelt key is found before a large data set is read.
    job = load_job(folder / JOB, overrides, paths_from=os.getcwd())
    (folder / INPUTS).mkdir()
    return [
        line for name, save in saves.items() for line in save(folder / INPUTS / name, job) or ()
    ]


def _functions(table: Mapping[str, Any], saved_as: Callable[[str, Save], str]) -> dict[str, str]:
    """The new `python` of [data] and of [model], where that is a function."""
    writers = {}
    for section in "data", "model":
        if isinstance(keys := table.get(section), Mapping) and callable(keys.get("python")):
            writers[section] = Writer()
            writers[section].write(section, keys["python"])
    files = {section: section for section in writers}
    if len(writers) == 2 and writers["data"].classes & writers["model"].classes:
        # In two files they would be two classes, and the model would not know the examples'.
        writers["model"].write("data", table["data"]["python"])
        files["data"] = "model"
    return {
        section: saved_as(f"inline_{file}.py", functools.partial(_save_code, writers[file]))
        + f":{section}"
        for section, file in files.items()
    }


def _splits(data: Mapping[str, Any], saved_as: Callable[[str, Save], str]) -> dict[str, Any]:
    """The keys of [data] that change, once the splits in memory are files."""
    given = {
        split: in_memory.as_columns(value)
        for split in SPLITS
        if (value := data.get(split)) is not None and not in_memory.names_files(value)
    }
    are_pairs = "target" not in data and all(map(_is_pair, given.values()))
    keys: dict[str, Any] = {}
    for split, value in given.items():
        key = f"data.{split}"
        if are_pairs:
            keys[split] = {
                name: column
                if column is None or isinstance(column, str | os.PathLike)
                else saved_as(
                    f"{key}.{name}.npy", functools.partial(_save_array, f"{key}.{name}", column)
                )
                for name, column in value.items()
            }
        elif _is_table(value, data):
            keys[split] = saved_as(f"{key}.parquet", functools.partial(_save_table, key, value))
        else:
            keys[split] = saved_as(f"{key}.npz", functools.partial(_save_split, split, value))
            keys["format"] = data.get("format") or "named_arrays"
    return keys


def _is_pair(split: object) -> bool:
    """Whether it is x with y and a mask, or names files for those and has a mistake to explain."""
    if not isinstance(split, Mapping):
        return False
    names_files = any(isinstance(column, str | os.PathLike) for column in split.values())
    return names_files or (INPUT in split and split.keys() <= set(STANDARD_COLUMNS))


def _is_table(split: Any, data: Mapping[str, Any]) -> bool:
    if isinstance(split, Mapping):
        return "target" in data or any(map(in_memory.holds_text, split.values()))
    return hasattr(split, "__arrow_c_stream__") or hasattr(split, "__dataframe__")


def _save_array(key: str, column: object, path: Path, job: Job) -> None:
    np.save(path, in_memory.as_array(column, key), allow_pickle=False)


def _save_table(key: str, table: object, path: Path, job: Job) -> None:
    from singa_py.data.formats.tables.frames import write_frame  # Arrow is slow to import

    write_frame(table, path, lambda problem: JobError(f"{key}: {problem}"))


def _save_split(split: str, examples: object, path: Path, job: Job) -> list[str]:
    """Write named arrays or a Dataset as an .npz file. Returns remarks for the user."""
    remarks = in_memory.write_npz(examples, path, f"data.{split}", job.seed)
    return [f"{split}: {remark}" for remark in remarks]


def _save_code(writer: Writer, path: Path, job: Job) -> None:
    path.write_text("\n".join([*writer.lines, ""]), encoding="utf-8")
    places_file(path).write_text(json.dumps(writer.places), encoding="utf-8")


def _save_module(module: object, path: Path, job: Job) -> list[str]:
    return store(job, path.parent, given=module)


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {k: _plain(v, f"{key}.{k}".lstrip(".")) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return [_plain(entry, f"{key}[{i}]") for i, entry in enumerate(value)]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars, and tensors
        return _plain(value.tolist(), key)
    if not isinstance(value, bool | int | float | str | os.PathLike):
        raise JobError(
            f"{key}: a job holds plain data, not a {type(value).__name__}. "
            "Only data.python, model.python and model.torch take code."
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value
