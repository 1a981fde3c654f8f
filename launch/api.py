"""`singa_py.train` and `singa_py.load`: the commands, for a script or a notebook."""

import inspect
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from singa_py.column_names import DICT_JOB_PREFIX
from singa_py.errors import JobError, RunError, UserError
from singa_py.launch import cores
from singa_py.launch.exits import STOPPED, Failure, describe, print_failure, restoring_stop_signals
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.specs import RunSpec, default_out
from singa_py.launch.train import branch_overrides, cluster_overrides, run
from singa_py.launch.watching.watcher import OnMetrics, Watcher, is_in_notebook

if TYPE_CHECKING:
    from singa_py.use import Run


def train(
    job: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    servers: int | None = None,
    device: str | None = None,
    branch_from: str | os.PathLike[str] | None = None,
    on_metrics: OnMetrics | None = None,
) -> dict[str, Any]:
    """Train a job, or resume it, as `singa-py train` does, and return what result.json holds.

    `job` is a job file, or a dict with the same keys, whose paths start from the working folder.
    In a dict, a split may be arrays, as in `{"x": array, "y": array}`, a data frame or a Dataset,
    `model.torch` may be a module, and `model.python` and `data.python` may be functions. The run
    keeps a copy of those. `out` defaults to runs/<name of the file>, or runs/job. `branch_from` is
    the flag --from: a run, or "RUN@STEP".

    `on_metrics` is called on this thread with each new line of metrics.jsonl, while training waits.
    If it returns a true value, the run is saved and stops at that step, and the result is that line
    with `"stopped": True` and `"steps"`. If it raises, the run is saved and stops likewise, and the
    exception goes on. The same call resumes.

    Raises JobError for a bad job or data, RunError for a failure, and KeyboardInterrupt after a
    signal has saved and stopped the run.
    """
    if on_metrics is not None and not callable(on_metrics):
        raise JobError(f"on_metrics is a {type(on_metrics).__name__}. Give a function of one line.")
    if inspect.iscoroutinefunction(on_metrics):  # its result is true, and would stop the run
        raise JobError("on_metrics is async, and nothing would await it. Give a plain function.")
    overrides = cluster_overrides(workers=workers, threads=threads, servers=servers, device=device)
    overrides += branch_overrides(branch_from)
    mpirun, cause = find_mpirun(), None
    with (
        tempfile.TemporaryDirectory(prefix=DICT_JOB_PREFIX) as name,
        restoring_stop_signals(),
        Watcher(on_metrics) as watcher,
    ):
        scratch = Path(name).resolve()
        job_file = scratch / "job.toml" if isinstance(job, Mapping) else Path(job)
        folder = default_out(job_file) if out is None else Path(out)
        paths_from = os.getcwd() if isinstance(job, Mapping) else None
        run_spec = RunSpec(
            str(job_file),
            overrides,
            str(folder),
            paths_from=paths_from,
            is_watched=on_metrics is not None,
            is_in_notebook=is_in_notebook(),
        )
        try:
            if isinstance(job, Mapping):
                _write_job(job, scratch, overrides, is_first=not (mpirun and mpirun.rank))
                run_spec = run_spec._replace(inputs=str(scratch / "inputs"))
            outcome = run(run_spec, mpirun)
        except (UserError, OSError) as error:
            outcome, cause = describe(error), error.__cause__
    if isinstance(outcome, Failure) and mpirun:
        print_failure(outcome)
        mpirun.abort(outcome.status)
    status, message = outcome if isinstance(outcome, Failure) else (outcome, "")
    if watcher.error:
        if message:
            watcher.error.add_note(f"Then the run failed: {message}")
        raise watcher.error
    if outcome == STOPPED and (line := watcher.stopped_at):
        return {"stopped": True, "steps": line["step"], **line}
    if status == STOPPED:
        raise KeyboardInterrupt("The run has stopped. The same call resumes it.")
    if status:
        for place in ("job.toml: ", "inputs/", ""):
            message = message.replace(f"{scratch}/{place}", "")
        raise (JobError if status == JobError.status else RunError)(message) from cause
    result: dict[str, Any] = json.loads((folder / "result.json").read_text())
    return result


def load(run: str | os.PathLike[str], *, overrides: Sequence[str] = ()) -> "Run":
    """The trained model in a run's folder, to predict, evaluate or sample with.

    It needs no training data. `overrides` describe the format of new tables, like `--set`, as in
    "data.decimal=,". Raises JobError for a run that is damaged or too new.

    A run that has not finished gives its newest checkpoint, and "RUN@STEP" that of one step. A line
    on standard error and `Run.step` say which.
    """
    from singa_py.kernels.runtime.threads import set_threads
    from singa_py.launch.watching.reported import ReportedRun

    set_threads(cores.threads_within_limit(cores.granted_cores()))
    return ReportedRun(Path(run), overrides)


def _write_job(job: Mapping[str, Any], folder: Path, overrides: list[str], is_first: bool) -> None:
    # Imported here because the package, and so `singa-py --help`, imports this module.
    from singa_py.job.tools.objects import write_job

    for remark in write_job(job, folder, overrides, is_first):
        if is_first:
            print(remark, flush=True)
