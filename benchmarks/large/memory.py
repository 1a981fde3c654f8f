"""Peak memory of whole runs, saves included, beside PyTorch's and beside what `check` expects."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.harness.command import (
    SINGA_PY,
    BenchmarkError,
    Command,
    proportional_megabytes,
    resident_megabytes,
)
from benchmarks.harness.running import Run
from benchmarks.large.jobs import Job
from benchmarks.speed.trainers import PYTORCH, singa_command, torch_variants

_POLL_SECONDS = 0.02
_MEGABYTES = {"MB": 1.0, "GB": 1e3}


class Measured(NamedTuple):
    megabytes: float
    expected_megabytes: float
    seconds: float
    """Of the whole command."""
    digest: str
    checkpoint_megabytes: float
    """The largest checkpoint that the run kept."""


def measure(job: Job, steps: int, settings: Sequence[str] = ()) -> Measured:
    """Train with a save halfway, and the model at the end. Shared pages count once."""
    command = singa_command(job.job_file, settings, job.window, steps)
    command.append(f"--set=train.checkpoint_every={max(1, steps // 2)}")
    with Run(lambda out: [[*command, f"--out={out}"]], poll_seconds=_POLL_SECONDS) as run:
        process, samples = run.commands[0].process, [0.0]

        def has_ended() -> bool:
            if process.poll() is None:
                samples.append(_megabytes_of_family(process.pid))
            return process.returncode == 0

        run.until("its result", has_ended)
        seconds = time.monotonic() - run.began
        saved = max(x.stat().st_size for x in run.folder.path.glob("checkpoints/*.safetensors"))
        digest = run.folder.result["digest"]
    return Measured(max(samples), _expected_megabytes(job, settings), seconds, digest, saved / 1e6)


def middle(runs: Sequence[Measured]) -> Measured:
    """The highest peak and the median time of repeated runs."""
    highest = max(runs, key=lambda run: run.megabytes)
    return highest._replace(seconds=median(run.seconds for run in runs))


def pytorch_megabytes(job: Job, steps: int, cores: int) -> float:
    """The leanest eager variant, with glibc's default settings and without a save."""
    peaks = []
    for variant in torch_variants(job, PYTORCH, f"--threads={cores}"):
        if "compiled" not in variant.name:
            with replace(variant, environment={}).running() as run:
                run.until_lines(steps // job.window)
                peaks.append(resident_megabytes(run.commands[0].process.pid))
    return min(peaks)


def _megabytes_of_family(pid: int) -> float:
    """The kernel keeps the exact peak of one process. That of several can only be sampled."""
    children = [child.pid for child in psutil.Process(pid).children(recursive=True)]
    if not children:
        return resident_megabytes(pid)
    return sum(map(proportional_megabytes, [pid, *children]))


def _expected_megabytes(job: Job, settings: Sequence[str]) -> float:
    with Command(*SINGA_PY, "check", job.job_file, *(f"--set={x}" for x in settings)) as command:
        command.finish(0)
        if found := re.search(r"expected peak\D*([\d.,]+) ([MG]B)", command.output, re.IGNORECASE):
            return float(found[1].replace(",", "")) * _MEGABYTES[found[2]]
        raise BenchmarkError(f"no expected peak was printed: {command.summary}")
