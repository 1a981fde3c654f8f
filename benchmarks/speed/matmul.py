"""The matrix product beside NumPy's and PyTorch's: `python -m benchmarks.speed.matmul FOLDER`."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.speed.workloads import GOALS, make_workload
from singa_py.job import Training, load_job, prepare
from singa_py.kernels.matmul.product import product
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.kernels.runtime.threads import set_threads

_BURST_SECONDS = 0.015
_SETTLE_SECONDS = 0.15  # each pool spins for a while after its work: let it fall asleep


class Shape(NamedTuple):
    kind: str
    rows: int
    depth: int
    columns: int

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """Transposed as training has them."""
        m, k, n = self[1:]
        a = _random(k, m).T if self.kind == "weight gradient" else _random(m, k)
        return a, _random(n, k).T if self.kind == "output" else _random(k, n)


def _random(rows: int, columns: int) -> np.ndarray:
    matrix = aligned((rows, columns))
    np.random.default_rng(rows + columns).standard_normal(out=matrix, dtype=np.float32)
    return matrix


def shapes(training: Training) -> Iterator[Shape]:
    nodes = training.model.sample_graph._nodes
    for node in nodes:
        weights = {"linear": 1, "conv2d": 1, "lstm": 2}.get(node.op.name, 0)
        for number in node.inputs[1 : 1 + weights]:
            outputs, *others = nodes[number].dim.shape
            features = node.dim.shape[0 if node.op.name == "conv2d" else -1]
            rows, inputs = training.batches.batch * node.dim.size // features, math.prod(others)
            yield Shape("output", rows, inputs, outputs)
            yield Shape("weight gradient", outputs, rows, inputs)
            if nodes[node.inputs[0]].needs_gradient:
                yield Shape("input gradient", rows, outputs, inputs)


def _seconds_per_call(call: Callable[[], object]) -> float:
    times: list[float] = []
    total = 0.0
    while len(times) < 5 or total < _BURST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times)


def _calls(shape: Shape) -> list[Callable[[], object]]:
    """Our product, NumPy's and PyTorch's, each checked once."""
    a, b = shape.operands()
    out, expected = aligned((shape.rows, shape.columns)), a @ b
    program, (left, right, result) = Program(), map(torch.from_numpy, (a, b, out))
    product(program, out, a, b)
    calls = program.run, lambda: np.matmul(a, b, out=out), lambda: torch.mm(left, right, out=result)
    for call in calls:
        out[:] = 0
        call()
        np.testing.assert_array_less(np.abs(out - expected).max(), 1e-4 * np.abs(expected).max())
    return list(calls)


def compare(shapes: Sequence[Shape], rounds: int) -> np.ndarray:
    """(shape, library): median seconds over rounds, in which the libraries take turns."""
    libraries = list(zip(*map(_calls, shapes), strict=True))
    times = np.empty((rounds, len(libraries), len(shapes)))
    for turns in times:
        for turn, calls in zip(turns, libraries, strict=True):
            time.sleep(_SETTLE_SECONDS)
            _seconds_per_call(calls[0])  # while its own pool wakes
            turn[:] = [_seconds_per_call(call) for call in calls]
    return np.transpose(np.median(times, 0))


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", type=click.Choice(list(GOALS)), multiple=True, default=list(GOALS))
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--cores", type=click.IntRange(1), default=2)
def main(folder: Path, jobs: Sequence[str], rounds: int, cores: int) -> None:
    """Time the products of the jobs in FOLDER, which is as for benchmarks.speed.steps.

    Each weight of a linear layer, convolution or LSTM gives three plain products of its size: the
    output and two gradients. Packing is included, and no operand has zeros to skip.
    """
    take_cores(cores)
    set_threads(cores)
    threadpool_limits(cores)
    torch.set_num_threads(cores)
    click.echo(f"{describe_machine()}. Speeds are in GFLOP/s.")
    click.echo(f"{'job':18}{'product':16}{'M x K x N':>20}    ours   NumPy PyTorch  ratio")
    ratios = []
    for job in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            workload = make_workload(job, folder, Path(scratch))
            training = prepare(load_job(workload.job_file, workload.overrides))
        distinct = list(dict.fromkeys(shapes(training)))
        for shape, seconds in zip(distinct, compare(distinct, rounds), strict=True):
            ours, *theirs = seconds
            ratios.append(min(theirs) / ours)
            speeds = "".join(f"{2e-9 * math.prod(shape[1:]) / each:8.1f}" for each in seconds)
            size = " x ".join(map(str, shape[1:]))
            click.echo(f"{job:18}{shape.kind:16}{size:>20}{speeds}{ratios[-1]:7.2f}")
    click.echo(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
