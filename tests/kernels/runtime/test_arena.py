"""Buffers share memory only if nothing can need both at once."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.graph.check.runner import OpRunner
from singa_py.graph.computation import separate_graph
from singa_py.graph.plan.capture import capture
from singa_py.kernels.indexing.gather import gather
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.pointwise.elementwise import add
from singa_py.kernels.runtime import arena
from singa_py.kernels.runtime.arena import Arena, DryRun
from tests.graph.ops.op_cases import CASES
from tests.graph.ops.test_ops import operands
from tests.kernels.runtime.poison import poisoning
from tests.reference import assert_same_bits

ONES = np.ones((1, 32), np.float32)


def chain(program, x, length):
    for _ in range(length):
        x = add(program, x, 1.0)
    return x


@pytest.mark.parametrize("place", [arena._by_equal_sizes, arena._largest_first])
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6), st.integers(1, 4)), max_size=30))
def test_buffers_that_meet_in_time_do_not_meet_in_memory(place, buffers):
    spans = [(first, first + length, floats) for first, length, floats in buffers]
    for (a, at_a), (b, at_b) in itertools.combinations(zip(spans, place(spans), strict=True), 2):
        assert a[1] < b[0] or b[1] < a[0] or at_a + a[2] <= at_b or at_b + b[2] <= at_a


@pytest.mark.parametrize("floats", [32, 2**37])
def test_a_chain_needs_two_buffers_and_its_result_and_a_dry_run_needs_none(floats):
    _result = chain(dry_run := DryRun(), dry_run.buffer(floats), 20)
    assert dry_run.placement().nbytes == 3 * 4 * floats


def test_what_a_pause_or_a_table_reaches_is_not_shared():
    def build(program):
        seen, for_pause, in_table = [], chain(program, ONES, 1), chain(program, ONES, 2)
        last = chain(program, ONES, 9)
        program.pause(lambda: seen.append(for_pause[0, 0]))
        return seen, gather(program, {0: in_table, 1: last}, np.arange(2), np.zeros(2, np.int64))

    program, (seen, gathered) = poisoning(build)
    program.run()
    assert (seen, gathered[:, 0].tolist()) == ([2], [3, 10])


def test_a_build_that_differs_from_its_dry_run_is_refused():
    copy(dry_run := DryRun(), dry_run.buffer(8), 0.0)
    with pytest.raises(RuntimeError, match="other buffers"):
        Arena().program(dry_run.placement()).buffer(9)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_can_be_recomputed_in_shared_memory(case, monkeypatch):
    monkeypatch.setattr(arena, "_SMALL_FLOATS", 0)
    runner = OpRunner(case.ours, operands(case))
    with separate_graph():
        built = runner._build(runner.operands, runner.all_rows)
        outputs = [runner._loss(built.value, runner.all_rows), built.value]
    gradients = {p: np.full_like(p.value, np.nan) for p in built.parameters.values()}
    program, (_, value) = poisoning(
        lambda program: capture(program, outputs, None, gradients, recomputed=[range(1000)])
    )
    program.run()
    planned = built.outcome(value, gradients.__getitem__)
    for key, expected in runner.eager(runner.all_rows).items():
        assert_same_bits(planned[key], expected)
