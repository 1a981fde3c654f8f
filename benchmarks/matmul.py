"""The matrix product beside NumPy's BLAS, on the shapes that jobs train with.

    python -m benchmarks.matmul JOB... [--threads N]

Every linear layer and convolution gives three products: its output and its two gradients, with
operands transposed as training has them. A convolution counts as the plain product of its size.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from singa_py.job import load_job, prepare
from singa_py.kernels.product import product
from singa_py.kernels.program import Program, aligned
from singa_py.kernels.threads import set_threads

ROUNDS = 7
BURST_SECONDS = 0.04
SETTLE_SECONDS = 0.15  # both pools spin for a while after their work: let them fall asleep


def random_matrix(rows: int, columns: int) -> np.ndarray:
    matrix = aligned((rows, columns))
    matrix[:] = np.random.default_rng(rows + columns).standard_normal((rows, columns))
    return matrix


def layer_sizes(path: Path) -> Iterator[tuple[int, int, int]]:
    """(rows, inputs, outputs) of each layer with weights."""
    training = prepare(load_job(path))
    nodes = training.model.sample_graph._nodes
    for node in nodes:
        if node.op.name in ("linear", "conv2d"):
            outputs, *inputs = nodes[node.inputs[1]].dim.shape
            yield training.batches.batch * node.dim.size // outputs, math.prod(inputs), outputs


def operands(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for number, (rows, inputs, outputs) in enumerate(layer_sizes(path)):
        x, weight = random_matrix(rows, inputs), random_matrix(outputs, inputs)
        gradient = random_matrix(rows, outputs)
        yield "output", x, weight.T
        yield "weight gradient", gradient.T, x
        if number > 0:
            yield "input gradient", gradient, weight


def seconds_per_call(call: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    times: list[float] = []
    while len(times) < 5 or sum(times) < BURST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Median seconds of our product and of NumPy's, over interleaved rounds."""
    ours, theirs = aligned((len(a), b.shape[1])), aligned((len(a), b.shape[1]))
    program = Program()
    product(program, ours, a, b)
    rounds = [
        (seconds_per_call(program.run), seconds_per_call(lambda: np.matmul(a, b, out=theirs)))
        for _ in range(ROUNDS)
    ]
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    our_times, their_times = zip(*rounds, strict=True)
    return statistics.median(our_times), statistics.median(their_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    set_threads(options.threads)
    threadpool_limits(options.threads)
    for pool in threadpool_info():
        print(f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')})", end=", ")
    print(f"{options.threads} threads")
    print(f"{'job':14}{'product':17}{'M x K x N':>20}{'GFLOP/s':>9}{'NumPy':>8}{'ratio':>7}")
    ratios = []
    for path in options.jobs:
        for kind, a, b in operands(path):
            ours, theirs = compare(a, b)
            ratios.append(theirs / ours)
            shape, work = f"{len(a)} x {len(b)} x {b.shape[1]}", 2e-9 * len(a) * b.size
            speeds = f"{work / ours:9.1f}{work / theirs:8.1f}{ratios[-1]:7.2f}"
            print(f"{path.stem:14}{kind:17}{shape:>20}{speeds}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
