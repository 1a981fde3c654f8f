"""Jobs on synthetic data, and the reference runs that runs with faults must equal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks.harness.command import SINGA_PY, BenchmarkError, Command
from benchmarks.harness.run_folder import Folder

_TIMED = ("grains", "seconds", "worker_seconds")


def dense_job(folder: Path, widths: Sequence[int], examples: int, **train: int) -> Path:
    """A perceptron. The first width is the input's."""
    x = np.random.default_rng(0).normal(size=(examples, widths[0])).astype(np.float32)
    layers: list[dict[str, Any]] = []
    for units in widths[1:]:
        layers += [{"type": "linear", "units": units}, {"type": "relu"}]
    return _write_job(folder / "dense", x, layers, "adam", train)


def sparse_job(folder: Path, rows: int, examples: int, **train: int) -> Path:
    """Eight ids an example, drawn evenly from a table of 16 columns."""
    x = np.random.default_rng(0).integers(rows, size=(examples, 8))
    layers: list[dict[str, Any]] = [
        {"type": "embedding", "rows": rows, "units": 16, "sparse": True},
        {"type": "flatten"},
        {"type": "linear", "units": 64},
        {"type": "relu"},
    ]
    return _write_job(folder / "sparse", x, layers, "adagrad", train)


def _write_job(
    folder: Path, x: np.ndarray, layers: list[dict[str, Any]], updater: str, train: dict[str, int]
) -> Path:
    folder.mkdir()
    y, data = np.random.default_rng(1).integers(10, size=len(x)), {}
    for split, count in (("train", len(x)), ("test", 100)):
        data[split] = {"x": f"{split}-x.npy", "y": f"{split}-y.npy"}
        np.save(folder / data[split]["x"], x[:count])
        np.save(folder / data[split]["y"], y[:count])
    layers = [*layers, {"type": "dropout", "p": 0.1}, {"type": "linear", "units": 10}]
    job = {
        "data": data,
        "model": {"layers": layers, "loss": "cross_entropy"},
        "train": {"log_every": 1, **train},
        "updater": {"type": updater},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def reference_run(job: Path, *flags: str) -> Folder:
    """Train the job in one process, without faults."""
    out = job.with_name("undisturbed")
    with Command(*SINGA_PY, "train", job, "--out", out, "--threads=1", *flags) as command:
        command.finish(0)
    return Folder(out)


def require_same_bits(folder: Folder, reference: Folder) -> None:
    ours, theirs = (
        [line | dict.fromkeys(_TIMED) for line in run.metrics] for run in (folder, reference)
    )
    if folder.result != reference.result:
        raise BenchmarkError(f"the result is {folder.result}, and undisturbed {reference.result}")
    if [line["step"] for line in ours] != list(range(1, folder.result["steps"] + 1)):
        raise BenchmarkError("the metrics do not have each step once")
    if ours != theirs:
        raise BenchmarkError("the metrics are not those of the undisturbed run")
