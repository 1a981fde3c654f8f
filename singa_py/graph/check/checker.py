"""Tests an op's gradient, and that it gives the same bits however it is run."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.check.runner import OpRunner, Outcome, RecordingProgram
from singa_py.graph.computation import Expression
from singa_py.kernels.runtime import threads
from singa_py.kernels.runtime.program import ceil_div
from singa_py.tree import tree_sum

_FEWEST_EXAMPLES = 3  # a grain of two, and a short one
_THREADED_FLOATS = 2**15  # enough for kernels to cut their work into tasks
_MOST_THREADED_ROWS = 2048
_ROUNDING = 2.0**-21  # relative to a value: a few units in the last place


def check_op(
    op: Callable[..., Expression],
    *operands: ArrayLike,
    step: float = 2**-10,
    tolerance: float = 3e-3,
) -> None:
    """Raise AssertionError, with the reason, unless `op` is deterministic and its gradient right.

    `op` builds an expression from its operands and no other parameters. Each operand is an array
    (batch, *shape): at least one has three or more examples, and a batch of 1 is shared by all.
    Integer arrays are passed as `Ids`. The gradient must match central differences within the
    relative `tolerance`, so no element may lie within `step` of a kink.
    """
    runner = OpRunner(op, _checked_operands(operands))
    rows = runner.all_rows
    program = RecordingProgram(0.0)
    first = runner.planned(program, rows, len(rows))
    _check_library_calls(program)
    _compare(
        first, runner.planned(RecordingProgram(0.0), rows, len(rows)), "differs between two runs"
    )
    unwritten = "depends on what its memory held before: write every element of every output"
    _compare(first, runner.planned(RecordingProgram(np.nan), rows, len(rows)), unwritten)
    for key, array in first.items():
        if not np.isfinite(array).all():
            raise AssertionError(f"{_name(key)} is not finite for these operands")
    if not runner.crosses_examples:
        alone = _by_grain(runner, 1)
        own = {key: array for key, array in first.items() if len(array) > 1}
        _compare(own, alone, "differs between an example alone and the same one in a batch")
    _check_threads(runner)
    _compare(first, runner.eager(rows), "differs between a plan and eager evaluation")
    for grain in (1, 2) if runner.takes_many_grains else ():
        reason = f"differs between a plan and eager evaluation, in grains of {grain}"
        _compare(
            runner.planned(RecordingProgram(0.0), rows, grain), _by_grain(runner, grain), reason
        )
    for key, gradient in first.items():
        if key is not None:
            _check_gradient(runner, key, gradient, step, tolerance)


def _checked_operands(operands: tuple[ArrayLike, ...]) -> list[np.ndarray]:
    arrays = [np.array(operand, order="C") for operand in operands]
    arrays = [x if x.dtype.kind in "iu" else x.astype(np.float32) for x in arrays]
    if any(x.ndim < (2 if x.dtype == np.float32 else 1) or not x.size for x in arrays):
        raise ValueError("check_op takes arrays of (batch, *shape), with no size below 1")
    batches = {len(x) for x in arrays} - {1}
    if len(batches) != 1 or min(batches) < _FEWEST_EXAMPLES:
        shapes = [x.shape for x in arrays]
        raise ValueError(f"check_op needs one batch size of 3 or more, beside 1, not {shapes}")
    return arrays


def _name(key: int | None) -> str:
    return "the value" if key is None else f"the gradient of operand {key}"


def _compare(ours: Outcome, theirs: Outcome, reason: str) -> None:
    for key, array in ours.items():
        if len(places := np.argwhere(array.view(np.uint32) != theirs[key].view(np.uint32))):
            place = tuple(places[0].tolist())
            found = f"at {place}, {array[place]!s} against {theirs[key][place]!s}"
            raise AssertionError(f"{_name(key)} {reason} ({found})")


def _check_library_calls(program: RecordingProgram) -> None:
    for kernel in program.user_kernels:
        if calls := kernel.library_calls():
            raise AssertionError(
                f"{kernel.name} calls {', '.join(calls)}, whose results can differ between "
                "machines: use loops, + - * /, sqrt and singa_py.graph.kernel_math"
            )


def _by_grain(runner: OpRunner, grain: int) -> Outcome:
    """Eager evaluation of each grain alone, with shared operands' gradients added by the tree."""
    rows = runner.all_rows
    grains = [runner.eager(rows[start : start + grain]) for start in rows[::grain]]
    whole = {}
    for key in grains[0]:
        parts = [outcome[key] for outcome in grains]
        is_shared = key is not None and len(runner.operands[key]) == 1
        whole[key] = tree_sum(parts) if is_shared else np.concatenate(parts)
    return whole


def _check_threads(runner: OpRunner) -> None:
    wanted = min(_MOST_THREADED_ROWS, ceil_div(_THREADED_FLOATS, runner.weights[0].size))
    rows = np.resize(runner.all_rows, max(wanted, len(runner.all_rows)))
    callers, outcomes = threads.pool.threads, []
    try:
        for count in (1, 3):
            threads.set_threads(count)
            outcomes.append(runner.planned(RecordingProgram(0.0), rows, len(rows)))
    finally:
        threads.set_threads(callers)
    _compare(outcomes[0], outcomes[1], "differs between 1 and 3 threads")


def _check_gradient(
    runner: OpRunner, position: int, gradient: np.ndarray, step: float, tolerance: float
) -> None:
    random, x = np.random.default_rng(position), runner.operands[position]
    # Along the gradient's own signs no terms cancel, which reveals a small error in all terms.
    # Along random signs most terms cancel, which reveals a large error in a few.
    for signs in (np.where(gradient < 0, -1, 1), *random.choice([-1, 1], (2, *x.shape))):
        move = step * signs * random.uniform(0.5, 1, x.shape)
        ends = [(x + way).astype(np.float32) for way in (move, -move)]
        ahead, behind = (
            runner.value([*runner.operands[:position], end, *runner.operands[position + 1 :]])
            * runner.weights.astype(np.float64)
            for end in ends
        )
        terms = gradient * (ends[0].astype(np.float64) - ends[1])
        claimed, measured = terms.sum(), (ahead - behind).sum()
        allowed = tolerance * max(abs(measured), np.linalg.norm(terms))
        allowed += _ROUNDING * np.linalg.norm(ahead[ahead != behind])
        if not abs(claimed - measured) <= allowed:
            raise AssertionError(
                f"{_name(position)} disagrees with finite differences: along one direction its "
                f"slope is {claimed / (2 * step):.6g}, and theirs is {measured / (2 * step):.6g}"
            )
