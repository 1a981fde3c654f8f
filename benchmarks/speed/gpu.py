"""All that only a GPU can check: `python -m benchmarks.speed.gpu FOLDER`, from the checkout."""

import importlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.harness import markdown
from benchmarks.harness.command import SINGA_PY
from benchmarks.harness.running import Run
from benchmarks.speed.race import race
from benchmarks.speed.trainers import Trainer, peer_command, singa_command
from benchmarks.speed.workloads import Workload, make_workload
from singa_py.kernels import backends
from singa_py.kernels.matmul.product import product
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import Program

_PARTS = "golden", "digests", "product", "steps"
# The least speed, over that of deterministic PyTorch.
_GOALS = {"adult": 1, "fashion-mlp": 1, "clicks": 1, "fashion-cnn": 0.5, "shakespeare-lstm": 0.5}
_PRODUCT_GOAL = 0.6
_CHECKED_ROWS = 64
_OURS, _EXACT, _DEFAULT = "singa-py", "PyTorch deterministic", "PyTorch default"

Misses = Iterator[str]


def _digest(command: Sequence[str], device: str) -> str:
    with Run(lambda out: [[*command, f"--device={device}", f"--out={out}"]]) as run:
        run.finish()
        return str(run.folder.result["digest"])


def _compare(name: str, expected: str, found: str) -> Misses:
    markdown.row(name, expected[:16], found[:16])
    if found != expected:
        yield f"{name} has another digest"


def check_golden(device: str) -> Misses:
    golden = importlib.import_module("tests.training.golden")
    stored = json.loads(golden.STORED.read_text())
    markdown.heads("Golden job", "Stored", device)
    for name in golden.NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            command = [*SINGA_PY, "train", str(golden.job_file(name, Path(scratch)))]
            yield from _compare(name, stored[name]["digest"], _digest(command, device))


def check_digests(device: str, workloads: dict[str, Workload], steps: int | None) -> Misses:
    markdown.heads("Job", "cpu", device)
    for name, workload in workloads.items():
        settings = workload.overrides + ([f"train.steps={steps}"] if steps else [])
        command = [*SINGA_PY, "train", str(workload.job_file), *(f"--set={x}" for x in settings)]
        yield from _compare(name, _digest(command, "cpu"), _digest(command, device))


def _seconds(call: Callable[[], object], rounds: int) -> float:
    call()
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_product(number: int, size: int, rounds: int) -> Misses:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    with devices.using(backends.open_gpu(number)):
        devices.make_resident(a, b)
        program = devices.program()
        product(program, out := program.buffer(size, size), a, b)
    torch.set_float32_matmul_precision("highest")
    left, right, result = (torch.tensor(x, device=f"cuda:{number}") for x in (a, b, a))

    def cublas() -> None:
        torch.mm(left, right, out=result)
        torch.cuda.synchronize(number)

    ours, theirs = _seconds(program.run, rounds), _seconds(cublas, rounds)
    markdown.heads("Size", "singa-py TFLOP/s", "cuBLAS TFLOP/s", "Ratio")
    markdown.row(
        size, *(f"{2e-12 * size**3 / x:.3g}" for x in (ours, theirs)), f"{theirs / ours:.2f}"
    )
    rows, on_cpu = slice(None, None, max(1, size // _CHECKED_ROWS)), Program()
    product(on_cpu, expected := on_cpu.buffer(*a[rows].shape), a[rows], b)
    on_cpu.run()
    if devices.to_host(out)[rows].tobytes() != expected.tobytes():
        yield "the product has other bits than the CPU's"
    if theirs / ours < _PRODUCT_GOAL:
        yield f"the product is below {_PRODUCT_GOAL} of cuBLAS"


def time_steps(number: int, workloads: dict[str, Workload], rounds: int) -> Misses:
    markdown.heads("Job, ms a step", _OURS, _EXACT, _DEFAULT)
    for name, workload in workloads.items():
        ours = singa_command(workload.job_file, workload.overrides, workload.window)
        peer = [*peer_command("torch_peer", workload), f"--device=cuda:{number}"]
        trainers = [
            Trainer(_OURS, [*ours, f"--device=gpu({number})"]),
            Trainer(_EXACT, [*peer, "--deterministic"], {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}),
            Trainer(_DEFAULT, peer),
        ]
        records = race(trainers, rounds, seconds=1.0)
        times = {
            who: statistics.median(turn["wall"] for turn in record.turns)
            for who, record in records.items()
            if not record.failure
        }
        markdown.row(name, *(f"{times[who]:.3g}" if who in times else "failed" for who in records))
        if len(times) < len(records):
            yield f"a trainer failed on {name}"
        elif times[_EXACT] / times[_OURS] < _GOALS[name]:
            yield f"{name} is below {_GOALS[name]} of the speed of deterministic PyTorch"


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--gpu", "number", type=click.IntRange(0), default=0)
@click.option("--job", "jobs", type=click.Choice(list(_GOALS)), multiple=True, default=list(_GOALS))
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--steps", type=click.IntRange(1), help="Compare digests after only this many.")
@click.option("--size", type=click.IntRange(1), default=4096, help="The matrices' size.")
@click.option("--rounds", type=click.IntRange(1), default=7)
def main(
    folder: Path, number: int, jobs: Sequence[str], parts: Sequence[str], steps: int | None,
    size: int, rounds: int,
) -> None:  # fmt: skip
    """Check a GPU's bits and speed on the jobs whose files, named as under --job, are in FOLDER."""
    try:
        click.echo(f"{backends.open_gpu(number).driver.name}, PyTorch {torch.__version__}")
    except devices.Unavailable as error:
        raise click.ClickException(f"gpu({number}) is not available: {error}.") from None
    if {"product", "steps"} & {*parts} and not torch.cuda.is_available():
        raise click.ClickException("this PyTorch has no CUDA. Install one that has, or use --part.")
    misses: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        workloads = {
            name: make_workload(name, folder, Path(tempfile.mkdtemp(dir=scratch)))
            for name in (jobs if {"digests", "steps"} & {*parts} else ())
        }
        checks = {
            "golden": check_golden(f"gpu({number})"),
            "digests": check_digests(f"gpu({number})", workloads, steps),
            "product": time_product(number, size, rounds),
            "steps": time_steps(number, workloads, rounds),
        }
        for part in parts:
            click.echo()
            misses += checks[part]
    if misses:
        raise click.ClickException("\n".join(["these fell short:", *misses]))


if __name__ == "__main__":
    main()
