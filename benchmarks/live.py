"""Jobs on made-up data, and commands that are watched from outside, through their run folder."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import click
import numpy as np
import psutil
import tomli_w

SINGA_PY = (sys.executable, "-m", "singa_py")
PATIENCE_SECONDS = 120.0
"""Whatever takes longer hangs."""
_MARK = "SINGA_PY_BENCHMARK"
_TIMED = ("grains", "seconds", "worker_seconds")
_Value = TypeVar("_Value")


class Broken(click.ClickException):
    """singa-py has not kept a promise."""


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


def wait_for(what: str, condition: Callable[[], _Value | None], pause: float = 0.01) -> _Value:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Broken(f"waited {PATIENCE_SECONDS:g} s for {what}")
        time.sleep(pause)
    return value


class Command:
    """Its descendants are known by a variable that they inherit. A context ends them all."""

    def __init__(self, *words: str | Path) -> None:
        self._mark, self._output = secrets.token_hex(8), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            words,
            env=os.environ | {_MARK: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pid in self.pids():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        self.process.wait()
        self._output.close()

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def output(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def pids(self) -> list[int]:
        processes = psutil.process_iter(["environ"])
        return [x.pid for x in processes if (x.info["environ"] or {}).get(_MARK) == self._mark]

    def finish(self, *statuses: int) -> None:
        """Wait until it has ended with one of `statuses`, and nothing of it is left."""
        wait_for("the command to end", lambda: self.has_ended)
        wait_for("its processes to end", lambda: not self.pids(), pause=0.1)
        if self.process.returncode not in statuses or "Traceback" in self.output:
            raise Broken(f"a command ended with status {self.process.returncode}:\n{self.output}")


class Folder(NamedTuple):
    path: Path

    @property
    def step(self) -> int:
        """That of the last whole line of metrics, so it falls when the run goes back."""
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            for line in file.read().split(b"\n")[-2:-1]:
                with suppress(ValueError):
                    return int(json.loads(line)["step"])
        return 0

    @property
    def pids(self) -> dict[str, int]:
        """By name, such as "worker 1". Servers come first, and the coordinator leads."""
        try:
            listed = json.loads((self.path / "processes.json").read_bytes())
        except FileNotFoundError:
            return {}
        return {f"{entry['role']} {entry['rank']}": entry["pid"] for entry in listed}

    @property
    def faults(self) -> str:
        path = self.path / "faults.jsonl"
        return path.read_text() if path.exists() else ""

    @property
    def metrics(self) -> list[dict[str, Any]]:
        lines = (self.path / "metrics.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    @property
    def result(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "result.json").read_bytes()))

    def require_bits_of(self, reference: "Folder") -> None:
        ours, theirs = (
            [line | dict.fromkeys(_TIMED) for line in run.metrics] for run in (self, reference)
        )
        if self.result != reference.result:
            raise Broken(f"the result is {self.result}, and undisturbed {reference.result}")
        if [line["step"] for line in ours] != list(range(1, self.result["steps"] + 1)):
            raise Broken("the metrics do not have each step once")
        if ours != theirs:
            raise Broken("the metrics are not those of the undisturbed run")


def undisturbed(job: Path, *flags: str) -> Folder:
    """The run in one process."""
    out = job.with_name("undisturbed")
    with Command(*SINGA_PY, "train", job, "--out", out, "--threads=1", *flags) as command:
        command.finish(0)
    return Folder(out)
