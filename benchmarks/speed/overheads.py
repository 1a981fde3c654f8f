"""What a run costs besides its steps: the time to the first of them, and memory."""

import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from statistics import median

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


def help_seconds() -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([*SINGA_PY, "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return median(once() for _ in range(_REPEATS))


def measure_start(workload: Workload) -> Start:
    """The first run finds the caches of kernels and of tables empty, and fills them."""
    command = singa_command(workload.job_file, workload.overrides, log_every=1)

    def once(cache: str) -> float:
        environment = {"SINGA_PY_CACHE": cache, "SINGA_PY_DATA_CACHE": f"{cache}/data"}
        start = time.perf_counter()
        with Trainer(LOCAL, command, environment).running() as run:
            run.until_lines(1)
            return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache:
        return Start(once(cache), median(once(cache) for _ in range(_REPEATS)))


def measure_memory(workload: Workload, cores: int) -> Memory:
    """Ours covers a whole run, its test and save included. PyTorch's is its leanest: eager,
    with glibc's usual thrift, and only until the same step."""

    def ours(steps: int) -> float:
        command = singa_command(workload.job_file, workload.overrides, workload.window, steps)
        with Trainer(LOCAL, command).running() as run:
            process, peaks = run.commands[0].process, list[float]()

            def note_peak() -> bool:
                peaks.append(resident_megabytes(process.pid))
                return process.poll() == 0

            run.until("its result", note_peak)
        return max(peaks)

    def theirs(trainer: Trainer) -> float:
        with replace(trainer, environment={}).running() as run:
            run.until_lines(_SHORT_RUN_WINDOWS)
            return resident_megabytes(run.commands[0].process.pid)

    ours(1)  # so that no measured run has a kernel to compile
    steps = _SHORT_RUN_WINDOWS * workload.window
    variants = torch_variants(workload, PYTORCH, f"--threads={cores}")
    pytorch = min(theirs(variant) for variant in variants if "compiled" not in variant.name)
    return Memory(steps, ours(steps), ours(10 * steps), pytorch)
