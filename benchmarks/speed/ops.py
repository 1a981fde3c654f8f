"""Single ops beside PyTorch's, forward and backward: `python -m benchmarks.speed.ops [NAME]...`."""

import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click
import numpy as np
import torch

from benchmarks.harness import markdown
from benchmarks.harness.machine import describe_machine, take_cores
from benchmarks.speed.op_rows import Each, Row, Weight, all_rows
from singa_py.graph import Dim, Expression, Ids, Parameter, current_graph
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.op import Backward, Gradients, Op, Result
from singa_py.graph.plan.capture import capture
from singa_py.kernels.runtime.arena import Arena
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.kernels.runtime.threads import set_threads

_TURN_SECONDS = 0.04
_SETTLE_SECONDS = 0.03  # each pool spins for a while after its work: let it fall asleep
_IMAGE_RANK = 4
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # options of glibc's mallopt

Step = Callable[[], object]


@dataclass(eq=False)
class _LayerBefore(Op):
    """Stands for the layers below at no cost: gives an array, and asks for its gradient."""

    array: np.ndarray
    name = "layer_before"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim(self.array.shape[1:], len(self.array))

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.array)

    def backward(self, back: Backward) -> Gradients:
        return [None]


@dataclass(eq=False)
class _LayerAfter(Op):
    """Stands for the layers above at no cost: gives a loss of 0, and a fixed gradient."""

    gradient: np.ndarray
    name = "layer_after"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((1,), inputs[0].batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(np.zeros((len(inputs[0]), 1), np.float32))

    def backward(self, back: Backward) -> Gradients:
        return [self.gradient]


def _normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _array(operand: Each | Weight | np.ndarray, seed: int) -> np.ndarray:
    if isinstance(operand, np.ndarray):
        return operand
    fan_in = math.prod(operand.shape[1:]) if isinstance(operand, Weight) else 1
    return np.asarray(_normal(operand.shape, seed) / math.sqrt(fan_in))


def _as_between_layers(array: np.ndarray) -> np.ndarray:
    """A copy, laid out as a plan has it: images are channels-last."""
    axis = 1 if array.ndim == _IMAGE_RANK else -1
    copy = np.moveaxis(aligned(np.moveaxis(array, axis, -1).shape), -1, axis)
    copy[...] = array
    return copy


def _our_step(row: Row, arrays: Sequence[np.ndarray]) -> tuple[Step, np.ndarray]:
    """A plan's run, and the op's result."""
    gradients: dict[Parameter, np.ndarray] = {}

    def parameter(array: np.ndarray) -> Expression:
        learned = Parameter._over(aligned(array.shape))
        learned.value, gradients[learned] = array, aligned(array.shape)
        return current_graph().add_parameters(learned)

    def node(operand: Each | Weight | np.ndarray, array: np.ndarray) -> Expression | Ids:
        if isinstance(operand, Weight):
            return parameter(array)
        if isinstance(operand, Each):
            return apply(_LayerBefore(_as_between_layers(array)), parameter(np.zeros(1)))
        return Ids.of(array) if array.dtype.kind == "i" else apply(Input(array))

    with separate_graph():
        out = row.ours(*map(node, row.operands, arrays))
        gradient = _as_between_layers(_normal((out.dim.batch, *out.dim.shape), len(arrays)))
        loss = apply(_LayerAfter(gradient), out)
    forward, arena = Program(), Arena()
    (value,) = capture(forward, [out], row.grain, {})
    forward.run()
    capture(dry_run := arena.dry_run(), [loss], row.grain, gradients)
    capture(program := arena.program(dry_run.placement()), [loss], row.grain, gradients)
    return program.run, value


def _their_step(
    row: Row, arrays: Sequence[np.ndarray], layout: torch.memory_format
) -> tuple[Step, np.ndarray]:
    def tensor(array: np.ndarray) -> torch.Tensor:
        copy = torch.tensor(array)
        return copy.contiguous(memory_format=layout) if array.ndim == _IMAGE_RANK else copy

    tensors = list(map(tensor, arrays))
    pairs = zip(tensors, row.operands, strict=True)
    leaves = [x.requires_grad_() for x, operand in pairs if not isinstance(operand, np.ndarray)]
    value = row.theirs(*tensors).detach().numpy()
    gradient = tensor(_normal(value.shape, len(arrays)))
    return lambda: torch.autograd.grad(row.theirs(*tensors), leaves, gradient), value


def steps(row: Row) -> list[Step]:
    """Our step, and PyTorch's in each layout that it offers. Their results are checked to agree."""
    arrays = [_array(operand, seed) for seed, operand in enumerate(row.operands)]
    layouts = [torch.contiguous_format]
    if any(array.ndim == _IMAGE_RANK for array in arrays):
        layouts.append(torch.channels_last)
    ours, value = _our_step(row, arrays)
    theirs = [_their_step(row, arrays, layout) for layout in layouts]
    if not row.is_random:
        for _, expected in theirs:
            tolerance = 1e-4 * np.abs(expected).max()
            np.testing.assert_allclose(value.reshape(expected.shape), expected, atol=tolerance)
    return [ours, *(step for step, _ in theirs)]


def _turn(step: Step, clock: Callable[[], float], threads: int) -> float:
    """The median seconds of a step, after one that warms the caches and wakes the threads."""
    if threads > 1:
        time.sleep(_SETTLE_SECONDS)
    step()
    stamps = [clock()]
    while stamps[-1] - stamps[0] < _TURN_SECONDS:
        step()
        stamps.append(clock())
    return float(np.median(np.diff(stamps)))


def _keep_freed_memory() -> None:
    """Otherwise PyTorch would pay for new pages at each step, which a model's steps need not."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--threads", type=click.IntRange(1), help="By default 2, or 1 with --cpu-time.")
@click.option("--rounds", type=click.IntRange(1), default=7)
@click.option("--cpu-time", is_flag=True, help="Count CPU time, for tuning on a busy machine.")
def main(names: Sequence[str], threads: int | None, rounds: int, cpu_time: bool) -> None:
    """Time the ops whose names contain a NAME, or all of them.

    Ours runs in a plan, and PyTorch's eagerly, in the faster of its layouts. They take turns in
    each round. The ratio is PyTorch's time over ours: the median of the rounds, and their range.
    """
    rows = [row for row in all_rows() if not names or any(name in row.name for name in names)]
    if not rows:
        raise click.UsageError(f"No row's name contains {' or '.join(names)}.")
    threads = threads or (1 if cpu_time else 2)
    if cpu_time and threads > 1:
        raise click.UsageError("--cpu-time needs one thread, as waiting threads use CPU time too.")
    if not cpu_time:
        take_cores(threads)
    set_threads(threads)
    torch.set_num_threads(threads)
    _keep_freed_memory()
    clock = time.thread_time if cpu_time else time.perf_counter
    turn = functools.partial(_turn, clock=clock, threads=threads)
    click.echo(f"{describe_machine()}. Threads: {threads}.\n")
    markdown.heads("Op", "Ours, ms", "PyTorch, ms", "Ratio", "Range", right=range(1, 5))
    medians = []
    for row in rows:
        rivals = steps(row)
        ours, *layouts = np.transpose([list(map(turn, rivals)) for _ in range(rounds)])
        theirs = min(layouts, key=statistics.median)
        ratios = theirs / ours
        medians.append(statistics.median(ratios))
        times = (f"{1000 * statistics.median(x):.3g}" for x in (ours, theirs))
        markdown.row(row.name, *times, f"{medians[-1]:.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}")
    mean = statistics.geometric_mean(medians)
    click.echo(f"\nGeometric mean {mean:.2f}, lowest {min(medians):.2f}.")


if __name__ == "__main__":
    main()
