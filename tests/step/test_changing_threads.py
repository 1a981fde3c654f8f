"""A plan must match its dry run, although the buffers of both depend on the number of threads."""

import itertools
import threading

import pytest

from singa_py.kernels.runtime.arena import DryRun
from singa_py.kernels.runtime.threads import set_threads
from singa_py.step.executor import from_batch
from singa_py.tree import Span
from tests.simulation.jobs import tiny_job
from tests.step.test_executor import assert_same_sums, worker


@pytest.fixture
def training():
    return tiny_job("sparse", "sync")


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations([1, 2, 3], 2)))
def test_a_second_plan_of_a_graph_may_be_for_other_threads(training, before, after):
    (_, executor), examples = worker(training, True), from_batch(training, 0, Span(0, 4))
    set_threads(before)
    first = executor.train(examples)  # while this is kept, the next gradient needs a new plan
    set_threads(after)
    assert_same_sums(executor.train(examples), first)


def test_another_python_thread_cannot_change_them_after_the_dry_run(training, monkeypatch):
    examples = from_batch(training, 0, Span(0, 4))
    expected = worker(training, True)[1].train(examples)
    (_, executor), placement = worker(training, True), DryRun.placement
    others = []

    def placement_with_a_change(dry_run):
        others.append(threading.Thread(target=set_threads, args=(2 + len(others) % 2,)))
        others[-1].start()
        others[-1].join(0.2)
        return placement(dry_run)

    monkeypatch.setattr(DryRun, "placement", placement_with_a_change)
    try:
        assert_same_sums(executor.train(examples), expected)
    finally:
        for other in others:
            other.join()
    assert others
