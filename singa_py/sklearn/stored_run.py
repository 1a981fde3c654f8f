"""Trains `init`'s job in a temporary folder, and keeps the finished run in memory."""

import contextlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from singa_py.data import cache
from singa_py.errors import JobError
from singa_py.job.tools.starter import Task, write_job
from singa_py.job.tools.toml_text import inline
from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch import cores
from singa_py.launch.train import train_quietly
from singa_py.run.files import DESCRIPTION, JOB, MODEL, RESULT
from singa_py.sklearn.rows import TrainingRows
from singa_py.use import Predictions, Run

# A process has one pool of threads for its kernels, and a loaded model one set of buffers.
_one_at_a_time = threading.Lock()


@dataclass(eq=False)
class StoredRun:
    files: dict[str, bytes] = field(repr=False)
    """All of a run folder that predicting needs. Its format is versioned, and so is a pickle."""
    names: list[str]
    """The names that the model knows the input columns by."""
    _loaded: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRun, (self.files, self.names)

    @property
    def digest(self) -> str:
        return str(json.loads(self.files[RESULT])["digest"])

    def predict(self, table: pa.Table, threads: int) -> Predictions:
        with _workspace(threads) as folder:
            if self._loaded is None:
                for name, content in self.files.items():
                    (folder / name).write_bytes(content)
                self._loaded = Run(folder)
            return self._loaded.predict(table)


def fit_run(
    rows: TrainingRows, task: Task, overrides: Mapping[str, Any], threads: int
) -> tuple[StoredRun, list[str]]:
    """The run, and the remarks on its data. Every row is for training: none is kept as a test."""
    names = rows.inputs.column_names
    target, weight = _unused_name("y", names), _unused_name("sample_weight", names)
    table, keys = rows.inputs.append_column(target, [rows.y]), dict[str, Any]()
    if (rows.weights != 1).any():
        if "data.weight" in overrides:  # it would replace these weights
            raise ValueError(
                "overrides has data.weight. Give that column as sample_weight instead."
            )
        table, keys["data.weight"] = table.append_column(weight, [rows.weights]), weight
    keys["data.columns"] = rows.kinds()
    changes = [f"{key}={_toml(x)}" for key, x in [*keys.items(), *overrides.items()]]
    of_data = [change for change in changes if change.startswith("data.")]
    with _workspace(threads) as folder:
        file, job, out = folder / "X", folder / JOB, folder / "run"
        pyarrow.parquet.write_table(table, file)
        try:
            write_job(str(file), target, task, job, of_data, holds_out=False)
        except JobError as error:
            raise error.__context__ or error from None  # without the advice on init's flags
        remarks = train_quietly(job, [x for x in changes if x not in of_data], out, threads)
        files = {name: (out / name).read_bytes() for name in (JOB, DESCRIPTION, MODEL, RESULT)}
    return StoredRun(files, names), remarks


@contextlib.contextmanager
def _workspace(threads: int) -> Iterator[Path]:
    """A folder for all that is written meanwhile. Bad data raises what scikit-learn expects."""
    with _one_at_a_time, cache.temporary() as folder:
        set_threads(cores.threads_within_limit(threads))
        try:
            yield folder
        except JobError as error:
            place = rf"{re.escape(str(folder))}/(?:{re.escape(JOB)}: )?|\b(?:init|data\.train): "
            raise ValueError(re.sub(place, "", str(error))) from None


def _unused_name(name: str, names: list[str]) -> str:
    while name in names:
        name += "_"
    return name


def _toml(value: Any) -> str:
    """A search over parameters gives NumPy's numbers."""
    return str(inline(value.tolist() if hasattr(value, "tolist") else value).as_string())
