"""What a run costs besides its steps: the time to the first of them, and memory."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from benchmarks.harness.command import SINGA_PY, resident_megabytes
from benchmarks.speed.trainers import LOCAL, PYTORCH, Trainer, singa_command, torch_variants
from benchmarks.speed.workloads import Workload

_REPEATS = 3
_SHORT_RUN_WINDOWS = 5


@dataclass
class Start:
    """Seconds from the command to the end of its first step."""

    cold: float
    warm: float


@dataclass
class Memory:
    """Peak resident megabytes."""

    steps: int
    ours: float
    ours_ten_times_as_long: float
    pytorch: float


class FinishedRun(NamedTuple):
    megabytes: float
    """The sum of the peak resident memory of its processes."""
    digest: str


def seconds_to_help(environment: Mapping[str, str]) -> float:
    start, whole = time.perf_counter(), {**os.environ, **environment}
    subprocess.run([*SINGA_PY, "--help"], stdout=subprocess.DEVNULL, check=True, env=whole)
    return time.perf_counter() - start


def seconds_to_first_step(trainer: Trainer, cache: str | None = None) -> float:
    """`trainer` must log every step. `cache` replaces the usual caches of kernels and tables."""
    if cache:
        caches = {"SINGA_PY_CACHE": cache, "SINGA_PY_DATA_CACHE": f"{cache}/data"}
        trainer = replace(trainer, environment={**trainer.environment, **caches})
    with trainer.running() as run:
        return run.until_lines(1) - run.began


def run_to_end(trainer: Trainer) -> FinishedRun:
    with trainer.running() as run:
        process = run.commands[0].process
        peaks = {process.pid: 0.0}

        def note_peaks() -> bool:
            for pid in {*peaks, *run.folder.pids.values()}:
                peaks[pid] = max(peaks.get(pid, 0), resident_megabytes(pid))
            return process.poll() == 0

        run.until("its result", note_peaks)
        return FinishedRun(sum(peaks.values()), run.folder.result["digest"])


def help_seconds() -> float:
    return median(seconds_to_help({}) for _ in range(_REPEATS))


def measure_start(workload: Workload) -> Start:
    """The first run finds the caches of kernels and of tables empty, and fills them."""
    trainer = Trainer(LOCAL, singa_command(workload.job_file, workload.overrides, log_every=1))
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (seconds_to_first_step(trainer, cache) for _ in range(1 + _REPEATS))
    return Start(cold, median(warm))


def measure_memory(workload: Workload, cores: int) -> Memory:
    """singa-py's figure covers a whole run, with its test and its save.

    PyTorch's is its smallest: eager, with glibc's default settings, and only up to the same step.
    """

    def ours(steps: int) -> float:
        command = singa_command(workload.job_file, workload.overrides, workload.window, steps)
        return run_to_end(Trainer(LOCAL, command)).megabytes

    def theirs(trainer: Trainer) -> float:
        with replace(trainer, environment={}).running() as run:
            run.until_lines(_SHORT_RUN_WINDOWS)
            return resident_megabytes(run.commands[0].process.pid)

    ours(1)  # so that no measured run has a kernel to compile
    steps = _SHORT_RUN_WINDOWS * workload.window
    variants = torch_variants(workload, PYTORCH, f"--threads={cores}")
    pytorch = min(theirs(variant) for variant in variants if "compiled" not in variant.name)
    return Memory(steps, ours(steps), ours(10 * steps), pytorch)
