"""`singa_py.train` and `singa_py.load`: the commands, for a script or a notebook."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from singa_py.column_names import DICT_JOB_PREFIX, STANDARD_COLUMNS
from singa_py.errors import JobError, RunError, UserError
from singa_py.launch import cores
from singa_py.launch.exits import STOPPED, Failure, describe, print_failure, restoring_stop_signals
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.specs import RunSpec, default_out
from singa_py.launch.train import cluster_overrides, run

if TYPE_CHECKING:
    from singa_py.use import Run

_ARRAY_KEYS = {f"data.{s}.{c}" for s in ("train", "validation", "test") for c in STANDARD_COLUMNS}


def train(
    job: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    servers: int | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Train a job, or resume it, as `singa-py train` does, and return what result.json holds.

    `job` is a job file, or a dict with the same keys, whose paths start from the working folder.
    In a dict, a split may be arrays: `{"x": array, "y": array}`. `out` defaults to runs/<name of
    the file>, or runs/job. Raises JobError for a bad job or data, RunError for a failure, and
    KeyboardInterrupt after a signal has saved and stopped the run.
    """
    overrides = cluster_overrides(workers=workers, threads=threads, servers=servers, device=device)
    mpirun = find_mpirun()
    with tempfile.TemporaryDirectory(prefix=DICT_JOB_PREFIX) as scratch, restoring_stop_signals():
        job_file = _write_job(job, Path(scratch)) if isinstance(job, Mapping) else Path(job)
        folder = default_out(job_file) if out is None else Path(out)
        paths_from = os.getcwd() if isinstance(job, Mapping) else None
        run_spec = RunSpec(str(job_file), overrides, str(folder), paths_from=paths_from)
        try:
            outcome = run(run_spec, mpirun)
        except (UserError, OSError) as error:
            outcome = describe(error)
    if isinstance(outcome, Failure) and mpirun:
        print_failure(outcome)
        mpirun.abort(outcome.status)
    status, message = outcome if isinstance(outcome, Failure) else (outcome, "")
    if status == STOPPED:
        raise KeyboardInterrupt("The run has stopped. The same call resumes it.")
    if status:
        message = message.replace(f"{scratch}/job.toml: ", "").replace(f"{scratch}/", "")
        raise (JobError if status == JobError.status else RunError)(message)
    result: dict[str, Any] = json.loads((folder / "result.json").read_text())
    return result


def load(run: str | os.PathLike[str], *, overrides: Sequence[str] = ()) -> "Run":
    """The trained model in a run's folder, to predict, evaluate or sample with.

    It needs no training data. `overrides` describe the format of new tables, like `--set`, as in
    "data.decimal=,". Raises JobError for a run that is unfinished, damaged or too new.
    """
    from singa_py.kernels.runtime.threads import set_threads
    from singa_py.use import Run

    set_threads(cores.threads_within_limit(cores.granted_cores()))
    return Run(Path(run), overrides)


def _write_job(job: Mapping[str, Any], scratch: Path) -> Path:
    """Write a dict job and its arrays as files for the workers. Returns the job file."""
    # Imported here because the package, and so `singa-py --help`, imports this module.
    import numpy as np
    import tomli_w

    def plain(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {
                k: plain(v, f"{key}.{k}".lstrip(".")) for k, v in value.items() if v is not None
            }
        if key in _ARRAY_KEYS and not isinstance(value, str | os.PathLike):
            try:
                np.save(scratch / f"{key}.npy", value, allow_pickle=False)
            except ValueError:
                raise JobError(f"{key}: this is not an array of numbers of one shape.") from None
            return str(scratch / f"{key}.npy")
        if isinstance(value, np.ndarray | np.generic):
            return plain(value.tolist(), key)
        if isinstance(value, list | tuple):
            return [plain(entry, f"{key}[{i}]") for i, entry in enumerate(value)]
        if not isinstance(value, bool | int | float | str | os.PathLike):
            raise JobError(
                f"{key}: a job holds plain data, not a {type(value).__name__}. "
                'Code is named as "file.py:function".'
            )
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    (scratch / "job.toml").write_text(tomli_w.dumps(plain(job, "")), encoding="utf-8")
    return scratch / "job.toml"
